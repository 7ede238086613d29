"""Kernels of one kind share their compiled code, whatever their settings."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from a3jax.core.goal import Rule
from a3jax.core.threat import Threat
from a3jax.engine.devices import narrowed
from a3jax.engine.executable import types_of
from a3jax.engine.ledger import Problem
from a3jax.kernels import Kernel, Task, batch, runner
from a3jax.kernels.batch import Rows
from a3jax.kernels.observation import Observation
from a3jax.kernels.runner import Running
from a3jax.transforms.meshes import outside_mesh
from a3jax.transforms.tracing import KEY_TYPE

INTEGER, NUMBER, FLAG = (jax.ShapeDtypeStruct((), dtype) for dtype in (np.int32, np.float32, bool))


@dataclasses.dataclass(frozen=True)
class Layout:
    """What decides the types of a try's arrays, whichever kernel it is at."""

    image_shape: tuple[int, ...]
    classes: int
    masked: bool
    rule: Rule
    x64: bool

    @classmethod
    def of(cls, problem: Problem, image_shape: tuple[int, ...]) -> "Layout":
        x64 = jax.config.values["jax_enable_x64"]
        return cls(image_shape, problem.classes, problem.masked, problem.rule, x64)

    @property
    def row(self) -> Rows:
        """The types of one try."""
        image = np.zeros((1, *self.image_shape), np.float32)
        rivals = np.zeros((1, self.classes - 1), np.int32)
        mask = image.astype(bool) if self.masked else None
        rows = batch.first_rows(Task.of(image, self.rule.example(1), rivals, mask))
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape[1:], array.dtype), rows)

    @property
    def observation(self) -> Any:
        """The types of what one pass tells of one try."""
        _, record, query = self.row
        fields = record.logits, NUMBER, NUMBER, NUMBER, FLAG, record.health, record.point, query.route
        return Observation._make(fields)


@dataclasses.dataclass(frozen=True)
class Kind:
    """What decides a kernel's compiled code: its class and the threat's, and their fields' types."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    layout: Layout

    @classmethod
    def of(cls, kernel: Kernel, problem: Problem, image_shape: tuple[int, ...]) -> "Kind":
        leaves, structure = jax.tree.flatten(types_of(narrowed((kernel, problem.threat))))
        return cls(structure, tuple(leaves), Layout.of(problem, image_shape))

    @property
    def types(self) -> tuple[Kernel, Threat]:
        return jax.tree.unflatten(self.structure, self.leaves)

    @property
    def running(self) -> Running:
        """The types of one try's kernel and state."""
        return Running(self.types[0], _state_types(self))


@functools.lru_cache(maxsize=1024)
@outside_mesh()
def _state_types(kind: Kind) -> Any:
    task = kind.layout.row.task
    with jax.enable_x64(kind.layout.x64):
        return jax.eval_shape(runner.start, *kind.types, task, task.clean, KEY_TYPE)[1]
