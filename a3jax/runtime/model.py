"""The only door to a user's model. Every pass goes through it and is counted."""

import functools
import hashlib
from typing import Any, NamedTuple

import jax
import numpy as np

from a3jax import keys
from a3jax.classifier import Classifier
from a3jax.kernels import Query
from a3jax.runtime import jaxprs, packing, passes, smoothing, tracing
from a3jax.runtime.passes import Observation
from a3jax.runtime.tracing import Program

# Keys behind each gradient, and behind each verdict, of a randomised model.
SEARCH_DRAWS = 20
VERDICT_DRAWS = 100

# One size whatever the search uses, so that `verify` repeats a verdict bit for bit.
_VERDICT_BATCH = {"cpu": 4}
_ACCELERATOR_VERDICT_BATCH = 32


class Passes(NamedTuple):
    """Images pushed through the model. A gradient counts once in each direction."""

    forward: int = 0
    backward: int = 0

    def plus(self, other: "Passes") -> "Passes":
        return Passes(self.forward + other.forward, self.backward + other.backward)

    def minus(self, other: "Passes") -> "Passes":
        return Passes(self.forward - other.forward, self.backward - other.backward)

    def times(self, factor: int) -> "Passes":
        return Passes(self.forward * factor, self.backward * factor)


class Verdict(NamedTuple):
    """What the unmodified model, at full precision, makes of some images."""

    outputs: np.ndarray  # the mean over draws
    predictions: np.ndarray  # the commonest over draws; -1 for NaN
    correct: np.ndarray  # the share of draws


class CompiledModel:
    """A classifier, traced for images of one shape."""

    def __init__(
        self, classifier: Classifier, images_shape: tuple[int, ...], batch_size: int | None, seed: int
    ) -> None:
        count, *self.image_shape = images_shape
        self.classifier = classifier
        self.forward_passes = self.backward_passes = 0
        self.sees_through_softmax = self._takes_log = False
        self.search_draws, self.verdict_draws = (
            (SEARCH_DRAWS, VERDICT_DRAWS) if classifier.stochastic else (1, 1)
        )
        self._seed, self._keys_used = seed, 0
        self._on_device: dict[int, tuple[Any, jax.Array]] = {}
        self._search_programs: dict[int, tuple[Program, list[jax.Array]]] = {}
        self._fixed_key = jax.device_put(keys.stream(seed, "model"))

        self.verdict_size = _VERDICT_BATCH.get(jax.default_backend(), _ACCELERATOR_VERDICT_BATCH)
        self._verdict = self._trace_verdict()
        self.program = self._verdict[0]
        self.classes = self.program.classes
        self.batch_size = batch_size or packing.automatic_batch_size(self.program.jaxpr, self.verdict_size)
        self.sizes = packing.ladder(self.batch_size, count)
        for size in self.sizes:
            self._search(size)

    def verdict(self, images: np.ndarray, labels: np.ndarray) -> Verdict:
        draws = self.outputs(images)
        votes = np.where(np.isnan(draws).any(-1), -1, draws.argmax(-1))
        commonest = votes[0]
        if len(votes) > 1:
            commonest = np.array([np.bincount(column + 1).argmax() - 1 for column in votes.T])
        with np.errstate(invalid="ignore"):
            return Verdict(draws.mean(0), commonest, (votes == labels).mean(0))

    def outputs(self, images: np.ndarray, *, retrace: bool = False, same_key: bool = False) -> np.ndarray:
        """The model's own outputs, shaped (draws, images, classes)."""
        program, weights = self._trace_verdict() if retrace else self._verdict
        run = passes.compile_verdict(program, self.verdict_draws)
        batches = packing.split(images, packing.cover(len(images), (self.verdict_size,)))
        self.forward_passes += len(batches) * self.verdict_size * self.verdict_draws
        results = [
            run(weights, batch, self._fixed_key if same_key else self._fresh_key()) for batch in batches
        ]
        return np.concatenate([np.asarray(result) for result in results], axis=1)[:, : len(images)]

    def observe(self, query: Query, labels: Any, gradient: bool, smooth: bool = False) -> Observation:
        """One pass of the search over a batch whose size is in `sizes`."""
        size = len(labels)
        self.forward_passes += size * self.search_draws
        self.backward_passes += size * self.search_draws * gradient
        run = self.compiled(size, gradient, smooth)
        return run(self._search(size)[1], query, labels, self._fresh_key())

    def compiled(self, size: int, gradient: bool, smooth: bool) -> Any:
        program, smooth = self._search(size)[0], smooth and gradient and self.has_kinks
        return passes.compile_search(
            program, gradient=gradient, smooth=smooth, draws=self.search_draws, take_log=self._takes_log
        )

    @property
    def passes(self) -> Passes:
        return Passes(self.forward_passes, self.backward_passes)

    @property
    def gradient_error(self) -> str | None:
        return self._search(self.sizes[-1])[0].gradient_error

    @property
    def draws_numbers(self) -> bool:
        return any(e.primitive.name.startswith("random_bits") for e in jaxprs.equations(self.program.jaxpr))

    @functools.cached_property
    def has_kinks(self) -> bool:
        """Whether the model has ReLUs whose gradient can be smoothed."""
        try:
            return smoothing.has_kinks(self._search(self.sizes[-1])[0].jaxpr)
        except Exception:  # a model that can't be rewritten is attacked with its plain gradient
            return False

    def search_on_logits(self) -> None:
        """For a model that returns probabilities: search before its softmax, or else on their logarithm."""
        self.sees_through_softmax = jaxprs.without_softmax(self.program.jaxpr) is not None
        self._takes_log = not self.sees_through_softmax
        self._search_programs.clear()

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the model's computation, derivative rules and weights."""
        program, weights = self._verdict
        digest = hashlib.sha256(program.signature.encode())
        for weight in weights:
            is_key = jax.dtypes.issubdtype(weight.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(weight) if is_key else weight).tobytes())
        return digest.hexdigest()

    def _trace_verdict(self) -> tuple[Program, list[jax.Array]]:
        closed, weights = tracing.trace(self.classifier, (self.verdict_size, *self.image_shape))
        return tracing.make_program(closed), self._put(weights)

    def _search(self, size: int) -> tuple[Program, list[jax.Array]]:
        if size not in self._search_programs:
            closed, weights = tracing.trace(self.classifier, (size, *self.image_shape))
            if self.sees_through_softmax:
                closed = jaxprs.without_softmax(closed)
            self._search_programs[size] = tracing.make_program(closed), self._put(weights)
        return self._search_programs[size]

    def _put(self, weights: list[Any]) -> list[jax.Array]:
        """The weights on the device that runs the attack, copied once for all batch sizes."""
        for weight in weights:
            if id(weight) not in self._on_device:
                self._on_device[id(weight)] = weight, jax.device_put(weight, self._fixed_key.device)
        return [self._on_device[id(weight)][1] for weight in weights]

    def _fresh_key(self) -> Any:
        if not self.classifier.stochastic:
            return self._fixed_key
        self._keys_used += 1
        return keys.stream(self._seed, "model", self._keys_used)
