"""Which kernel each try of a round is at, step by step.

A try's steps are known beforehand. So the host can launch step after step without looking at any result.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from a3jax.core import keys, losses
from a3jax.engine import batches
from a3jax.engine.devices import narrowed
from a3jax.engine.executable import Types
from a3jax.engine.ledger import Problem
from a3jax.engine.rounds import Round
from a3jax.kernels import Kernel


class Timetable:
    """A round's steps. The tables have a row for each group of tries, and a column for each step.

    Attributes:
        kinds: The `Types` of the round's kernels, without repeats. A kernel's kind is its place in this list.
        kind_at: The table of the kind of kernel that takes each step.
        kernel_step: The table of each step's number within its kernel.
        wants_gradient: The table of whether each step's pass takes a gradient.
        lengths: How many steps each of the round's tries takes.
        own_losses: The user's loss functions, which the kernels refer to by number.
    """

    def __init__(self, round_: Round, problem: Problem, seed: int) -> None:
        self.round = round_
        self._stream = functools.cache(functools.partial(keys.stream, seed, round_.attack, round_.restart))
        groups, functions = losses.numbered([each.kernels if len(each.ids) else () for each in round_.tries])
        self.own_losses = tuple(map(problem.traced_loss, functions))
        plans = [[kernel.passes(problem.classes) for kernel in kernels] for kernels in groups]
        self.lengths = np.array([sum(map(len, plan)) for plan in plans])[round_.groups]
        # The extra column is for tries that have ended.
        self.kind_at, self.kernel_step = np.full((2, len(groups), self.lengths.max() + 1), -1, np.int32)
        self.wants_gradient = np.zeros(self.kind_at.shape, bool)
        # For each group's kernels in turn: the first step, the kind, and the row in that kind's `_settings`.
        self._phases = np.full((len(groups), max(map(len, groups)), 3), -1)

        settings: dict[Types, list[Kernel]] = {}
        for group, (kernels, plan) in enumerate(zip(groups, plans, strict=True)):
            step = 0
            for phase, (kernel, passes) in enumerate(zip(map(narrowed, kernels), plan, strict=True)):
                types, steps = Types.of(kernel), slice(step, step + len(passes))
                alike = settings.setdefault(types, [])
                kind = list(settings).index(types)
                self._phases[group, phase] = step, kind, len(alike)
                self.kind_at[group, steps] = kind
                self.kernel_step[group, steps] = range(len(passes))
                self.wants_gradient[group, steps] = passes
                alike.append(kernel)
                step += len(passes)
        self.kinds = list(settings)
        self._settings = [jax.tree.map(lambda *fields: np.stack(fields), *each) for each in settings.values()]

    def starting(self, numbers: np.ndarray, steps: np.ndarray) -> Iterator[tuple[int, np.ndarray, Any, Any]]:
        """Finds the kernels that start as the tries `numbers` come to `steps`. A step of -1 is padding.

        Yields:
            A kind, a mask of the tries that start it, and a kernel and key data for every try.
        """
        round_, repeats = self.round, self.round.repeats[numbers]
        phases = self._phases[round_.groups[numbers]].transpose(1, 2, 0)
        for phase, (first_steps, kinds, places) in enumerate(phases):
            due, streams = (first_steps == steps) & (steps >= 0), np.zeros((len(numbers), 2), np.uint32)
            for repeat in set(repeats[due].tolist()):
                streams[repeats == repeat] = self._stream(phase, repeat) if repeat else self._stream(phase)
            for kind in sorted(set(kinds[due].tolist())):
                mask = due & (kinds == kind)
                kernel = batches.take(self._settings[kind], np.where(mask, places, 0))
                yield kind, mask, kernel, keys.for_images(streams, round_.ids[numbers])
