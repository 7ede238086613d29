"""Reads a PyTorch or safetensors checkpoint into NumPy arrays."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from a3jax.convert.converted import is_safetensors, read_safetensors
from a3jax.convert.file_kinds import RECIPES
from a3jax.convert.formats import open_contents
from a3jax.convert.limits import MAX_FILE_SIZE, check_expansion, check_limit
from a3jax.convert.state_dicts import UnknownKey, choose_state_dict
from a3jax.convert.tensors import parse_tensor
from a3jax.convert.unpickle import Placeholder
from a3jax.core.errors import InputError


def read_checkpoint(
    path: str | os.PathLike[str], *, key: str | None = None, prefer: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """The state dict in a checkpoint, read without PyTorch and without running its code.

    The weights are found under any key, in dictionaries, lists and objects. A group of tensors counts as
    weights if one of its names is or ends in `weight` or `bias`. Sparse, quantised, float8, big-endian and
    meta tensors are refused.

    Limits keep a small file from taking much memory or time. The file may have 32 GB, and may expand to 32
    times its size plus 1 MiB. It may hold 10,000,000 pickle instructions, 100,000 named tensors and modules,
    100 levels of nesting, names of 2,000 characters and tensors of 32 dimensions.

    Args:
        path: A checkpoint in either of PyTorch's formats, or a safetensors file.
        key: Which state dict to take from a file that has several, as a path such as "nets/0". Its first
            steps are enough if they lead to only one, and "." is the top level.
        prefer: Keys to try in turn, if the file has several state dicts and `key` is None.

    Returns:
        The tensors by name, in PyTorch's layouts and the file's types, but bfloat16 widened to float32.

    Raises:
        InputError: The file can't be read, isn't a checkpoint, or leaves open which weights are meant.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The checkpoint must be a file's path, not {type(path).__name__}.")
    if not isinstance(key, str | None):
        raise InputError(f'The checkpoint key must be a string such as "ema" or "nets/0", not {key!r}.')
    with explaining_failure(f"the checkpoint {path}"):
        return _read(Path(path), key, prefer)


@contextlib.contextmanager
def explaining_failure(subject: str) -> Iterator[None]:
    """Turns whatever goes wrong in reading a file into one refusal."""
    try:
        yield
        return
    except UnknownKey as error:
        raise UnknownKey(f"Can't read {subject}: {error}") from None
    except InputError as error:
        reason = str(error)
    except PermissionError:
        reason = "permission is denied. Make the file readable."
    except MemoryError:
        reason = "it doesn't fit in memory. Save only the network's state_dict()."
    except Exception as error:  # Damage can surface as nearly any exception, from zipfile or the pickle.
        reason = f"it is damaged ({type(error).__name__}: {str(error)[:200]}). Download or copy it again."
    raise InputError(f"Can't read {subject}: {reason}")


def _read(path: Path, key: str | None, prefer: Sequence[str]) -> dict[str, np.ndarray]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some impossible paths)
        raise InputError("there is no such file. Check the path.")
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise InputError(
            f"it is a folder. Pass the file that torch.save wrote. For Orbax's or Keras's, {RECIPES}"
        )
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is a pipe or a device. Save it to a file first.")
    if status.st_size == 0:
        raise InputError("it is empty. Download or copy it again.")
    check_limit(status.st_size, MAX_FILE_SIZE, "bytes")
    with path.open("rb") as file:
        if is_safetensors(file.peek()):
            if key not in (None, "."):
                raise UnknownKey("it is a safetensors file, with one set of weights. Leave the key out.")
            return read_safetensors(path)
        saved, read_storage = open_contents(file, status.st_size)
        return read_tensors(choose_state_dict(saved, key, prefer), read_storage, status.st_size)


def read_tensors(
    saved: Mapping[str, Placeholder], read_storage: Callable[[str], bytes], file_size: int
) -> dict[str, np.ndarray]:
    """The values of these tensors. Each storage is read once, and only one is held at a time."""
    tensors = {name: parse_tensor(name, value) for name, value in saved.items()}
    check_expansion(sum(tensor.nbytes for tensor in tensors.values()), file_size)
    names_by_storage: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        names_by_storage.setdefault(tensor.storage_key, []).append(name)
    arrays: dict[str, np.ndarray] = {}
    for storage_key, names in names_by_storage.items():
        storage = read_storage(storage_key)
        arrays |= {name: tensors[name].read(storage) for name in names}
    return {name: arrays[name] for name in tensors}
