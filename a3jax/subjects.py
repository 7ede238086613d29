"""A model, its test set and its threat model: one item of a sweep or an experiment."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from a3jax.core.classifier import Model
from a3jax.core.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """A model with its test set, norm and radii.

    Nothing is read until `load` is called, so a list may name more models than memory holds.

    Attributes:
        load: Returns the model, the images and the labels.
        radii: The radii to attack at. Each gets an evaluation of its own.
        source: Where the model and the data come from, as `evaluate` keeps it in a report.
        other_norms: Further norms for a sweep, each with its radii, as in `{"L2": (0.5,)}`.
        published_as: The data set and the name under which figures for these weights are published.
    """

    name: str
    load: Callable[[], tuple[Model, Any, Any]]
    norm: str = "Linf"
    radii: tuple[float, ...] = ()
    source: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    published_as: tuple[str, str] | None = None
    other_norms: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        name: str,
        model: Model,
        images: Any,
        labels: Any,
        *radii: float,
        norm: str = "Linf",
        eps: Mapping[str, Any] | None = None,
    ) -> Self:
        """The subject for a model and data that are already in memory.

        Args:
            eps: In place of `radii` and `norm`, a radius or a list of them for each of several norms, as in
                `{"Linf": 8 / 255, "L2": [0.5, 1]}`.
        """
        if eps is None:
            return cls(name, lambda: (model, images, labels), norm, radii)
        if radii or not isinstance(eps, Mapping) or not eps:
            raise InputError("Give either radii and a norm, or eps such as {'Linf': 8 / 255, 'L2': 0.5}.")
        (norm, first), *others = eps.items()
        radii = tuple(np.ravel(first).tolist())
        return cls(name, lambda: (model, images, labels), norm, radii, other_norms=dict(others))

    @property
    def threats(self) -> list[tuple[str, Any]]:
        """Each norm with its radii."""
        return [(self.norm, self.radii), *self.other_norms.items()]

    @property
    def eps(self) -> float:
        """The radius, for an experiment that takes just one."""
        if self.other_norms:
            raise InputError(f"{self.name} has several norms. Give it one radius, as in --eps=8/255.")
        if len(self.radii) != 1:
            raise InputError(f"{self.name} has {len(self.radii)} radii. Give it one, as in --eps=8/255.")
        return self.radii[0]


def distinct(subjects: Iterable[Subject]) -> list[Subject]:
    """The subjects as a list. It refuses an empty one, and two subjects of one name."""
    listed = list(subjects)
    if not listed:
        raise InputError("No model is named. Give at least one.")
    name, count = collections.Counter(subject.name for subject in listed).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} models are called {name!r}. Name each once, or give each its own --name.")
    return listed
