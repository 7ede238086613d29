"""Table rows and a methods sentence, ready for a paper."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from a3jax.engine.model import VERDICT_DRAWS
from a3jax.evaluation.reports.printing import format_eps
from a3jax.evaluation.reports.report import OUTSIDE, Distances, Report
from a3jax.output import tables
from a3jax.publish import data_sets, runs
from a3jax.publish.attack_names import Described, attack_label, outside_attacks, own_attacks
from a3jax.publish.styles import LATEX, PLAIN, Markup, conditions, counted, interval
from a3jax.robustbench.entries import percent

_SPARSE = {
    "L0": "The radius is the number of pixels that could change, each by any amount and in all its channels.",
    "L0-entries": "The radius is the number of entries that could change by any amount, channel by channel.",
    "patch": "The pixels of one square could change by any amount, and the attack chose its place.",
}


class PaperText(NamedTuple):
    """A run's results and methods as text for a paper, as `paper_text` returns them.

    Attributes:
        latex_row: A table row for each radius, or one for minimal distances. The header is a comment.
        markdown_row: The same in Markdown.
        methods: A paragraph that describes the evaluation.
        latex_methods: The same in LaTeX, with citations.
        bibtex: The entries that it cites.
    """

    latex_row: str
    markdown_row: str
    methods: str
    latex_methods: str
    bibtex: str

    def __str__(self) -> str:
        titles = ("LaTeX row", "Markdown row", "Methods", "Methods in LaTeX", "BibTeX")
        return "\n\n".join(f"{title}:\n{text}" for title, text in zip(titles, self, strict=True) if text)


def paper_text(run: runs.RunOrFolder, name: str | None = None) -> PaperText:
    """Returns table rows, a methods paragraph and its citations for a finished run.

    `run` is a report, or the folder of one. `name` says what to call its model.
    """
    report, name = runs.open_finished(run, name)
    result = "Median distance" if isinstance(report, Distances) else "Robust (%)"
    header = ("Model", "Threat model", "Attack", "Images", "Clean (%)", result)
    latex_header = "% " + " & ".join(map(tables.latex_text, header))
    papers = dict.fromkeys(paper for attack in own_attacks(report) for paper in attack.papers)
    return PaperText(
        "\n".join([latex_header, *map(tables.latex_row, _rows(report, name, LATEX))]),
        tables.markdown(dict(zip(header, row, strict=True)) for row in _rows(report, name, PLAIN)),
        _methods(report, PLAIN),
        _methods(report, LATEX),
        "\n".join(paper.bibtex for paper in papers),
    )


def format_distance(distance: float) -> str:
    """Formats a median distance. It is "unknown" if half the images have no witness, or none is correct."""
    return f"{distance:.4g}" if math.isfinite(distance) else "unknown"


def _rows(report: Report, name: str, style: Markup) -> Iterator[list[str]]:
    if isinstance(report, Distances):
        results = {style.threat(report.norm): format_distance(report.median)}
    else:
        results = {style.threat(report.norm, p.eps): percent(p.robust_accuracy) for p in report.curve}
    attack = f"{attack_label(report)}, cut short" if report.cut_short else attack_label(report)
    for threat, result in results.items():
        setting = style.text(name), style.with_conditions(threat, conditions(report)), style.text(attack)
        yield [*setting, f"{report.n:,}", percent(report.clean_accuracy), result]


def _methods(report: Report, style: Markup) -> str:
    if isinstance(report, Distances):
        measured, threat = "the distance to the nearest adversarial image", style.threat(report.norm)
    else:
        measured, threat = "robust accuracy", style.threat(report.norm, *report.radii)
    if "bounds" not in report.conditions:
        threat += ", for inputs in [0, 1]"
    attacks = [_cited(attack, style) for attack in own_attacks(report)]
    if len(attacks) > 1:
        attacks[-1] += "; each on the images that were still unbroken"
    data = style.text(data_sets.identify(report).phrase)
    opening = f"We measured {measured} ({style.with_conditions(threat, conditions(report))}) on {data} with "
    closing = f"as implemented in a3jax {report.versions['a3jax']} (seed {report.seed})."
    rest = " ".join([closing, *_qualifications(report), *_results(report)])
    return f"{opening}{'; then '.join(attacks)}, {style.text(rest)}"


def _cited(attack: Described, style: Markup) -> str:
    phrase = style.text(attack.phrase)
    if attack.papers and style is LATEX:
        phrase += rf"~\cite{{{','.join(paper.key for paper in attack.papers)}}}"
    elif attack.papers:
        phrase += f" ({'; '.join(paper.short for paper in attack.papers)})"
    return ", ".join([phrase, *attack.details])


def _qualifications(report: Report) -> Iterator[str]:
    rule = report.restrictions.rule
    if report.norm in _SPARSE and not report.description.threat.code:
        yield _SPARSE[report.norm]
        if any(attack.name != "sparse-search" for attack in report.description.attacks):
            yield "The attacks' steps and searches were adapted to this threat model."
    if report.cut_short:
        yield (
            "The attack was cut short by its budget while it was still breaking images, so a larger budget "
            "may give a lower accuracy."
        )
    if len(report.radii) > 1:
        yield (
            "The radii were attacked from the largest down, an adversarial image counted at every radius "
            "that held it, and images that had withstood a larger radius were searched only once more."
        )
    if rule.targeted:
        yield "An adversarial image counted only if the model gave it its target class."
    if rule.reject_class is not None:
        yield (
            "An adversarial image counted only if it was both misclassified and accepted, with class "
            f"{rule.reject_class} standing for rejection. A rejected clean image counted as misclassified."
        )
    if rule.top_k > 1:
        yield (
            f"Accuracies are top-{rule.top_k}, so an adversarial image counted only if its label was not "
            f"among the {rule.top_k} highest logits."
        )
    if report.has_goal_function:
        yield "An image counted as misclassified where the goal function of the model's output was positive."
    if rule.needs_margin or report.has_goal_function:
        yield "In place of cross-entropy or DLR, any attack maximised the margin of this goal."
    if report.stochastic:
        averaged = f"gradients were averaged over {report.search_draws} draws and "
        gradients = averaged if report.backward_passes else ""
        yield f"The model is randomised, so {gradients}accuracies are means over {VERDICT_DRAWS} fresh draws."
    for name, broken in outside_attacks(report).items():
        yield (
            f"Adversarial images from an outside attack, {name}, were verified and merged in, which broke "
            f"{counted(broken, 'more image')}."
        )
    if codes := [finding.code for finding in report.findings if finding.code != "randomised"]:
        yield f"The evaluation's checks flagged: {', '.join(codes)}."
    yield from (note for note in report.notes if OUTSIDE not in note)


def _results(report: Report) -> Iterator[str]:
    opening = f"Clean accuracy was {report.clean_accuracy:.2%}, and"
    if isinstance(report, Distances):
        images = counted(report.clean_count, "correctly classified image")
        yield f"{opening} the median distance of the {images} was {format_distance(report.median)}."
        if report.robust_count:
            yield f"No adversarial image was found for {report.robust_count:,} of them."
        yield "Each distance is an upper bound on the true minimum."
    elif len(report.radii) > 1:
        points = (f"{p.robust_accuracy:.2%} at {format_eps(p.eps, report.norm)}" for p in report.curve)
        yield f"{opening} robust accuracy {', '.join(points)}."
    else:
        robust, bounds = report.robust_accuracy, interval(report.robust_accuracy, report.n)
        yield f"{opening} robust accuracy {robust:.2%} (95% Clopper-Pearson interval {bounds})."
