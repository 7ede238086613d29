"""A model inside the caller's trace. Its weights may be traced, and spread over a mesh."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from a3jax.core import keys, losses
from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal
from a3jax.engine import passes
from a3jax.engine.devices import Devices
from a3jax.evaluation.inputs.binary import SAY_WHICH, as_two_probabilities
from a3jax.evaluation.inputs.opening import failure_on
from a3jax.kernels import Query
from a3jax.kernels.observation import Observation
from a3jax.transforms import jaxprs, tracing, unstable, user_functions
from a3jax.transforms.gradients import sigmoids
from a3jax.transforms.speed import attention, frozen
from a3jax.transforms.speed.precision import Precision, at_highest

# A model's jaxpr, which takes the weights, the images and a key, and those weights.
Traced = tuple[Any, list[jax.Array]]
# A rough limit on how far each precision moves a margin, as a share of the largest logit.
_DOUBT = {Precision.BFLOAT16: 0.02, Precision.TF32: 0.003}


def trace(classifier: Classifier, images: Any, key: jax.Array, whole_output: bool = False) -> Traced:
    """Traces the model for this batch. A single output from a sigmoid becomes two probabilities."""

    def model(images: jax.Array, key: jax.Array) -> jax.Array:
        outputs = classifier(images, keys.fold(key) if classifier.stochastic else None)
        return tracing.checked_logits(outputs, len(images))

    try:
        closed = jax.make_jaxpr(model)(images, key)
    except InputError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise failure_on(images.shape[1:], error) from error
    jaxpr = jaxprs.without_constants(closed)
    if not whole_output and sigmoids.has_one_output(jaxpr) and not sigmoids.output_is_unbounded(jaxpr):
        if not sigmoids.output_is_sigmoid(jaxpr):
            raise InputError(
                "The model returns one number for each image, and not from a linear layer or a sigmoid, so "
                f"it may be a logit or a probability. {SAY_WHICH}"
            )
        return trace(as_two_probabilities(classifier), images, key, whole_output=True)
    return jaxpr, jax.lax.stop_gradient(list(closed.consts))


@dataclasses.dataclass(frozen=True)
class PureModel:
    """The model and, if there is one, the surrogate whose gradients lead the search.

    The search uses the logits behind a final softmax or sigmoid, unless the loss or the goal is the user's.

    Attributes:
        trace_for: Traces the model and any surrogate for a batch like the given one.
        functions: The user's losses, in the order in which the queries number them.
        on_one_device: Whether the batch and weights are outside any mesh, so that all the rewrites apply.
        precision: The precision of the search.
        draws: How many keys each pass averages over, if the model is randomised.
        whole_output: Whether a goal function reads the outputs.
    """

    trace_for: Callable[[Any], list[Traced]]
    functions: Sequence[losses.LossFunction]
    on_one_device: bool
    precision: Precision = Precision.FLOAT32
    draws: int = 1
    whole_output: bool = False

    def logits(self, points: jax.Array, key: jax.Array) -> jax.Array:
        """The logits that the search uses, from one draw and with nothing rewritten for speed."""
        jaxpr, weights = self.trace_for(points)[0]
        return unstable.evaluate(self._behind_head(jaxpr), *weights, points, key)[0]

    def exact_logits(self, points: jax.Array, key: jax.Array) -> jax.Array:
        """The model's own outputs, without the TF32 or bfloat16 products that accelerators default to."""
        jaxpr, weights = self.trace_for(points)[0]
        return unstable.evaluate(jaxprs.rewrite(jaxpr, at_highest), *weights, points, key)[0]

    def observe(self, query: Query, goal: Goal, key: jax.Array, gradient: bool, smooth: bool) -> Observation:
        """Sends the queries' points through the model, with the same pass as `evaluate`'s search."""
        traced, devices = self.trace_for(query.point)[: 2 if gradient else 1], Devices.local()
        program, *surrogates = (self._program(jaxpr) for jaxpr, _ in traced)
        search_pass = passes.SearchPass(
            program=program,
            devices=devices,
            gradient=gradient,
            smooth=smooth and gradient,
            precision=self.precision.for_pass(gradient),
            draws=self.draws if any(_reads_key(jaxpr) for jaxpr, _ in traced) else 1,
            takes_log=False,
            own_losses=tuple(map(user_functions.own_loss, self.functions)),
            guide=surrogates[0] if surrogates else None,
            may_reroute=False,
            # The caller's jit may spread the batch over devices, and cuDNN's token counts would not follow.
            may_fuse_attention=self.on_one_device and (devices.are_cpus or jax.device_count() == 1),
        )
        notes: set[str] = set()
        search, recipes = passes.rewritten(
            search_pass, query, goal, key, notes=notes, in_mesh=not self.on_one_device
        )
        if attention.FUSED in notes:  # cuDNN's token counts don't follow the caller's vmap either
            search = jax.custom_batching.sequential_vmap(search)
        # What depends on the weights alone is the same at every step, so XLA can take it out of the loop.
        weights = [weight for _, each in traced for weight in each]
        seen = search([frozen.compute(recipe, weights) for recipe in recipes], query, goal, key)
        # Later restarts skip a broken image, so it must be broken in float32 too.
        if self.precision in _DOUBT:
            is_sure = seen.margin > _DOUBT[self.precision] * jnp.abs(seen.logits.max(axis=1))
            seen = seen._replace(misclassified=seen.misclassified * is_sure)
        if self.functions:  # the worst point is then the one with the highest loss
            loss, _ = jax.vmap(user_functions.own_loss(self.functions[0]))(seen.logits, goal)
            seen = seen._replace(margin=loss)
        return seen

    def _program(self, jaxpr: Any) -> tracing.Program:
        jaxpr = self._behind_head(jaxpr)
        if self.precision is Precision.FLOAT32 and not Devices.local().are_cpus:
            jaxpr = jaxprs.rewrite(jaxpr, at_highest)
        return tracing.unnamed(jaxpr)

    def _behind_head(self, jaxpr: Any) -> Any:
        """The jaxpr without its final softmax or sigmoid, unless the user's goal or loss reads that."""
        keeps_head = self.whole_output or self.functions
        return jaxpr if keeps_head else sigmoids.without_sigmoid_or_softmax(jaxpr) or jaxpr


def _reads_key(jaxpr: Any) -> bool:
    return any(var is jaxpr.invars[-1] for equation in jaxprs.pruned(jaxpr).eqns for var in equation.invars)
