"""Fills a Flax NNX network from a PyTorch state dict, strictly.

A network needs no mapping of its own: its attributes are named as the PyTorch module's are, an
`nnx.Sequential` numbers its layers as PyTorch's does, and `_TORCH_NAMES` says the rest by layer type.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from a3jax.core.errors import InputError

Network = TypeVar("Network", bound=nnx.Module)

# A variable that isn't listed, such as a bias, has the same name on both sides.
_TORCH_NAMES: dict[type, dict[str, str]] = {
    nnx.Conv: {"kernel": "weight"},
    nnx.Linear: {"kernel": "weight"},
    nnx.BatchNorm: {"scale": "weight", "mean": "running_mean", "var": "running_var"},
    nnx.LayerNorm: {"scale": "weight"},
}
# Their kernels are (out, in, *window) in PyTorch and (*window, in, out) in Flax.
_KERNEL_LAYERS = (nnx.Conv, nnx.Linear)
_IGNORED = "num_batches_tracked"


def load_weights(
    build: Callable[[nnx.Rngs], Network],
    tensors: Mapping[str, np.ndarray],
    *,
    mismatch: str,
    saved_name: Callable[[str], str] = str,
    pass_over: Callable[[list[str]], None] | None = None,
) -> Network:
    """Builds a network in inference mode, with a PyTorch state dict as its float32 weights.

    Args:
        build: Makes the network. Its attributes must be named as the PyTorch module's are.
        tensors: The state dict, as `read_checkpoint` returns it.
        mismatch: The sentence that opens the error if the tensors don't fit.
        saved_name: Maps the network's name for a tensor to its name in `tensors`, if they differ.
        pass_over: If given, it is called with the names of any extra tensors, which are then allowed.

    Raises:
        InputError: Some tensors are missing, extra or unusable. The message lists them all.
    """
    abstract = _without_values(build)
    structure, placeholders = nnx.split(abstract)
    unused = {name: np.asarray(tensors[name]) for name in tensors if name.rpartition(".")[2] != _IGNORED}
    problems = []

    def fill(path: tuple[Any, ...], placeholder: Any) -> jax.Array | None:
        name, axes = _locate(abstract, path, placeholder.ndim)
        name, shape = saved_name(name), tuple(placeholder.shape[axis] for axis in np.argsort(axes))
        if name not in unused:
            problems.append(f"missing: {name} {shape}")
        elif problem := _find_problem(name, tensor := unused.pop(name), shape):
            problems.append(problem)
        else:
            return jnp.asarray(tensor.transpose(axes).astype(np.float32))
        return None

    state = jax.tree.map_with_path(fill, placeholders)
    if pass_over:
        pass_over(list(unused))
    else:
        problems += [f"extra: {name} {tensor.shape}" for name, tensor in unused.items()]
    if problems:
        raise InputError("\n  ".join([mismatch, *sorted(problems)]))
    network = nnx.merge(structure, state)
    network.eval()
    return network


def tensor_names(build: Callable[[nnx.Rngs], nnx.Module]) -> list[str]:
    """PyTorch's names for the tensors of the network that `build` makes."""
    abstract = _without_values(build)
    return [_locate(abstract, path, 0)[0] for path, _ in jax.tree.leaves_with_path(nnx.state(abstract))]


def _without_values(build: Callable[[Any], Network]) -> Network:
    """Builds the network with shapes for weights. One key serves all, since tracing new keys is slow."""

    def with_one_key() -> Network:
        key = jax.random.key(0)
        return build(types.SimpleNamespace(params=lambda: key))

    return nnx.eval_shape(with_one_key)


def _locate(network: nnx.Module, path: tuple[Any, ...], ndim: int) -> tuple[str, tuple[int, ...]]:
    """PyTorch's name for the array at `path`, and the transposition from PyTorch's layout to Flax's."""
    layer: Any = network
    names = []
    *steps, attribute = (entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey))
    for step in steps:
        if not (isinstance(layer, nnx.Sequential) and step == "layers"):
            names.append(str(step))
        layer = layer[step] if isinstance(step, int) else getattr(layer, step)
    renames = next((_TORCH_NAMES[kind] for kind in type(layer).__mro__ if kind in _TORCH_NAMES), {})
    is_kernel = isinstance(layer, _KERNEL_LAYERS) and attribute == "kernel"
    axes = (*range(2, ndim), 1, 0) if is_kernel else tuple(range(ndim))
    return ".".join([*names, renames.get(attribute, str(attribute))]), axes


def _find_problem(name: str, tensor: np.ndarray, shape: tuple[int, ...]) -> str | None:
    if tensor.shape != shape:
        return f"misshapen: {name} is {tensor.shape}, not {shape}"
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        return f"not floating-point: {name} is {tensor.dtype}"
    if not (np.abs(tensor) <= np.finfo(np.float32).max).all():
        return f"not finite: {name} has NaN or infinite values"
    return None
