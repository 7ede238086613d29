"""An attack on a module in its own training loop, with the weights that the module has now.

The attack is traced once, with requests (see `transforms/host_loop.py`) in place of the model. At each call
the host runs its loops, and PyTorch answers the requests on the module's own device. So nothing is converted,
and nothing goes stale.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from a3jax.core.classifier import Classifier
from a3jax.core.errors import InputError
from a3jax.pytorch.callback import HostPasses, as_function
from a3jax.pytorch.hashes import Recent, digest
from a3jax.pytorch.inputs import InputLayout
from a3jax.pytorch.probing import runner_for
from a3jax.pytorch.reach import Reach
from a3jax.pytorch.runner import Runner, computing_in
from a3jax.pytorch.snapshot import Placement, Snapshot
from a3jax.transforms import host_loop

T = TypeVar("T")
# How each of the latest models has to be run. These runners have no snapshot, and so hold no weights.
_probed: Recent[tuple[Runner, Placement]] = Recent()
_attacks: Recent[tuple[Callable[..., Any], Reach]] = Recent()


def runner_now(model: Any, image_shape: tuple[int, ...]) -> Runner:
    """A runner on a new snapshot. The model is probed again only if more than its weights has changed."""

    def probe() -> tuple[Runner, Placement]:
        runner = runner_for(model, InputLayout(image_shape, channels_first=True))
        _ = runner.why_no_gradient  # cached now, while the runner still has its snapshot
        placement = runner.snapshot.placement
        del runner.snapshot
        return runner, placement

    snapshot = Snapshot(model)
    runner, placement = _probed.get((image_shape, *snapshot.reach.outline), probe)
    return runner.on(snapshot if placement is snapshot.placement else Snapshot(model, placement))


def run(
    attack: Callable[..., T], runners: list[Runner], inputs: Any, settings: Any, precision: str, seed: int
) -> T:
    """Runs `attack(model, surrogate, inputs, precision)`, with a runner for each model.

    The trace is cached by `settings`, which must hold everything else that `attack` depends on.
    """

    def traced(inputs: Any) -> T:
        model, *surrogates = map(_requesting, range(len(runners)), runners)
        return attack(model, surrogates[0] if surrogates else None, inputs, precision)

    # A loss may be a new lambda at each call, or the same one around a number that has changed.
    code = Reach(_as_tuples(settings))
    leaves, structure = jax.tree.flatten(inputs)
    models = [(runner.ending, runner.is_random, runner.output_layout) for runner in runners]
    key = structure, *map(jax.typeof, leaves), precision, *models, *code.outline, digest(code.leaves)
    # `code` is kept too, since its outline knows some objects by their addresses.
    staged, _ = _attacks.get(key, lambda: (host_loop.staged(traced, inputs), code))

    passes = [_LivePasses(runner, precision) for runner in runners]
    with contextlib.ExitStack() as stack:
        for runner in runners:
            stack.enter_context(runner.running(seed))
        return staged(lambda name, *arrays: getattr(passes[name[0]], name[1])(*arrays), inputs)


def _requesting(number: int, runner: Runner) -> Classifier:
    """A classifier that makes a request for each pass, named by `number` and a method of `HostPasses`."""

    def call(method: str, results: Any, *arrays: Any) -> Any:
        return host_loop.request((number, method), results, *arrays)

    function = as_function(call, runner, returns_vector=False)

    def apply(*arguments: Any) -> Any:
        outputs = function(*arguments)
        if runner.snapshot.has_whole_output:
            return jax.vmap(runner.output_layout.read)(outputs)
        return outputs * np.array([-0.5, 0.5], np.float32) if runner.ending == "linear" else outputs

    return Classifier(apply, None, runner.is_random)


class _LivePasses(HostPasses):
    """Passes for a runner that is `running` for the whole attack, so that one seed gives all the draws."""

    def running(self, seed: Any, precision: str) -> Any:
        if precision == "float32":
            return contextlib.nullcontext()
        return computing_in(precision, self.runner.snapshot.device.type)

    def forward(self, images: Any, seed: Any) -> list[Any]:
        if reason := self.runner.why_no_gradient:
            raise InputError(
                f"PyTorch has no gradient for the module ({reason}). Give a surrogate, or use an attack that "
                "needs no gradient, such as 'square'."
            )
        return super().forward(images, seed)


def _as_tuples(value: Any) -> Any:
    """Attacks and kernels as nested tuples of their classes and fields."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))
    return tuple(map(_as_tuples, value)) if isinstance(value, tuple | list) else value
