"""What several analyses take from their flags: threat models, a search and further sets of images."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from absl import flags

from a3jax import InputError
from a3jax.cli import options, sources
from a3jax.cli.command import Flag
from a3jax.subjects import Subject

# Makes a further set from the model's test images and labels. A stand-in is a built-in one, such as noise.
Maker = Callable[[Any, Any], tuple[Any, Any]]

SEED = options.shared("seed")
SEARCH = options.shared("attack", "budget", "seed", "batch_size", "progress")


def with_threats(subjects: Sequence[Subject]) -> list[tuple[Subject, dict[str, Any]]]:
    """Pairs each subject with its norm and eps. A missing radius is refused now, and not at its turn."""
    return [(subject, {"norm": subject.norm, "eps": subject.eps}) for subject in subjects]


def common_threat(subjects: Sequence[Subject]) -> dict[str, Any]:
    (first, threat), *others = with_threats(subjects)
    if differing := [subject.name for subject, own in others if own != threat]:
        raise InputError(
            f"This analysis compares models under one threat, and those of {first.name} and {differing[0]} "
            "differ. Give all of them one --norm and --eps."
        )
    return threat


def search(values: flags.FlagValues) -> dict[str, Any]:
    """`evaluate`'s arguments from the flags of `SEARCH`."""
    return {name: values[name].value for name in SEARCH} | {"budget": options.parse_budget(values.budget)}


def sets_flag(what: str, stand_ins: Mapping[str, Maker]) -> Flag:
    forms = f"a name and data flags, as in 'mine --data=FILE.npz'; or a stand-in: {', '.join(stand_ins)}"
    return flags.DEFINE_multi_string, [], f"{what}: {forms}."


def named_sets(flag: flags.Flag, stand_ins: Mapping[str, Maker]) -> dict[str, Maker]:
    """The sets of a `sets_flag`. Files are opened now, so that a mistake shows before the work."""
    if not flag.value:
        raise InputError(f"--{flag.name} is missing. {flag.help}")
    sets: dict[str, Maker] = {}
    for line in flag.value:
        name, *arguments = re.split(r"\s+(?=--)", line.strip())
        if name in sets:
            raise InputError(f"--{flag.name} has two sets called {name!r}. Give each its own name.")
        if name.startswith("--") or not (arguments or name in stand_ins):
            raise InputError(f"--{flag.name}={line!r} names no set. {flag.help}")
        sets[name] = _loaded(arguments) if arguments else stand_ins[name]
    return sets


def _loaded(arguments: Sequence[str]) -> Maker:
    values = options.define(options.DATA)
    options.parse(values, arguments)
    data = sources.load_data(options.given(values))
    return lambda images, labels: data
