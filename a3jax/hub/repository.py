"""One model's files on the hub. The libraries never open them: they are handed settings and tensors."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from a3jax.convert.checkpoint import read_checkpoint
from a3jax.core.errors import InputError, first_line

_PART = r"\w[\w.-]{0,95}"
_NAME = re.compile(rf"(timm/{_PART})|hf/({_PART}/{_PART})", re.ASCII)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Settings that make transformers fetch code or other files, or that change the type of the weights.
_UNWANTED = re.compile(r"_.*|auto_map|custom_pipelines|.*_implementation|transformers_weights|(torch_)?dtype")


def is_name(name: Any) -> bool:
    """Whether a model's name refers to the hub, unlike a zoo entry or a file's hf/nets.py:load."""
    return isinstance(name, str) and name.startswith(("timm/", "hf/")) and ":" not in name


@contextlib.contextmanager
def explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Can't load {name}. {error}") from error
    except ImportError as error:
        raise InputError(
            f'{name} needs a3jax\'s `hub` extra: pip install ".[hub]" in its clone. {first_line(error)}'
        ) from error
    except Exception as error:  # the hub's client and both libraries each raise their own kinds
        raise InputError(f"Can't load {name}: {first_line(error)}") from error


def without_code(settings: Any) -> Any:
    """Drops the settings, at any depth, that could name code."""
    if isinstance(settings, list):
        return list(map(without_code, settings))
    if isinstance(settings, dict):
        return {key: without_code(value) for key, value in settings.items() if not _UNWANTED.fullmatch(key)}
    return settings


class Repository:
    """A repository on the hub. All its files come from the same revision as the first that is read."""

    def __init__(self, name: str) -> None:
        if not (parts := _NAME.fullmatch(name)):
            raise InputError(
                f"{name!r} is not the name of a model on the hub. Write timm/NAME or hf/OWNER/NAME, as in "
                "timm/resnet18.a1_in1k or hf/google/vit-base-patch16-224."
            )
        self.id: str = parts[1] or parts[2]
        self.revision: str | None = None

    def __str__(self) -> str:
        return f"{self.id} at revision {self.revision}"

    def settings(self, file: str) -> dict[str, Any] | None:
        path = self._fetch(file)
        return None if path is None else dict(without_code(json.loads(path.read_bytes())))

    def tensors(self) -> dict[str, np.ndarray]:
        """Downloads the weights, and reads them with a3jax's own reader, which runs no pickled code."""
        for file in _WEIGHTS:
            if path := self._fetch(file):
                return read_checkpoint(path)
            if index := self._fetch(f"{file}.index.json"):
                return self._shards(json.loads(index.read_bytes())["weight_map"])
        raise InputError(f"It has no {' or '.join(_WEIGHTS)}, or the download failed.")

    def _shards(self, files_by_tensor: dict[str, str]) -> dict[str, np.ndarray]:
        tensors: dict[str, np.ndarray] = {}
        for file in sorted(set(files_by_tensor.values())):
            if not (re.fullmatch(_PART, file) and (path := self._fetch(file))):
                raise InputError(f"Its file {file!r} is missing, or the download failed.")
            tensors |= read_checkpoint(path)
        return tensors

    def _fetch(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.id, file, revision=self.revision))
        except errors.GatedRepoError as error:
            raise InputError("It is gated. Accept its terms on the hub, and log in there.") from error
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError):
            return None
        self.revision = path.parent.name
        return path
