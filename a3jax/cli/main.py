"""Picks the command, and turns a refusal into one message and an exit status."""

import sys
from collections.abc import Sequence

from a3jax.cli import commands, options, process, publish, robustbench, sweep
from a3jax.cli.command import Command
from a3jax.core.errors import InputError
from a3jax.version import __version__

# Each function that `@command` decorates, in the order in which --help lists them.
COMMANDS = {
    member.name: member
    for module in (commands, robustbench, sweep, publish)
    for member in vars(module).values()
    if isinstance(member, Command)
}
_HELP = {"-h", "--help", "--helpshort", "--helpfull"}


def usage() -> str:
    listing = [f"  {name:<13}{command.summary}" for name, command in COMMANDS.items()]
    hint = "a3jax COMMAND --help lists its flags."
    return "\n".join(["Usage: a3jax COMMAND [--flag=VALUE ...]", *listing, hint])


def _dispatch(name: str, arguments: Sequence[str]) -> None:
    if name not in COMMANDS:
        raise InputError(f"{name!r} is not a command.\n{usage()}")
    command = COMMANDS[name]
    values = options.define(command.flags)
    synopsis = " ".join(["a3jax", name, *command.arguments, "[--flag=VALUE ...] [--flagfile=FILE]"])
    if _HELP.intersection(arguments):
        listing = [f"  --{flag:<21}{values[flag].help}" for flag in command.flags]
        print(f"Usage: {synopsis}", command.summary, *listing, sep="\n")
        return
    others = options.parse(values, arguments)
    required = [argument for argument in command.arguments if not argument.startswith("[")]
    if len(others) < len(required):
        raise InputError(f"{required[len(others)]} is missing. Usage: {synopsis}")
    if len(others) > len(command.arguments) and "..." not in "".join(command.arguments):
        raise InputError(f"{others[len(command.arguments)]!r} is not a flag. Usage: {synopsis}")
    if "cluster" in values:
        process.join_pod(values)
    with process.hosts_in_step():
        command.run(values, *others)


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in {*_HELP, "help"}:
        print(usage())
        return 0
    if arguments[0] == "--version":
        print(f"a3jax {__version__}")
        return 0
    return process.exit_status(lambda: _dispatch(arguments[0], arguments[1:]))


def run() -> None:
    process.cache_compilations()
    sys.exit(main(sys.argv[1:]))
