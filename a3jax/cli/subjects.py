"""Flags that name a list of models, each with its own checkpoint, data and threat model."""

import functools
import glob
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from absl import flags

from a3jax import demo
from a3jax.cli import options, sources
from a3jax.cli.command import Flag, Values, text
from a3jax.core.errors import InputError, adding
from a3jax.data.paths import local_path
from a3jax.subjects import Subject, distinct

Settings = dict[str, Any]

_COMMON = options.MODEL | options.DATA | options.shared("norm", "eps")
_OWN = _COMMON | {"name": text("What to call the model in the results.")}
FLAGS: dict[str, Flag] = _COMMON | {
    "model": (
        flags.DEFINE_multi_string,
        [],
        "Once for each model, named as for `a3jax evaluate`. Flags for that model alone may follow, as in "
        "--model='wrn-28-10 --checkpoint=a.pt --eps=4/255 --name=mine'.",
    ),
    "checkpoint": text("A checkpoint, or a pattern such as 'runs/*.pt' for several."),
}


def demo_defaults(given: Settings) -> Settings:
    return fill_in(given, sources.DEMO, demo.EPS) if given["model"] == sources.DEMO else {}


def fill_in(given: Settings, data: str, linf_eps: float | str) -> Settings:
    """A model's usual data and Linf radius, where the flags name no other data or norm."""
    defaults: Settings = {} if "dataset" in given else {"data": data}
    return defaults | ({"eps": str(linf_eps)} if given.get("norm", "Linf").lower() == "linf" else {})


def from_flags(
    values: Values,
    models: Sequence[str] | None = None,
    defaults: Callable[[Settings], Settings] = demo_defaults,
    whole_output: bool = False,
) -> list[Subject]:
    """Returns a `Subject` for each --model. Its own flags come first, then common ones, then `defaults`."""
    common = _given(values, _COMMON)
    listed: list[Settings] = []
    for line in values.model if models is None else models:
        given = common | own_settings(line)
        listed += _each_checkpoint(defaults(given) | given)
    if not listed:
        raise InputError("--model is missing. Give it once for each model, as in --model=demo.")
    return distinct(_subject(_name(settings, listed), settings, whole_output) for settings in listed)


def _given(values: Values, table: Mapping[str, Flag]) -> Settings:
    return {name: values[name].value for name in table if values[name].present}


def own_settings(line: str) -> Settings:
    """Parses one value of --model, such as "wrn-28-10 --checkpoint=a.pt", into flags by name."""
    # Split at each flag and not at each space, so that a path needs no quotes of its own.
    model, *arguments = re.split(r"\s+(?=--)", line.strip())
    values = options.define(_OWN)
    known = ", ".join(f"--{name}=" for name in _OWN if name != "model")
    with adding(f"In --model={line!r}: ", f"\nA model's own flags are {known}."):
        options.parse(values, [f"--model={model}", *arguments])
    return _given(values, _OWN)


def _each_checkpoint(settings: Settings) -> list[Settings]:
    """Expands a pattern in --checkpoint. One with no match stays, to be reported as a missing file."""
    pattern = local_path(settings.get("checkpoint") or ".")
    matches = [] if pattern.exists() else sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    return [settings | {"checkpoint": match} for match in matches] or [settings]


def _name(own: Settings, listed: Sequence[Settings]) -> str:
    """Names a model in the results. If several share a name, the settings that differ are added to it."""

    def base(settings: Settings) -> str:
        return settings.get("name") or settings["model"]

    namesakes = [other for other in listed if base(other) == base(own)]
    differing = [key for key in own if key != "name" and any(x.get(key) != own[key] for x in namesakes)]
    return " ".join([base(own), *(str(own[key]) for key in differing)])


def _subject(name: str, settings: Settings, whole_output: bool) -> Subject:
    by_norm = options.parse_norms(settings.get("eps"))
    is_one_threat = len(by_norm) < 2 or "norm" in settings
    eps = settings.get("eps") if is_one_threat else None
    source, search = options.source_and_search(SimpleNamespace(**settings | {"eps": eps}))
    sources.check_model(source)  # a misspelt name should not wait for its turn
    (norm, radii), *others = [(search["norm"], search["eps"] or ())] if is_one_threat else by_norm.items()
    load = functools.partial(sources.load_inputs, source, whole_output)
    return Subject(name, load, norm, tuple(radii), source, _published_as(source, norm), dict(others))


def _published_as(source: sources.Source, norm: str) -> tuple[str, str] | None:
    """The data set and name under which figures were published for this model, data and norm, if any."""
    entry = sources.find_entry(source)
    if not entry or entry.threat_model.lower() != norm.lower() or "corruption" in source:
        return None
    return (entry.dataset, entry.name) if source.get("dataset") == entry.dataset else None
