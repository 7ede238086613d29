"""Tells whether a model is the one that a saved run was made with.

A hash of the traced program catches any change, but it also changes with the version of JAX and with the
device, and it can't see inside a callback. In those cases the weights and a few outputs decide.
"""

import hashlib
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core import losses
from a3jax.core.bounds import limits
from a3jax.core.images import Images
from a3jax.engine.cost import Passes
from a3jax.engine.model import FIXED_KEY, TracedModel
from a3jax.transforms import jaxprs
from a3jax.transforms.meshes import outside_mesh
from a3jax.version import __version__

_IMAGES, _NOISE, _CLASSES, _DIRECTIONS = 4, 0.05, 16, 4
# Shares of their size by which outputs and gradients may differ between devices. ReLUs make gradients jump.
_OUTPUT_ROUNDING, _GRADIENT_ROUNDING = 1e-4, 0.03


class Fingerprint(NamedTuple):
    digest: str
    probe: dict[str, Any]  # docs/reports.md describes it

    @classmethod
    def of(cls, model: TracedModel, images: Images) -> "Fingerprint":
        clean = images[np.arange(_IMAGES) % len(images)]
        noise = np.random.RandomState(0).uniform(-_NOISE, _NOISE, clean.shape)  # its stream never changes
        noisy = np.clip(clean + noise, *limits(images.bounds)).astype(np.float32)
        outputs = model.outputs(np.concatenate([clean, noisy]), same_key=True)[0]
        outputs = np.column_stack([outputs[:, :_CLASSES], outputs.max(axis=1)])

        whole, each = hashlib.sha256(model.program.signature.encode()), set()
        for weight in model.weights:
            is_key = jax.dtypes.issubdtype(weight.dtype, jax.dtypes.prng_key)
            whole.update(data := np.asarray(jax.random.key_data(weight) if is_key else weight).tobytes())
            # Versions of JAX differ in the order of closed-over arrays, and in whether a scalar is one.
            if weight.size > 1 and not is_key:
                each.add(hashlib.sha256(data).hexdigest())
        behaviour = {"outputs": _as_list(outputs), "gradient": _as_list(_gradient_sketch(model, noisy))}
        if model.program.callbacks:
            whole.update(json.dumps(behaviour).encode())
        device = model.devices.members[0].device_kind
        environment = [__version__, jax.__version__, device, len(model.devices), model.verdict_size]
        probe = {
            "weights": hashlib.sha256("".join(sorted(each)).encode()).hexdigest(),
            "environment": environment,
            "has_callbacks": bool(model.program.callbacks),
            "stochastic": bool(model.classifier.stochastic),
        }
        return cls(whole.hexdigest(), probe | behaviour)

    def matches(self, digest: Any, probe: Any) -> bool:
        """Whether this is the model with that digest and probe. Format 1 saved no probe."""
        if digest == self.digest or not isinstance(probe, dict):
            return bool(digest == self.digest)
        own = self.probe
        same_environment = probe.get("environment") == own["environment"]
        if probe.get("weights") != own["weights"] or (same_environment and not own["has_callbacks"]):
            return False
        if own["stochastic"] and not same_environment:  # its draws depend on the batch size and the devices
            return bool(probe.get("stochastic"))
        same_gradient = are_close(probe.get("gradient"), own["gradient"], _GRADIENT_ROUNDING)
        return same_gradient and are_close(probe.get("outputs"), own["outputs"])


def are_close(saved: Any, now: Any, share: float = _OUTPUT_ROUNDING) -> bool:
    """Whether two tables agree, entry by entry, to a share of the entry or of the largest in its row."""
    try:
        saved, now = (np.nan_to_num(np.asarray(table, np.float32)).astype(float) for table in (saved, now))
    except (TypeError, ValueError):  # a report may be a stranger's
        return False
    if saved.shape != now.shape or not now.size:
        return bool(saved.shape == now.shape)
    scale = np.maximum(np.abs(now), np.abs(now.max(axis=-1, keepdims=True)))
    return bool((np.abs(saved - now) <= share * scale).all())


@outside_mesh()
def _gradient_sketch(model: TracedModel, points: np.ndarray) -> np.ndarray:
    """Some components of a gradient, and their negatives. It is empty if the outputs settle the gradient."""
    program = model.program
    if model.gradient_error or not (
        program.callbacks or any(map(jaxprs.is_users_rule, jaxprs.equations(program.jaxpr)))
    ):
        return np.zeros(0)

    def gain(images: jax.Array, weights: Any) -> jax.Array:
        outputs = losses.finite(program(weights, images, FIXED_KEY))
        return jnp.sum(outputs * jnp.cos(jnp.arange(model.classes)))

    batch = np.resize(points, program.images.shape)
    model.meter.charge(Passes(len(batch), len(batch)), needed=Passes())
    gradient = np.nan_to_num(np.asarray(jax.jit(jax.grad(gain))(batch, model.weights))[:_IMAGES].ravel())
    components = np.random.RandomState(0).uniform(-1, 1, (_DIRECTIONS, gradient.size)) @ gradient
    return np.concatenate([components, -components])


def _as_list(values: np.ndarray) -> Any:
    return np.nan_to_num(values).astype(float).tolist()
