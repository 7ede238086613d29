"""Transferability: how often the images made against one model fool another."""

from absl import flags

from a3jax import InputError, analyses
from a3jax.analyses import pictures
from a3jax.core.images import Images, read_labels
from a3jax.subjects import Subject
from experiments.analyses import common
from experiments.binary import Binary, Result


def analyse(subjects: list[Subject], values: flags.FlagValues) -> Result:
    threat, models, test_sets = common.common_threat(subjects), {}, set()
    for subject in subjects:
        models[subject.name], images, labels = subject.load()
        test_sets.add(Images(images).fingerprint(read_labels(labels, len(images))))
        if len(test_sets) > 1:
            raise InputError(
                f"{subject.name} has other test images than {subjects[0].name}. Give all the models one "
                "data set, --n and --preprocessing."
            )
    cells = analyses.transferability(models, images, labels, **threat, seed=values.seed)
    rows = [{**threat, "n": len(labels), **cell._asdict()} for cell in cells]
    return rows, cells


BINARY = Binary("transferability", analyse, pictures.draw_transferability, common.SEED)

if __name__ == "__main__":
    BINARY.launch()
