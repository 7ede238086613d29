"""Loads the model and the data that flags name."""

import importlib
import sys
from pathlib import Path
from typing import Any

import numpy as np

from a3jax import demo
from a3jax.classifier import Model
from a3jax.data import load_npz
from a3jax.errors import InputError
from a3jax.runtime.tracing import first_line

DEMO = "demo"


def runs_code(model: str) -> bool:
    return ":" in model


def load_model(source: dict[str, Any]) -> Model:
    name, checkpoint = source["model"], source.get("checkpoint")
    if runs_code(name):
        return _call_loader(name, checkpoint)
    if name == DEMO:
        if checkpoint:
            raise InputError("--model=demo has its own weights. Leave --checkpoint out.")
        return demo.load_model()

    from a3jax import models  # only here, since importing Flax takes a second

    models.find_architecture(name)
    if not checkpoint:
        raise InputError(f"--model={name} is an architecture. Give its weights with --checkpoint=FILE.")
    return models.load_checkpoint(name, checkpoint, key=source.get("checkpoint_key"))


def load_data(source: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    return load_npz(demo.DIGITS if source["data"] == DEMO else source["data"], source.get("n"))


def _call_loader(name: str, checkpoint: str | None) -> Model:
    """`package.module:function`, called with the checkpoint's path if there is one."""
    module_name, _, function_name = name.partition(":")
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
    try:
        loader = getattr(importlib.import_module(module_name), function_name)
        return loader(checkpoint) if checkpoint else loader()
    except InputError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise InputError(
            f"--model={name} failed with {first_line(error)}\nIt must name a function, as in "
            "package.module:function, that returns the model. It is passed --checkpoint if that is given."
        ) from error
