"""The one form in which a3jax holds a user's model."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax

from a3jax.core.errors import InputError
from a3jax.core.foreign import ancestors_of
from a3jax.core.original import Original


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    """A model as a pure function and its weights: `apply(params, images)` gives logits.

    With `stochastic=True` the model is randomised, and is called as `apply(params, images, key)`.
    `notes` are sentences about how the model runs, which a report repeats.
    """

    apply: Callable[..., Any]
    params: Any = dataclasses.field(repr=False)
    stochastic: bool = False
    notes: tuple[str, ...] = ()

    def __call__(self, images: Any, key: jax.Array | None = None) -> Any:
        if not self.stochastic:
            return self.apply(self.params, images)
        if key is None:
            raise InputError("This classifier is stochastic: call it as classifier(images, key).")
        return self.apply(self.params, images, key)

    @property
    def original(self) -> Original | None:
        """The PyTorch model behind this classifier, unless its weights have since been replaced."""
        apply: Any = self.apply
        return apply if Original in type(apply).__mro__ and apply.has(self.params) else None


Model = Callable[..., Any]


def as_classifier(model: Model) -> Classifier:
    """Wraps a JAX model. An NNX module is copied and put in inference mode."""
    if isinstance(model, Classifier):
        return model
    ancestors = ancestors_of(model)
    if "flax.nnx.module.Module" in ancestors:
        return _from_nnx(model)
    if is_torch_module(model):
        raise InputError("Here a PyTorch module must be converted first, with a3jax.from_torch.")
    if "flax.linen.module.Module" in ancestors and getattr(model, "scope", None) is None:
        raise InputError("A Linen module holds no weights: pass a3jax.Classifier(module.apply, variables).")
    if not callable(model):
        raise InputError(
            f"The model is a {type(model).__name__}, which can't be called. Pass a function from images "
            "to logits, a Flax NNX or PyTorch module, or a3jax.Classifier(apply, params)."
        )
    return Classifier(lambda _, images: model(images), None)


def is_torch_module(model: Any) -> bool:
    return "torch.nn.modules.module.Module" in ancestors_of(model)


def _from_nnx(module: Any) -> Classifier:
    from flax import nnx

    inference = nnx.clone(module)
    inference.eval()
    graph, state = nnx.split(inference)

    def apply(state: Any, images: jax.Array) -> Any:
        # Copying the variables lets layers update them without touching `state`.
        copy = nnx.merge(graph, state, copy=True)
        before = jax.tree.leaves(nnx.state(copy, nnx.RngCount))
        logits = copy(images)
        if any(map(operator.is_not, before, jax.tree.leaves(nnx.state(copy, nnx.RngCount)))):
            raise undeclared_randomness("it draws from its own random stream, even in inference mode")
        return logits

    return Classifier(apply, state, notes=getattr(module, "a3jax_notes", ()))


def undeclared_randomness(evidence: str) -> InputError:
    return InputError(
        f"The model is randomised: {evidence}. Any one draw would give a wrong figure. Turn the noise off "
        "(is dropout in training mode?), or pass a3jax.Classifier(apply, params, stochastic=True) with "
        "apply(params, images, key)."
    )
