"""The tries that are on the devices. Each has a slot, in which it stays from its first step to its last.

The host says which slots take the next step. Small programs gather those rows, and write them back in place.
So a batch is refilled without any image passing through the host.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.threat import Threat
from a3jax.engine.devices import Devices, narrowed
from a3jax.engine.executable import Executable
from a3jax.engine.kinds import NUMBER, Kind, Layout
from a3jax.engine.search_model import SearchModel
from a3jax.kernels import Kernel, Task, batch
from a3jax.kernels.batch import Axes, Rows
from a3jax.kernels.observation import Observation
from a3jax.kernels.runner import Position, Record, Running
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


class Programs:
    """The pool's compiled programs, for one model's devices and batch sizes."""

    def __init__(self, model: SearchModel, layout: Layout, kinds: list[Kind]) -> None:
        self._model, self._layout, self._kinds = model, layout, kinds
        self._known: dict[tuple[Any, ...], Executable] = {}
        self.capacity = BATCHES * model.sizes.large

    def get(self, compile_: Any, size: int, kind: int | None = None) -> Executable:
        if (name := (compile_, size, kind)) not in self._known:
            devices, types = self._model.traced.devices, self._layout if kind is None else self._kinds[kind]
            shares = size // len(devices), self.capacity // len(devices)
            self._known[name] = self._model.cached(compile_, devices, types, *shares)
        return self._known[name]

    def likely(self, plans: list[Sequence[bool]]) -> Iterator[Executable]:
        """Those that a round will probably use. `plans` has the passes of each kind of kernel."""
        small, large = self._model.sizes.small, self._model.sizes.large
        yield self.get(_compile_admit, large)
        yield from (self.get(_compile_take, size) for size in (large, small))
        for kind, plan in enumerate(plans):
            yield self.get(_compile_begin, large, kind)
            if any(plan):
                yield self.get(_compile_advance, large, kind)
            if plan:
                yield self.get(_compile_advance, small, kind)


class Pool:
    """No method waits for the devices. `slots` always has an entry for each row, with -1 for padding.

    Attributes:
        state: Every slot's `Rows`, and its `Running` for each kind of kernel.
    """

    def __init__(
        self, model: SearchModel, on: Devices, threat: Threat, layout: Layout, kinds: list[Kind]
    ) -> None:
        self._on, self._programs = on, Programs(model, layout, kinds)
        self._threat, self._gap_error = on.replicate(narrowed((threat, model.gap_error)))
        self._image_size = math.prod(layout.image_shape)
        self.state = jax.tree.map(self._zeros, (layout.row, [kind.running for kind in kinds]))

    def admit(self, slots: np.ndarray, task: Task, start: Any) -> None:
        """Puts a large batch of new tries in their slots."""
        rows, running = self.state
        program = self._programs.get(_compile_admit, len(slots))
        self.state = program((), (self._orders(slots), task, start), self._on, donated=rows), running

    def begin(self, kind: int, slots: np.ndarray, halts: np.ndarray, kernel: Kernel, keys: Any) -> None:
        """Starts kernels on a large batch."""
        rows, running = self.state
        program = self._programs.get(_compile_begin, len(slots), kind)
        arguments = self._orders(slots, halts), kernel, keys
        rows, running[kind] = program(self._threat, arguments, self._on, donated=(rows, running[kind]))
        self.state = rows, running

    def take(self, slots: np.ndarray) -> Rows:
        """A copy of some rows, as a batch."""
        program = self._programs.get(_compile_take, len(slots))
        return program((), (self._orders(slots), self.state[0]), self._on)

    def advance(
        self, kind: int, slots: np.ndarray, halts: np.ndarray, rows: Rows, seen: Observation, at: Position
    ) -> jax.Array:
        """Takes the next step of rows that `take` gave, and returns their `Standing`."""
        stored, running = self.state
        program = self._programs.get(_compile_advance, len(slots), kind)
        (record, query, running[kind]), standing = program(
            (self._threat, self._gap_error),
            (self._orders(slots, halts, *at), rows, seen),
            self._on,
            donated=(stored.record, stored.query, running[kind]),
        )
        self.state = Rows(stored.task, record, query), running
        standing.copy_to_host_async()
        return standing

    def withdraw_claims(self, slots: np.ndarray, margins: np.ndarray) -> None:
        """Puts the verdict's margins in these rows' records, so that any better point replaces theirs."""
        rows, running = self.state
        program = self._programs.get(_compile_withdraw, len(slots))
        record = program((), (self._orders(slots), margins), self._on, donated=rows.record)
        self.state = rows._replace(record=record), running

    def _orders(self, slots: np.ndarray, *columns: Any) -> np.ndarray:
        by_device = slots.reshape(len(self._on), -1)
        # Padding repeats a real row, so that the model only ever sees real inputs.
        filled = np.where(by_device >= 0, by_device, by_device.max(axis=1, keepdims=True)).ravel()
        orders = np.zeros((len(slots), len(Order._fields)), np.int32)
        for place, column in enumerate(
            (filled % (self._programs.capacity // len(self._on)), slots >= 0, *columns)
        ):
            orders[:, place] = column
        return orders

    def _zeros(self, row: jax.ShapeDtypeStruct) -> jax.Array:
        if self._on.platform.on_host or math.prod(row.shape) < self._image_size:
            return self._on.scatter(np.zeros((self._programs.capacity, *row.shape), row.dtype))
        return self._on.zeros((self._programs.capacity, *row.shape), row.dtype)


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


# Each program below is for one device, whose batch has `size` rows and whose pool has `capacity` slots.
_ORDER = jax.ShapeDtypeStruct((len(Order._fields),), np.int32)


@functools.lru_cache(maxsize=256)
def _compile_admit(devices: Devices, layout: Layout, size: int, capacity: int) -> Executable:
    def admit(_: Any, arguments: Any, pool: Rows) -> Rows:
        orders, task, start = arguments
        return _written(pool, orders, batch.first_rows(task, start))

    row = layout.row
    arguments = _stacked((_ORDER, row.task, row.task.clean), size)
    return Executable(devices, admit, (), arguments, "kernel", donated=_stacked(row, capacity))


@functools.lru_cache(maxsize=256)
def _compile_take(devices: Devices, layout: Layout, size: int, capacity: int) -> Executable:
    def take(_: Any, arguments: Any) -> Rows:
        orders, pool = arguments
        return _gathered(pool, orders)

    return Executable(devices, take, (), (_stacked(_ORDER, size), _stacked(layout.row, capacity)), "kernel")


@functools.lru_cache(maxsize=1024)
def _compile_begin(devices: Devices, kind: Kind, size: int, capacity: int) -> Executable:
    def begin(threat: Threat, arguments: Any, pool: tuple[Rows, Running]) -> tuple[Rows, Running]:
        (orders, kernel, keys), (stored, stored_running) = arguments, pool
        rows, running = batch.begin(threat, _gathered(stored, orders), kernel, keys, Axes())
        claims = rows.record.clearly_misclassified
        query, running = _written((stored.query, stored_running), orders, (rows.query, running), claims)
        return stored._replace(query=query), running

    kernel, threat = kind.types
    arguments, pool = (_ORDER, kernel, KEY_TYPE), (kind.layout.row, kind.running)
    return Executable(
        devices, begin, threat, _stacked(arguments, size), "kernel", donated=_stacked(pool, capacity)
    )


@functools.lru_cache(maxsize=1024)
def _compile_advance(devices: Devices, kind: Kind, size: int, capacity: int) -> Executable:
    def advance(shared: Any, arguments: Any, pool: Any) -> tuple[Any, jax.Array]:
        (threat, gap_error), (orders, before, seen), (*stored, running) = shared, arguments, pool
        position = Position(*Order(*orders.T)[-len(Position._fields) :])
        rows, after = batch.advance(
            threat, gap_error, before, _gathered(running, orders), seen, position, Axes()
        )
        record, claims = rows.record, before.record.clearly_misclassified
        *stored, state = _written((*stored, running.state), orders, (*rows[1:], after.state), claims)
        standing = Standing(record.clearly_misclassified, record.misclassified, record.margin)
        return (*stored, running._replace(state=state)), jnp.stack(standing, axis=1, dtype=jnp.float32)

    row, shared = kind.layout.row, (kind.types[1], NUMBER)
    arguments = _ORDER, row, kind.layout.observation
    pool = _stacked((row.record, row.query, kind.running), capacity)
    return Executable(devices, advance, shared, _stacked(arguments, size), "kernel", donated=pool)


@functools.lru_cache(maxsize=256)
def _compile_withdraw(devices: Devices, layout: Layout, size: int, capacity: int) -> Executable:
    def withdraw(_: Any, arguments: Any, record: Record) -> Record:
        orders, margins = arguments
        changes = {"margin": margins, "misclassified": 0, "clearly_misclassified": False}
        return record._replace(**_written({name: getattr(record, name) for name in changes}, orders, changes))

    arguments = _stacked((_ORDER, NUMBER), size)
    return Executable(
        devices, withdraw, (), arguments, "kernel", donated=_stacked(layout.row.record, capacity)
    )


def _stacked(row: Any, count: int) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct((count, *array.shape), array.dtype), row)
