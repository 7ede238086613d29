"""The search of `perturb` and `pgd`: the kernels' step inside JAX's loops, for a whole batch at once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.attacks import adi
from a3jax.attacks.osd import Keep
from a3jax.attacks.state_machine import Lookup, StateMachine, Tally
from a3jax.core import keys, losses
from a3jax.core.bounds import Bounds
from a3jax.core.threat import TOLERANCE, Threat
from a3jax.engine.ledger import Problem
from a3jax.kernels import batch
from a3jax.kernels.base import Kernel, Query, Task, select
from a3jax.kernels.observation import Observation, margin_query
from a3jax.pure.model import PureModel

T = TypeVar("T")

# Later restarts take the unbroken images in groups of at least this many, and in at most so many groups.
_GROUP, _MOST_GROUPS = 100, 16
_NEVER = np.iinfo(np.int32).max


class Plan(NamedTuple):
    """A kernel and its passes, as data for a compiled loop. A field is traced if restarts differ in it."""

    kernel: Kernel
    present: Any  # False if this restart leaves the kernel out
    leading: Any  # how many passes at the start need the gradient
    trailing: Any  # how many passes follow those
    wants_gradient: Any = None  # a flag for each pass, or None if no trailing pass needs the gradient

    @property
    def length(self) -> Any:
        return self.leading + self.trailing

    @classmethod
    def of(cls, lookup: Lookup, classes: int) -> "Plan | None":
        """The plan of the kernel that `lookup` picks. Its cases are kernels of one type, or None."""
        if (example := next(filter(None, lookup.cases), None)) is None:
            return None
        plans, passes = [], [list(kernel.passes(classes)) if kernel else [] for kernel in lookup.cases]
        for kernel, own in zip(lookup.cases, passes, strict=True):
            leading = [*own, False].index(False)
            plans.append(cls(kernel or example, bool(kernel), leading, len(own) - leading))
        if all(sum(own) == plan.leading for own, plan in zip(passes, plans, strict=True)):
            return lookup.among(plans)
        most = max(map(len, passes))
        wanted = jnp.asarray([own + [False] * (most - len(own)) for own in passes])[lookup.place]
        return lookup.among(plans)._replace(wants_gradient=wanted)


class Found(NamedTuple):
    """For each image: its worst point so far, and what the latest restart made of it."""

    point: jax.Array
    margin: jax.Array
    broken: jax.Array
    searched: jax.Array  # whether it has had a try of more than one pass
    logits: jax.Array  # at the latest try's best point
    gradients: jax.Array  # how many its tries took until it was broken
    fell_to_odi_steps: jax.Array
    # If the latest restart broke it, ODI's weights on the true and the reached class. Otherwise zeros.
    fell_with_direction: jax.Array

    def tally_since(self, before: "Found") -> Tally:
        return Tally(
            survivors=jnp.sum(~self.broken),
            unbroken_share=jnp.mean(~self.broken),
            broken_by_odi=jnp.sum(self.fell_to_odi_steps & ~before.broken),
            gradients_each=jnp.mean(self.gradients - before.gradients),
            signs=adi.place_of_signs(self.fell_with_direction),
        )


class Tried(NamedTuple):
    record: batch.Record
    query: Query
    broken_at: jax.Array  # the first pass that broke the image


@dataclasses.dataclass(frozen=True)
class PureSearch:
    """The search on one batch, or on a group of its images.

    Attributes:
        threat: The threat, with bounds for each image and perhaps an eps for each.
        ids: The images' places in the whole batch, which pick their random draws.
        can_break: False if the labels are not classes, so that only the loss counts.
        varies: A constant False, which JAX types as varying among `shard_map`'s devices as the inputs do.
        takes_groups: Whether the model can be run on a group of the given size.
    """

    model: PureModel
    task: Task
    threat: Threat
    ids: jax.Array
    key: jax.Array
    can_break: Any
    varies: jax.Array
    takes_groups: Callable[[int], bool]

    def for_each_image(self, function: Callable[..., T], points: jax.Array) -> T:
        """Maps `function(threat, point, clean)` over the images, each with its own threat and mask."""

        def one(threat: Threat, point: jax.Array, task: Task) -> T:
            return function(threat.around(task.clean, task.mask), point, task.clean)

        return jax.vmap(one, (self._axes.threat, 0, 0))(self.threat, points, self.task)

    def rounded_inwards(self, points: jax.Array) -> jax.Array:
        """Moves a point that rounding left outside the ball one float inwards. Pixels near 255 need this."""

        def one(threat: Threat, point: jax.Array, clean: jax.Array) -> jax.Array:
            outside = threat.length(point - clean) > threat.eps + TOLERANCE
            return jnp.where(outside, jnp.nextafter(point, clean), point)

        return self.for_each_image(one, points)

    def worst_points(self, attacks: Sequence[StateMachine], problem: Problem) -> jax.Array:
        """Makes the clean pass, and then runs each attack on the images that are still unbroken."""
        clean, size = self.task.clean, len(self.ids)
        seen = self._observe(margin_query(clean, self.task.classes), self.key, gradient=False, smooth=False)
        none, counts = jnp.zeros(size, bool), jnp.zeros(size, jnp.int32)
        directions = jnp.zeros((size, 2), jnp.float32)
        found = Found(clean, seen.margin, seen.misclassified > 0, none, seen.logits, counts, none, directions)
        search = self._ranked_by(seen.logits)
        for number, attack in enumerate(attacks):
            found = search._attack(attack, problem, found, is_first=number == 0)
        return found.point

    def run(self, plans: Sequence[Plan], streams: jax.Array, start: Any = None) -> Tried:
        """Runs the kernels in turn on every row, from the clean images or from `start`."""
        _, record, query = batch.first_rows(self.task, start)
        tried = Tried(record, query, jnp.full(len(self.ids), _NEVER, jnp.int32))
        phase = passes = 0
        for plan in plans:
            after = self._run_kernel(plan, streams[phase] ^ self.key, passes, tried)
            tried = after if plan.present is True else select(plan.present, after, tried)
            phase, passes = phase + plan.present, passes + plan.length
        return tried

    def plans(self, *lookups: Lookup) -> list[Plan]:
        return [plan for lookup in lookups if (plan := Plan.of(lookup, self.task.classes))]

    def _attack(self, attack: StateMachine, problem: Problem, before: Found, is_first: bool) -> Found:
        """Runs all of one attack's restarts, as `StateMachine.rounds` does in an evaluation."""
        found, search, count = before, self, attack.restart_count(problem)
        if glance := attack.glance(problem):
            plans, own_streams = self.plans(Lookup(lambda: glance)), streams(attack.name, [-1], 1)[0]
            found = self._restart(found, plans, own_streams, None if is_first else Keep())
            search = self._ranked_by(found.logits)

        def restart(carried: tuple[Any, Found]) -> tuple[Any, Found]:
            state, found = carried
            lookups, keep = attack.restart_in(problem, state, found.tally_since(before))
            own_streams = streams(attack.name, range(count), len(lookups))[state.restart]
            is_alone = is_first and found is before
            found = search._restart(found, self.plans(*lookups), own_streams, None if is_alone else keep)
            return attack.following(problem, state, found.tally_since(before)), found

        first = attack.first(found.tally_since(before)), found
        if count <= 1:
            return restart(first)[1] if count else found
        return jax.lax.while_loop(
            lambda carried: attack.goes_on(problem, carried[0]),
            lambda carried: self._varying(restart(carried), like=carried),
            self._varying(first),
        )[1]

    def _restart(self, found: Found, plans: Sequence[Plan], streams: jax.Array, keep: Keep | None) -> Found:
        """One try on every image or, with `keep`, on the most promising unbroken or unsearched ones."""
        if keep is None:
            return self._tried_once(found, plans, streams)
        is_open, whole = ~found.broken | ~found.searched, len(self.ids)
        order, count = jnp.argsort(jnp.where(is_open, -found.margin, jnp.inf)), keep.out_of(is_open.sum())
        size = max(_GROUP, math.ceil(whole / _MOST_GROUPS))
        size = size if whole >= 2 * size and self.takes_groups(size) else whole

        def run_group(group: jax.Array, found: Found) -> Found:
            if size == whole:
                after = self._tried_once(found, plans, streams)
                return jax.vmap(select)(jnp.argsort(order) < count, after, found)
            places = group * size + jnp.arange(size)
            chosen = order[places]
            after = self._subset(chosen)._tried_once(_rows(found, chosen), plans, streams)
            chosen = jnp.where(places < count, chosen, whole)
            return jax.tree.map(lambda old, new: old.at[chosen].set(new, mode="drop"), found, after)

        found = found._replace(fell_with_direction=jnp.zeros_like(found.fell_with_direction))
        return self._repeat(0, (count + size - 1) // size, run_group, found)

    def _tried_once(self, found: Found, plans: Sequence[Plan], streams: jax.Array) -> Found:
        """What is known after one more try on each of these images."""
        record, _, broken_at = self.run(plans, streams)
        broken = record.misclassified > 0
        better = (broken > found.broken) | ((broken == found.broken) & (record.margin > found.margin))
        fell, odi_steps = broken & ~found.broken, sum(p.length for p in plans if p.kernel.diversifies)
        fell_to_odi_steps = fell & (odi_steps > 0) & (broken_at <= odi_steps)
        classes = jnp.stack([self.task.label, record.logits.argmax(axis=1)], axis=1)
        gradients = jnp.minimum(broken_at, sum(plan.leading for plan in plans))
        return Found(
            *jax.vmap(select)(better, (record.point, record.margin, broken), found[:3]),
            searched=found.searched | (sum(plan.length for plan in plans) > 1),
            logits=record.logits,
            gradients=found.gradients + jnp.where(found.broken, 0, gradients),
            fell_to_odi_steps=found.fell_to_odi_steps | fell_to_odi_steps,
            fell_with_direction=fell[:, None] * jnp.take_along_axis(record.direction, classes, axis=1),
        )

    def _run_kernel(self, plan: Plan, key: jax.Array, passes: Any, before: Tried) -> Tried:
        """Runs one kernel on every row. `passes` is how many passes the try has taken before it."""
        kernel: Kernel = losses.numbered(plan.kernel, self.model.functions)[0]
        rows, own_keys = batch.Rows(self.task, before.record, before.query), keys.for_images(key, self.ids)
        rows, running = batch.begin(self.threat, rows, kernel, own_keys, self._axes)

        def look(query: Query, index: jax.Array, gradient: bool) -> Observation:
            if type(kernel).__module__.startswith("a3jax."):  # one loss for all rows, which is far cheaper
                query = query._replace(objective=query.objective._replace(loss=query.objective.loss[0]))
            model_key = ~jax.random.key_data(keys.fold(key, image=self.ids[0], step=index))
            seen = self._observe(query, model_key, gradient, kernel.smooths)
            return seen if gradient else seen._replace(gradient=jnp.zeros_like(query.point))

        # The task and the kernel's settings never change, so they stay out of the loop's state. A `gradient`
        # of None means that the plan says, pass by pass, whether to take one.
        def step(gradient: Any, index: jax.Array, carried: tuple[Tried, Any]) -> tuple[Tried, Any]:
            (record, query, broken_at), state = carried
            if gradient is None:
                gradient, either = plan.wants_gradient[index], functools.partial(look, query, index)
                seen = jax.lax.cond(gradient, lambda: either(True), lambda: either(False))
            else:
                seen = look(query, index, gradient)
            at = batch.Position(passes + index, index, jnp.asarray(gradient))
            current, ongoing = batch.Rows(self.task, record, query), running._replace(state=state)
            moved = batch.advance(self.threat, jnp.float32(0), current, ongoing, seen, at, self._axes)
            (_, record, query), (_, state) = moved
            broken_at = jnp.minimum(broken_at, jnp.where(record.misclassified > 0, at.try_step, _NEVER))
            return Tried(record, query, broken_at), state

        carried = jax.tree.map(jnp.asarray, (before._replace(query=rows.query), running.state))
        carried = self._repeat(0, plan.leading, functools.partial(step, True), carried)
        later_step = functools.partial(step, False if plan.wants_gradient is None else None)
        return self._repeat(plan.leading, plan.trailing, later_step, carried)[0]

    def _observe(self, query: Query, key: jax.Array, gradient: bool, smooth: bool) -> Observation:
        seen = self.model.observe(query, self.task.goal, key, gradient, smooth)
        return seen._replace(misclassified=seen.misclassified * self.can_break)

    @property
    def _axes(self) -> batch.Axes:
        threat = type(self.threat)(0 if self.threat.eps.ndim else None, Bounds(0, 0, None))
        return batch.Axes(threat, kernel=None)

    def _subset(self, chosen: jax.Array) -> Self:
        def take(axis: int | None, array: Any) -> Any:
            return array if axis is None else array[chosen]

        threat = jax.tree.map(take, self._axes.threat, self.threat, is_leaf=lambda axis: axis is None)
        return dataclasses.replace(self, task=_rows(self.task, chosen), threat=threat, ids=chosen)

    def _ranked_by(self, logits: jax.Array) -> Self:
        return dataclasses.replace(self, task=self.task._replace(rivals=self.task.goal.rivals(logits)))

    def _varying(self, state: T, like: T | None = None) -> T:
        """`state` as a loop needs it: varying among `shard_map`'s devices, and with the types of `like`."""
        state = jax.tree.map(lambda x: jnp.where(self.varies, x, x), state)
        return jax.tree.map(lambda x, old: x.astype(old.dtype), state, state if like is None else like)

    def _repeat(self, first: Any, count: Any, body: Callable[[Any, T], T], state: T) -> T:
        """A `fori_loop` of `count` turns from `first`. A known count of 0 or 1 compiles no loop."""
        if isinstance(count, int) and count <= 1:
            return body(jnp.asarray(first, jnp.int32), state) if count else state

        def turn(index: Any, state: T) -> T:
            return self._varying(body(jnp.asarray(index, jnp.int32), state), like=state)

        return jax.lax.fori_loop(first, first + count, turn, self._varying(state))


def streams(attack: str, restarts: Sequence[int], kernels: int) -> jax.Array:
    """The key data of each restart's kernels. With `jax.random.key(0)` they are `evaluate`'s at seed 0."""
    return jnp.asarray(np.array([[keys.stream(0, attack, r, k) for k in range(kernels)] for r in restarts]))


def _rows(tree: T, chosen: jax.Array) -> T:
    return jax.tree.map(lambda array: array[chosen], tree)
