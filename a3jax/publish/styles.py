"""How names, counts and threat models are written in plain text, in LaTeX and on a page."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from a3jax.evaluation.reports.printing import confidence_interval, format_eps
from a3jax.evaluation.reports.report import Report
from a3jax.output import tables


class Markup(NamedTuple):
    text: Callable[[str], str]  # escapes a user's text
    norms: dict[str, str]  # the symbols for norms, by name
    radii: str  # a template such as "eps = {}"

    def threat(self, norm: str, *radii: float) -> str:
        shown = [format_eps(eps, norm) for eps in radii]
        if norm == "patch" and radii:
            return self.text(f"{joined_by_and([f'{side} × {side}' for side in shown])} patch")
        name = self.norms.get(norm) or self.text(norm)
        return f"{name}, {self.radii.format(', '.join(shown))}" if radii else name

    def with_conditions(self, threat: str, conditions: str) -> str:
        return ", ".join(filter(None, [threat, conditions and f"with {self.text(conditions)}"]))


TEX_NORMS = {"Linf": r"$\ell_\infty$", "L2": r"$\ell_2$", "L1": r"$\ell_1$", "L0": r"$\ell_0$"}
PLAIN = Markup(tables.one_line, {}, "eps = {}")
PAGE = Markup(tables.one_line, {"Linf": "L∞"}, "ε = {}")
LATEX = Markup(tables.latex_text, TEX_NORMS | {"L0-entries": r"$\ell_0$ over entries"}, r"$\epsilon = {}$")


def joined_by_and(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def conditions(report: Report) -> str:
    """Words a run's bounds, mask, goal and surrogate to follow "with". It is empty for a standard run."""
    return joined_by_and(report.condition_phrases)


def counted(count: float, noun: str, plural: str = "") -> str:
    return f"{count:,.10g} {noun if count == 1 else plural or noun + 's'}"


def interval(accuracy: float, n: int) -> str:
    return "{:.2%} to {:.2%}".format(*confidence_interval(accuracy, n))
