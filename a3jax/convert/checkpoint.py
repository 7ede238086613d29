"""Reads checkpoints and saved data sets into NumPy arrays, without PyTorch and without running their code."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from a3jax.convert.converted import is_safetensors, read_safetensors
from a3jax.convert.formats import RECIPES, open_contents
from a3jax.convert.limits import MAX_FILE_SIZE, check_limit
from a3jax.convert.state_dicts import UnknownKey, choose_state_dict
from a3jax.convert.tensors import is_tensor, read_tensors
from a3jax.convert.unpickle import Placeholder
from a3jax.core.errors import InputError

_MAX_PARTS = 100


def read_checkpoint(
    path: str | os.PathLike[str], *, key: str | None = None, prefer: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Reads the state dict in a checkpoint, without PyTorch and without running the file's code.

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
        size = _checked_size(Path(path))
        with Path(path).open("rb") as file:
            if not is_safetensors(file.peek()):
                saved, read_storage = open_contents(file, size)
                return read_tensors(choose_state_dict(saved, key, prefer), read_storage, size)
        if key not in (None, "."):
            raise UnknownKey("it is a safetensors file, with one set of weights. Leave the key out.")
        return read_safetensors(Path(path))


def read_saved_data(path: Path) -> dict[str, np.ndarray]:
    """Reads a data file's tensors and lists of integers. Unnamed ones are arr_0 and so on, as in NumPy."""
    with explaining_failure(f"the data file {path}"), path.open("rb") as file:
        size = _checked_size(path)
        saved, read_storage = open_contents(file, size)
        parts = _parts(saved)
        tensors = read_tensors({name: x for name, x in parts.items() if is_tensor(x)}, read_storage, size)
        return tensors | {name: np.array(x, np.int64) for name, x in parts.items() if _is_labels(x)}


@contextlib.contextmanager
def explaining_failure(subject: str) -> Iterator[None]:
    """Turns whatever goes wrong in reading a file into one refusal."""
    try:
        yield
        return
    except InputError as error:
        raise type(error)(f"Can't read {subject}: {error}") from None
    except PermissionError:
        reason = "permission is denied. Make the file readable."
    except MemoryError:
        reason = "it doesn't fit in memory. Save only the network's state_dict()."
    except Exception as error:  # Damage can surface as nearly any exception, from zipfile or the pickle.
        reason = f"it is damaged ({type(error).__name__}: {str(error)[:200]}). Download or copy it again."
    raise InputError(f"Can't read {subject}: {reason}")


def _checked_size(path: Path) -> int:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for some impossible paths)
        raise InputError("there is no such file. Check the path.")
    if path.is_dir():
        raise InputError(
            f"it is a folder. Pass the file that torch.save wrote. For Orbax or Keras, {RECIPES}"
        )
    if not path.is_file():
        raise InputError("it is a pipe or a device. Save it to a file first.")
    if not (size := path.stat().st_size):
        raise InputError("it is empty. Download or copy it again.")
    check_limit(size, MAX_FILE_SIZE, "bytes")
    return size


def _parts(saved: Any) -> dict[str, Any]:
    if is_tensor(saved) or _is_labels(saved):
        return {"arr_0": saved}
    if isinstance(saved, Placeholder):
        if saved.name.endswith(".TensorDataset"):
            saved = saved.state["tensors"]
        elif saved.name == "collections.OrderedDict":
            saved = saved.items
    if not isinstance(saved, dict | list | tuple):
        kind = saved.name if isinstance(saved, Placeholder) else type(saved).__name__
        raise InputError(f"it holds a {kind}, whose images only its own code can give.")
    if len(saved) > _MAX_PARTS:
        raise InputError(f"it holds {len(saved):,} separate items. Join the images with torch.stack.")
    return saved if isinstance(saved, dict) else {f"arr_{index}": x for index, x in enumerate(saved)}


def _is_labels(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, int) for item in value)
