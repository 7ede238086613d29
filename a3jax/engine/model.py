"""A user's model, traced and on the devices, and its verdict: the unmodified model in float32."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import keys, losses
from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError
from a3jax.core.goal import HUGE, Goal
from a3jax.engine import batches
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.devices import Devices
from a3jax.engine.executable import Executable
from a3jax.transforms import heads, jaxprs, surrogates, tracing
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.tracing import KEY_TYPE, Program

VERDICT_DRAWS = 100  # the keys behind each verdict on a randomised model
FIXED_KEY = keys.stream(0, "model")


class Verdict(NamedTuple):
    """What the unmodified model, at full precision, makes of some images."""

    outputs: np.ndarray  # the mean over draws
    predictions: np.ndarray  # the commonest over draws; -1 for NaN
    correct: np.ndarray  # the share of draws in which the goal is not met
    # How far TF32, which users' own code runs by default on a GPU, may move each margin.
    doubt: np.ndarray | float = 0.0

    def logits(self, probabilities: bool) -> np.ndarray:
        """The outputs as finite logits. `probabilities` says whether that is what the model returns."""
        finite = np.nan_to_num(self.outputs, posinf=HUGE, neginf=-HUGE)
        return losses.logits_of(finite, probabilities)

    def margins(self, goal: Goal, probabilities: bool) -> np.ndarray:
        """How far each image meets its goal. It is infinite where a logit is NaN."""
        undefined = np.where(goal.is_met(self.predictions), np.inf, -np.inf)
        return np.where(
            self.predictions < 0, undefined, goal.batch_gaps(self.logits(probabilities)).max(axis=1)
        )


class TracedModel:
    """A classifier, traced for images of one shape.

    Attributes:
        program: The model at the verdict's batch size.
        meter: Counts the passes for which the caller gives no other meter.
        notes: For the report.
    """

    def __init__(self, classifier: Classifier, image_shape: tuple[int, ...], seed: int) -> None:
        self.classifier, self.image_shape, self.seed = classifier, image_shape, seed
        self.verdict_draws = VERDICT_DRAWS if classifier.stochastic else 1
        self.meter, self.notes = Meter(), list(classifier.notes)
        self.devices = Devices.local()
        self.verdict_size = self.devices.platform.verdict_batch
        self._on_device: dict[int, tuple[Any, jax.Array]] = {}
        self._variants: dict[int, tuple[Program, list[jax.Array]]] = {}

        self.program, weights = self._trace_for_verdict()
        self.classes, self.gradient_error = self.program.classes, self.program.gradient_error
        if len(self.devices) > 1:
            self._keep_to_one_device_if_needed()
        _compile_verdict(self.program, self.devices, self.verdict_draws).start_compiling()
        self.weights = self._put(weights)

    def verdict(self, images: np.ndarray, goal: Goal | np.ndarray, meter: Meter | None = None) -> Verdict:
        """Labels stand for the goal of any wrong class."""
        goal = goal if isinstance(goal, Goal) else Goal(goal)
        draws = self.outputs(images, meter)
        votes = np.where(np.isnan(draws).any(-1), -1, draws.argmax(-1))
        commonest = votes[0]
        if len(votes) > 1:
            commonest = np.array([np.bincount(column + 1).argmax() - 1 for column in votes.T])
        with np.errstate(invalid="ignore"):
            correct = (~goal.is_met(votes)).mean(0)
            return Verdict(draws.mean(0), commonest, correct, np.zeros(len(images), np.float32))

    def outputs(
        self, images: np.ndarray, meter: Meter | None = None, *, retrace: bool = False, same_key: bool = False
    ) -> np.ndarray:
        """The model's own outputs, shaped (draws, images, classes)."""
        program, weights = self._trace_for_verdict() if retrace else (self.program, self.weights)
        run, meter = _compile_verdict(program, self.devices, self.verdict_draws), meter or self.meter
        weights = self._put(weights) if retrace else weights
        size, results = self.verdict_size * len(self.devices), []
        for batch in batches.split(images, [size] * math.ceil(len(images) / size)):
            meter.charge(Passes(size * self.verdict_draws))
            results.append(run((weights, FIXED_KEY if same_key else self.key(meter)), batch))
        return batches.join(results)[: len(images)].swapaxes(0, 1)

    def key(self, meter: Meter) -> np.ndarray:
        """The key for the pass that the meter has just been charged."""
        return meter.key(self.seed) if self.classifier.stochastic else FIXED_KEY

    def at_size(self, size: int) -> tuple[Program, list[jax.Array]]:
        """The model as far as its logits, and its weights, for a batch of this size on each device."""
        if size not in self._variants:
            try:
                jaxpr, weights = tracing.trace(self.classifier, (size, *self.image_shape))
            except Exception as error:  # the user's code can raise anything
                raise InputError(
                    f"The model works on a batch of {self.verdict_size} but not on every other size: "
                    f"{tracing.first_line(error)}\n"
                    "Look for a fixed batch size, or a squeeze() that drops a batch axis of length 1."
                ) from error
            jaxpr = jaxpr if self.cut is None else heads.without_head(jaxpr, self.cut)
            program = tracing.variant(self.program, jaxpr, f"{size} {self.cut}")
            self._variants[size] = program, self._put(weights)
        return self._variants[size]

    @functools.cached_property
    def cut(self) -> int | None:
        """Where the search stops short of a head that flattens the margins, such as a softmax."""
        try:
            return heads.find(self.program, self.weights, FIXED_KEY)
        except Exception as error:  # the model can hold any operation
            self.notes.append(
                f"The model's last operations could not be examined ({tracing.first_line(error)})."
            )
            return None

    @functools.cached_property
    def surrogates(self) -> frozenset[str]:
        """The operations that can get a surrogate gradient."""
        program = self.program if self.cut is None else self.at_size(self.verdict_size)[0]
        try:
            return _replaced(program)
        except Exception as error:  # the model can hold any operation
            self.notes.append(f"The model has no surrogate gradient ({tracing.first_line(error)}).")
            return frozenset()

    @functools.cached_property
    def repacking_steps(self) -> float:
        """What it costs to repack a cohort through the host, in steps of that cohort."""
        per_pixel = jaxprs.multiplications(self.program.jaxpr) / self.program.images.size
        return self.devices.platform.repacking_cost / max(per_pixel, 1)

    @property
    def draws_numbers(self) -> bool:
        return any(e.primitive.name.startswith("random_bits") for e in jaxprs.equations(self.program.jaxpr))

    def _trace_for_verdict(self) -> tuple[Program, list[Any]]:
        jaxpr, weights = tracing.trace(self.classifier, (self.verdict_size, *self.image_shape))
        return tracing.make_program(jaxpr), weights

    def _keep_to_one_device_if_needed(self) -> None:
        try:
            _compile_verdict(self.program, self.devices, self.verdict_draws).on(self.devices)
        except (ValueError, TypeError, NotImplementedError) as error:
            self.notes.append(
                f"The evaluation used one of {len(self.devices)} devices, because the model can't be copied "
                f"to each. It may place arrays by itself. ({tracing.first_line(error)})"
            )
            self.devices = self.devices.only(self.devices.members[0])

    def _put(self, weights: list[Any]) -> list[jax.Array]:
        """The weights on the devices that run the attack, copied once for all batch sizes."""
        for weight in weights:
            if id(weight) not in self._on_device:
                self._on_device[id(weight)] = weight, self.devices.replicate(weight)
        return [self._on_device[id(weight)][1] for weight in weights]


@functools.lru_cache(maxsize=64)
@outside_mesh()
def _replaced(program: Program) -> frozenset[str]:
    return surrogates.replaced(program.jaxpr)


def over_draws(function: Any, devices: Devices, key: jax.Array, draws: int) -> Any:
    """`function(key)` for so many keys of this device's own, stacked on a first axis."""
    key = devices.own_key(key)
    return jax.lax.map(
        lambda draw: function(jax.random.key_data(keys.fold(key, step=draw))), jnp.arange(draws)
    )


@functools.lru_cache(maxsize=64)
def _compile_verdict(program: Program, devices: Devices, draws: int) -> Executable:
    def verdict(shared: Any, images: jax.Array) -> jax.Array:
        weights, key = shared
        if draws == 1:
            return program(weights, images, key)[:, None]
        return over_draws(functools.partial(program, weights, images), devices, key, draws).swapaxes(0, 1)

    return Executable(devices, verdict, (list(program.weights), KEY_TYPE), program.images)
