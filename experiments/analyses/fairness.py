"""Fairness: each class's clean and robust accuracy, and how much they vary."""

from absl import flags

import a3jax
from a3jax import analyses
from a3jax.analyses import pictures
from a3jax.subjects import Subject
from experiments.analyses import common
from experiments.binary import Binary, Result


def analyse(subjects: list[Subject], values: flags.FlagValues) -> Result:
    results, rows = {}, []
    for subject, threat in common.with_threats(subjects):
        model, images, labels = subject.load()
        report = a3jax.evaluate(model, images, labels, **threat, **common.search(values))
        results[subject.name] = found = analyses.fairness(report)
        setting = {"model": subject.name, **threat}
        columns = ("class", "n", "clean_accuracy", "robust_accuracy")
        overall = ("all", report.n, report.clean_accuracy, report.robust_accuracy)
        variation = {"clean_variation": found.clean_variation, "robust_variation": found.robust_variation}
        findings = {"findings": " ".join(finding.code for finding in report.findings)}
        rows.append(setting | dict(zip(columns, overall, strict=True)) | variation | findings)
        rows += [setting | dict(zip(columns, row, strict=True)) for row in zip(*found, strict=True)]
    return rows, results


BINARY = Binary("fairness", analyse, pictures.draw_fairness, common.SEARCH)

if __name__ == "__main__":
    BINARY.launch()
