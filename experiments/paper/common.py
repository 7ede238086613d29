"""Makes a binary of a function of `a3jax.paper`."""

import inspect

from absl import flags

from a3jax import paper
from a3jax.cli.sweep import parse_seeds
from experiments.binary import Binary, Result

# A binary gets a flag for each of these that its function takes, with that function's default.
_SETTINGS = {
    "attacks": (flags.DEFINE_list, "The attacks to compare, by name."),
    "baseline": (flags.DEFINE_string, "The attack to compare with, by name."),
    "restarts": (flags.DEFINE_integer, "Restarts of each attack."),
    "steps": (flags.DEFINE_integer, "Attack steps in each restart."),
    "odi_steps": (flags.DEFINE_integer, "Steps along the starting direction in each restart."),
    "targets": (flags.DEFINE_integer, "The number of classes that MT-PGD aims at."),
    "gradients": (flags.DEFINE_integer, "The gradients for each image after which the attacks stop."),
    "seed": (flags.DEFINE_integer, "Picks every random draw."),
    "seeds": (flags.DEFINE_list, "The results are means over these, as in 0,1,2."),
    "screen": (
        flags.DEFINE_integer,
        "Run a3-plus first, and then attack only the images that it broke and this many of its nearest "
        "misses. The others count as robust.",
    ),
    "progress": (flags.DEFINE_boolean, "Show progress on standard error."),
}


def binary(name: str) -> Binary:
    function, own_flags = getattr(paper, name), {}
    for flag, parameter in inspect.signature(function).parameters.items():
        if flag in _SETTINGS:
            (definer, text), usual = _SETTINGS[flag], parameter.default
            own_flags[flag] = definer, list(map(str, usual)) if isinstance(usual, tuple) else usual, text

    def measure(subjects: list[paper.Subject], values: flags.FlagValues) -> Result:
        settings = {flag: values[flag].value for flag in own_flags}
        if "seeds" in settings:
            settings["seeds"] = parse_seeds(settings["seeds"])
        rows = function(subjects, out_dir=values.out, **settings)
        return rows, rows

    return Binary(name, measure, getattr(paper, f"draw_{name}"), own_flags, "runs/paper")
