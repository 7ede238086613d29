"""A model's inputs as 8-bit pictures, in which the lower bound is black and the upper is white."""

import base64
import io
import math
from typing import Any

import numpy as np
from PIL import Image

from a3jax.evaluation.reports.report import Report

_LONGEST_SIDE = 320  # on a page


def brightness(values: np.ndarray, bounds: tuple[Any, Any]) -> np.ndarray:
    """Rescales inputs so that the lower bound is 0 and the upper is 1, in float64."""
    low, high = (np.asarray(side, float) for side in bounds)
    return (values.astype(float) - low) / np.where(high > low, high - low, 1)


def is_bounded(report: Report) -> bool:
    return all(np.isfinite(side).all() for side in report.bounds)


def is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and not {1, 3}.isdisjoint((shape[0], shape[2])))


def png(levels: np.ndarray, longest_side: int | None = None) -> bytes:
    """Encodes one uint8 input as a PNG file. Its channels may come first or last."""
    if not is_picture(levels.shape):
        side = math.ceil(math.sqrt(levels.size))
        # Row by row in a square, whose unused cells are transparent.
        cells = np.zeros((math.ceil(levels.size / side) * side, 2), np.uint8)
        cells[: levels.size] = np.stack([levels.ravel(), np.full(levels.size, 255)], axis=1)
        levels = cells.reshape(-1, side, 2)
    elif levels.ndim == 3 and levels.shape[2] not in (1, 3):
        levels = np.moveaxis(levels, 0, 2)
    picture = Image.fromarray(levels[..., 0] if levels.shape[2:] == (1,) else levels)
    if longest_side:  # averaging neighbours would cancel a perturbation out
        picture.thumbnail((longest_side, longest_side), Image.Resampling.NEAREST, reducing_gap=None)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def examples(report: Report, names: list[str], count: int) -> list[dict[str, Any]]:
    """Picks broken images to show: the first of each class, then the second, and so on."""
    broken = np.flatnonzero((report.status == "broken") & report.perturbed)
    by_class = broken[np.argsort(report.labels[broken], kind="stable")]
    labels = report.labels[by_class]
    turns = np.arange(len(labels)) - np.searchsorted(labels, labels)
    chosen = np.sort(by_class[np.lexsort((by_class, turns))][:count])
    return [_example(report, int(image), names) for image in chosen]


def _example(report: Report, image: int, names: list[str]) -> dict[str, Any]:
    """What a page shows of a broken image: the clean picture, the perturbation and the witness."""
    pair = np.stack([report.clean_images(np.array([image]))[0], report.adversarial[image]])
    clean, adversarial = brightness(pair, report.bounds if is_bounded(report) else (pair.min(), pair.max()))
    change = adversarial - clean
    magnification = 0.5 / (float(np.abs(change).max()) or 0.5)
    if report.has_goal_function:
        outcome = "goal met"
    else:
        outcome = names[reached] if (reached := report.adversarial_predictions[image]) >= 0 else "NaN"
    return {
        "image": image,
        "label": names[report.labels[image]],
        "prediction": outcome,
        "attack": report.broken_by[image],
        "distance": report.witness_distance[image],
        "magnification": magnification,
        "pictures": [_data_url(values) for values in (clean, 0.5 + magnification * change, adversarial)],
    }


def _data_url(values: np.ndarray) -> str:
    file = png(np.rint(255 * values.clip(0, 1)).astype(np.uint8), _LONGEST_SIDE)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"
