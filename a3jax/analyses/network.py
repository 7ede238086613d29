"""Runs a model for the analyses: its logits, its hidden layers, and FGSM or PGD against it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import losses
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError, checked_count
from a3jax.core.goal import HUGE
from a3jax.core.images import Images, read_labels
from a3jax.core.threat import L2, Linf, Norm, Threat, make_threat
from a3jax.engine.batches import preferred_size
from a3jax.engine.model import FIXED_KEY
from a3jax.engine.verdict import are_probabilities
from a3jax.evaluation.checks import mismatch
from a3jax.evaluation.inputs.opening import open_model
from a3jax.pure import pgd
from a3jax.transforms import jaxprs, tracing, unstable

_LARGEST_BATCH = 64  # small enough that its gradients fit on any device
# The steps, their size as a share of eps, and whether the start is random.
ATTACKS = {"FGSM": (1, 1.0, False), "PGD-10": (10, 0.25, True)}


def analysis_threat(norm: str, eps: Any) -> Norm:
    threat = make_threat(norm, eps)
    if not isinstance(threat, Linf | L2) or not threat.eps:
        raise InputError(f"This analysis takes Linf or L2 and an eps above 0, not {threat.name} and {eps}.")
    return threat


class Analysed:
    """A deterministic model on a labelled set, checked as `evaluate` would check it."""

    def __init__(self, model: Model, images: Any, labels: Any = None) -> None:
        self.images = Images(images)
        count = len(self.images)
        self.labels = read_labels(np.zeros(count) if labels is None else labels, count)
        self._model = open_model(model, self.images, self.labels, 0)
        self.classes = self._model.classes
        if self._model.classifier.stochastic:
            raise InputError("This analysis is for deterministic models. Turn the model's noise off.")
        if labels is not None:
            mismatch.check_images(self._model, self.images, self.labels)
        self._attacks: dict[tuple[str, Threat], Any] = {}
        self._batched_layers = jax.jit(jax.vmap(self._layers, (None, 0)))
        self._takes_log = are_probabilities(self._model.outputs(self.images[:32])[0])

    def read(self, images: Any, what: str) -> Images:
        """Reads another set of images, which must be shaped like the test images. `what` names it."""
        other = Images(images)
        if other.shape[1:] != self.images.shape[1:]:
            raise InputError(
                f"The {what} are shaped {other.shape[1:]}, and the test images {self.images.shape[1:]}. "
                "Bring them to the same size and channels."
            )
        return other

    def correct(self, ids: np.ndarray | slice, points: np.ndarray) -> np.ndarray:
        """Whether the model gives each point the label of its test image. `ids` picks those images."""
        return self._model.verdict(points, self.labels[ids]).correct > 0.5

    def logits(self, images: Images | np.ndarray) -> np.ndarray:
        """Returns the logits in float64. If the model returns probabilities, these are their logs."""
        chunks = images.chunks() if isinstance(images, Images) else [slice(None)]
        outputs = np.concatenate([self._model.outputs(images[chunk])[0] for chunk in chunks]).astype(float)
        if (undefined := np.isnan(outputs).any(axis=1)).any():
            raise InputError(
                f"The model returns NaN for {undefined.sum():,} images, so it has no confidence to analyse. "
                "Check its weights and normalisation."
            )
        return losses.logits_of(outputs, self._takes_log).clip(-HUGE, HUGE)

    def batches(self, images: Images) -> Iterator[tuple[np.ndarray, int]]:
        """Yields each batch's indices, padded to one size, and how many of them are not padding."""
        preferred = preferred_size(self._model.program, self._model.devices.platform)
        size = min(preferred, _LARGEST_BATCH, len(images))
        for start in range(0, len(images), size):
            yield np.arange(start, start + size).clip(max=len(images) - 1), min(size, len(images) - start)

    def attack(
        self, images: Images, labels: np.ndarray, threat: Norm, attack: str, seed: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each batch's indices and the attack's last points. No image stops early when broken."""
        steps, share, random_start = ATTACKS[attack]
        if (attack, threat) not in self._attacks:
            options = {"steps": steps, "step_size": share * threat.eps, "loss": _log_odds_against}
            self._attacks[attack, threat] = self.climber(lambda layers: layers[-1], threat, **options)
        for ids, count in self.batches(images):
            clean = images[ids]
            start = start_points(threat, clean, ids, seed) if random_start else clean
            points = self._attacks[attack, threat](clean, labels[ids], start)
            yield ids[:count], threat.pull_inside(np.asarray(points), clean)[:count]

    def climber(self, outputs: Callable[..., jax.Array], threat: Threat, **options: Any) -> Any:
        """Returns a jitted `pgd(images, labels, starts)` on the model whose output is `outputs(layers)`."""

        @jax.jit
        def climb(weights: Any, clean: jax.Array, labels: Any, start: jax.Array) -> jax.Array:
            model = jax.vmap(lambda image: outputs(self._layers(weights, image)))
            key = jax.random.key(0)  # unused, since the start is given
            return pgd(model, clean, labels, key, eps=threat.eps, norm=threat.name, start=start, **options)

        return functools.partial(climb, self._traced[1])

    def layers(self, points: np.ndarray) -> list[jax.Array]:
        """Returns the input of each convolution or matrix product after the first, then the logits."""
        return self._batched_layers(self._traced[1], points)

    @property
    def layer_sizes(self) -> list[int]:
        return [layer.aval.size for layer in self._traced[0].outvars]

    def _layers(self, weights: Any, image: jax.Array) -> list[jax.Array]:
        *hidden, outputs = unstable.evaluate(self._traced[0], *weights, image[None], FIXED_KEY)
        logits = losses.logits_of(outputs, self._takes_log)
        return [layer.ravel().astype(jnp.float32) for layer in (*hidden, logits)]

    @functools.cached_property
    def _traced(self) -> tuple[Any, list[jax.Array]]:
        """The model's jaxpr for one image, with the hidden layers as extra outputs, and its weights."""
        if self._model.gradient_error:
            raise InputError(
                f"This analysis needs gradients, and the model has none ({self._model.gradient_error}). "
                "Use evaluate, which can search without them."
            )
        with jax.disable_jit():  # inlines nested jit calls, so that their layers show
            program, weights = tracing.trace(self._model.classifier, (1, *self.images.shape[1:]))
        outputs = [*_fed_to_linear_layers(program)[1:], *program.outvars]
        return jaxprs.edited(program, outvars=outputs), jax.device_put(weights)


def _log_odds_against(logits: jax.Array, label: jax.Array) -> jax.Array:
    """The log odds against the label. They rise with cross-entropy, but their gradient can't underflow."""
    return jax.nn.logsumexp(logits, where=jnp.arange(logits.size) != label) - logits[label]


def _fed_to_linear_layers(program: Any) -> list[Any]:
    """Finds the values that depend on the image and are multiplied by weights. The first is the input."""
    varying, fed = {id(program.invars[-2])}, {}
    for equation in program.eqns:
        inputs = [var for var in equation.invars if id(var) in varying]
        if inputs:
            varying.update(map(id, equation.outvars))
        if equation.primitive.name in jaxprs.PRODUCTS and len(inputs) == 1:
            fed[id(inputs[0])] = inputs[0]
    return list(fed.values())


def start_points(threat: Norm, clean: np.ndarray, ids: np.ndarray, seed: int) -> np.ndarray:
    """Random points at distance eps, clipped to the box. Each depends on the seed and its index alone."""
    seed, points = checked_count(seed, "The seed", least=0), []
    for image, index in zip(clean, ids, strict=True):
        rng = np.random.default_rng([seed, index])
        offset = rng.normal(size=image.size) if threat.order == 2 else rng.uniform(-1, 1, image.size)
        points.append(image + threat.eps * offset.reshape(image.shape) / np.linalg.norm(offset, threat.order))
    return np.clip(points, 0, 1).astype(np.float32)
