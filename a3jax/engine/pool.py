"""The tries that are on the devices. Each has a slot, in which it stays from its first step to its last.

The host says which slots take the next step. Small programs gather those rows, and write them back in place.
So a batch is refilled without any image passing through the host.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import losses
from a3jax.core.goal import Rule
from a3jax.core.threat import Threat
from a3jax.engine.devices import Devices, narrowed
from a3jax.engine.executable import Executable, Types
from a3jax.engine.ledger import Problem
from a3jax.engine.search_model import SearchModel
from a3jax.kernels import Kernel, Task, batch
from a3jax.kernels.batch import Axes, Position, Record, Rows, Running
from a3jax.kernels.observation import Observation
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.tracing import KEY_TYPE

# Large batches' worth of slots: for tries that await a gradient, a forward pass, the judge and their start.
BATCHES = 4
_BEYOND = 1 << 30  # a write to a slot from here on is dropped


class Order(NamedTuple):
    """What the host tells each row of a batch. It travels as one array with these columns, as each transfer
    takes as long as a small kernel."""

    slot: Any  # within its device's share of the pool
    live: Any  # 0 for padding, which is read and never written
    # Whether the try stands still if its record claims a witness. The host only learns of that steps later.
    halts: Any
    try_step: Any
    kernel_step: Any
    wants_gradient: Any


class Standing(NamedTuple):
    """What the host hears of each row after a step. It too travels as one array."""

    claims: Any
    misclassified: Any
    margin: Any


class _Layout(NamedTuple):
    """What decides the types of a try's arrays, whichever kernel it is at."""

    image_shape: tuple[int, ...]
    classes: int
    masked: bool
    rule: Rule
    x64: bool


class Pool:
    """No method waits for the devices. `slots` always has an entry for each row, with -1 for padding.

    Args:
        kinds: The `Types` of each kind of kernel. Kernels of one kind share their compiled code.

    Attributes:
        state: Every slot's `Rows`, and its `Running` for each kind. Until `open`, the types of one slot's.
    """

    def __init__(self, model: SearchModel, problem: Problem, kinds: list[Types]) -> None:
        x64, threat = jax.config.values["jax_enable_x64"], narrowed(problem.threat)
        self._model, self._shared = model, (threat, np.float32(model.gap_error))
        self._layout = _Layout(model.traced.image_shape, problem.classes, problem.masked, problem.rule, x64)
        self._kinds = [(kind, Types.of(threat)) for kind in kinds]
        self._programs: dict[Any, Executable] = {}
        self.capacity = BATCHES * model.sizes.large
        self.state = _row_types(self._layout), [_running_types(self._layout, *kind) for kind in self._kinds]

    def open(self, on: Devices) -> None:
        """Puts the state on these devices, as zeros unless a saved one has been given."""

        def placed(leaf: Any) -> jax.Array:
            if isinstance(leaf, np.ndarray):
                return on.scatter(leaf)
            if on.platform.on_host or leaf.size < math.prod(self._layout.image_shape):
                return on.scatter(np.zeros((self.capacity, *leaf.shape), leaf.dtype))
            return on.zeros((self.capacity, *leaf.shape), leaf.dtype)

        self._on, self._shared, self.state = on, on.replicate(self._shared), jax.tree.map(placed, self.state)

    def admit(self, slots: np.ndarray, task: Task, start: Any) -> None:
        """Puts a large batch of new tries in their slots."""
        rows, running = self.state
        self.state = self._launch(_admit, self._orders(slots), (task, start), rows), running

    def begin(self, kind: int, slots: np.ndarray, halts: np.ndarray, kernel: Kernel, keys: Any) -> None:
        """Starts kernels on a large batch."""
        (rows, running), orders = self.state, self._orders(slots, halts)
        rows, running[kind] = self._launch(_begin, orders, (kernel, keys), (rows, running[kind]), kind)
        self.state = rows, running

    def take(self, slots: np.ndarray) -> Rows:
        """A copy of some rows, as a batch."""
        return self._launch(_take, self._orders(slots), (), self.state[0])

    def advance(
        self, kind: int, slots: np.ndarray, halts: np.ndarray, rows: Rows, seen: Observation, at: Position
    ) -> jax.Array:
        """Takes the next step of rows that `take` gave, and returns their `Standing`."""
        ((task, record, query), running), orders = self.state, self._orders(slots, halts, *at)
        stored = record, query, running[kind]
        record, query, running[kind], standing = self._launch(_advance, orders, (rows, seen), stored, kind)
        self.state = Rows(task, record, query), running
        standing.copy_to_host_async()
        return standing

    def withdraw_claims(self, slots: np.ndarray, margins: np.ndarray) -> None:
        """Puts the verdict's margins in these rows' records, so that any better point replaces theirs."""
        rows, running = self.state
        record = self._launch(_withdraw, self._orders(slots), margins, rows.record)
        self.state = rows._replace(record=record), running

    def program(self, function: Any, size: int, kind: int | None = None) -> Executable:
        if (name := (function, size, kind)) not in self._programs:
            model, types = self._model, () if kind is None else self._kinds[kind]
            arguments = function, model.traced.devices, size, self.capacity, self._layout, *types
            self._programs[name] = model.using(_compile, *arguments)
        return self._programs[name]

    def _launch(self, function: Any, orders: Any, inputs: Any, stored: Any, kind: int | None = None) -> Any:
        shared = () if kind is None else self._shared
        return self.program(function, len(orders), kind)(shared, orders, inputs, stored, on=self._on)

    def _orders(self, slots: np.ndarray, *columns: Any) -> np.ndarray:
        by_device = slots.reshape(len(self._on), -1)
        # Padding repeats a real row, so that the model only ever sees real inputs.
        filled = np.where(by_device >= 0, by_device, by_device.max(axis=1, keepdims=True)).ravel()
        orders = np.zeros((len(slots), len(Order._fields)), np.int32)
        for place, column in enumerate((filled % (self.capacity // len(self._on)), slots >= 0, *columns)):
            orders[:, place] = column
        return orders


def start_compiling(model: SearchModel, kernels: Sequence[Kernel], problem: Problem) -> None:
    """Starts on the programs that these kernels are sure or likely to need, before any round asks."""
    small, large = model.sizes.small, model.sizes.large
    kernels, own_losses = losses.numbered(kernels)
    plans = [kernel.passes(problem.classes) for kernel in kernels]
    # The model's programs go first, as they take the longest.
    for kernel, plan in () if own_losses else zip(kernels, plans, strict=True):
        if any(plan):
            model.start_compiling(large, True, kernel.smooths)
        if not all(plan):
            model.start_compiling(small, False)
    if model.traced.devices.platform.on_host:  # a CPU has no spare cores, so the small programs wait
        return
    pool = Pool(model, problem, [Types.of(narrowed(kernel)) for kernel in kernels])
    likely = [pool.program(_admit, large), pool.program(_take, large), pool.program(_take, small)]
    for kind, plan in enumerate(plans):
        likely.append(pool.program(_begin, large, kind))
        if any(plan):
            likely.append(pool.program(_advance, large, kind))
        if plan:
            likely.append(pool.program(_advance, small, kind))
    for executable in likely:
        executable.start_compiling()


# The programs. Each is for one device, and takes what all rows share, their orders, their inputs, and a
# part of the pool.
def _admit(_: Any, orders: jax.Array, inputs: tuple[Task, jax.Array], pool: Rows) -> Rows:
    return _written(pool, orders, batch.first_rows(*inputs))


def _take(_: Any, orders: jax.Array, __: Any, pool: Rows) -> Rows:
    return _gathered(pool, orders)


def _begin(shared: tuple[Threat, Any], orders: jax.Array, inputs: Any, pool: Any) -> tuple[Rows, Running]:
    (threat, _), (kernel, keys), (stored, stored_running) = shared, inputs, pool
    rows, running = batch.begin(threat, _gathered(stored, orders), kernel, keys, Axes())
    claims = rows.record.clearly_misclassified
    query, running = _written((stored.query, stored_running), orders, (rows.query, running), claims)
    return stored._replace(query=query), running


def _advance(shared: tuple[Threat, Any], orders: jax.Array, inputs: Any, pool: Any) -> tuple[Any, ...]:
    (before, seen), (*stored, running) = inputs, pool
    position = Position(*orders.T[-len(Position._fields) :])
    rows, after = batch.advance(*shared, before, _gathered(running, orders), seen, position, Axes())
    record, claims = rows.record, before.record.clearly_misclassified
    *stored, state = _written((*stored, running.state), orders, (record, rows.query, after.state), claims)
    standing = Standing(record.clearly_misclassified, record.misclassified, record.margin)
    return *stored, running._replace(state=state), jnp.stack(standing, axis=1, dtype=jnp.float32)


def _withdraw(_: Any, orders: jax.Array, margins: jax.Array, record: Record) -> Record:
    changes = {"margin": margins, "misclassified": 0, "clearly_misclassified": False}
    return record._replace(**_written({name: getattr(record, name) for name in changes}, orders, changes))


def _gathered(pool: Any, orders: jax.Array) -> Any:
    slots = Order(*orders.T).slot
    return jax.tree.map(lambda array: array.at[slots].get(mode="promise_in_bounds"), pool)


def _written(pool: Any, orders: jax.Array, rows: Any, claims: Any = False) -> Any:
    """The pool with the live rows in their slots, but for those that `claims` halts."""
    order, beyond = Order(*orders.T), _BEYOND + jnp.arange(len(orders), dtype=jnp.int32)
    slots = jnp.where((order.live > 0) & ~((order.halts > 0) & claims), order.slot, beyond)

    def write(array: jax.Array, new: Any) -> jax.Array:
        return array.at[slots].set(jnp.asarray(new, array.dtype), mode="drop", unique_indices=True)

    return jax.tree.map(write, pool, rows)


@functools.lru_cache(maxsize=2048)
def _compile(
    function: Any, devices: Devices, size: int, capacity: int, layout: _Layout, *kind: Types
) -> Executable:
    """`kind` has the types of the kernel and of the threat, for the programs that run one."""
    task, record, query = row = _row_types(layout)
    number, flag = record.margin, record.clearly_misclassified
    shared: Any = ()
    types: Any = {_admit: ((task, query.point), row), _take: ((), row), _withdraw: (number, record)}
    if kind:
        shared, running = (kind[1].tree, number), _running_types(layout, *kind)
        seen = Observation(
            record.logits, number, number, number, flag, record.health, query.point, query.route
        )
        types[_begin] = (running.kernel, KEY_TYPE), (row, running)
        types[_advance] = (row, seen), (record, query, running)

    def stacked(one: Any, count: int) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), one)

    inputs, stored = types[function]
    orders = jax.ShapeDtypeStruct((size, len(Order._fields)), np.int32)
    rows = orders, stacked(inputs, size), stacked(stored, capacity)
    return Executable(function, devices, "kernel", shared, *rows, donates=function is not _take)


@functools.lru_cache(maxsize=256)
def _row_types(layout: _Layout) -> Rows:
    image, rivals = (
        np.zeros((1, *layout.image_shape), np.float32),
        np.zeros((1, layout.classes - 1), np.int32),
    )
    task = Task.of(image, layout.rule.example(1), rivals, image.astype(bool) if layout.masked else None)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), batch.first_rows(task))


@functools.lru_cache(maxsize=1024)
@outside_mesh()
def _running_types(layout: _Layout, kernel: Types, threat: Types) -> Running:
    task = _row_types(layout).task
    _, state = jax.eval_shape(batch.start_row, kernel.tree, threat.tree, task, task.clean, KEY_TYPE)
    return Running(kernel.tree, state)
