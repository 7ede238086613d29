"""Brings PyTorch classifiers into JAX. PyTorch is imported only when `from_torch` is called.

`conversion.py` takes a module through these steps:

1. A *snapshot* (`snapshot.py`) copies all that the module can reach (`reach.py`, `places.py`), and takes the
   place of its real state during each call. So the module is never changed.
2. `probing.py` tries it on noise under `watchers.py`, and learns how it has to be called: one image at a
   time, say, or with seeded draws. The result is a *runner* (`runner.py`), which makes every later call.
3. `translation.py` exports it (`exporting.py`), and runs the graph in JAX (`graph.py`, `rules/`). If that
   fails, JAX calls the runner instead (`callback.py`).
4. Either way the classifier keeps its *original* (`original.py`), which an evaluation asks for verdicts.

In a training loop, `pgd` and `perturb` take only the first two steps (`live.py`).
"""

from collections.abc import Sequence
from typing import Any

from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError
from a3jax.pytorch.inputs import InputLayout

__all__ = ["from_torch"]


def from_torch(
    module: Any, input_shape: Sequence[int], *, channels_first: bool = False, stochastic: bool = False
) -> Classifier:
    """A PyTorch classifier as a JAX function, in inference mode.

    The module is translated into JAX's own operators, in float32. A module that can't be translated runs in
    PyTorch, and the result's `notes` say why. Either way the result works under `jit` and `grad`, at any
    batch size, and `evaluate` and `verify` take their verdicts from the module itself. It is stochastic if
    the module draws random numbers.

    Args:
        module: A module, or a function of a tensor, that takes images with channels first. It is left as
            it was.
        input_shape: One input's shape with channels last: (H, W, C) for an image, (T, H, W, C) for a video,
            (L, C) for a signal or (D,) for a flat vector. The result takes batches in this layout.
        channels_first: Whether `input_shape` and the batches have the module's own layout instead.
        stochastic: Makes the result stochastic even if the module draws nothing on trial images, as when it
            adds noise only where it is unsure.
    """
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise InputError("from_torch needs PyTorch: pip install 'a3jax[torch]'.") from error
    if not callable(module):
        raise InputError(
            f"from_torch takes a torch.nn.Module, not a {type(module).__name__}. "
            "Build the network, load its weights with load_state_dict, and pass the network."
        )
    from a3jax.pytorch.conversion import convert

    return convert(module, InputLayout.checked(input_shape, channels_first), stochastic)
