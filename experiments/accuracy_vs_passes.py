"""Draws robust accuracy against the passes that each attack has spent."""

from collections.abc import Iterator

import numpy as np
from absl import flags
from matplotlib.figure import Figure

import a3jax
from experiments import launch, reference

FLAGS = flags.FLAGS
SETTINGS = ["mnist_madry_tiny:Linf:0.3:500", "cifar10_cnn_a_adv:Linf:2/255:300"]


def curve(report: a3jax.Report) -> tuple[np.ndarray, np.ndarray]:
    """The passes in both directions, per image, at each break and at the end, and the accuracy then."""
    fell_at = np.sort((report.broken_at_forward + report.broken_at_backward)[report.status == "broken"])
    passes = np.append(fell_at, report.forward_passes + report.backward_passes)
    standing = report.clean_count - np.minimum(np.arange(1, len(passes) + 1), len(fell_at))
    return passes / report.n, 100 * standing / report.n


def rows() -> Iterator[launch.Row]:
    settings = [reference.Setting.parse(text) for text in FLAGS.settings]
    figure = Figure(figsize=(5 * len(settings), 3.8), layout="constrained")
    for axes, setting in zip(figure.subplots(1, len(settings), squeeze=False)[0], settings, strict=True):
        title, final = f"{setting.model}-{setting.norm}-{setting.n}", []
        for attack in FLAGS.attacks:
            report = setting.evaluate(attack=attack)
            axes.step(*curve(report), where="post", label=attack, marker="o", markevery=[-1])
            final.append(100 * report.robust_accuracy)
            yield {"Setting": title, "Attack": attack, "Robust": report.robust_count}
        span = max(np.ptp(final), 0.5)
        axes.set(title=title, xscale="log", ylim=(min(final) - 0.15 * span, max(final) + span))
        axes.set(xlabel="Forward and backward passes per image", ylabel="Robust accuracy (%)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    if FLAGS.picture:
        figure.savefig(FLAGS.picture, dpi=110)


if __name__ == "__main__":
    flags.DEFINE_list("settings", SETTINGS, "Each is model:norm:eps:n.")
    flags.DEFINE_list("attacks", ["a3-plus", "a3", "autoattack", "pgd", "odi", "mt-pgd"], "Attacks by name.")
    flags.DEFINE_string("picture", None, "A PNG, PDF or SVG file for the curves.")
    launch.tabulate(rows)
