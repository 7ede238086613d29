"""Drives the search's step with JAX's own loops, in which all of a batch's tries move in step."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.attacks import adi
from a3jax.attacks.fixed import Restarting, Tally
from a3jax.attacks.osd import Keep
from a3jax.core import keys, losses
from a3jax.core.goal import Goal
from a3jax.core.threat import Threat
from a3jax.engine.ledger import Problem
from a3jax.kernels import batch
from a3jax.kernels.base import Kernel, Query, Task, select
from a3jax.kernels.batch import Axes, Rows
from a3jax.kernels.observation import Observation, margin_query
from a3jax.kernels.plans import Choice, Plan
from a3jax.kernels.runner import Position

T = TypeVar("T")
# From a batch's query and goal, a key, and whether to take the gradient and to smooth it.
Observe = Callable[[Query, Goal, jax.Array, bool, bool], Observation]

# Later restarts take the unbroken images in groups of at least this many, and in at most so many groups.
_GROUP, _MOST_GROUPS = 100, 16
_NEVER = np.iinfo(np.int32).max


class Given(NamedTuple):
    """What is given for each image."""

    task: Task
    threat: Threat  # with each image's own eps and bounds, where they differ


class Found(NamedTuple):
    """For each image: its worst point so far, and what the latest restart made of it."""

    point: jax.Array
    margin: jax.Array
    broken: jax.Array
    searched: jax.Array
    logits: jax.Array  # at the latest try's best point
    gradients: jax.Array  # that tries took before they broke it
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
    rows: Rows
    broken_at: jax.Array  # the first pass that broke the image


class PureSearch:
    """Some images under attack.

    Args:
        threat_axes: For `vmap`: which parts of `given.threat` have a row for each image.
        functions: The user's loss functions, in the order in which `observe` numbers them.
        takes_groups: Whether the model can be run on a group of so many of the images.
        logits: The clean images' logits. Only their shape is used, and how they vary under `shard_map`.
    """

    def __init__(
        self,
        observe: Observe,
        given: Given,
        threat_axes: Any,
        key: jax.Array,
        functions: Sequence[losses.LossFunction],
        takes_groups: Callable[[int], bool],
        logits: jax.Array,
    ) -> None:
        self.given, self.threat, (self.size, self.classes) = given, given.threat, logits.shape
        self._observe, self._axes, self._functions = observe, Axes(threat_axes, None), list(functions)
        # Keys that differ in one bit, as jax.random.key(0) and key(1) do, must not meet in a kernel's draws.
        self._key = key[-2:] * np.uint32(0x9E3779B1)
        self._group = max(_GROUP, math.ceil(self.size / _MOST_GROUPS))
        self._takes_groups = takes_groups
        inputs = jax.tree.leaves((given, key, logits))
        self._varies = functools.reduce(jnp.logical_or, (jnp.zeros_like(x, bool, ()) for x in inputs))
        self._clean: Found | None = None

    def clean_pass(self) -> Found:
        """What is known before any attack. From then on, the clean logits rank the wrong classes."""
        clean, none = self.given.task.clean, jnp.zeros(self.size, bool)
        seen = self._observe(margin_query(clean, self.classes), self.given.task.goal, self._key, False, False)
        self.given = self._ranked_by(seen.logits)
        counts, directions = jnp.zeros(self.size, jnp.int32), jnp.zeros((self.size, 2), jnp.float32)
        self._clean = Found(
            clean, seen.margin, seen.misclassified > 0, none, seen.logits, counts, none, directions
        )
        return self._clean

    def for_each_image(self, function: Callable[..., T], *arrays: Any) -> T:
        """`function(threat, *rows)`, with each image's own threat."""
        return jax.vmap(function, (self._axes.threat, *[0] * len(arrays)))(self.threat, *arrays)

    def attack(self, attack: Restarting, problem: Problem, before: Found) -> Found:
        """What `Restarting.rounds` does in an evaluation."""
        found, given, count = before, self.given, attack.restart_count(problem)
        if glance := attack.glance(problem):
            plans = [Choice.of(glance).plan(self.classes)]
            found = self._restart(found, given, plans, streams(attack.name, range(-1, 0), 1)[0], Keep())
            given = self._ranked_by(found.logits)

        def restart(carried: tuple[Any, Found]) -> tuple[Any, Found]:
            state, found = carried
            choices, keep = attack.restart_in(problem, state, found.tally_since(before))
            own_streams = streams(attack.name, range(count), len(choices))[state.restart]
            plans = [choice.plan(self.classes) for choice in choices]
            found = self._restart(found, given, plans, own_streams, keep)
            return attack.following(problem, state, found.tally_since(before)), found

        first = attack.first(problem, found.tally_since(before)), found
        if count <= 1:
            return restart(first)[1] if count else found
        first = self._varying(first)
        return jax.lax.while_loop(
            lambda carried: attack.goes_on(problem, carried[0]),
            lambda carried: self._varying(restart(carried), like=carried),
            first,
        )[1]

    def run(
        self, given: Given, ids: jax.Array, plans: Sequence[Plan | None], streams: Any, start: Any = None
    ) -> Tried:
        """Runs the kernels in turn on every row, from the clean images or from `start`."""
        tried = Tried(batch.first_rows(given.task, start), jnp.full(len(ids), _NEVER, jnp.int32))
        phase, passes = 0, 0
        for plan in filter(None, plans):
            key = jnp.asarray(streams)[phase] ^ self._key
            after = self._run_kernel(given, ids, plan, key, passes, tried)
            tried = after if plan.present is True else select(plan.present, after, tried)
            phase, passes = phase + plan.present, passes + plan.length
        return tried

    def _ranked_by(self, logits: jax.Array) -> Given:
        task = self.given.task
        return self.given._replace(task=task._replace(rivals=task.goal.rivals(logits)))

    def _varying(self, state: T, like: T | None = None) -> T:
        """A loop's state must keep its types, and vary among `shard_map`'s devices from the start."""
        state = jax.tree.map(lambda x: jnp.where(self._varies, x, x), state)
        return jax.tree.map(lambda x, old: x.astype(old.dtype), state, state if like is None else like)

    def _repeat(self, first: Any, end: Any, body: Callable[[Any, T], T], state: T) -> T:
        if isinstance(first, int) and isinstance(end, int) and end - first <= 1:
            return body(jnp.int32(first), state) if end > first else state

        def turn(index: Any, state: T) -> T:
            return self._varying(body(jnp.asarray(index, jnp.int32), state), like=state)

        return jax.lax.fori_loop(first, end, turn, self._varying(state))

    def _restart(
        self, found: Found, given: Given, plans: Sequence[Plan | None], streams: Any, keep: Keep
    ) -> Found:
        """One try on each image that is unbroken or has not been searched yet, if `keep` keeps it."""
        ids = jnp.arange(self.size)
        if found is self._clean:
            return self._enter(found, plans, self.run(given, ids, plans, streams))
        open_ = ~found.broken | ~found.searched
        order, count = jnp.argsort(jnp.where(open_, -found.margin, jnp.inf)), keep.out_of(open_.sum())
        regroups = self.size >= 2 * self._group and self._takes_groups(self._group)
        size = self._group if regroups else self.size

        def run_group(group: jax.Array, found: Found) -> Found:
            if not regroups:
                after = self._enter(found, plans, self.run(given, ids, plans, streams))
                return jax.vmap(select)(jnp.argsort(order) < count, after, found)
            places = group * size + jnp.arange(size)
            chosen = order[places]
            before = jax.tree.map(lambda array: array[chosen], found)
            after = self._enter(before, plans, self.run(self._take(given, chosen), chosen, plans, streams))
            chosen = jnp.where(places < count, chosen, self.size)
            return jax.tree.map(lambda old, new: old.at[chosen].set(new, mode="drop"), found, after)

        found = found._replace(fell_with_direction=jnp.zeros_like(found.fell_with_direction))
        return self._repeat(0, (count + size - 1) // size, run_group, found)

    def _run_kernel(
        self, given: Given, ids: jax.Array, plan: Plan, key: jax.Array, passes: Any, before: Tried
    ) -> Tried:
        kernel: Kernel = losses.numbered(plan.kernel, self._functions)[0]
        rows, running = batch.begin(given.threat, before.rows, kernel, keys.for_images(key, ids), self._axes)

        def look(query: Query, index: jax.Array, gradient: bool) -> Observation:
            if type(kernel).__module__.startswith("a3jax."):  # one loss for all rows, which is far cheaper
                query = query._replace(objective=query.objective._replace(loss=query.objective.loss[0]))
            model_key = ~jax.random.key_data(keys.fold(key, image=ids[0], step=index))
            seen = self._observe(query, given.task.goal, model_key, gradient, kernel.smooths)
            return seen if gradient else seen._replace(gradient=jnp.zeros_like(query.point))

        # The task and the kernel's settings stay out of the loop's state, since they never change.
        def step(gradient: Any, index: jax.Array, carried: Any) -> Any:
            record, query, state, broken_at = carried
            if gradient is None:
                gradient = plan.wants_gradient[index]
                seen = jax.lax.cond(
                    gradient, lambda: look(query, index, True), lambda: look(query, index, False)
                )
            else:
                seen = look(query, index, gradient)
            position = Position(passes + index, index, jnp.asarray(gradient))
            arguments = Rows(given.task, record, query), running._replace(state=state), seen, position
            (_, record, query), (_, state) = batch.advance(
                given.threat, jnp.float32(0), *arguments, self._axes
            )
            broken_at = jnp.minimum(broken_at, jnp.where(record.misclassified > 0, passes + index, _NEVER))
            return record, query, state, broken_at

        carried = jax.tree.map(jnp.asarray, (rows.record, rows.query, running.state, before.broken_at))
        if plan.has_leading:
            carried = self._repeat(0, plan.leading, functools.partial(step, True), carried)
        if plan.has_trailing:
            gradient = False if plan.wants_gradient is None else None
            carried = self._repeat(plan.leading, plan.length, functools.partial(step, gradient), carried)
        record, query, _, broken_at = carried
        return Tried(Rows(given.task, record, query), broken_at)

    def _take(self, given: Given, chosen: jax.Array) -> Given:
        def take(axis: int | None, array: Any) -> Any:
            return array if axis is None else array[chosen]

        threat = jax.tree.map(take, self._axes.threat, given.threat, is_leaf=lambda axis: axis is None)
        return Given(jax.tree.map(functools.partial(take, 0), given.task), threat)

    def _enter(self, found: Found, plans: Sequence[Plan | None], tried: Tried) -> Found:
        record, present = tried.rows.record, list(filter(None, plans))
        broken = record.misclassified > 0
        better = (broken > found.broken) | ((broken == found.broken) & (record.margin > found.margin))
        fell, odi_steps = broken & ~found.broken, sum(p.length for p in present if p.kernel.diversifies)
        classes = jnp.stack([tried.rows.task.label, record.logits.argmax(axis=1)], axis=1)
        gradients = jnp.minimum(tried.broken_at, sum(plan.leading for plan in present))
        return Found(
            *jax.vmap(select)(better, (record.point, record.margin, broken), found[:3]),
            searched=found.searched | (sum(plan.length for plan in present) > 1),
            logits=record.logits,
            gradients=found.gradients + jnp.where(found.broken, 0, gradients),
            fell_to_odi_steps=found.fell_to_odi_steps
            | (fell & (odi_steps > 0) & (tried.broken_at <= odi_steps)),
            fell_with_direction=fell[:, None] * jnp.take_along_axis(record.direction, classes, axis=1),
        )


def streams(attack: str, restarts: range, kernels: int) -> jax.Array:
    """The key data of each restart's kernels. With `jax.random.key(0)` they are `evaluate`'s at seed 0."""
    return jnp.asarray(np.array([[keys.stream(0, attack, r, k) for k in range(kernels)] for r in restarts]))
