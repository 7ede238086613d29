"""Distribution shift: clean and robust accuracy on other images of the test set's classes."""

import functools
from typing import Any

from absl import flags

from a3jax import InputError, analyses
from a3jax.analyses import pictures
from a3jax.subjects import Subject
from experiments.analyses import common
from experiments.binary import Binary, Result

ORIGINAL = "original"


def _noised(sigma: float, images: Any, labels: Any) -> tuple[Any, Any]:
    return analyses.with_noise(images, sigma), labels


STAND_INS = {f"noise_{sigma}": functools.partial(_noised, sigma) for sigma in (0.05, 0.1, 0.2)}
FLAGS = common.SEARCH | {"shifted": common.sets_flag("Once for each shifted set", STAND_INS)}


def analyse(subjects: list[Subject], values: flags.FlagValues) -> Result:
    threat, shifted = common.common_threat(subjects), common.named_sets(values["shifted"], STAND_INS)
    if ORIGINAL in shifted:
        raise InputError(f"{ORIGINAL!r} is the test set's own name. Give the shifted set another.")
    results = {}
    for subject in subjects:
        model, images, labels = subject.load()
        sets = {ORIGINAL: (images, labels)} | {name: make(images, labels) for name, make in shifted.items()}
        results[subject.name] = analyses.distribution_shift(model, sets, **threat, **common.search(values))
    correlations: dict[str, dict[str, float]] = {name: {} for name in (ORIGINAL, *shifted)}
    for trend in analyses.shift_trends(list(results.values())):
        correlations[trend.test_set][f"{trend.figure}_correlation"] = trend.correlation
    rows = [
        {"model": name, **threat, **found._asdict(), **correlations[found.test_set]}
        for name, sets_found in results.items()
        for found in sets_found
    ]
    return rows, results


BINARY = Binary("shift", analyse, pictures.draw_shift, FLAGS)

if __name__ == "__main__":
    BINARY.launch()
