"""Opens a model on a test set, and refuses the pairs whose figure would mean nothing."""

import dataclasses
import functools
import re
from typing import Any

import jax
import numpy as np

from a3jax.adapters import classifier_for, refuse_encoder
from a3jax.core.bounds import limits
from a3jax.core.classifier import Classifier, Model, undeclared_randomness
from a3jax.core.conditions import check_surrogate
from a3jax.core.errors import InputError, adding, first_line, out_of_memory
from a3jax.core.foreign import ancestors_of
from a3jax.core.images import Images, check_label_range
from a3jax.engine.model import TracedModel, failure_on_other_sizes
from a3jax.engine.verdict import are_probabilities
from a3jax.evaluation.inputs import binary
from a3jax.hub.bare import check_normalisation
from a3jax.transforms import jaxprs, tracing

NCHW = (
    "The images are shaped {shape}, which is NCHW (channels first), and the model takes NHWC. "
    "Pass `images.transpose(0, 2, 3, 1)`."
)
FROM_ONE = (
    "The labels count from 1, and the model's classes from 0. Pass `labels - 1`, or give --first_label=1."
)
# How Python, Linen and NNX say that an argument is missing.
_MISSING_ARGUMENT = re.compile(
    r"missing \d+ required|missing a required|must be passed to|argument was provided"
)
_LEAVES_JAX = re.compile(r"__array(_interface)?__|__dlpack__|Tracer\b|traced array")
# Outputs that should be equal may differ by this share of their size.
_ROUNDING = 1e-5
# The sample on which the TF32 pass's error is measured, and its noise as a share of the pixels' range.
_SAMPLE, _NOISE = 64, 8 / 255


def open_model(
    model: Model,
    images: Images,
    labels: np.ndarray,
    seed: int,
    *,
    exact: bool = True,
    is_new: bool = True,
    whole_output: bool = False,
) -> TracedModel:
    """The model, traced for these images.

    Args:
        exact: If False, a TF32 pass may give the verdicts that are not close. The caller must then check
            `has_unsafe_verdicts` when the run is over.
        is_new: False if the model is only being checked against a report. Its normalisation is then trusted.
        whole_output: Whether its outputs are for a goal function, and are not read as logits.
    """
    _refuse_other_bounds(model, images)
    if not whole_output:
        refuse_encoder(model)
    classifier: Any = classifier_for(model, images.shape[1:], whole_output)
    traced = _trace(classifier, images.shape, seed=seed, exact=exact, whole_output=whole_output)
    if whole_output:
        traced.output_layout = classifier.apply.output_layout
    elif (labels.min(), labels.max()) == (1, traced.classes):
        raise InputError(
            f"The model has {traced.classes} classes, and the labels run from 1 to that number. {FROM_ONE}"
        )
    else:
        check_label_range(labels, traced.classes)
    try:
        _refuse_unstable(traced, images)
        if is_new and traced.original:
            call = functools.partial(traced.original.outputs, seed=0, draws=1)
            for note in check_normalisation(call, traced.image_shape, images.bounds):
                traced.add_note(note)
        if not whole_output:
            traced = binary.with_two_classes(traced, images)
        if traced.wants_stand_in:
            outputs = traced.outputs(sample := _sample(images))[0]
            traced.appoint_stand_in(sample, outputs, are_probabilities(outputs))
        return traced
    except Exception as error:
        if not out_of_memory(error):
            raise
        raise InputError(
            f"The device is out of memory for a forward pass of {traced.verdict_size} images: "
            f"{first_line(error)}"
        ) from error


def open_surrogate(surrogate: Model, model: TracedModel, images: Images) -> TracedModel:
    with adding("The surrogate can't be used. "):
        traced = open_model(surrogate, images, np.zeros(1, int), model.seed, whole_output=model.whole_output)
    if model.whole_output:
        check_surrogate(traced.output_layout, model.output_layout)
    check_surrogate(traced.classes, model.classes)
    if traced.gradient_error:
        raise InputError(f"The surrogate can't be differentiated ({traced.gradient_error}).")
    if traced.classifier.stochastic and not model.classifier.stochastic:
        raise InputError("The surrogate is randomised, and the model is not.")
    if traced.devices != model.devices:
        raise InputError("The surrogate can't be copied to the same devices as the model.")
    model.meter.charge(traced.meter.passes)
    traced.meter = model.meter
    return traced


def _refuse_other_bounds(model: Any, images: Images) -> None:
    """Refuses bounds other than a Foolbox model's own, which it would take without complaint."""
    if "foolbox.models.base.Model" in ancestors_of(model):
        (low, high), own = limits(images.bounds), tuple(model.bounds)
        if np.min(low) < own[0] or np.max(high) > own[1] or (images.bounds is None and own != (0, 1)):
            raise InputError(
                f"The Foolbox model takes inputs within {own}, and these have other bounds. For images in "
                f"[0, 1], pass `model.transform_bounds((0, 1))`. Otherwise give bounds={own}."
            )


def _sample(images: Images) -> np.ndarray:
    """Some of the images. Every other one is moved to a corner of a small box, as an attack would move it."""
    sample = images[images.spaced_ids(_SAMPLE)]
    signs = np.random.default_rng(0).choice([-1, 1], sample[1::2].shape)
    sample[1::2] = np.clip(sample[1::2] + _NOISE * np.ptp(sample) * signs, *limits(images.bounds))
    return sample


def _trace(classifier: Classifier, shape: tuple[int, ...], **options: Any) -> TracedModel:
    """Traces the model. If that fails, other batch sizes and layouts are tried, to name the cause."""
    try:
        return TracedModel(classifier, shape[1:], **options)
    except Exception as error:  # the user's code can raise anything
        if accepts(classifier, shape[1:]) and not isinstance(error, InputError):
            raise failure_on_other_sizes(4, error) from error
        if len(shape) == 3 and accepts(classifier, (*shape[1:], 1)):
            return TracedModel(_with_channel_axis(classifier), shape[1:], **options)
        if len(shape) == 4 and accepts(classifier, (shape[2], shape[3], shape[1])):
            raise InputError(NCHW.format(shape=shape)) from error
        if len(shape) == 4 and accepts(classifier, (shape[3], shape[1], shape[2])):
            raise InputError(
                f"The images are shaped {shape}, which is NHWC, and the model takes NCHW (channels first). "
                "Wrap it: lambda x: model(x.transpose(0, 3, 1, 2))."
            ) from error
        if isinstance(error, InputError):
            raise
        raise failure_on(shape[1:], error) from error


def failure_on(image_shape: tuple[int, ...], error: Exception) -> InputError:
    return InputError(
        f"The model fails on float32 images shaped {image_shape}, with {first_line(error)}\n" + _remedy(error)
    )


def _remedy(error: Exception) -> str:
    takes_key = "One that takes a random key goes in a3jax.Classifier(apply, params, stochastic=True)."
    if _MISSING_ARGUMENT.search(str(error)):
        return (
            "It needs a second argument, and a3jax passes only the images. Give the others in a wrapper, "
            f"such as `lambda x: model(x, train=False)`. {takes_key}"
        )
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return "It branches in Python on the values of its input. Use jnp.where or jax.lax.cond for that."
    if isinstance(error, jax.errors.ConcretizationTypeError) or _LEAVES_JAX.search(str(error)):
        return (
            "It hands its input to code that JAX can't trace, such as PIL, OpenCV or NumPy. Use jax.numpy in "
            "place of NumPy, or run that step through jax.pure_callback. If `preprocess` maps a NumPy batch "
            "to a float32 one of the same shape, and `network` is the rest of the model, pass this:\n"
            "    def model(x):\n"
            "        fixed = jax.lax.stop_gradient(x)\n"
            "        done = jax.pure_callback(lambda batch: preprocess(np.asarray(batch)), fixed, fixed)\n"
            "        return network(done + (x - fixed))  # gradients pass as if the step changed nothing"
        )
    return f"It must work under jax.jit at any batch size, in inference mode, updating no state. {takes_key}"


def accepts(classifier: Classifier, image_shape: tuple[int, ...]) -> bool:
    try:
        tracing.trace(classifier, (4, *image_shape))
    except Exception:
        return False
    return True


def _with_channel_axis(classifier: Classifier) -> Classifier:
    def apply(params: Any, images: Any, *key: Any) -> Any:
        return classifier.apply(params, images[..., None], *key)

    return dataclasses.replace(classifier, apply=apply)


def _refuse_unstable(model: TracedModel, images: Images) -> None:
    """Refuses a model whose logits depend on more than the image, and the key if it takes one."""
    size = model.authority_size
    batch = images[images.spaced_ids(size)]
    # A second trace, because noise from NumPy or from a stateful generator is frozen into the first.
    first = model.outputs(batch, retrace=True, same_key=True)
    if _differ(first, model.outputs(batch, same_key=True)):
        raise undeclared_randomness("two calls on the same images gave different logits")

    half = size // 2
    strangers = batch.copy()
    strangers[half:] = np.random.default_rng(0).random(batch[half:].shape, np.float32)
    if _differ(first[:, :half], model.outputs(strangers, same_key=True)[:, :half]):
        raise InputError(
            "An image's logits change with the other images in its batch, so no witness could be checked "
            f"alone. {_why_images_mix(model)}"
        )

    if model.draws_numbers and not model.classifier.stochastic:
        rolled = model.outputs(np.roll(batch, 1, axis=0))
        if _differ(np.roll(first, 1, axis=1), rolled):
            raise undeclared_randomness("it adds noise from a fixed key, by position in the batch")


def _why_images_mix(model: TracedModel) -> str:
    if model.original and (layers := model.original.kept_training):
        return (
            f"The module is in eval() mode, but some layers that it calls are not ({', '.join(layers)}). "
            "Call eval() on those too. A module's own eval() misses any that it keeps in a plain list."
        )
    if model.original:
        return "Batch norm without running statistics does this, and so does any other mean over the batch."
    if not any(equation.primitive.name == "while" for equation in jaxprs.equations(model.program.jaxpr)):
        return "Batch norm in training mode does this: put the model in inference mode."
    return (
        "The model has a loop that decides when to stop, as an adaptive ODE solver does, and the whole batch "
        "shares its steps. Give each image its own: pass `jax.vmap(lambda x: model(x[None])[0])`. "
        "If that is not the cause, look for batch norm in training mode."
    )


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    first, second = (np.nan_to_num(outputs, posinf=0, neginf=0) for outputs in (first, second))
    # Not by the row's spread, which one class masked with -1e9 would blow up.
    scale = np.maximum(np.abs(first), np.abs(first.max(axis=-1, keepdims=True)))
    return bool((np.abs(first - second) > _ROUNDING * scale).any())
