"""How a command and its flags are declared."""

from collections.abc import Callable
from typing import Any, NamedTuple

from absl import flags

# An absl definer, such as `flags.DEFINE_string`, the default and the help.
Flag = tuple[Any, Any, str]
# The flags' values as attributes: absl's `FlagValues`, or a namespace.
Values = Any


def text(description: str, default: str | None = None) -> Flag:
    return flags.DEFINE_string, default, description


def integer(description: str, default: int | None = None) -> Flag:
    return flags.DEFINE_integer, default, description


def switch(description: str, default: bool = False) -> Flag:
    return flags.DEFINE_boolean, default, description


class Command(NamedTuple):
    """A subcommand of `a3jax`. `run` is called with the flags' values, then the positional arguments."""

    name: str
    arguments: list[str]  # The last may end in "...", for one or more. One in square brackets is optional.
    flags: dict[str, Flag]
    summary: str
    run: Callable[..., None]


def command(synopsis: str, /, **own_flags: Flag) -> Callable[[Callable[..., None]], Command]:
    """Makes a function a command, from a synopsis such as "merge DIR FILE". --help shows its docstring."""
    name, *arguments = synopsis.split()
    return lambda run: Command(name, arguments, own_flags, run.__doc__ or "", run)
