"""Out-of-distribution detection: how well the top probability tells test images from others."""

import numpy as np
from absl import flags

from a3jax import analyses, demo
from a3jax.analyses import pictures
from a3jax.subjects import Subject
from experiments.analyses import common
from experiments.binary import Binary, Result

STAND_INS: dict[str, common.Maker] = {
    "digits": lambda images, labels: demo.load_digits(),
    "uniform_noise": lambda images, labels: (
        np.random.default_rng(0).integers(0, 256, images.shape, np.uint8),
        None,
    ),
}
FLAGS = {"outliers": common.sets_flag("Once for each set of outliers", STAND_INS)}


def analyse(subjects: list[Subject], values: flags.FlagValues) -> Result:
    sets, results, rows = common.named_sets(values["outliers"], STAND_INS), {}, []
    for subject in subjects:
        model, images, labels = subject.load()
        shape = images.shape[1:]
        outliers = {name: analyses.as_outliers(make(images, labels)[0], shape) for name, make in sets.items()}
        results[subject.name] = analyses.out_of_distribution(model, images, outliers)
        for name, found in results[subject.name].items():
            counts = {"n": len(found.inliers), "n_outliers": len(found.outliers)}
            rows.append({"model": subject.name, "outliers": name, **counts, "auroc": found.auroc})
    return rows, results


BINARY = Binary("out_of_distribution", analyse, pictures.draw_out_of_distribution, FLAGS)

if __name__ == "__main__":
    BINARY.launch()
