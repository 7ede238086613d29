"""A model inside the caller's trace. Its weights may be traced, and spread over a mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from a3jax.core import keys, losses
from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal
from a3jax.evaluation.inputs.admission import failure_on
from a3jax.evaluation.inputs.binary import SAY_WHICH
from a3jax.kernels import Query
from a3jax.kernels.observation import Observation, observe, with_gradient_of
from a3jax.transforms import frozen, jaxprs, precision, sigmoids, surrogates, tracing, unstable
from a3jax.transforms.cpu import rewrites

# A model's jaxpr, which takes the weights, the images and a key, and those weights.
Traced = tuple[Any, list[jax.Array]]


def trace(classifier: Classifier, images: Any, key: jax.Array) -> Traced:
    def model(images: jax.Array, key: jax.Array) -> jax.Array:
        outputs = classifier(images, keys.fold(key[-2:]) if classifier.stochastic else None)
        return tracing.checked_logits(outputs, len(images))

    try:
        closed = jax.make_jaxpr(model)(images, key)
    except InputError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise failure_on(images.shape[1:], error) from error
    jaxpr = jaxprs.without_constants(closed)
    if sigmoids.has_one_output(jaxpr) and not sigmoids.output_is_unbounded(jaxpr):
        raise InputError(
            "The model returns one number for each image, and not from a linear layer, so it may be a logit "
            f"or a probability. {SAY_WHICH}"
        )
    return jaxpr, jax.lax.stop_gradient(list(closed.consts))


class PureModel:
    """The model and, if there is one, the surrogate whose gradients lead the search.

    Args:
        trace_for: Both of them, traced for a batch like this one.
        on_one_device: Whether it is outside any mesh, so that all the CPU's rewrites apply.
    """

    def __init__(
        self,
        trace_for: Callable[[Any], list[Traced]],
        functions: Sequence[losses.LossFunction],
        on_one_device: bool,
    ) -> None:
        self._trace_for, self._on_one_device = trace_for, on_one_device
        self._own_losses = [losses.own_loss(function) for function in functions]

    def logits(self, points: jax.Array, key: jax.Array) -> jax.Array:
        """From the model as it is."""
        jaxpr, weights = self._trace_for(points)[0]
        return unstable.evaluate(jaxpr, *weights, points, key)[0]

    def exact_logits(self, points: jax.Array, key: jax.Array) -> jax.Array:
        """As the verdict takes them, without the TF32 or bfloat16 products that accelerators default to."""
        jaxpr, weights = self._trace_for(points)[0]
        return unstable.evaluate(jaxprs.rewrite(jaxpr, precision.at_highest), *weights, points, key)[0]

    def observe(self, query: Query, goal: Goal, key: jax.Array, gradient: bool, smooth: bool) -> Observation:
        traced = self._trace_for(query.point)[: 1 + gradient]
        (own, own_weights), (leader, leader_weights) = traced[0], traced[-1]

        def search(weights: Any, query: Query, goal: Goal, key: jax.Array) -> Observation:
            def model(points: jax.Array) -> jax.Array:
                leading = weights[len(weights) - len(leader_weights) :]
                if smooth and gradient:
                    led = surrogates.run(leader, leading, points, key, query.smoothing, query.widening)
                else:
                    (led,) = unstable.evaluate(leader, *leading, points, key)
                if len(traced) == 1:
                    return led
                fixed = jax.lax.stop_gradient(points)
                return with_gradient_of(
                    unstable.evaluate(own, *weights[: len(own_weights)], fixed, key)[0], led
                )

            return observe(model, query, goal, gradient, self._own_losses)

        weights = [weight for _, each in traced for weight in each]
        if self._on_one_device and jax.default_backend() == "cpu":
            # What depends on the weights alone is the same at every step, so XLA takes it out of the loop.
            search, recipes = frozen.split(search, rewrites.rule_for(weights), weights, query, goal, key)
            return search([frozen.compute(recipe, weights) for recipe in recipes], query, goal, key)
        return rewrites.tuned(search)(weights, query, goal, key)
