"""Findings: the reasons to distrust a figure, looked for before and during an evaluation."""

import hashlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.goal import Goal
from a3jax.core.images import Images
from a3jax.core.solvers import TINY
from a3jax.core.threat import Threat
from a3jax.engine import calibration
from a3jax.engine.calibration import Trial
from a3jax.engine.ledger import Ledger
from a3jax.engine.model import TracedModel
from a3jax.engine.verdict import Verdict, are_probabilities
from a3jax.evaluation.checks import mismatch
from a3jax.evaluation.inputs.request import Request
from a3jax.evaluation.reports.report import Finding
from a3jax.kernels.observation import Health
from a3jax.transforms import jaxprs

_UPHILL_SHARE = 0.75  # this share of steps along the gradient must beat a step against it
_ZERO_GRADIENT_SHARE = 0.1  # a sound ReLU network has a few dead spots
_TIED_SHARE = 0.05  # a sound network in bfloat16 has a few ties
_BLACK_BOX_SHARE = 0.002  # RobustBench's threshold
_PUBLISHED_SLACK, _PUBLISHED_SIGMAS = 0.01, 4
_ONE_CLASS_SHARE, _FEWEST_IMAGES = 0.9, 10  # on fewer, a sound model can give one class by chance
_MANY_LEVELS = 100  # bounds this wide suggest pixels from 0 to 255
_MET_SHARE = 0.5
_REPEATED_SHARE = 0.25  # real test sets have a few duplicates

_OVERSTATED = "so gradient attacks may overstate its robustness"
# The findings that call for search without gradients.
MASKING_CODES = frozenset({"no-gradients", "zero-gradients", "misleading-gradients"})


def check_clean_pass(request: Request, clean: Verdict) -> Iterator[Finding]:
    """The findings that need no gradient. What would make the figure meaningless is refused instead."""
    yield from _check_goal_values(clean) if request.model.whole_output else _check_logits(request, clean)
    yield from _check_repeats(request.model, clean.outputs, request.images)
    if not request.problem.minimises:
        yield from _check_radius(request.threats[-1], request.images, request.conditions.mask)
    yield from _check_structure(request.model, request.surrogate is not None)


def notes_on_outputs(model: TracedModel, outputs: np.ndarray) -> Iterator[str]:
    """What is unusual about the clean outputs, but leaves the figure in no doubt."""
    if model.whole_output:
        return
    if are_probabilities(outputs):
        searched = "the logits behind them" if model.cut is not None else "their logarithms"
        yield f"The model returns probabilities, and the search used {searched}."
    if masked := _masked_classes(outputs).sum():
        yield f"The model masks {masked:,} of its {model.classes:,} classes with -inf."


def _check_goal_values(clean: Verdict) -> Iterator[Finding]:
    if (undefined := clean.predictions < 0).any():
        raise mismatch.Mismatch(
            f"The goal is NaN on {undefined.sum():,} clean images, from index {undefined.argmax()}, "
            "so they are neither right nor wrong. Look for NaN in the outputs or the labels, a division "
            "by 0, or a square root or arccos that rounding has pushed out of its range."
        )
    if (met := 1 - clean.correct.mean()) > _MET_SHARE:
        yield Finding(
            "goal-already-met",
            f"The goal is positive on {met:.0%} of the clean images, which count as misclassified. It should "
            "be positive only once the attack has won. Suspect its sign, the labels or the preprocessing.",
        )


def _check_logits(request: Request, clean: Verdict) -> Iterator[Finding]:
    model, outputs = request.model, clean.outputs
    if (clean.predictions < 0).all():
        raise InputError("The model returns NaN for every clean image. Check its weights and normalisation.")
    yield from mismatch.check_labels(model, clean, request.goal, request.trust_labels)
    if are_probabilities(outputs) and model.cut is None and (count := _saturated(outputs).sum()):
        yield Finding(
            "probabilities",
            f"The model returns probabilities, and on {count} clean images some have rounded to 0. The "
            f"search can't reach the logits behind them, {_OVERSTATED}. Return logits if it has them.",
        )
    if count := np.sum(~(np.isfinite(outputs) | _masked_classes(outputs)).all(axis=1)):
        yield Finding(
            "non-finite-logits", f"{count} clean images have NaN or infinite logits. NaN counts as wrong."
        )
    second, first = np.sort(outputs, axis=1)[:, -2:].T
    if (tied := np.mean(first == second)) > _TIED_SHARE:
        yield Finding(
            "tied-logits",
            f"The two largest logits are equal on {tied:.0%} of the images, so the order of the classes "
            "decides those predictions. Check that the weights are loaded.",
        )
    yield from _check_accuracy(clean, request.goal, request.published_accuracy)


def _masked_classes(outputs: np.ndarray) -> np.ndarray:
    """The classes at -inf for every image. If fewer than two would be left, it is taken for underflow."""
    masked = np.isneginf(outputs).all(axis=0)
    return np.asarray(masked & (np.sum(~masked) >= 2))


def _saturated(probabilities: np.ndarray) -> np.ndarray:
    """The images for which a class has underflowed, so that its logarithm has no gradient."""
    vanished = probabilities < TINY
    return (vanished & ~vanished.all(axis=0)).any(axis=1) | (np.sum(~vanished, axis=1) < 2)


def _check_accuracy(clean: Verdict, goal: Goal, published: float | None) -> Iterator[Finding]:
    """Checks that the model beats one that ignores the images, and is near any published accuracy."""
    labels, accuracy, chance = goal.label, clean.correct.mean(), goal.rule.top_k / clean.outputs.shape[1]
    favourite = np.bincount(clean.predictions + 1).argmax() - 1
    given, others = clean.predictions == favourite, labels != favourite
    can_tell = len(labels) >= _FEWEST_IMAGES and others.sum() > 1
    if accuracy < chance + 0.1 * (1 - chance):
        yield Finding(
            "near-chance",
            f"Clean accuracy is {accuracy:.1%}, near the {chance:.1%} of guessing. Suspect the "
            "preprocessing, the labels or the weights.",
        )
    elif can_tell and min(given.mean(), given[others].mean()) > _ONE_CLASS_SHARE:
        yield Finding(
            "one-class",
            f"The model gives class {favourite} to {given.sum():,} of the {len(labels):,} images, so its "
            "accuracy only shows how common that label is. A model that ignores its input is also robust. "
            "Suspect the preprocessing or the weights.",
        )
    if published is None:
        return
    top_1 = accuracy if goal.rule.top_k == 1 else np.mean(clean.predictions == labels)
    sampling = np.sqrt(published * (1 - published) / len(labels))
    if abs(top_1 - published) > _PUBLISHED_SLACK + _PUBLISHED_SIGMAS * sampling:
        yield Finding(
            "far-from-published",
            f"Clean accuracy is {top_1:.1%}, and {published:.1%} is published for this model. If these "
            "are its usual test images, suspect the preprocessing, the labels or the weights.",
        )


def _check_repeats(model: TracedModel, outputs: np.ndarray, images: Images) -> Iterator[Finding]:
    # Copies of an image have the same outputs, so most sets are cleared without being read again.
    top = np.sort(outputs.max(axis=1))
    alike = np.isclose(top[1:], top[:-1], rtol=1e-6, atol=0, equal_nan=True).sum()
    if alike < _REPEATED_SHARE * len(images) and not model.classifier.stochastic:
        return
    batches = (images.compact(chunk) for chunk in images.chunks())
    distinct = len({hashlib.sha256(image.tobytes()).digest() for batch in batches for image in batch})
    if len(images) - distinct >= _REPEATED_SHARE * len(images):
        yield Finding(
            "repeated-images",
            f"Of the {len(images):,} images, {len(images) - distinct:,} are copies of others, so the figure "
            "is less certain than its interval says. Check how the images were loaded.",
        )


def _check_radius(threat: Threat, images: Images, mask: np.ndarray | None) -> Iterator[Finding]:
    if _MANY_LEVELS <= threat.span < np.inf and 0 < threat.eps < threat.span / 255 / 4:
        yield Finding(
            "eps-in-other-units",
            f"The bounds are {threat.bounds}, and eps is in their units. So eps={threat.eps:g} is a small "
            f"fraction of one grey level. Did you mean {threat.eps * threat.span:g}?",
        )
    # Within a mask, an unlimited change is the usual way to state a patch.
    if (mask is None or mask.all()) and threat.eps >= threat.diameter(images.shape[1:]):
        yield Finding(
            "eps-covers-everything",
            f"Under {threat.name}, eps={threat.eps:g} can turn any image into any other. "
            f"Did you mean {threat.eps:g}/255?",
        )


def _check_structure(model: TracedModel, has_surrogate: bool) -> Iterator[Finding]:
    if model.gradient_error and not has_surrogate:
        yield Finding(
            "no-gradients",
            f"The model can't be differentiated ({model.gradient_error}), so the search did without "
            "its gradient, which may overstate its robustness.",
        )
    if any(map(_iterates, jaxprs.equations(model.program.jaxpr))):
        yield Finding(
            "loop",
            "The forward pass repeats a computation in a loop. RobustBench doesn't admit such models: "
            "optimising or purifying the input often hides gradients, and calls for an adaptive attack.",
        )
    if model.classifier.stochastic:
        yield Finding(
            "randomised",
            f"The model is randomised, which RobustBench doesn't admit. Its accuracies are means over "
            f"{model.verdict_draws} keys that the search never saw.",
        )
    elif model.draws_numbers:
        yield Finding(
            "fixed-key",
            "The model draws random numbers from a fixed key, so the figure is for that one draw. "
            "If it is meant to be random, pass a3jax.Classifier(apply, params, stochastic=True).",
        )


def _iterates(equation: Any) -> bool:
    """Whether this is a loop that reads no new weights at each turn, unlike one over stacked layers."""
    if equation.primitive.name != "scan":
        return equation.primitive.name == "while"
    (body,) = jaxprs.inner_programs(equation)
    inputs = zip(equation.invars, getattr(body, "jaxpr", body).invars, strict=False)
    stacks = [outer.aval for outer, inner in inputs if outer.aval.shape != inner.aval.shape]
    stacks += [e.invars[0].aval for e in jaxprs.equations(body) if e.primitive.name == "dynamic_slice"]
    return not any(stack.ndim > 1 and jnp.issubdtype(stack.dtype, jnp.floating) for stack in stacks)


def check_gradients(trial: Trial) -> Iterator[Finding]:
    """The findings from the margin's gradient on a sample, before any attack."""
    yield from _check_health(np.asarray(trial.health), "near the clean images")
    if trial.decided >= calibration.IMAGES // 4 and trial.uphill < _UPHILL_SHARE * trial.decided:
        yield Finding(
            "misleading-gradients",
            f"A step along the gradient beat a step against it on only {trial.uphill} of {trial.decided} "
            f"trials, {_OVERSTATED}.",
        )


def check_search(ledger: Ledger) -> Iterator[Finding]:
    """The findings from what the attacks met, once they are over."""
    yield from _check_health(ledger.health, "during the search")
    if ledger.threat.eps and (untried := np.sum(~ledger.searched & (ledger.correct > 0.5))):
        yield Finding(
            "not-attacked", f"{untried} images count as robust but were never attacked. Raise the budget."
        )
    choices, has_survivors = ledger.problem.choices, ledger.threat.eps and len(ledger.survivors)
    if has_survivors and choices.blind:
        yield Finding(
            "hard-choices",
            f"The model chooses by {', '.join(sorted(choices.blind))}, and no gradient reaches what decides "
            f"that choice, {_OVERSTATED}. Pass a surrogate model that chooses softly.",
        )
    elif has_survivors and choices.ranks and not ledger.took_detours:
        yield Finding(
            "hard-choices",
            "The model makes hard choices, as a mixture of experts or an early exit does, and the search did "
            "not try to change them all. That may overstate its robustness. The default attack does try, "
            "if its budget allows and the model is not randomised.",
        )
    if (late := ledger.fell_to_black_box.sum()) > _BLACK_BOX_SHARE * len(ledger):
        yield Finding(
            "black-box-beats-gradients",
            f"Black-box search broke {late} images that had withstood gradient attacks. Gradients are "
            "partly masked, and an adaptive attack may break more.",
        )


def _check_health(counts: np.ndarray, where: str) -> Iterator[Finding]:
    zero = counts[Health.ZERO_GRADIENTS] / max(counts[Health.GRADIENTS], 1)
    if zero > _ZERO_GRADIENT_SHARE:
        yield Finding(
            "zero-gradients",
            f"{zero:.0%} of the model's input gradients {where} are exactly zero, {_OVERSTATED}. "
            "Look for rounding, stop_gradient or saturation.",
        )
    if count := counts[Health.NON_FINITE_GRADIENTS]:
        yield Finding(
            "non-finite-gradients",
            f"{count} input gradients {where} held NaN or infinite values. The search stepped off those "
            "pixels, but may be weaker for it. Look for a square root, logarithm or division at 0.",
        )
    if count := counts[Health.NON_FINITE_LOGITS]:
        yield Finding(
            "non-finite-logits",
            f"{count} passes {where} gave NaN or infinite logits. A NaN breaks an image, unless the goal is "
            "a target, an accepted class or a function.",
        )
