"""Fills in the HTML templates. Every value is escaped."""

from typing import Any

import jinja2

from a3jax.evaluation.reports.report import format_eps
from a3jax.version import __version__

_NORMS = {"Linf": "L∞"}


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("a3jax.publish"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": "{:.2%}".format, "thousands": "{:,}".format}
    return environment.get_template(template).render(version=__version__, **values)


def threat_title(norm: str, eps: float | None) -> str:
    return _NORMS.get(norm, norm) + ("" if eps is None else f", ε = {format_eps(eps, norm)}")
