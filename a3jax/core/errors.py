"""Refusals and interruptions, with the helpers that word a refusal."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

ErrorKinds = type[Exception] | tuple[type[Exception], ...]


class InputError(ValueError):
    """Something handed to a3jax can't be used. The text names the cause and the remedy."""


class Interrupted(KeyboardInterrupt):
    """The run was stopped by Ctrl-C or SIGTERM, here or on another host."""

    exit_status = 130


def first_line(error: Exception) -> str:
    """Another library's error, short enough to quote in a message of ours."""
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line[:400]}"


def out_of_memory(error: BaseException) -> bool:
    """Whether JAX or PyTorch ran out of memory. After a program's first call, JAX raises a `ValueError`."""
    signs = "resource_exhausted", "out of memory", "alloc_failed", "can't allocate memory"
    return isinstance(error, RuntimeError | ValueError) and any(sign in str(error).lower() for sign in signs)


def checked_count(value: int, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number, at least {least}, and is {value!r}.")
    return int(value)


def is_number(value: Any, least: float) -> bool:
    """Whether it is one finite number, and at least `least`."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and least <= float(value) < math.inf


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
