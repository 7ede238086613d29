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
from a3jax.engine import batches, passes
from a3jax.engine.batches import BatchSizes
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.devices import Devices
from a3jax.engine.executable import Executable, Types, small_program
from a3jax.engine.model import ModuleUse, TracedModel, seed_of
from a3jax.kernels import Query
from a3jax.kernels.observation import Observation, margin_query
from a3jax.transforms.speed import frozen
from a3jax.transforms.speed.precision import Precision
from a3jax.transforms.tracing import Program
from a3jax.transforms.user_functions import TracedFunction

# The rest of the memory is for the pools, and for what XLA's libraries take besides.
_MEMORY_SHARE = 0.6


@dataclasses.dataclass(frozen=True, eq=False)
class SearchModel:
    """A traced model with the search's settings. `replace` gives a variant that shares the compiled code.

    Attributes:
        probabilities: Whether the model returns probabilities. The search then uses the logits behind them.
        always_smooth: Whether every gradient can be smoothed. A width of 0 gives the true gradient, so an
            attack that smooths then needs no second program.
        draws: The keys behind each pass of a randomised model.
        gap_error: How far the search's gaps between logits have been seen to lie from the verdict's.
        rule: The kind of goal that all the images share.
        own_losses: The user's loss functions that the queries may ask for.
        guide: The user's surrogate model. It gives the gradients, while `traced` still gives the logits.
    """

    traced: TracedModel
    sizes: BatchSizes
    probabilities: bool = False
    always_smooth: bool = False
    draws: int = 1
    precision: Precision = Precision.FLOAT32
    gap_error: float = 0.0
    rule: Rule = ANY_WRONG_CLASS
    own_losses: tuple[TracedFunction, ...] = ()
    guide: TracedModel | None = None
    guide_probabilities: bool = False
    # These are shared by the variants of one evaluation's model.
    _lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    _used: set[Executable] = dataclasses.field(default_factory=set)
    _bound: dict[Any, tuple[Executable, list[jax.Array]]] = dataclasses.field(default_factory=dict)
    _prepared: dict[Any, jax.Array] = dataclasses.field(default_factory=dict)

    replace = dataclasses.replace

    def __post_init__(self) -> None:
        # The user's code runs now, on the caller's thread and with the caller's settings.
        if not self.runs_in_module:
            self._programs(self.sizes.small, gradient=True)
            self._programs(self.sizes.large, gradient=True)

    @property
    def leader(self) -> TracedModel:
        """The model that gives the gradients: the user's surrogate model if there is one."""
        return self.guide or self.traced

    @property
    def runs_in_module(self) -> bool:
        """Whether the host calls the PyTorch module for each pass. With a `guide`, a JAX callback does."""
        return self.traced.module_use is ModuleUse.EVERYTHING and not self.guide

    @property
    def has_callbacks(self) -> bool:
        return bool(self.traced.program.callbacks or self.leader.program.callbacks)

    @property
    def notes(self) -> list[str]:
        return sorted({note for executable in self._used for note in executable.notes})

    @property
    def has_verdicts_margins(self) -> bool:
        """Whether the search's margins are in the verdict's units, which cutting a head off can change."""
        return self.traced.cut_keeps_margins(self.probabilities)

    @property
    def largest_margin(self) -> float:
        """The size beyond which a verdict's margin means nothing, as when a probability has underflowed."""
        return -0.9 * math.log(TINY) if self.probabilities else HUGE / 2

    def for_round(self, own_losses: tuple[TracedFunction, ...], precise: bool) -> "SearchModel":
        if precise and self.precision is Precision.BFLOAT16:  # TF32 has three more bits
            return self.replace(own_losses=own_losses, precision=Precision.TF32, gap_error=self.gap_error / 8)
        return self.replace(own_losses=own_losses)

    def within_free_memory(self) -> "SearchModel":
        """A variant whose large batch fits in memory, going by what the small batch takes."""
        devices, sizes = self.traced.devices, self.sizes
        if sizes.large == sizes.small:
            return self
        if self.runs_in_module and (original := self.traced.original):
            fitting = original.rows_that_fit(devices.free_bytes() * len(devices))
        else:
            small_bytes = self.executable(sizes.small, self.leader.gradient_error is None).working_bytes()
            fitting = sizes.small * devices.free_bytes() / devices.threads / max(small_bytes, 1)
        return self.replace(sizes=sizes.at_most(_MEMORY_SHARE * fitting))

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
        takes_modules_logits = self.traced.module_use is ModuleUse.LOGITS
        if self.runs_in_module or (takes_modules_logits and not gradient):
            return self._observe_module(query, goal, key, gradient, on)
        name = len(goal), gradient, smooth, self.precision, self.own_losses, on
        if name not in self._bound:
            self._bound[name] = self._bind(len(goal), gradient, smooth, on)
        executable, weights = self._bound[name]
        if self.has_callbacks:  # on a CPU, a callback can deadlock if its inputs aren't ready
            jax.block_until_ready(query)
        seen = executable((weights, key), query, goal, on=on)
        if takes_modules_logits:
            own = self._observe_module(query, goal, key, False, on)
            return own._replace(gradient=seen.gradient, health=seen.health)
        return seen

    def observe_margins(self, points: np.ndarray, goal: Goal, gradient: bool, meter: Meter) -> Any:
        """Observes the margin at any number of points, and brings the result to the host."""
        each = Passes(1, int(gradient)).times(self.draws)

        def observe(points: np.ndarray, goal: Goal) -> Observation:
            meter.charge(each.times(len(points)), needed=Passes())
            query = margin_query(points, self.traced.classes)
            return self.observe(query, goal, self.traced.key(meter), gradient)

        seen = batches.in_batches(observe, self.sizes.cover(len(points)), points, goal)
        meter.credit(each.times(len(points)))
        return seen

    def start_compiling(self, size: int, gradient: bool, smooth: bool = False) -> None:
        if not self.runs_in_module:
            self.executable(size, gradient, smooth).start_compiling()

    def executable(self, size: int, gradient: bool, smooth: bool = False) -> passes.CompiledPass:
        program, *guides = self._programs(size, gradient)[0]
        search_pass = passes.SearchPass(
            program=program,
            devices=self.traced.devices,
            gradient=gradient,
            smooth=gradient and (smooth or self.always_smooth) and bool(self.leader.surrogates),
            precision=self.precision.for_pass(gradient),
            draws=self.draws,
            takes_log=self.probabilities and self.traced.cut is None,
            rule=self.rule,
            own_losses=self.own_losses,
            guide=next(iter(guides), None),
            guide_takes_log=self.guide_probabilities and self.leader.cut is None,
        )
        return self.using(passes.compile_pass, search_pass)

    def using(self, compile_: Callable[..., Any], *key: Any) -> Any:
        """Gets an executable from the cached function `compile_`, under a lock, and keeps it for `notes`."""
        with self._lock:
            executable = compile_(*key)
            self._used.add(executable)
        return executable

    def _programs(self, size: int, gradient: bool) -> tuple[list[Program], list[jax.Array]]:
        """The model's program and, for a gradient, any guide's; and the weights of both in one list."""
        models = [self.traced, self.guide] if self.guide and gradient else [self.traced]
        sized = [model.at_size(size // len(self.traced.devices)) for model in models]
        return [program for program, _ in sized], [weight for _, weights in sized for weight in weights]

    def _bind(self, size: int, gradient: bool, smooth: bool, on: Devices | None) -> tuple[Executable, Any]:
        """A pass's executable, and the arrays made from the weights that it takes. All passes share those."""
        executable, weights = self.executable(size, gradient, smooth), self._programs(size, gradient)[1]
        names, prepared = [frozen.identity(recipe, weights) for recipe in executable.recipes], self._prepared
        with self._lock:
            prepared |= {id(weight): weight for weight in weights}
            if missing := {n: r for n, r in zip(names, executable.recipes, strict=True) if n not in prepared}:
                prepare = self._small_program(passes.prepared, (tuple(missing.values()),), "weights", weights)
                prepared |= zip(missing, prepare(weights), strict=True)
        arrays = [prepared[name] for name in names]
        return executable, arrays if on in (None, self.traced.devices) else on.replicate(arrays)

    def _observe_module(
        self, query: Query, goal: Goal, key: Any, gradient: bool, on: Devices | None
    ) -> Observation:
        """Observes a batch with the PyTorch module's own logits and gradient, called from the host."""
        original = self.traced.original
        assert original is not None
        precision = self.precision.for_pass(gradient)
        name = precision.value if precision in original.precisions else "float32"
        settings = self.probabilities and not original.searches_logits, self.own_losses

        def run(function: Any, *rows: Any) -> Any:
            return self._small_program(function, settings, "kernel", (), *rows)((), *rows, on=on)

        def slopes_of(outputs: Any) -> Any:
            return run(passes.slopes_of_loss, query._replace(point=outputs), goal)

        draws = []
        for draw in range(self.draws):
            seed = seed_of(key, draw)
            passed = original.search_pass(query.point, seed, name, slopes_of if gradient else None)
            draws.append(run(passes.observation_of, query, goal, *passed))
        return draws[0] if self.draws == 1 else passes.mean_of(draws)

    def _small_program(self, function: Any, settings: Any, role: str, *arguments: Any) -> Executable:
        return self.using(small_program, function, settings, self.traced.devices, role, Types.of(arguments))
