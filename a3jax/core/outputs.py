"""Any tree of arrays that a model returns, as one row of numbers for each image.

A goal function may read a tuple or a dictionary. All that lies between it and the model sees a matrix.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.errors import InputError


class Fields(dict[str, Any]):
    """A dictionary whose entries are attributes too, as those of a transformers output are."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no field {name!r} among {list(self)}.")
        return self[name]


jax.tree_util.register_pytree_node(
    Fields,
    lambda fields: (list(fields.values()), cast(Any, tuple(fields))),
    lambda names, values: Fields(zip(names, values, strict=True)),
)


def as_tree(node: Any) -> Any:
    """The same data with `Fields` in place of each mapping and dataclass, which JAX may not traverse."""

    def opened(part: Any) -> Any:
        if isinstance(part, Mapping):
            return Fields({name: as_tree(value) for name, value in part.items()})
        if dataclasses.is_dataclass(part):
            return Fields({f.name: as_tree(getattr(part, f.name)) for f in dataclasses.fields(part)})
        return part

    return jax.tree.map(opened, node, is_leaf=lambda n: isinstance(n, Mapping) or dataclasses.is_dataclass(n))


@dataclasses.dataclass(frozen=True)
class OutputLayout:
    """The tree structure, shapes and types of one image's output, by which its row is unpacked."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str, ...]

    @classmethod
    def of(cls, outputs: Any, count: int) -> Self:
        """The layout of the arrays or tensors that a model returned for `count` images."""
        named, structure = jax.tree.flatten_with_path(outputs)
        if not named:
            raise InputError(f"The model returns {outputs!r}, which holds no array for the goal to read.")
        for path, leaf in named:
            shape = tuple(getattr(leaf, "shape", ()))
            if shape[:1] != (count,) or "complex" in str(leaf.dtype):
                is_array = hasattr(leaf, "shape")
                given = f"{leaf.dtype} shaped {shape}" if is_array else f"a {type(leaf).__name__}"
                raise InputError(
                    f"For {count} images, the model's output{jax.tree_util.keystr(path)} is {given}. Every "
                    "part that it returns must be an array of real numbers with a row for each image."
                )
        shapes = tuple(tuple(leaf.shape[1:]) for _, leaf in named)
        return cls(structure, shapes, tuple(_nearest_type(str(leaf.dtype)) for _, leaf in named))

    @property
    def width(self) -> int:
        """The length of a row. A single number z is held as [-z/2, z/2], like a binary model's logit."""
        return max(sum(map(math.prod, self.shapes)), 2)

    def read(self, row: jax.Array) -> Any:
        """Unpacks a row into one image's output, as the model gave it."""
        sizes = list(map(math.prod, self.shapes))
        if len(row) > sum(sizes):
            row = 2 * row[1:]
        parts = zip(jnp.split(row, np.cumsum(sizes)[:-1]), self.shapes, self.dtypes, strict=True)
        leaves = [
            (part if dtype == "float32" else jnp.round(part).astype(dtype)).reshape(shape)
            for part, shape, dtype in parts
        ]
        return jax.tree.unflatten(self.structure, leaves)


def _nearest_type(name: str) -> str:
    if "float" in name:
        return "float32"
    return "int32" if "int" in name else "bool"


class Flattening:
    """A classifier's `apply`, made to return a matrix. It knows the layout once it has been called."""

    output_layout: OutputLayout

    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply = apply

    def __call__(self, params: Any, images: jax.Array, *key: jax.Array) -> jax.Array:
        outputs, count = self._apply(params, images, *key), len(images)
        self.output_layout = OutputLayout.of(outputs, count)
        rows = [jnp.asarray(leaf, jnp.float32).reshape(count, -1) for leaf in jax.tree.leaves(outputs)]
        return jnp.concatenate(rows, axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class WholeOutput:
    """Marks a PyTorch model of which all the output is wanted, and not only the logits."""

    model: Any

    def __call__(self, images: Any) -> Any:
        return self.model(images)
