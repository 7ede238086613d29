"""`merge`: adds the adversarial images of someone else's attack to a run, and updates its entry."""

import os
import zipfile
from typing import Any

import numpy as np

from a3jax.core.classifier import Model
from a3jax.core.errors import InputError, adding, refusing
from a3jax.data.arrays import TORCH_SUFFIXES, UNREADABLE, map_npy
from a3jax.data.paths import local_path
from a3jax.evaluation.merge import Merge, merge_witnesses
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.report import Report
from a3jax.output.folders import StrPath
from a3jax.robustbench import entries

# The last is what the original AutoAttack's example saves.
_IMAGE_NAMES = ("adversarial", "x_adv", "images", "arr_0", "adv_complete")
_ADVICE = "Save them with np.save(FILE, images), or np.savez(FILE, adversarial=images, indices=indices)."


def merge(run: Report | StrPath, model: Model, adversarial: Any, *, name: str, indices: Any = None) -> Merge:
    """Verifies the images of anyone's attack, and adds those that hold to a run as witnesses.

    Args:
        run: A saved run's folder, which is updated in one step, or a report, which is left as it is.
        model: The run's own model. Its fingerprint must be the run's.
        adversarial: Floats in [0, 1] or uint8, channels last or first; or an .npy, .npz or .pt file of them.
        name: The attack's name. Its images are marked as broken by "outside:NAME".
        indices: Which of the run's images each one attacks. By default all of them, in order.

    Raises:
        InputError: Nothing was merged, and the folder is as it was.
    """
    if isinstance(adversarial, str | os.PathLike):
        adversarial, saved_indices = read_adversarial(adversarial)
        indices = saved_indices if indices is None else indices
    if isinstance(run, Report):
        return merge_witnesses(run, model, adversarial, name, indices)
    storage.load_report(run)  # first, since `claim` would create a mistyped folder
    with storage.claim(run) as folder:
        entry = entries.read_entry(folder)
        merged = merge_witnesses(storage.load_report(folder), model, adversarial, name, indices)
        if merged.changed:
            with refusing(OSError, f"Nothing was merged, since {folder} can't be written"):
                storage.save_report(merged.report, folder)
        # Even with nothing new: an earlier merge may have been killed between the report and the entry.
        if entry and entry["threat_model"] == merged.report.norm:
            lowered = entries.attack_entry(merged.report, entry["model_id"], entry["dataset"])
            entries.write_entry(folder, lowered)
    return merged


def read_adversarial(file: StrPath) -> tuple[np.ndarray, np.ndarray | None]:
    """A file's images, and its `indices` if it has them. Nothing in it is run."""
    path = local_path(file)
    if not path.is_file():
        raise InputError(f"There is no file {path}. Name the file of adversarial images. {_ADVICE}")
    if path.suffix.lower() == ".npy":
        return map_npy(path), None
    if path.suffix.lower() in TORCH_SUFFIXES:
        from a3jax.convert import read_checkpoint  # only here, since it imports Flax

        with adding(after="\nSave the images with torch.save({'x_adv': images}, FILE)."):
            return _named(read_checkpoint(path), path)
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not an .npy, .npz or .pt file of images, or is cut short. {_ADVICE}")
    with refusing(UNREADABLE, f"{path} can't be read", _ADVICE), np.load(path) as archive:
        return _named(archive, path)


def _named(arrays: Any, path: object) -> tuple[np.ndarray, np.ndarray | None]:
    others = [name for name in arrays if name != "indices"]
    names = [name for name in _IMAGE_NAMES if name in others] or (others if len(others) == 1 else [])
    if not names:
        raise InputError(f"{path} holds {others[:10]}, and none is called one of {_IMAGE_NAMES}. {_ADVICE}")
    return arrays[names[0]], arrays.get("indices")
