"""Tells whether two runs were of the same model, even if they ran on other hardware.

A hash proves a difference only between runs that would have computed it alike. So each is kept under its
*scope*, which names the versions and devices that it depends on. Beyond that, a model is known by what it
predicts.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from a3jax.core.bounds import limits
from a3jax.core.goal import finite
from a3jax.core.images import Images, laid_out
from a3jax.core.settings import array_bytes
from a3jax.engine.cost import Passes
from a3jax.engine.model import FIXED_KEY, VERDICT_DRAWS, TracedModel
from a3jax.engine.verdict import Verdict
from a3jax.transforms import jaxprs
from a3jax.transforms.meshes import outside_mesh
from a3jax.version import __version__

PROBED_IMAGES = 4
_NOISE, _CLASSES, _DIRECTIONS = 0.05, 16, 4
# Shares of their size by which outputs and gradients may differ between devices. ReLUs make gradients jump.
_OUTPUT_ROUNDING, _GRADIENT_ROUNDING = 1e-4, 0.03
# Five standard deviations, at most, of the difference between two scores of a randomised model on one image.
_CHANCE = 5 * (0.5 / VERDICT_DRAWS) ** 0.5
_SPREAD_RATIO = 1.5


class Predictions(NamedTuple):
    """What a model makes of a whole test set.

    Attributes:
        scores: For each image, its two highest outputs and how far rounding may have moved them. For a
            randomised model, its share of correct draws. Reports in formats 1 and 2 have none.
    """

    classes: np.ndarray
    scores: np.ndarray | None
    accuracy: float

    @classmethod
    def of(cls, clean: Verdict, randomised: bool) -> Self:
        leading = np.partition(np.nan_to_num(clean.outputs), -2)[:, :-3:-1]
        scores = np.column_stack([leading, np.broadcast_to(clean.doubt, len(leading))])
        scores = clean.correct[:, None] if randomised else scores
        return cls(clean.predictions, scores.astype(np.float32), float(clean.correct.mean()))

    def agree(self, other: Self, randomised: bool) -> bool:
        tables = [table.astype(float) for table in (self.scores, other.scores) if table is not None]
        shape = (len(self.classes), 1 if randomised else 3)
        if self.classes.shape != other.classes.shape or any(table.shape != shape for table in tables):
            return False
        if randomised:
            alike = len(tables) < 2 or np.abs(tables[0] - tables[1]).max() <= _CHANCE
            return bool(alike and abs(self.accuracy - other.accuracy) <= _CHANCE / len(self.classes) ** 0.5)
        same = self.classes == other.classes
        if not tables:
            return bool(same.all())
        first, second = tables[0][:, :2], tables[-1][:, :2]
        allowed = _OUTPUT_ROUNDING * _scale(first) + sum(table[:, 2:] for table in tables)
        is_tie = first[:, 0] - first[:, 1] <= allowed[:, 0]  # which rounding may settle either way
        return bool((same | is_tie).all() and (np.abs(first - second) <= allowed).all())


@dataclasses.dataclass(frozen=True)
class ModelIdentity:
    """The evidence by which a model is recognised. A field is None if it is unknown or doesn't apply.

    Attributes:
        fingerprint: A SHA-256 of the compiled program and the weights.
        hashes: Hashes of the weights, of the operations and of the program, each under its scope.
        is_opaque: Whether part of the model, such as a callback or a PyTorch module, is beyond the hashes.
        outputs: Some outputs on the first images, as they are and then with noise.
        gradient: Part of a gradient on the noisy images. It is empty if the model has no callback and no
            derivative rule of its own, since equal outputs then mean equal gradients.
        spread: The standard deviation of a randomised model's outputs on those images.
    """

    fingerprint: str
    hashes: dict[str, str] = dataclasses.field(default_factory=dict)
    is_opaque: bool = True
    randomised: bool = False
    outputs: list[list[float]] | None = None
    gradient: list[float] | None = None
    spread: float | None = None
    predictions: Predictions | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, model: TracedModel, images: Images) -> Self:
        """A model's identity, without the predictions, which take a pass over the whole set."""
        clean = images[np.arange(PROBED_IMAGES) % len(images)]
        noise = np.random.RandomState(0).uniform(-_NOISE, _NOISE, (len(clean), clean[0].size))
        noisy = np.clip(clean + laid_out(noise, clean.shape[1:]), *limits(images.bounds)).astype(np.float32)
        draws = model.outputs(np.concatenate([clean, noisy]), same_key=True)
        outputs = _as_list(np.column_stack([draws[0, :, :_CLASSES], draws[0].max(axis=1)]))
        # A PyTorch module's translation gets no gradient here, which would be compiled for this alone.
        is_translated = model.original is not None and model.original.is_translated
        gradient = None if is_translated else _as_list(_gradient_sketch(model, noisy))

        whole, weights, scalars = hashlib.sha256(model.program.signature.encode()), set(), []
        for weight in model.weights:
            data = array_bytes(weight)
            whole.update(data)
            # Versions of JAX differ in the order of closed-over arrays, and in whether a scalar is one.
            if weight.size > 1 and not jax.dtypes.issubdtype(weight.dtype, jax.dtypes.prng_key):
                weights.add(hashlib.sha256(data).hexdigest())
            else:
                scalars.append(data.hex())
        # A module's translation, and so its weights, may change with a3jax and with the images' layout.
        release = f"a3jax {__version__}, images {images.shape[1:]}"
        software = f"{release}, jax {jax.__version__}"
        devices = f"{len(model.devices)} × {model.devices.members[0].device_kind}"
        hashes = {
            f"weights: {release}": _digest(sorted(weights)),
            f"operations: {software}": _digest([*sorted(weights), *scalars, *_operations(model)]),
            f"program: {software}, {devices}, batches of {model.verdict_size}": whole.hexdigest(),
        }
        is_opaque = bool(model.program.callbacks) or model.original is not None
        if model.program.callbacks:
            whole.update(json.dumps({"outputs": outputs, "gradient": gradient}).encode())
        if model.classifier.stochastic:  # its draws depend on the batch size and on the devices
            spread = float(np.sqrt(np.nan_to_num(draws, posinf=0, neginf=0).var(axis=0, dtype=float).mean()))
            return cls(whole.hexdigest(), hashes, is_opaque, randomised=True, spread=spread)
        return cls(whole.hexdigest(), hashes, is_opaque, outputs=outputs, gradient=gradient)

    def is_surely(self, other: Self) -> bool:
        """Whether the fingerprints alone show that the two are the same."""
        return self.fingerprint == other.fingerprint and not (self.is_opaque or other.is_opaque)

    def matches(self, other: Self) -> bool:
        """Whether two identities that were taken on the same images are those of one model."""
        if self.is_surely(other):
            return True
        clash = any(other.hashes.get(scope, digest) != digest for scope, digest in self.hashes.items())
        if clash or self.randomised != other.randomised or not all(self._agreements(other)):
            return False
        if {self.fingerprint, *self.hashes.values()} & {other.fingerprint, *other.hashes.values()}:
            return True
        # Two models may well predict the same classes, or score alike by chance, but not output alike.
        have_scores = all(of.predictions and of.predictions.scores is not None for of in (self, other))
        return not self.randomised and bool((self.outputs and other.outputs) or have_scores)

    def _agreements(self, other: Self) -> Iterator[bool]:
        """For each kind of evidence that both have, whether it agrees."""
        if self.predictions and other.predictions:
            yield self.predictions.agree(other.predictions, self.randomised)
        if self.outputs and other.outputs:
            yield _are_close(self.outputs[: len(other.outputs)], other.outputs[: len(self.outputs)])
        if self.gradient is not None and other.gradient is not None:
            yield _are_close(self.gradient, other.gradient, _GRADIENT_ROUNDING)
        if self.spread is not None and other.spread is not None:
            yield max(self.spread, other.spread) <= _SPREAD_RATIO * min(self.spread, other.spread)


def _are_close(first: Any, second: Any, share: float = _OUTPUT_ROUNDING) -> bool:
    try:
        first, second = (np.asarray(table, float) for table in (first, second))
    except (TypeError, ValueError):  # a report may be a stranger's
        return False
    if first.shape != second.shape or not first.size:
        return bool(first.shape == second.shape)
    return bool((np.abs(first - second) <= share * _scale(second)).all())


def _scale(table: np.ndarray) -> np.ndarray:
    """The scale of each entry's rounding: its own size, or its row's top if that is larger.

    A log-probability near 0 rounds as the others do, so the median size, up to 1, is a floor.
    """
    top = np.abs(table.max(axis=-1, keepdims=True))
    return np.maximum(np.maximum(np.abs(table), top), min(np.median(np.abs(table)), 1))


def _operations(model: TracedModel) -> Iterator[str]:
    """The program without its shapes and whole numbers, which follow the batch size and so the hardware."""
    for equation in jaxprs.equations(model.program.jaxpr):
        yield equation.primitive.name
        for var in equation.invars:
            if isinstance(var, core.Literal) and jnp.issubdtype(jnp.result_type(var.val), jnp.floating):
                yield np.asarray(var.val, np.float32).tobytes().hex()


@outside_mesh()
def _gradient_sketch(model: TracedModel, points: np.ndarray) -> np.ndarray:
    """A few random projections of a gradient, and their negatives: `ModelIdentity.gradient`."""
    program = model.program
    has_own_rules = program.callbacks or any(map(jaxprs.is_users_rule, jaxprs.equations(program.jaxpr)))
    if model.gradient_error or not has_own_rules:
        return np.zeros(0)
    slopes = np.cos(np.arange(program.classes, dtype=np.float32))

    def gain(images: jax.Array, weights: Any) -> jax.Array:
        return jnp.sum(finite(program(weights, images, FIXED_KEY)) * slopes)

    batch = points if model.original else np.resize(points, program.images.shape)
    model.meter.charge(Passes(len(batch), len(batch)), needed=Passes())
    if model.original:  # PyTorch gives the gradient with nothing to compile
        _, gradient = model.original.search_pass(batch, 0, "float32", lambda z: np.tile(slopes, (len(z), 1)))
    else:
        gradient = jax.jit(jax.grad(gain))(batch, model.weights)
    gradient = np.nan_to_num(np.asarray(gradient)[:PROBED_IMAGES])
    flat = laid_out(gradient, (gradient[0].size,)).ravel()
    components = np.random.RandomState(0).uniform(-1, 1, (_DIRECTIONS, flat.size)) @ flat
    return np.concatenate([components, -components])


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _as_list(values: np.ndarray) -> Any:
    return np.nan_to_num(values).astype(float).tolist()
