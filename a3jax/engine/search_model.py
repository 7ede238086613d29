"""The model as the search runs it: rewritten for speed, and perhaps smoothed or in a lower precision.

All kernels share its two passes, the gradient and the forward pass, each at up to two batch sizes.
"""

import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from a3jax.core.goal import ANY_WRONG_CLASS, HUGE, Goal, Rule
from a3jax.core.solvers import TINY
from a3jax.engine import batches, module_pass
from a3jax.engine.batches import BatchSizes
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.devices import Devices
from a3jax.engine.executable import Executable, types_of
from a3jax.engine.model import ModuleUse, TracedModel
from a3jax.engine.passes import SearchPass, compile_pass, compile_recipes
from a3jax.kernels import Query
from a3jax.kernels.observation import Observation, margin_query
from a3jax.transforms import frozen
from a3jax.transforms.precision import Precision
from a3jax.transforms.tracing import Program, TracedLoss

# The rest of the memory is for the cohorts, and for what XLA's libraries take besides.
_MEMORY_SHARE = 0.6


@dataclasses.dataclass
class _Cache:
    """What the variants of one evaluation's search model share."""

    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    bound: dict[Any, tuple[Executable, list[jax.Array]]] = dataclasses.field(default_factory=dict)
    prepared: dict[Any, jax.Array] = dataclasses.field(default_factory=dict)
    executables: set[Executable] = dataclasses.field(default_factory=set)
    notes: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True, eq=False)
class SearchModel:
    """The settings are fixed. For others, use `dataclasses.replace`, which keeps what has been compiled.

    Attributes:
        probabilities: Whether the model returns them. The search then uses the logits behind them.
        always_smooth: Whether every gradient can be smoothed. A width of 0 gives the true gradient, so an
            attack that smooths then needs no second program.
        draws: The keys behind each pass of a randomised model.
        gap_error: How far the search's gaps between logits have been seen to lie from the verdict's.
        rule: That of the goals which it is given.
        own_losses: The user's loss functions that the queries may ask for.
        guide: The user's surrogate model. It gives the gradients, and `traced` the logits.
    """

    traced: TracedModel
    sizes: BatchSizes
    probabilities: bool = False
    always_smooth: bool = False
    draws: int = 1
    precision: Precision = Precision.FLOAT32
    gap_error: float = 0.0
    rule: Rule = ANY_WRONG_CLASS
    own_losses: tuple[TracedLoss, ...] = ()
    guide: TracedModel | None = None
    guide_probabilities: bool = False
    cache: _Cache = dataclasses.field(default_factory=_Cache, repr=False)

    def __post_init__(self) -> None:
        # The user's code runs now, on the caller's thread and with the caller's settings.
        for size in () if self.runs_in_module else (self.sizes.small, self.sizes.large):
            self._programs(size, True)

    @property
    def leader(self) -> TracedModel:
        """The model that is differentiated."""
        return self.guide or self.traced

    @property
    def runs_in_module(self) -> bool:
        """Whether PyTorch makes its passes, from the host's loop. Beside a guide, JAX calls PyTorch back."""
        return self.traced.module_use is ModuleUse.EVERYTHING and not self.guide

    @property
    def notes(self) -> list[str]:
        return sorted(self.cache.notes.union(*(executable.notes for executable in self.cache.executables)))

    @property
    def has_verdicts_margins(self) -> bool:
        """Whether its margins can be compared with the verdict's. Those behind a head are in other units."""
        return self.traced.cut is None or (self.probabilities and self.traced.cut <= 0)

    @property
    def largest_margin(self) -> float:
        """Beyond this the verdict's margins don't tell, as when a probability has underflowed."""
        return -0.9 * math.log(TINY) if self.probabilities else HUGE / 2

    def observe(
        self,
        query: Query,
        goal: Goal,
        key: Any,
        gradient: bool,
        smooth: bool = False,
        on: Devices | None = None,
    ) -> Observation:
        """Launches one pass over a batch of either size, and doesn't wait for it."""
        corrects = self.traced.module_use is ModuleUse.LOGITS
        if self.runs_in_module or (corrects and not gradient):
            return module_pass.observation(self, query, goal, key, gradient, on)
        name = len(goal), gradient, smooth, self.precision, self.own_losses, on
        if name not in self.cache.bound:
            self.cache.bound[name] = self._bind(len(goal), gradient, smooth, on)
        executable, weights = self.cache.bound[name]
        # On a CPU, a callback that is launched before its inputs are ready can deadlock.
        if self.traced.program.callbacks or self.leader.program.callbacks:
            jax.block_until_ready(query)
        seen = executable((weights, key), (query, goal), on)
        return module_pass.with_own_logits(self, seen, query, goal, key, on) if corrects else seen

    def observe_margins(self, points: np.ndarray, goal: Goal, gradient: bool, meter: Meter) -> Any:
        """The observation of any number of points, on the host."""
        rows, sizes = (margin_query(points, self.traced.classes), goal), self.sizes.cover(len(goal))
        each, left, seen = Passes(1, int(gradient)).times(self.draws), len(goal), []
        for size, batch in zip(sizes, batches.split(rows, sizes), strict=True):
            meter.charge(each.times(size), needed=each.times(min(size, left)))
            seen.append(self.observe(*batch, self.traced.key(meter), gradient))
            left -= size
        return batches.take(batches.join(seen), np.arange(len(goal)))

    def executable(self, size: int, gradient: bool, smooth: bool = False) -> Executable:
        if self.runs_in_module:
            return module_pass.executable(self, size, gradient)
        return self._compile(size, gradient, smooth)[0]

    def cached(self, compile_: Callable[..., Any], *key: Any) -> Any:
        """`compile_(*key)`, a cached function that gives an executable, called by one thread at a time."""
        with self.cache.lock:
            executable = compile_(*key)
            self.cache.executables.add(executable)
        return executable

    def within_free_memory(self) -> "SearchModel":
        """With a large batch that fits, going by what the compiled small one takes."""
        devices, sizes = self.traced.devices, self.sizes
        if sizes.large == sizes.small:
            return self
        if self.runs_in_module and (original := self.traced.original):
            fitting = _MEMORY_SHARE * original.rows_that_fit(devices.free_bytes() * len(devices))
            return dataclasses.replace(self, sizes=sizes.at_most(fitting))
        small_bytes = self.executable(sizes.small, self.leader.gradient_error is None).working_bytes()
        fitting = _MEMORY_SHARE * devices.free_bytes() / devices.threads / max(small_bytes, 1)
        return dataclasses.replace(self, sizes=sizes.at_most(fitting * sizes.small))

    def _programs(self, size: int, gradient: bool) -> tuple[list[Program], list[jax.Array]]:
        """The model and, where it is needed, the guide. The weights of both follow."""
        models = [self.traced, self.guide] if self.guide and gradient else [self.traced]
        sized = [model.at_size(size // len(self.traced.devices)) for model in models]
        return [program for program, _ in sized], [weight for _, weights in sized for weight in weights]

    def _compile(
        self, size: int, gradient: bool, smooth: bool
    ) -> tuple[Executable, tuple[frozen.Recipe, ...]]:
        program, *guides = self._programs(size, gradient)[0]
        search_pass = SearchPass(
            program=program,
            devices=self.traced.devices,
            gradient=gradient,
            smooth=gradient and (smooth or self.always_smooth) and bool(self.leader.surrogates),
            precision=self.precision if gradient else self.precision.for_forward_passes,
            draws=self.draws,
            takes_log=self.probabilities and self.traced.cut is None,
            for_cpu=self.traced.devices.are_cpus,
            rule=self.rule,
            own_losses=self.own_losses,
            guide=next(iter(guides), None),
            guide_takes_log=self.guide_probabilities and self.leader.cut is None,
        )
        with self.cache.lock:
            executable, recipes = compile_pass(search_pass)
            self.cache.executables.add(executable)
        return executable, recipes

    def _bind(self, size: int, gradient: bool, smooth: bool, on: Devices | None) -> tuple[Executable, Any]:
        """A pass, and the arrays that it takes in place of the weights."""
        (executable, recipes), weights = (
            self._compile(size, gradient, smooth),
            self._programs(size, gradient)[1],
        )
        names, prepared = [frozen.identity(recipe, weights) for recipe in recipes], self.cache.prepared
        with self.cache.lock:
            prepared |= {id(weight): weight for weight in weights}
            if missing := {n: recipe for n, recipe in zip(names, recipes, strict=True) if n not in prepared}:
                types = tuple(types_of(weights))
                prepare = self.cached(compile_recipes, self.traced.devices, tuple(missing.values()), types)
                prepared |= zip(missing, prepare(weights, ()), strict=True)
        arrays = [prepared[name] for name in names]
        return executable, arrays if on in (None, self.traced.devices) else on.replicate(arrays)
