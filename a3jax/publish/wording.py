"""Table rows and a methods sentence, ready for a paper."""

import math
from typing import NamedTuple

from a3jax.engine.model import VERDICT_DRAWS
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.report import OUTSIDE, Report, format_eps
from a3jax.output import tables
from a3jax.publish import data_sets, runs
from a3jax.publish.attack_names import Described, attack_label, counted, outside_attacks, own_attacks
from a3jax.publish.styles import LATEX, PLAIN, Style

_SPARSE = {
    "L0": "The radius is the number of pixels that could change, each by any amount and in all its channels.",
    "L0-entries": "The radius is the number of entries that could change by any amount, channel by channel.",
    "patch": "The pixels of one square could change by any amount, and the attack chose its place.",
}


class PaperText(NamedTuple):
    """What `paper_text` returns.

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
    """Rows and sentences for a report or its folder. `name` is the model's. A partial run is refused."""
    report, name = runs.open_finished(run, name)
    result = "Median distance" if isinstance(report, Distances) else "Robust (%)"
    header = ("Model", "Threat model", "Attack", "Images", "Clean (%)", result)
    latex_rows = [" & ".join(row) + r" \\" for row in _rows(report, name, LATEX)]
    papers = dict.fromkeys(paper for attack in own_attacks(report) for paper in attack.papers)
    return PaperText(
        "\n".join(["% " + " & ".join(map(tables.latex_text, header)), *latex_rows]),
        tables.markdown(dict(zip(header, row, strict=True)) for row in _rows(report, name, PLAIN)),
        _methods(report, PLAIN),
        _methods(report, LATEX),
        "\n".join(paper.bibtex for paper in papers),
    )


def format_distance(distance: float) -> str:
    """A median is infinite if half the images have no witness, and NaN if none is classified correctly."""
    return f"{distance:.4g}" if math.isfinite(distance) else "unknown"


def _rows(report: Report, name: str, style: Style) -> list[list[str]]:
    results: list[tuple[list[float], str]]
    if isinstance(report, Distances):
        results = [([], format_distance(report.median))]
    else:
        results = [([point.eps], f"{100 * point.robust_accuracy:.2f}") for point in report.curve]
    return [
        [
            style.text(name),
            style.threat(report.norm, radii) + style.conditions(report),
            style.text(attack_label(report) + (", cut short" if report.cut_short else "")),
            f"{report.n:,}",
            f"{100 * report.clean_accuracy:.2f}",
            result,
        ]
        for radii, result in results
    ]


def _methods(report: Report, style: Style) -> str:
    def cited(attack: Described) -> str:
        citation = style.cite(attack.papers) if attack.papers else ""
        return style.text(attack.phrase) + citation + "".join(f", {detail}" for detail in attack.details)

    attacks, minimal = own_attacks(report), isinstance(report, Distances)
    usual_range = "" if "bounds" in report.conditions else ", for inputs in [0, 1]"
    threat = (
        style.threat(report.norm, [] if minimal else report.radii) + usual_range + style.conditions(report)
    )
    opening = (
        f"We measured {'the distance to the nearest adversarial image' if minimal else 'robust accuracy'} "
        f"({threat}) on {style.text(data_sets.identify(report).phrase)} with "
        + "; then ".join(map(cited, attacks))
        + "; each on the images that were still unbroken" * (len(attacks) > 1)
        + style.text(f", as implemented in a3jax {report.versions['a3jax']} (seed {report.seed}).")
    )
    sentences = [*_qualifications(report), _result(report)]
    return " ".join([opening, *map(style.text, sentences)])


def _qualifications(report: Report) -> list[str]:
    sentences = []
    if report.norm in _SPARSE and not report.description.threat.code:
        sentences.append(_SPARSE[report.norm])
        if any(attack.name != "sparse-search" for attack in report.description.attacks):
            sentences.append("The attacks' steps and searches were adapted to this threat model.")
    if report.cut_short:
        sentences.append(
            "The attack was cut short by its budget while it was still breaking images, so a larger budget "
            "may give a lower accuracy."
        )
    if len(report.radii) > 1:
        sentences.append(
            "The radii were attacked from the largest down, an adversarial image counted at every radius "
            "that held it, and images that had withstood a larger radius were searched only once more."
        )
    if report.targets is not None:
        sentences.append("An adversarial image counted only if the model gave it its target class.")
    sentences += _on_goal(report)
    if report.stochastic:
        gradients = f"gradients were averaged over {report.search_draws} draws and " * (
            report.backward_passes > 0
        )
        sentences.append(
            f"The model is randomised, so {gradients}accuracies are means over {VERDICT_DRAWS} fresh draws."
        )
    sentences += [
        f"Adversarial images from an outside attack, {name}, were verified and merged in, which broke "
        f"{counted(broken, 'more image')}."
        for name, broken in outside_attacks(report).items()
    ]
    if codes := [finding.code for finding in report.findings if finding.code != "randomised"]:
        sentences.append(f"The evaluation's checks flagged: {', '.join(codes)}.")
    return sentences + [note for note in report.notes if OUTSIDE not in note]


def _on_goal(report: Report) -> list[str]:
    rule, sentences = report.restrictions.rule, []
    if rule.reject_class is not None:
        sentences.append(
            f"An adversarial image counted only if it was both misclassified and accepted, with class "
            f"{rule.reject_class} standing for rejection. A rejected clean image counted as misclassified."
        )
    if rule.top > 1:
        sentences.append(
            f"Accuracies are top-{rule.top}, so an adversarial image counted only if its label was not among "
            f"the {rule.top} highest logits."
        )
    if report.has_goal_function:
        sentences.append(
            "An image counted as misclassified where the goal function of the model's output was positive."
        )
    if rule.needs_margin or report.has_goal_function:
        sentences.append("In place of cross-entropy or DLR, any attack maximised the margin of this goal.")
    return sentences


def _result(report: Report) -> str:
    opening = f"Clean accuracy was {report.clean_accuracy:.2%}, and"
    if isinstance(report, Distances):
        images = counted(report.clean_count, "correctly classified image")
        unbroken = f" No adversarial image was found for {report.robust_count:,} of them."
        return (
            f"{opening} the median distance of the {images} was {format_distance(report.median)}."
            f"{unbroken * bool(report.robust_count)} Each distance is an upper bound on the true minimum."
        )
    low, high = report.robust_interval
    robust = f"{report.robust_accuracy:.2%} (95% Clopper-Pearson interval {low:.2%} to {high:.2%})"
    if len(report.radii) > 1:
        robust = ", ".join(
            f"{p.robust_accuracy:.2%} at {format_eps(p.eps, report.norm)}" for p in report.curve
        )
    return f"{opening} robust accuracy {robust}."
