"""The user's own PyTorch model, as the engine sees it."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from a3jax.core.outputs import OutputLayout


class Original(abc.ABC):
    """A classifier's `apply` that also gives access to the model that it was made from.

    Its methods take images as the classifier does, and give a column for each class.
    """

    @abc.abstractmethod
    def __call__(self, params: Any, images: Any, key: jax.Array | None = None) -> jax.Array: ...

    @abc.abstractmethod
    def has(self, params: Any) -> bool:
        """Whether these are still the weights that it was made with."""

    @abc.abstractmethod
    def for_evaluation(self) -> "Original":
        """One whose traces compile no check of their own, and don't keep the model alive in caches."""

    @abc.abstractmethod
    def as_pair(self, function: Callable[..., jax.Array]) -> "Original":
        """With its one output p read as [1 - p, p], which is what `function` computes."""

    @abc.abstractmethod
    def for_goal_function(self) -> "Original":
        """One whose search looks behind no final softmax or sigmoid."""

    @abc.abstractmethod
    def outputs(self, points: np.ndarray, seed: int, draws: int) -> np.ndarray:
        """From one batch, shaped (draws, points, classes)."""

    @abc.abstractmethod
    def search_pass(
        self, points: Any, seed: int, precision: str, slopes_of: Callable[[Any], Any] | None
    ) -> tuple[Any, Any]:
        """The outputs, and the gradient of their sum weighted by `slopes_of(outputs)`, if that is given."""

    @abc.abstractmethod
    def rows_that_fit(self, host_bytes: float) -> float:
        """How many gradients fit in the free memory of the model's device, which may be the host."""

    @property
    @abc.abstractmethod
    def output_layout(self) -> OutputLayout: ...

    @property
    @abc.abstractmethod
    def is_translated(self) -> bool: ...

    @property
    @abc.abstractmethod
    def is_on_host(self) -> bool: ...

    @property
    @abc.abstractmethod
    def precisions(self) -> set[str]:
        """Those that `search_pass` can compute in."""

    @property
    @abc.abstractmethod
    def fails_in_bfloat16(self) -> bool:
        """Whether it has done so yet. `search_pass` then uses TF32 in its place."""

    @property
    @abc.abstractmethod
    def late_notes(self) -> list[str]:
        """For the report, on what has come to light since it was made."""

    @property
    @abc.abstractmethod
    def searches_logits(self) -> bool:
        """Whether `search_pass` gives the logits behind a final softmax or sigmoid."""

    @property
    @abc.abstractmethod
    def coarse_rounding(self) -> float:
        """The relative spacing of the model's numbers if it computes in less than float32, and else 0."""

    @abc.abstractmethod
    def makes_hard_choices(self) -> bool:
        """Whether it picks an expert, an exit or a branch by what its layers compute."""

    @property
    @abc.abstractmethod
    def kept_training(self) -> list[str]:
        """The kinds of layer that the user left in training mode, within a model in inference mode."""
