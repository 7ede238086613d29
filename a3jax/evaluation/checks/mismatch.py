"""Notices data that doesn't fit the model: other class numbers, other channels or another layout.

Each suspicion is another way to read the same data, and all are held to one test. The other reading must
be far more accurate than the given one and than guessing, by more than luck can explain.
"""

import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from a3jax.core.errors import InputError
from a3jax.core.goal import Goal
from a3jax.core.images import Images
from a3jax.engine.model import TracedModel
from a3jax.engine.verdict import Verdict
from a3jax.evaluation.checks import relabelling
from a3jax.evaluation.inputs import binary, opening
from a3jax.evaluation.reports.report import Finding
from a3jax.transforms import jaxprs
from a3jax.transforms.gradients import sigmoids

# For a refusal and for a finding: the least gain in accuracy, and the most chance that it is luck.
_CERTAIN_GAIN, _CERTAIN_RISK = 0.05, 1e-5
_LIKELY_GAIN, _LIKELY_RISK = 0.02, 1e-2
# A weak model may really mistake one class for another, but seldom so often that a swap gains this much.
_WINS_PER_LOSS = 3
# *Skill* is how far an accuracy lies on the way from guessing to 100%. Relabelled random weights get less.
_LEAST_SKILL = 0.4
# With few classes they get more, so a refusal also needs this skill, divided by the number of classes.
_LUCKY_SKILL = 1.4
_HELD_OUT_SHARE = 0.2
# Other channels and layouts are tried block by block, until they fall this many images behind the least gain.
_BLOCK, _MOST_IMAGES, _PATIENCE = 32, 512, 3
_SHARE_NEAR_UNIT = 0.9  # an output that was fitted to 0 and 1 lies this often within 0.5 of [0, 1]
_LISTED_CLASSES = 30
_IF_THE_LABELS_ARE_RIGHT = "If the labels are right, pass trust_labels=True or --trust_labels."


class Mismatch(InputError):
    """The data doesn't fit the model. If the labels are the cause, `order[labels]` are those that fit."""

    order: np.ndarray | None = None


class _Evidence(enum.IntEnum):
    NONE = 0
    LIKELY = 1
    CERTAIN = 2


class _Comparison(NamedTuple):
    """Which images are right as the data was given, beside the labels and predictions of another reading."""

    right_as_given: np.ndarray
    labels: np.ndarray
    predictions: np.ndarray

    @property
    def right(self) -> np.ndarray:
        return self.labels == self.predictions

    def evidence(self, log_rivals: float = 0) -> _Evidence:
        """How sure it is that the other reading is the right one.

        If that reading was the best of many on these images, `log_rivals` is the logarithm of their number.
        """
        count, hits = len(self.labels), int(self.right.sum())
        wins, losses = np.sum(self.right & ~self.right_as_given), np.sum(~self.right & self.right_as_given)
        if not wins or wins < _WINS_PER_LOSS * losses:
            return _Evidence.NONE
        shares = np.bincount(self.labels, minlength=self.predictions.max() + 1) / count
        skill = (hits / count - shares.max()) / max(1 - shares.max(), 1 / count)
        if skill < _LEAST_SKILL:
            return _Evidence.NONE
        # How often the predictions would be right if they were shuffled among the images.
        by_chance = float(np.mean(shares[self.predictions] * (self.predictions >= 0)))
        log_luck = max(_log_tail(wins, wins + losses, 0.5), _log_tail(hits, count, by_chance)) + log_rivals
        gain = (wins - losses) / count
        is_skilled = skill >= _LUCKY_SKILL / np.count_nonzero(shares)
        if is_skilled and gain >= _CERTAIN_GAIN and log_luck <= math.log(_CERTAIN_RISK):
            return _Evidence.CERTAIN
        is_likely = gain >= _LIKELY_GAIN and log_luck <= math.log(_LIKELY_RISK)
        return _Evidence.LIKELY if is_likely else _Evidence.NONE

    def __str__(self) -> str:
        return (
            f"the model classifies {self.right.sum():,} of {len(self.labels):,} images correctly, "
            f"against {self.right_as_given.sum():,} as given"
        )


def check_images(model: TracedModel, images: Images, labels: np.ndarray) -> list[Finding]:
    """Tries the other layout and the other order of channels on a sample. The model's meter pays for it."""
    if model.whole_output:
        return []
    findings, shape = [], images.shape
    # A model that flattens its input takes NCHW without complaint, so its accuracy has to tell.
    looks_nchw = len(shape) == 4 and shape[1] == 3 and shape[3] not in (1, 3)
    if looks_nchw and opening.accepts(model.classifier, (*shape[2:], 3)):
        other = TracedModel(model.classifier, (*shape[2:], 3), model.seed)
        tried = _compare(model, images, labels, other, lambda batch: batch.transpose(0, 2, 3, 1))
        message = f"With channels last, {tried}. {opening.NCHW.format(shape=shape)}"
        findings += _conclude(tried.evidence(), message)
    if len(shape) == 4 and shape[3] == 3 and shape[1] not in (1, 3) and not _has_convolution(model):
        tried = _compare(model, images, labels, model, lambda x: x.transpose(0, 3, 1, 2).reshape(x.shape))
        message = (
            f"With channels first, {tried}. So the model takes NCHW. "
            "Pass `np.asarray(images).transpose(0, 3, 1, 2)`."
        )
        findings += _conclude(tried.evidence(), message)
    if len(shape) >= 4 and 3 in (shape[-1], shape[1]):
        axis = -1 if shape[-1] == 3 else 1
        tried = _compare(model, images, labels, model, functools.partial(np.flip, axis=axis))
        message = (
            f"With the colour channels reversed, {tried}. So the images are BGR, as OpenCV reads them, and "
            f"the model takes RGB, or the other way round. Pass `np.flip(np.asarray(images), {axis})`."
        )
        findings += _conclude(tried.evidence(), message)
    return findings


def _has_convolution(model: TracedModel) -> bool:
    """A convolution fails on the wrong layout, where a model that flattens its input would not."""
    return any(e.primitive.name == "conv_general_dilated" for e in jaxprs.equations(model.program.jaxpr))


def check_labels(model: TracedModel, clean: Verdict, goal: Goal, trust_labels: bool = False) -> list[Finding]:
    """Tries other numberings of the classes, and another threshold for one output. It takes no new pass."""
    labels = goal.label
    findings = _check_threshold(model, clean, labels) if sigmoids.has_one_output(model.program.jaxpr) else []
    if trust_labels:
        return findings
    accepted = np.where(clean.predictions == goal.rule.reject_class, -1, clean.predictions)
    return findings + check_order(labels, accepted, model.classes)


def check_order(labels: np.ndarray, predictions: np.ndarray, classes: int) -> list[Finding]:
    """Tries other numberings of the classes."""
    right = predictions == labels
    if 1 - right.mean() < _LIKELY_GAIN:
        return []
    orders = list(relabelling.candidates(labels, predictions, classes))
    evidence = _held_out(labels, predictions, classes).evidence()
    for order, log_rivals in orders:
        evidence = max(evidence, _Comparison(right, order[labels], predictions).evidence(log_rivals))
    if not (evidence and orders):
        return []

    # Each image that an order explains is worth one free choice of a class. This favours simple orders.
    def merit(candidate: relabelling.Relabelling) -> float:
        return np.sum(candidate.order[labels] == predictions) * math.log(classes) - candidate.log_rivals

    order = max(orders, key=merit).order
    tried = _Comparison(right, order[labels], predictions)
    message = f"With the classes renumbered, {tried}. {_advice(order, labels)} {_IF_THE_LABELS_ARE_RIGHT}"
    return _conclude(evidence, message, order)


def _held_out(labels: np.ndarray, predictions: np.ndarray, classes: int) -> _Comparison:
    """Fits an order on most of the images, and tries it on the rest. This test is keener for many classes."""
    tested, fitted = np.split(_shuffled(len(labels)), [math.ceil(_HELD_OUT_SHARE * len(labels))])
    order = relabelling.matched(labels[fitted], predictions[fitted], classes)
    return _Comparison((labels == predictions)[tested], order[labels[tested]], predictions[tested])


def _check_threshold(model: TracedModel, clean: Verdict, labels: np.ndarray) -> list[Finding]:
    """Tries a threshold of 0.5 on a single output. One that was fitted to 0 and 1 can pass for a logit."""
    scores = 2 * clean.outputs[:, 1]
    if np.mean(np.abs(scores - 0.5) < 1) < _SHARE_NEAR_UNIT:
        return []
    tried = _Comparison(clean.predictions == labels, labels, (scores > 0.5).astype(int))
    message = f"If its output is read as a probability and not as a logit, {tried}."
    return _conclude(tried.evidence(), f"{message} {binary.say_which(model)}")


def _advice(order: np.ndarray, labels: np.ndarray) -> str:
    present = np.unique(labels)
    offset, *others = np.unique(order[present] - present).tolist()
    if offset == -1 and not others:
        return opening.FROM_ONE
    if not others:
        return (
            f"Every label is off by {abs(offset)}. Pass `labels {'+' if offset > 0 else '-'} {abs(offset)}`."
        )
    folders = (
        "Class folders are numbered in the order of their names, so an absent or renamed one shifts others: "
        "list the model's classes in its own order in --classes."
    )
    if len(order) <= _LISTED_CLASSES:
        return f"To use the order that fits, pass `np.array({order.tolist()})[labels]`. {folders}"
    moved = present[order[present] != present]
    examples = ", ".join(f"{label} is its class {order[label]}" for label in moved[:4])
    return (
        f"The model numbers {len(moved):,} of the labels differently: {examples}. {folders} In Python, catch "
        "the refusal as `error` and pass `error.order[labels]`."
    )


def _conclude(evidence: _Evidence, message: str, order: np.ndarray | None = None) -> list[Finding]:
    if evidence is _Evidence.CERTAIN:
        refusal = Mismatch(f"The data doesn't fit the model. {message}")
        refusal.order = order
        raise refusal
    return [Finding("data-may-not-fit", f"The data may not fit the model. {message}")] if evidence else []


def _compare(
    model: TracedModel,
    images: Images,
    labels: np.ndarray,
    other: TracedModel,
    rearrange: Callable[[np.ndarray], np.ndarray],
) -> _Comparison:
    """Runs `model` on a sample as it is given, and `other` on the same images rearranged."""
    tried = _Comparison(np.zeros(0, bool), labels[:0], labels[:0])
    sample, size = _shuffled(len(images))[:_MOST_IMAGES], max(_BLOCK, model.verdict_size * len(model.devices))
    for ids in map(np.sort, np.split(sample, range(size, len(sample), size))):
        batch, truth = images[ids], labels[ids]
        right = model.verdict(batch, truth).predictions == truth
        predictions = other.verdict(rearrange(batch), truth, model.meter).predictions
        tried = _Comparison(*map(np.concatenate, zip(tried, (right, truth, predictions), strict=True)))
        if tried.right.sum() - tried.right_as_given.sum() < _CERTAIN_GAIN * len(tried.labels) - _PATIENCE:
            break
    return tried


def _shuffled(count: int) -> np.ndarray:
    """A random order, since a test set may be sorted by class. Its seed is fixed, so that all hosts agree."""
    return np.random.default_rng(0).permutation(count)


def _log_tail(successes: int, trials: int, chance: float) -> float:
    """The logarithm of the probability of at least so many successes. It doesn't underflow."""
    counts = np.arange(successes, trials + 1)
    ways = -math.log(trials + 1) - special.betaln(counts + 1, trials - counts + 1)
    terms = ways + special.xlogy(counts, chance) + special.xlog1py(trials - counts, -chance)
    return float(special.logsumexp(terms))
