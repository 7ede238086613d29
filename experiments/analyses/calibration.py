"""Calibration: the expected calibration error, before and after fitting a temperature."""

from absl import flags

from a3jax import analyses
from a3jax.analyses import pictures
from a3jax.subjects import Subject
from experiments.analyses import common
from experiments.binary import Binary, Result

FLAGS = common.SEED | {
    "fit_share": (flags.DEFINE_float, 0.2, "The share of the images that the temperature is fitted on."),
    "bins": (flags.DEFINE_integer, 15, "The number of bins of confidence."),
}


def analyse(subjects: list[Subject], values: flags.FlagValues) -> Result:
    settings = {name: values[name].value for name in FLAGS}
    results = {subject.name: analyses.calibration(*subject.load(), **settings) for subject in subjects}
    rows = [
        {
            "model": name,
            "n": int(found.before.images.sum()),
            "ece": found.before.ece,
            "overconfidence": found.before.overconfidence,
            "temperature": found.temperature,
            "ece_with_temperature": found.after.ece,
        }
        for name, found in results.items()
    ]
    return rows, results


BINARY = Binary("calibration", analyse, pictures.draw_calibration, FLAGS)

if __name__ == "__main__":
    BINARY.launch()
