"""The zoo's table. Reading it imports no Flax."""

import csv
import dataclasses
import difflib
import functools
from fractions import Fraction
from importlib import resources
from typing import Any

from a3jax.core.errors import InputError

_CLASSES = {"cifar10": 10, "cifar100": 100, "imagenet": 1000}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One model of the RobustBench zoo. The accuracies are the published ones, as fractions of 1.

    Attributes:
        threat_model: "Linf", "L2" or "corruptions".
        network: A name for `a3jax.models.find_architecture`, or None if a3jax has no such network.
        preprocessing: How its images are resized and cropped, as `a3jax.data.load_dataset` names it.
        eps: The radius at which it was evaluated.
        licence: The licence of its weights.
        strict: False where RobustBench ignores tensors that the network lacks.
    """

    dataset: str
    threat_model: str
    name: str
    family: str
    architecture: str  # as the leaderboard calls it
    network: str | None
    preprocessing: str | None
    eps: float | None
    clean_accuracy: float
    autoattack_accuracy: float | None
    best_known_accuracy: float
    corruptions_accuracy: float | None
    unreliable: bool
    licence: str
    keys: tuple[str, ...]  # where in a checkpoint the weights lie: the first of these that it has
    sources: tuple[str, ...]  # a Google Drive id or a URL for each file
    strict: bool = True

    @property
    def classes(self) -> int:
        return _CLASSES[self.dataset]

    @property
    def non_commercial(self) -> bool:
        return "-NC" in self.licence

    def supported_network(self) -> str:
        """Returns `network`. If a3jax has none, raises an `InputError` that says what to do instead."""
        if self.network:
            return self.network
        shape = (224, 224, 3) if self.dataset == "imagenet" else (32, 32, 3)
        raise InputError(
            f"{self} has no Flax network, since a3jax lacks its family, {self.family}. With RobustBench and "
            "a3jax[torch] installed, try:\n"
            f"  module = robustbench.load_model({self.name!r}, dataset={self.dataset!r}, "
            f"threat_model={self.threat_model!r})\n"
            f"  model = a3jax.from_torch(module, {shape})\n"
            "That works only if torch.export can trace the module."
        )

    def __str__(self) -> str:
        return f"{self.name} ({self.dataset}, {self.threat_model})"


def entries(dataset: str | None = None, threat_model: str | None = None) -> list[Entry]:
    """Lists the zoo's entries in RobustBench's order: all, or those of one data set or threat model."""
    found = list(_table())
    for field, wanted in (("dataset", dataset), ("threat_model", threat_model)):
        if wanted is None:
            continue
        known = {getattr(entry, field).lower(): getattr(entry, field) for entry in _table()}
        # RobustBench's own enums hold the name as their value.
        spelled = known.get(str(getattr(wanted, "value", wanted)).lower())
        if not spelled:
            raise InputError(f"The zoo has no {field} {wanted!r}. Choose from {', '.join(known.values())}.")
        found = [entry for entry in found if getattr(entry, field) == spelled]
    return found


def find_entry(name: str, dataset: str | None = None, threat_model: str | None = None) -> Entry:
    """Finds an entry by name. Among several, CIFAR-10 and then Linf are preferred, as in RobustBench."""
    for entry in entries(dataset, threat_model):
        if entry.name == name:
            return entry
    if listed := [f"{e.dataset} under {e.threat_model}" for e in _table() if e.name == name]:
        asked = " under ".join(str(part) for part in (dataset, threat_model) if part)
        raise InputError(f"The zoo has no {name} for {asked}. It is listed for {', '.join(listed)}.")
    hint = f" Did you mean {nearest!r}?" if (nearest := nearest_name(str(name))) else ""
    raise InputError(f"The zoo has no model {name!r}.{hint} See: a3jax zoo")


def nearest_name(name: str) -> str | None:
    names = {entry.name.lower(): entry.name for entry in _table()}
    return next((names[match] for match in difflib.get_close_matches(name.lower(), names, n=1)), None)


@functools.cache
def _table() -> tuple[Entry, ...]:
    text = resources.files(__package__).joinpath("entries.csv").read_text(encoding="utf-8")
    return tuple(map(_entry, csv.DictReader(text.splitlines())))


def _entry(row: dict[str, Any]) -> Entry:
    """Parses a row of entries.csv, which has accuracies in percent, and empty cells for missing values."""
    for kind in ("clean", "autoattack", "best_known", "corruptions"):
        percent = row.pop(f"{kind}_acc")
        row[f"{kind}_accuracy"] = float(Fraction(percent) / 100) if percent else None
    row |= {name: row[name] or None for name in ("network", "preprocessing")}
    row |= {name: tuple(filter(None, row[name].split(";"))) for name in ("keys", "sources")}
    row |= {"eps": float(Fraction(row["eps"])) if row["eps"] else None, "unreliable": bool(row["unreliable"])}
    return Entry(strict=not row.pop("ignores_extras"), **row)
