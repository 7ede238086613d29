"""A matplotlib figure for each analysis. Each function takes the results by the models' names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from a3jax.analyses.accuracy import Fairness, SetAccuracy, Transfer, shift_trends
from a3jax.analyses.confidence import Calibration, Detection, Leakage
from a3jax.analyses.lipschitz import LayerSmoothness
from a3jax.output.figures import new_figure, panels, plain, with_legend
from a3jax.output.tables import grouped

_MOST_NAMED_CLASSES = 20


def draw_shift(results: Mapping[str, Sequence[SetAccuracy]]) -> Any:
    figure, trends = new_figure(9, 4.6), shift_trends(list(results.values()))
    pairs = [(100 * original.robust_accuracy, s) for original, *sets in results.values() for s in sets]
    for axes, field in zip(figure.subplots(1, 2, sharey=True), ("clean", "robust"), strict=True):
        for name, own in grouped(pairs, lambda pair: pair[1].test_set).items():
            x, y = np.transpose([(original, 100 * getattr(s, f"{field}_accuracy")) for original, s in own])
            (dots,) = axes.plot(x, y, "o", label=plain(name))
            for trend in (trend for trend in trends if trend[:2] == (name, f"{field}_accuracy")):
                ends = np.array([x.min(), x.max()])
                axes.plot(ends, 100 * trend.intercept + trend.slope * ends, "--", c=dots.get_color(), lw=1)
        axes.set(xlabel="Robust accuracy on the test set (%), a point for each model")
        axes.set(ylabel=f"{field.title()} accuracy on the shifted set (%)")
    return with_legend(figure)


def draw_calibration(results: Mapping[str, Calibration]) -> Any:
    figure, drawn = panels(results)
    for axes, result in drawn:
        axes.plot([0, 1], [0, 1], color="0.7", linewidth=1)
        for label, diagram in (("As it is", result.before), ("With the temperature", result.after)):
            sizes = 6 + 200 * diagram.images / diagram.images.sum()
            axes.scatter(diagram.confidence, diagram.accuracy, sizes, alpha=0.7, label=label, clip_on=False)
        summary = f"ECE {result.before.ece:.1%} → {result.after.ece:.1%} at T = {result.temperature:.2f}"
        axes.title.set_text(f"{axes.get_title()}\n{summary}")
        axes.set(xlabel="Confidence (area: images in the bin)", ylabel="Accuracy", xlim=(0, 1), ylim=(0, 1))
    return with_legend(figure)


def draw_out_of_distribution(results: Mapping[str, Mapping[str, Detection]]) -> Any:
    figure, drawn = panels(results)
    for axes, sets in drawn:
        axes.ecdf(next(iter(sets.values())).inliers, color="black", label="Test images")
        for name, detection in sets.items():
            axes.ecdf(detection.outliers, label=plain(name))
        summary = ", ".join(f"{detection.auroc:.3f}" for detection in sets.values())
        axes.title.set_text(f"{axes.get_title()}\nAUROC {summary}")
        axes.set(xlabel="Top softmax probability", ylabel="Share of images at or below", xlim=(0, 1.02))
    return with_legend(figure)


def draw_fairness(results: Mapping[str, Fairness]) -> Any:
    figure, drawn = panels(results)
    for axes, result in drawn:
        order, width = np.argsort(-result.robust_accuracy, kind="stable"), 1.0
        axes.set(xlabel="Classes, from the most robust", ylabel="Accuracy (%)", ylim=(0, 100))
        if len(order) <= _MOST_NAMED_CLASSES:
            order, width = np.arange(len(order)), 0.8
            axes.set(xlabel="Class", xticks=order, xticklabels=result.classes)
        for label, accuracy in (("Clean", result.clean_accuracy), ("Robust", result.robust_accuracy)):
            axes.bar(range(len(order)), 100 * accuracy[order], width, label=label)
        summary = f"Variation {result.clean_variation:.2f} clean, {result.robust_variation:.2f} robust"
        axes.title.set_text(f"{axes.get_title()}\n{summary}")
    return with_legend(figure)


def draw_privacy(results: Mapping[str, Sequence[Leakage]]) -> Any:
    figure, drawn = panels(results)
    for axes in figure.axes[1:]:
        axes.sharey(figure.axes[0])
    for axes, leaks in drawn:
        for shift, field in ((-0.2, "from_correctness"), (0.2, "from_confidence")):
            heights = [100 * getattr(leak, field) - 50 for leak in leaks]
            label = field.replace("_", " ").capitalize()
            axes.bar(np.arange(len(leaks)) + shift, heights, 0.38, bottom=50, label=label)
        axes.axhline(50, color="black", linewidth=0.8)
        axes.set_xticks(range(len(leaks)), [f"{leak.inputs}\np = {leak.p_value:.2g}" for leak in leaks])
        axes.set(ylabel="Membership accuracy (%)")
    return with_legend(figure)


def draw_smoothness(results: Mapping[str, Sequence[LayerSmoothness]]) -> Any:
    figure = new_figure(9, 4.6)
    titles = "Local Lipschitz constant", "Over the norm of the layer's output"
    fields = "lipschitz", "relative_lipschitz"
    for axes, field, title in zip(figure.subplots(1, 2), fields, titles, strict=True):
        for name, layers in results.items():
            points = [(layer.depth, getattr(layer, field)) for layer in layers]
            axes.plot(*zip(*points, strict=True), "o-", label=plain(name))
        axes.set(xlabel="Depth (1 is the logits)", ylabel=title, yscale="log", xlim=(0, 1.05))
    return with_legend(figure)


def draw_transferability(results: Sequence[Transfer]) -> Any:
    names = list(dict.fromkeys(cell.source for cell in results))
    attacks = grouped(results, lambda cell: cell.attack)
    side, margin = 1.5 + 0.45 * len(names), 0.07 * max(map(len, names))
    figure = new_figure(margin + len(attacks) * (side + 0.5) + 1, side + 0.7 * margin + 0.5)
    (row_of_axes,) = figure.subplots(1, len(attacks), sharey=True, squeeze=False)
    for axes, (attack, cells) in zip(row_of_axes, attacks.items(), strict=True):
        rates = np.full((len(names), len(names)), np.nan)
        for cell in cells:
            rates[names.index(cell.source), names.index(cell.target)] = 100 * cell.success_rate
        image = axes.imshow(rates, cmap="Blues", vmin=0, vmax=100)
        for row, column in np.argwhere(np.isfinite(rates)):
            colour = "white" if rates[row, column] > 55 else "black"
            axes.text(column, row, f"{rates[row, column]:.0f}", ha="center", va="center", color=colour)
        axes.set_xticks(range(len(names)), [*map(plain, names)], rotation=35, ha="right")
        axes.set_yticks(range(len(names)), [*map(plain, names)])
        axes.set(title=attack, xlabel="Target")
    figure.axes[0].set(ylabel="Source")
    figure.colorbar(image, ax=figure.axes, label="Success rate (%)")
    return figure
