"""Helpers that turn errors into refusals, and keep what a message quotes short."""

import contextlib
from collections.abc import Iterator, Sequence

from a3jax.core.errors import InputError

ErrorKinds = type[Exception] | tuple[type[Exception], ...]


@contextlib.contextmanager
def refusing(kinds: ErrorKinds, problem: str, remedy: str = "") -> Iterator[None]:
    """Turns an error of these kinds into "PROBLEM: ERROR. REMEDY". An `InputError` passes as it is."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{problem}: {error}. {remedy}".rstrip()) from error


@contextlib.contextmanager
def adding(before: str = "", after: str = "") -> Iterator[None]:
    """Puts more text around the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{before}{error}{after}") from error


def shortened(value: object, most: int = 80) -> str:
    """`value` as text that fits in a message, with its middle left out if it is too long."""
    text = str(value)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2) :]}"


def listed(names: Sequence[str], most: int = 20) -> str:
    """The first names with commas between, and the number of any others."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
