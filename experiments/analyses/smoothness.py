"""Smoothness: the local Lipschitz constant of layers from the first to the logits."""

from absl import flags

from a3jax import analyses
from a3jax.analyses import pictures
from a3jax.subjects import Subject
from experiments.analyses import common
from experiments.binary import Binary, Result

FLAGS = common.SEED | {
    "steps": (flags.DEFINE_integer, 50, "The steps of PGD for each layer."),
    "most_layers": (flags.DEFINE_integer, 6, "How many evenly spaced layers to measure."),
}


def analyse(subjects: list[Subject], values: flags.FlagValues) -> Result:
    settings = {name: values[name].value for name in FLAGS}
    results, rows = {}, []
    for subject, threat in common.with_threats(subjects):
        model, images, _ = subject.load()
        results[subject.name] = layers = analyses.smoothness(model, images, **threat, **settings)
        rows += [{"model": subject.name, **threat, "n": len(images), **layer._asdict()} for layer in layers]
    return rows, results


BINARY = Binary("smoothness", analyse, pictures.draw_smoothness, FLAGS)

if __name__ == "__main__":
    BINARY.launch()
