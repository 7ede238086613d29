"""Reads safetensors files, and writes the converted checkpoints that a3jax keeps in that format."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from a3jax.convert.limits import MAX_ENTRIES, MAX_NAME_LENGTH, check_limit
from a3jax.convert.tensors import widened
from a3jax.core.errors import InputError

FORMAT_VERSION = "1"
_VERSION_KEY = "a3jax_format"
_START = re.compile(rb'.{4}\x00{4}\{\s*["}]', re.DOTALL)


def is_safetensors(head: bytes) -> bool:
    return bool(_START.match(head))


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    with safetensors.safe_open(path, "numpy") as file:
        if (version := (file.metadata() or {}).get(_VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(
                f"it has a3jax's format {version[:20]!r}, and this a3jax reads format {FORMAT_VERSION}. "
                "Convert the original again."
            )
        names = file.keys()
        check_limit(len(names), MAX_ENTRIES, "named tensors")
        check_limit(max(map(len, names), default=0), MAX_NAME_LENGTH, "characters in one name")
        return {name: widened(file.get_tensor(name)) for name in names}


def origin_of(path: Path) -> dict[str, str] | None:
    """Returns the `origin` saved in a converted file, or None if it is unreadable or of another format."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            origin = dict(file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return None
    return origin if origin.pop(_VERSION_KEY, None) == FORMAT_VERSION else None


def write_converted(path: Path, tensors: Mapping[str, np.ndarray], origin: Mapping[str, str]) -> None:
    """Writes the tensors into an existing file, with `origin` as metadata on how they were made."""
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(dict(tensors), path, {**origin, _VERSION_KEY: FORMAT_VERSION})
        path.chmod(mode)  # safetensors makes it private, which would shut colleagues out of a shared folder.
    except safetensors.SafetensorError as error:  # which is how safetensors reports a full disk
        raise OSError(str(error)) from error
