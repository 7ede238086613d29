"""A run's witnesses as 8-bit PNG files. Rounding can undo a witness, so each file is verified again."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.goal import Goal, GoalChoice
from a3jax.core.threat import Threat
from a3jax.engine.model import TracedModel
from a3jax.evaluation.reports.report import Report
from a3jax.evaluation.verify import own_model
from a3jax.output import tables
from a3jax.output.folders import Folder, StrPath, as_folder
from a3jax.publish import pixels, runs

INDEX = "witnesses.csv"
SAVED, HARMLESS, INADMISSIBLE = "saved", "no longer broken", "outside the ball or the mask"
# A pixel rounds away from its clean value if it has less than the reach, a share of one 8-bit level, to go.
# So these give plain rounding, rounding away from the clean image, and rounding towards it.
_REACHES = (0.5, 0.999, 0.001)
_BISECTIONS, _CHUNK, _LISTED = 10, 64, 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Witnesses:
    """The PNG files that `write_witnesses` saved, and the witnesses that it lost. It prints as a summary.

    Attributes:
        folder: Where the files are.
        rows: One for each broken image, as in `witnesses.csv`.
    """

    folder: Folder
    rows: list[dict[str, Any]]

    @property
    def saved(self) -> list[int]:
        """The images that have a verified file."""
        return [row["image"] for row in self.rows if row["outcome"] == SAVED]

    @property
    def lost(self) -> list[int]:
        """The images whose witness didn't survive rounding. They have no file."""
        return [row["image"] for row in self.rows if row["outcome"] != SAVED]

    def __repr__(self) -> str:
        saved, total = len(self.saved), len(self.rows)
        lines = [f"Saved {saved:,} of {total:,} witnesses as verified PNGs in {self.folder}"]
        for outcome in (HARMLESS, INADMISSIBLE):
            if lost := [str(row["image"]) for row in self.rows if row["outcome"] == outcome]:
                images = ", ".join(lost[:_LISTED]) + (f" and others in {INDEX}" if lost[_LISTED:] else "")
                lines.append(f"  Not saved, as {outcome} in 8 bits: {len(lost):,} (index {images})")
        return "\n".join(lines)


def write_witnesses(
    run: runs.RunOrFolder, model: Model, out: StrPath, *, goal: GoalChoice = None
) -> Witnesses:
    """Saves each witness that survives rounding to 8 bits as a PNG file, and lists all in `witnesses.csv`.

    A file is written only if its pixels lie within eps of the clean image, change nothing outside the mask,
    and still break the model. Level 0 stands for the inputs' lower bound, and 255 for the upper.

    Args:
        run: A report, or the folder of one.
        model: The run's own model.
        out: A folder that is new or empty.
        goal: The run's goal function, if it had one.
    """
    report, folder = runs.open_run(run).report, as_folder(out)
    _refuse_unfit(report, folder)
    traced, goals = own_model(report, model, goal, "nothing was saved")
    broken, rows = np.flatnonzero(report.status == "broken"), []
    for start in range(0, len(broken), _CHUNK):
        rows += _save(report, traced, goals, broken[start : start + _CHUNK], folder)
    tables.write_csv(folder / INDEX, rows)
    return Witnesses(folder, rows)


def _refuse_unfit(report: Report, folder: Folder) -> None:
    if not pixels.is_picture(shape := report.adversarial.shape[1:]):
        raise InputError(
            f"Inputs shaped {shape} are not grey or RGB pictures, so a PNG file can't hold them. The exact "
            "witnesses are in the run's adversarial.npy."
        )
    if not pixels.is_bounded(report):
        raise InputError(
            f"The bounds {report.restrictions.bounds} are infinite, so 8-bit levels have no scale. The exact "
            "witnesses are in the run's adversarial.npy."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is not an empty folder, and older files could pass for witnesses. Name a new one."
        )


def _save(
    report: Report, model: TracedModel, goal: Goal, ids: np.ndarray, folder: Folder
) -> list[dict[str, Any]]:
    """Saves the first rounding of each witness that the verdict confirms."""
    rows = {i: {"image": i, "label": int(report.labels[i]), "outcome": INADMISSIBLE} for i in ids.tolist()}
    # From the smallest radius, so that a file of a curve holds at as many radii as it can.
    for threat, reach in itertools.product(map(report.threat, report.radii), _REACHES):
        pending = np.array([image for image, row in rows.items() if row["outcome"] != SAVED], int)
        pending = pending[threat.reaches(report.witness_distance[pending])]
        if not len(pending):
            continue
        levels, points, fits = _rounded(report, pending, threat, reach)
        if not fits.any():
            continue
        pending, levels, points = pending[fits], levels[fits], points[fits]
        verdict = model.verdict(points, goal[pending])
        distances = threat.distances(points, report.clean_images(pending))
        for i, image in enumerate(pending.tolist()):
            rows[image]["outcome"] = HARMLESS if verdict.correct[i] > 0.5 else SAVED
            if rows[image]["outcome"] == SAVED:
                file, prediction = f"{image:05}.png", int(verdict.predictions[i])
                tables.write_bytes(folder / file, pixels.png(levels[i]))
                rows[image] |= {"file": file, "prediction": prediction, "distance": float(distances[i])}
    return list(rows.values())


def _rounded(report: Report, ids: np.ndarray, threat: Threat, reach: float) -> tuple[np.ndarray, ...]:
    """Rounds witnesses to 8 bits. Returns the levels, their values as inputs, and which are admissible.

    Where rounding would leave the ball, the reach shrinks, so that more pixels round towards the clean image.
    """
    clean, masks = report.clean_images(ids), report.restrictions.masks(ids, report.adversarial.shape[1:])
    start, exact = (255 * pixels.brightness(x, report.bounds) for x in (clean, report.adversarial[ids]))
    below, above = np.floor(exact).clip(0, 255), np.ceil(exact).clip(0, 255)
    downwards = np.abs(below - start) <= np.abs(above - start)
    inner, outer = np.where(downwards, below, above), np.where(downwards, above, below)
    to_go = np.abs(outer - exact)
    black, white = (np.asarray(side, float) for side in report.bounds)
    # A level's float32 value can depend by this much on how the images were scaled. In [0, 1] it has one
    # value, and the threat's own tolerance covers its rounding.
    largest = np.float32(max(np.abs(black).max(), np.abs(white).max()))
    last_bit = 2 * float(np.spacing(largest)) if "bounds" in report.conditions else 0.0
    threat = threat.with_eps(threat.eps + last_bit)

    def rounded(reaches: np.ndarray) -> tuple[np.ndarray, ...]:
        levels = np.where(to_go < reaches.reshape(-1, *[1] * (clean.ndim - 1)), outer, inner).astype(np.uint8)
        points = (black + (white - black) * (levels / 255)).clip(black, white).astype(np.float32)
        points = np.where(np.abs(points - clean) <= last_bit, clean, points)
        return levels, points, threat.admits(points, clean, masks)

    # A bisection for each image's longest reach that fits, which first tries the whole of it.
    low = np.zeros(len(ids))
    middle = high = np.full(len(ids), reach)
    for _ in range(1 + _BISECTIONS):
        fits = rounded(middle)[2]
        low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        middle = (low + high) / 2
        if (low == high).all():
            break
    return rounded(low)
