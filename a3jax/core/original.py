"""The user's own PyTorch model, as the engine sees it."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from a3jax.core.outputs import OutputLayout


class Original(Protocol):
    """A classifier's `apply` that also gives access to the PyTorch model that it was made from.

    Its methods take images as the classifier does, and give a column for each class.
    """

    def __call__(self, params: Any, images: Any, key: jax.Array | None = None) -> jax.Array: ...

    def has(self, params: Any) -> bool:
        """Whether these are still the weights that it was made with."""

    def for_evaluation(self) -> "Original":
        """A version whose traces compile no check of their own, and don't keep the model alive in caches."""

    def as_pair(self, function: Callable[..., jax.Array]) -> "Original":
        """A version that reads the model's one output p as [1 - p, p], which is what `function` computes."""

    def for_goal_function(self) -> "Original":
        """A version whose search uses the model's own outputs, even after a softmax or sigmoid."""

    def outputs(self, points: np.ndarray, seed: int, draws: int) -> np.ndarray:
        """The PyTorch model's outputs on one batch, shaped (draws, points, classes)."""

    def search_pass(
        self, points: Any, seed: int, precision: str, slopes_of: Callable[[Any], Any] | None
    ) -> tuple[Any, Any]:
        """The outputs, and the gradient of their sum weighted by `slopes_of(outputs)`, if that is given."""

    def rows_that_fit(self, host_bytes: float) -> float:
        """How many gradients fit in the free memory of the model's device, which may be the host."""

    @property
    def output_layout(self) -> OutputLayout: ...

    @property
    def is_translated(self) -> bool: ...

    @property
    def is_on_host(self) -> bool: ...

    @property
    def precisions(self) -> set[str]:
        """The precisions that `search_pass` can compute in."""

    @property
    def fails_in_bfloat16(self) -> bool:
        """Whether a pass in bfloat16 has failed so far. `search_pass` then uses TF32 in its place."""

    @property
    def late_notes(self) -> list[str]:
        """Notes for the report, on what has come to light while the model ran."""

    @property
    def searches_logits(self) -> bool:
        """Whether `search_pass` gives the logits behind a final softmax or sigmoid."""

    @property
    def coarse_rounding(self) -> float:
        """The relative spacing of the model's numbers if it computes in less than float32, and else 0."""

    def makes_hard_choices(self) -> bool:
        """Whether the model picks an expert, an exit or a branch by what its layers compute."""

    @property
    def kept_training(self) -> list[str]:
        """The kinds of layer that the user left in training mode, within a model in inference mode."""
