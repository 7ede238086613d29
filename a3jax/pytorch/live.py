"""A module in its own training loop, which answers an attack's requests with the weights that it has now."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError
from a3jax.core.outputs import OutputLayout, WholeOutput
from a3jax.pytorch import callback
from a3jax.pytorch.borrowing import Loan
from a3jax.pytorch.conversion import runner_for
from a3jax.pytorch.inputs import Inputs
from a3jax.pytorch.original import as_array, as_tensor
from a3jax.pytorch.recent import Recent
from a3jax.pytorch.runner import Runner
from a3jax.transforms import host_loop

# How each of the latest models has to be run. These hold no weights.
_habits: Recent[Runner] = Recent()


class LiveModel:
    """It lasts for one attack.

    Attributes:
        traits: All that a traced attack knows of it.
    """

    def __init__(self, model: Any, image_shape: tuple[int, ...]) -> None:
        self._inputs, loan = Inputs(image_shape, channels_first=True), Loan(model)
        self._is_whole = isinstance(model, WholeOutput)

        def learn() -> Runner:
            habits = copy.copy(runner_for(model, self._inputs))
            _ = habits.why_no_gradient
            del habits.loan
            return habits

        habits = _habits.get((image_shape, *loan.reach.outline), learn)
        self.runner = habits.on(Loan(model, **habits.placement) if habits.placement else loan)
        self.traits = self.runner.traits
        self._graph: tuple[torch.Tensor, torch.Tensor] | None = None

    def classifier(self, number: int) -> Classifier:
        """For `host_loop.staged`. Its requests are named by this number and by a method of this class."""

        def call(method: str, results: Any, *arrays: Any) -> Any:
            return host_loop.request((number, method), results, *arrays)

        traits = self.traits
        apply = callback.as_function(call, traits._replace(returns_vector=False), self._inputs)
        if self._is_whole:
            apply = functools.partial(_as_returned, apply, traits.output_layout)
        elif traits.ending == "linear":
            apply = functools.partial(_as_two_logits, apply)
        return Classifier(apply, None, traits.is_random)

    @contextlib.contextmanager
    def attacked(self, seed: int, precision: str) -> Iterator[None]:
        """Gradients are taken in that precision. Draws follow one another from the seed."""
        self._precision = precision
        with self.runner.running(seed):
            yield

    def _computing_in(self, precision: str) -> Any:
        return contextlib.nullcontext() if precision == "float32" else self.runner.computing_in(precision)

    def logits(self, images: Any, _: Any) -> list[Any]:
        return [as_array(self.runner(as_tensor(images, self.runner.loan.device), behind_ending=True), images)]

    def forward(self, images: Any, _: Any) -> list[Any]:
        if reason := self.runner.why_no_gradient:
            raise InputError(
                f"PyTorch has no gradient for the module ({reason}). Give a surrogate, or use an attack that "
                "needs no gradient, such as 'square'."
            )
        self._graph = self.runner.in_working_precision(
            self._precision, functools.partial(self._recorded, images)
        )
        return [as_array(self._graph[1], images), np.uint32(0)]

    def backward(self, images: Any, _: Any, __: Any, slopes: Any) -> list[Any]:
        """An attack asks for it straight after the forward pass, which is made again if this one fails."""

        def work(precision: str) -> torch.Tensor:
            (points, logits), self._graph = self._graph or self._recorded(images, precision), None
            with self._computing_in(precision):
                return self.runner.gradient(points, logits, as_tensor(slopes, logits.device))

        return [as_array(self.runner.in_working_precision(self._precision, work), images)]

    def _recorded(self, images: Any, precision: str) -> tuple[torch.Tensor, torch.Tensor]:
        points = as_tensor(images, self.runner.loan.device).requires_grad_()
        with self._computing_in(precision):
            return points, self.runner(points, behind_ending=True)


def _as_returned(apply: Any, layout: OutputLayout, *arguments: Any) -> Any:
    return jax.vmap(layout.read)(apply(*arguments))


def _as_two_logits(apply: Any, *arguments: Any) -> Any:
    return apply(*arguments) * np.array([-0.5, 0.5], np.float32)
