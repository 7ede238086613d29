"""How a report and the figures in it are shown, as text and in a notebook."""

import textwrap
from typing import TYPE_CHECKING, TypeGuard

from scipy import special

from a3jax.core.sparse import Sparse
from a3jax.core.threat import BUILT_IN_THREATS
from a3jax.output import tables

if TYPE_CHECKING:
    from a3jax.evaluation.reports.report import Distances, Finding, Report

_PARTIAL = "PARTIAL: the run was stopped, so it overstates robustness. Run it again."
_CUT_SHORT = (
    "a3-plus ran out of gradients before further breaks had become unlikely. A larger budget may find more."
)
_RAN_ITS_COURSE = "a3-plus went on until nothing more was falling."


def as_text(report: "Report") -> str:
    def accuracy(name: str, share: float, count: int) -> str:
        return "{:<16} {:>7}  {}, 95% interval {}".format(name, *_cells(report, share, count))

    lines = [accuracy("Clean accuracy", report.clean_accuracy, report.clean_count)]
    if _is_distances(report):
        lines += [*_median(report), "Robust accuracy"]
        points = report.typical_points
    else:
        lines.append(accuracy("Robust accuracy", report.robust_accuracy, report.robust_count))
        points = report.curve[-2::-1]
    lines += [
        accuracy(f"  at {format_eps(p.eps, report.norm)}", p.robust_accuracy, p.robust_count) for p in points
    ]
    lines += [*format_remarks(report.findings, report.notes), *_ending(report)]
    if len(report.shares) > 1:
        lines += [
            f"  {share.name:<14} broke {share.broken:>6,} in {share.forward_passes:>11,} forward and "
            f"{share.backward_passes:>11,} backward passes"
            for share in report.shares
        ]
    return "\n  ".join([_heading(report), *lines, _cost(report)])


def as_html(report: "Report") -> str:
    points, median = (report.typical_points, _median(report)) if _is_distances(report) else (report.curve, [])
    accuracies = {"Clean": (report.clean_accuracy, report.clean_count)} | {
        f"Robust at {format_eps(p.eps, report.norm)}": (p.robust_accuracy, p.robust_count) for p in points
    }
    columns = ("", "Accuracy", "Images", "95% interval")
    rows = [
        dict(zip(columns, (name, *_cells(report, *own)), strict=True)) for name, own in accuracies.items()
    ]
    remarks = [*(f"Finding {finding}" for finding in report.findings), *(f"Note: {n}" for n in report.notes)]
    return tables.html(rows, _heading(report), [*median, *remarks, *_ending(report), _cost(report)])


def format_remarks(findings: list["Finding"], notes: list[str]) -> list[str]:
    """The findings and notes as lines of text, which the caller indents by two spaces."""
    wrapped = (textwrap.wrap(f"Finding {finding}", 98, subsequent_indent="  ") for finding in findings)
    return [*(line for lines in wrapped for line in lines), *(f"Note: {note}" for note in notes)]


def _is_distances(report: "Report") -> TypeGuard["Distances"]:
    return report.kind == "distances"


def _heading(report: "Report") -> str:
    title = f"{report.description.attack_label} at {report.norm} eps={format_eps(report.eps, report.norm)}"
    if _is_distances(report):
        title = f"Minimal {report.norm} distances"
    conditions = (f"with {text}" for text in report.condition_phrases)
    heading = ", ".join([title, f"seed {report.seed}", *conditions])
    return f"{_PARTIAL}\n{heading}" if report.partial else heading


def _cells(report: "Report", share: float, count: int) -> tuple[str, str, str]:
    counted = f"mean over {report.n:,} images" if report.stochastic else f"{count:,}/{report.n:,}"
    return f"{share:.2%}", counted, "{:.2%} to {:.2%}".format(*confidence_interval(share, report.n))


def _median(report: "Distances") -> list[str]:
    median = (
        f"Median distance  {report.median:.5g}, of the {report.clean_count:,} correctly classified images"
    )
    unbroken = f"No witness was found for {report.robust_count:,} of them"
    return [median, unbroken] if report.robust_count else [median]


def _ending(report: "Report") -> list[str]:
    if report.cut_short is None:
        return []
    return [_CUT_SHORT if report.cut_short else _RAN_ITS_COURSE]


def _cost(report: "Report") -> str:
    return (
        f"{report.forward_passes:,} forward and {report.backward_passes:,} backward passes in "
        f"{duration(report.seconds)} on {report.device} "
        f"(a3jax {report.versions['a3jax']}, jax {report.versions['jax']})"
    )


def confidence_interval(share: float, n: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval."""
    k = share * n
    low = special.betaincinv(k, n - k + 1, 0.025) if share > 0 else 0.0
    high = special.betaincinv(k + 1, n - k, 0.975) if share < 1 else 1.0
    return float(low), float(high)


def is_counted(norm: str) -> bool:
    """Whether this norm's eps is a whole number of pixels."""
    return any(
        issubclass(kind, Sparse) for name, kind in BUILT_IN_THREATS.items() if name.lower() == norm.lower()
    )


def format_eps(eps: float, norm: str = "") -> str:
    """A radius as text, such as 8/255 if it is exactly that. It is never rounded: 0.031 is another radius."""
    if is_counted(norm) and eps == int(eps):
        return str(int(eps))
    levels = round(eps * 255, 3)
    return f"{levels:g}/255" if len(repr(eps)) > 8 and levels / 255 == eps else repr(eps)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
