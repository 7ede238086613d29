"""Which kernel each try of a round is at, step by step.

A try's steps are known beforehand. So the host can launch step after step without looking at any result.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from a3jax.core import keys, losses
from a3jax.engine import pool
from a3jax.engine.devices import narrowed
from a3jax.engine.kinds import Kind, Layout
from a3jax.engine.ledger import Problem
from a3jax.engine.rounds import Round
from a3jax.engine.search_model import SearchModel
from a3jax.kernels import Kernel


class Schedule:
    """A round's steps. The tables have a row for each group of tries, and a column for each step.

    Attributes:
        kinds: The different kinds of kernel. Everything else refers to them by their place here.
        lengths: How many steps each group's tries take.
        own_losses: The user's loss functions, which the kernels refer to by number.
    """

    def __init__(self, round_: Round, problem: Problem, image_shape: tuple[int, ...], seed: int) -> None:
        self.round, self.layout = round_, Layout.of(problem, image_shape)
        self._stream = functools.cache(functools.partial(keys.stream, seed, round_.attack, round_.restart))
        groups, functions = losses.numbered(
            [group.kernels if len(group.ids) else () for group in round_.tries]
        )
        self.own_losses = tuple(problem.traced_loss(f) for f in functions)
        plans = [[kernel.passes(problem.classes) for kernel in kernels] for kernels in groups]
        self.lengths = np.array([sum(map(len, plan)) for plan in plans])
        # The extra column is for tries that have ended.
        self.kind_at, self.kernel_step = np.full((2, len(groups), self.lengths.max() + 1), -1, np.int32)
        self.wants_gradient = np.zeros(self.kind_at.shape, bool)
        # For each phase, which is a place among a try's kernels: its first step and its kind.
        self._first_step, self._kind_of = np.full((2, len(groups), max(map(len, groups))), -1)

        settings: dict[Kind, list[Kernel]] = {}
        self._settings_row = np.zeros_like(self._kind_of)
        for group, (kernels, plan) in enumerate(zip(groups, plans, strict=True)):
            step = 0
            for phase, (kernel, passes) in enumerate(zip(kernels, plan, strict=True)):
                alike = settings.setdefault(kind := Kind.of(kernel, problem, image_shape), [])
                self._first_step[group, phase], self._settings_row[group, phase] = step, len(alike)
                alike.append(narrowed(kernel))
                steps = group, slice(step, step + len(passes))
                self.kind_at[steps] = self._kind_of[group, phase] = list(settings).index(kind)
                self.wants_gradient[steps], self.kernel_step[steps] = passes, range(len(passes))
                step += len(passes)
        self.kinds = list(settings)
        self.starts_kernel = self.kernel_step == 0
        self._settings = [jax.tree.map(lambda *fields: np.stack(fields), *each) for each in settings.values()]

    def starting(self, numbers: np.ndarray, steps: np.ndarray) -> Iterator[tuple[int, np.ndarray, Any, Any]]:
        """The kernels that start before these steps of these tries, in order. A step of -1 is padding.

        Yields:
            A kind, a mask of the tries that start it, and a kernel and key data for every try.
        """
        round_, groups = self.round, self.round.groups[numbers]
        due = (self._first_step[groups] == steps[:, None]) & (steps[:, None] >= 0)
        for phase in np.flatnonzero(due.any(axis=0)).tolist():
            kinds, repeats = self._kind_of[groups, phase], round_.repeats[numbers]
            streams = np.zeros((len(numbers), 2), np.uint32)
            for repeat in np.unique(repeats[due[:, phase]]).tolist():
                streams[repeats == repeat] = self._stream(phase, repeat) if repeat else self._stream(phase)
            for kind in np.unique(kinds[due[:, phase]]).tolist():
                mask = due[:, phase] & (kinds == kind)
                rows = np.where(mask, self._settings_row[groups, phase], 0)
                kernel = jax.tree.map(lambda field, rows=rows: field[rows], self._settings[kind])
                yield kind, mask, kernel, keys.for_images(streams, round_.ids[numbers])


def start_compiling(model: SearchModel, kernels: Sequence[Kernel], problem: Problem) -> None:
    """Starts on the programs that these kernels are sure or likely to need, before any round asks."""
    traced, sizes = model.traced, model.sizes
    kernels, functions = losses.numbered(kernels)
    plans = [(kernel, kernel.passes(traced.classes)) for kernel in kernels]
    # The model's programs go first, as they take the longest.
    for kernel, plan in () if functions else plans:
        if any(plan):
            model.executable(sizes.large, True, kernel.smooths).start_compiling()
        if not all(plan):
            model.executable(sizes.small, False).start_compiling()
    # A CPU has no spare cores, so there the small programs wait until they are needed.
    if not traced.devices.platform.on_host:
        kinds = [Kind.of(kernel, problem, traced.image_shape) for kernel in kernels]
        programs = pool.Programs(model, Layout.of(problem, traced.image_shape), kinds)
        for executable in programs.likely([plan for _, plan in plans]):
            executable.start_compiling()
