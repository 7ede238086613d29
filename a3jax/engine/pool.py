"""The tries that are on the devices. Each has a slot, in which it stays from its first step to its last.

The host says which slots take the next step. Small programs gather those rows, and write them back in place.
So a batch is refilled without any image passing through the host.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import losses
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

# A pool has slots for this many large batches: one each for the tries that await a gradient, a forward pass,
# the judge and their start.
BATCHES = 4
_BEYOND = 1 << 30  # a write to a slot from here on is dropped


class Order(NamedTuple):
    """What the host tells each row of a batch. It is sent as one array, since every transfer takes time."""

    slot: Any  # within its device's share of the pool
    live: Any  # 0 for padding, which is read and never written
    # Whether the try stands still if its record claims a witness. The host only learns of that steps later.
    halts: Any
    try_step: Any
    kernel_step: Any
    wants_gradient: Any


class RowStatus(NamedTuple):
    """What the host reads of each row's best point after a step. It is sent as one array too."""

    claims: Any  # whether the point is clearly misclassified
    misclassified: Any
    margin: Any


class Pool:
    """The state of the tries in progress, as arrays on the devices with a row for each slot.

    No method waits for the devices. An argument `slots` has each row's slot, or -1 for padding.

    Args:
        kinds: The `Types` of each kind of kernel in the round. Kernels of one kind share their compiled code.

    Attributes:
        state: Every slot's `Rows`, and its `Running` for each kind. Before `open` it has only their types.
    """

    def __init__(self, model: SearchModel, problem: Problem, kinds: list[Types]) -> None:
        image = np.zeros((1, *model.traced.image_shape), np.float32)
        rivals = np.zeros((1, problem.classes - 1), np.int32)
        mask = np.zeros(image.shape, bool) if problem.masked else None
        row = batch.first_rows(Task.of(image, problem.rule.example(1), rivals, mask))
        self._model, self._shared = model, (narrowed(problem.threat), np.float32(model.gap_error))
        self._row, self._x64 = Types.of(row), jax.config.values["jax_enable_x64"]
        self._kinds = [(kind, Types.of(self._shared[0])) for kind in kinds]
        self._programs: dict[Any, Executable] = {}
        self.capacity = BATCHES * model.sizes.large
        running = [_running_types(self._x64, self._row, *kind).tree(self.capacity) for kind in self._kinds]
        self.state = self._row.tree(self.capacity), running

    def open(self, on: Devices) -> None:
        """Puts the state on these devices, as zeros unless a saved one has been given."""

        def placed(leaf: Any) -> jax.Array:
            if isinstance(leaf, np.ndarray):
                return on.scatter(leaf)
            if on.platform.on_host or leaf.size < self.state[0].task.clean.size:
                return on.scatter(np.zeros(leaf.shape, leaf.dtype))
            return on.zeros(leaf.shape, leaf.dtype)

        self._on, self._shared, self.state = on, on.replicate(self._shared), jax.tree.map(placed, self.state)

    def admit(self, slots: np.ndarray, task: Task, start: Any) -> None:
        """Puts a large batch of new tries in their slots."""
        rows, running = self.state
        self.state = self._launch(_admit, self._orders(slots), (task, start), rows), running

    def begin(self, kind: int, slots: np.ndarray, halts: np.ndarray, kernel: Kernel, keys: Any) -> None:
        """Starts kernels on a large batch."""
        rows, running = self.state
        orders = self._orders(slots, halts)
        rows, running[kind] = self._launch(_begin, orders, (kernel, keys), (rows, running[kind]), kind)
        self.state = rows, running

    def take(self, slots: np.ndarray) -> Rows:
        """A copy of some rows, as a batch."""
        return self._launch(_take, self._orders(slots), (), self.state[0])

    def advance(
        self, kind: int, slots: np.ndarray, halts: np.ndarray, rows: Rows, seen: Observation, at: Position
    ) -> jax.Array:
        """Takes the next step of rows that `take` gave, and returns their `RowStatus`."""
        (task, record, query), running = self.state
        orders = self._orders(slots, halts, *at)
        stored = record, query, running[kind]
        record, query, running[kind], row_status = self._launch(_advance, orders, (rows, seen), stored, kind)
        self.state = Rows(task, record, query), running
        if not self._on.platform.on_host:
            row_status.copy_to_host_async()
        return row_status

    def withdraw_claims(self, slots: np.ndarray, margins: np.ndarray) -> None:
        """Puts the verdict's margins in these rows' records, so that any better point replaces theirs."""
        rows, running = self.state
        record = self._launch(_withdraw, self._orders(slots), margins, rows.record)
        self.state = rows._replace(record=record), running

    def program(self, function: Any, size: int, kind: int | None = None) -> Executable:
        """The executable of one of the programs below, for a batch size and a kind of kernel."""
        if (name := (function, size, kind)) not in self._programs:
            model, types = self._model, () if kind is None else self._kinds[kind]
            arguments = function, model.traced.devices, size, self.capacity, self._x64, self._row, *types
            self._programs[name] = model.using(_compile, *arguments)
        return self._programs[name]

    def _launch(self, function: Any, orders: Any, inputs: Any, stored: Any, kind: int | None = None) -> Any:
        shared = () if kind is None else self._shared
        return self.program(function, len(orders), kind)(shared, orders, inputs, stored, on=self._on)

    def _orders(self, slots: np.ndarray, *columns: Any) -> np.ndarray:
        """The `Order` of each row, as one array. `columns` has the fields from `halts` on."""
        by_device, live = slots.reshape(len(self._on), -1), slots >= 0
        if not live.all():  # padding repeats a real row, so that the model only ever sees real inputs
            slots = np.where(by_device >= 0, by_device, by_device.max(axis=1, keepdims=True)).ravel()
        orders = np.zeros((len(slots), len(Order._fields)), np.int32)
        for place, column in enumerate((slots % (self.capacity // len(by_device)), live, *columns)):
            orders[:, place] = column
        return orders


def start_compiling(model: SearchModel, kernels: Sequence[Kernel], problem: Problem) -> None:
    """Starts to compile the programs that these kernels are likely to need, before any round asks."""
    small, large = model.sizes.small, model.sizes.large
    kernels, own_losses = losses.numbered(kernels)
    plans = [kernel.passes(problem.classes) for kernel in kernels]
    if not own_losses:  # the model's programs go first, as they take the longest
        for kernel, plan in zip(kernels, plans, strict=True):
            if any(plan):
                model.start_compiling(large, gradient=True, smooth=kernel.smooths)
            if not all(plan):
                model.start_compiling(small, gradient=False)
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
    row_status = RowStatus(record.clearly_misclassified, record.misclassified, record.margin)
    return *stored, running._replace(state=state), jnp.stack(row_status, axis=1, dtype=jnp.float32)


def _withdraw(_: Any, orders: jax.Array, margins: jax.Array, record: Record) -> Record:
    changes = {"margin": margins, "misclassified": 0, "clearly_misclassified": False}
    return record._replace(**_written({name: getattr(record, name) for name in changes}, orders, changes))


def _gathered(pool: Any, orders: jax.Array) -> Any:
    slots = Order(*orders.T).slot
    return jax.tree.map(lambda array: array.at[slots].get(mode="promise_in_bounds"), pool)


def _written(pool: Any, orders: jax.Array, rows: Any, claims: Any = False) -> Any:
    """Writes `rows` to their slots. It skips padding, and rows that halt because they have `claims`."""
    order, beyond = Order(*orders.T), _BEYOND + jnp.arange(len(orders), dtype=jnp.int32)
    slots = jnp.where((order.live > 0) & ~((order.halts > 0) & claims), order.slot, beyond)

    def write(array: jax.Array, new: Any) -> jax.Array:
        return array.at[slots].set(jnp.asarray(new, array.dtype), mode="drop", unique_indices=True)

    return jax.tree.map(write, pool, rows)


@functools.lru_cache(maxsize=2048)
def _compile(
    function: Any, devices: Devices, size: int, capacity: int, x64: bool, row: Types, *kind: Types
) -> Executable:
    """Prepares one of the programs above. If it runs a kernel, `kind` has the kernel's and threat's types."""
    rows, pool = row.tree(size), row.tree(capacity)
    (task, record, query), floats = rows, rows.record.margin
    types: Any = {_admit: ((task, query.point), pool), _take: ((), pool), _withdraw: (floats, pool.record)}
    shared: Any = ()
    if kind:
        shared = kind[1].tree(), jax.ShapeDtypeStruct((), np.float32)
        running = _running_types(x64, row, *kind)
        scores = floats, floats, floats, record.clearly_misclassified
        seen = Observation(record.logits, *scores, record.health, query.point, query.route)
        keys = jax.ShapeDtypeStruct((size, *KEY_TYPE.shape), KEY_TYPE.dtype)
        types[_begin] = (running.tree(size).kernel, keys), (pool, running.tree(capacity))
        types[_advance] = (rows, seen), (pool.record, pool.query, running.tree(capacity))
    orders = jax.ShapeDtypeStruct((size, len(Order._fields)), np.int32)
    arguments = shared, orders, *types[function]
    return Executable(function, devices, "kernel", *arguments, donates=function is not _take)


@functools.lru_cache(maxsize=1024)
@outside_mesh()
def _running_types(x64: bool, row: Types, kernel: Types, threat: Types) -> Types:
    """The types of a kernel's settings and state, in a batch of one."""
    task = jax.tree.map(lambda leaf: leaf.update(shape=leaf.shape[1:]), row.tree().task)
    _, state = jax.eval_shape(batch.start_row, kernel.tree(), threat.tree(), task, task.clean, KEY_TYPE)
    running = Running(kernel.tree(), state)
    return Types.of(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), running))
