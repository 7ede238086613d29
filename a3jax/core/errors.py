"""Refusals and interruptions."""


class InputError(ValueError):
    """Something handed to a3jax can't be used. The text names the cause and the remedy."""


class Interrupted(KeyboardInterrupt):
    """The run was stopped by Ctrl-C or SIGTERM, here or on another host."""

    exit_status = 130


def first_line(error: Exception) -> str:
    """Another library's error, short enough to quote in a message of ours."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}"
