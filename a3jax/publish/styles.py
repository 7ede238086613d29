"""How names, threat models and citations are written in plain text and in LaTeX."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from a3jax.evaluation.reports.report import Report, format_eps
from a3jax.output import tables
from a3jax.publish.citations import Citation

TEX_NORMS = {"Linf": r"$\ell_\infty$", "L2": r"$\ell_2$", "L1": r"$\ell_1$", "L0": r"$\ell_0$"}
TEX_NORMS["L0-entries"] = r"$\ell_0$ over entries"


class Style(NamedTuple):
    text: Callable[[str], str]
    norm: Callable[[str], str]
    radii: str  # a template
    cite: Callable[[tuple[Citation, ...]], str]

    def threat(self, norm: str, radii: Sequence[float]) -> str:
        shown = [format_eps(eps, norm) for eps in radii]
        if norm == "patch" and radii:
            return self.text(f"{listed([f'{side} × {side}' for side in shown])} patch")
        return self.norm(norm) + (self.radii.format(", ".join(shown)) if radii else "")

    def conditions(self, report: Report) -> str:
        """What follows the threat: the bounds, mask, goal and surrogate, or nothing in a standard run."""
        phrases = report.condition_phrases
        return f", with {self.text(listed(phrases))}" if phrases else ""


def listed(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


PLAIN = Style(
    tables.one_line, tables.one_line, ", eps = {}", lambda papers: f" ({'; '.join(p.short for p in papers)})"
)
LATEX = Style(
    tables.latex_text,
    lambda norm: TEX_NORMS.get(norm) or tables.latex_text(norm),
    r", $\epsilon = {}$",
    lambda papers: rf"~\cite{{{','.join(p.key for p in papers)}}}",
)
