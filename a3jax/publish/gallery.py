"""Clean, perturbation and adversarial pictures of a few broken images."""

import base64
from typing import NamedTuple

import numpy as np
from PIL import Image

from a3jax.evaluation.reports.report import Report
from a3jax.publish import pixels

_LONGEST_SIDE = 320


class Example(NamedTuple):
    image: int
    label: str
    prediction: str
    attack: str
    distance: float
    magnification: float
    pictures: tuple[str, str, str]  # data URLs


def examples(report: Report, names: list[str], count: int) -> list[Example]:
    """The first broken image of each class, then the second, and so on: nothing is picked for its looks."""
    broken = np.flatnonzero((report.status == "broken") & report.perturbed)
    by_class = broken[np.argsort(report.labels[broken], kind="stable")]
    labels = report.labels[by_class]
    turns = np.arange(len(labels)) - np.searchsorted(labels, labels)
    chosen = np.sort(by_class[np.lexsort((by_class, turns))][:count])
    return [_example(report, int(image), names) for image in chosen]


def _example(report: Report, image: int, names: list[str]) -> Example:
    (clean,), adversarial = report.clean_images(np.array([image])), np.asarray(report.adversarial[image])
    low, high = report.bounds
    if not pixels.is_finite(report.bounds):
        low, high = min(clean.min(), adversarial.min()), max(clean.max(), adversarial.max())
    clean, adversarial = (pixels.brightness(values, (low, high)) for values in (clean, adversarial))
    change = adversarial - clean
    magnification = 0.5 / (float(np.abs(change).max()) or 0.5)
    prediction = report.adversarial_predictions[image]
    return Example(
        image,
        names[report.labels[image]],
        _outcome(report, prediction, names),
        str(report.broken_by[image]),
        float(report.witness_distance[image]),
        magnification,
        (_data_url(clean), _data_url(0.5 + magnification * change), _data_url(adversarial)),
    )


def _outcome(report: Report, prediction: int, names: list[str]) -> str:
    if report.has_goal_function:
        return "goal met"
    return names[prediction] if prediction >= 0 else "NaN"


def _data_url(values: np.ndarray) -> str:
    picture = pixels.picture(np.rint(255 * values.clip(0, 1)).astype(np.uint8))
    # Averaging neighbours would cancel a perturbation out.
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    return f"data:image/png;base64,{base64.b64encode(pixels.png(picture)).decode()}"
