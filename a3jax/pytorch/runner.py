"""Runs a model in PyTorch so that its logits depend on the images and a seed, and on nothing else."""

import contextlib
import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from a3jax.core.errors import InputError
from a3jax.core.outputs import OutputLayout
from a3jax.engine.devices import out_of_memory
from a3jax.pytorch import digests
from a3jax.pytorch.borrowing import Loan
from a3jax.pytorch.endings import LastLayer
from a3jax.pytorch.failures import described
from a3jax.pytorch.network import Network
from a3jax.pytorch.probe import ROUNDING, SEEDS_TRIED, Probe, Watcher, gap, noise_images, pulled_back

T = TypeVar("T")
ON_CPU = {"on_cpu": True, "in_float32": True}
# In order of preference. The last is for code that was written for a GPU, on a machine without one.
_PLACEMENTS: list[dict[str, bool]] = [{}, {"in_float32": True}, ON_CPU]
# A quantiser that takes its range from the batch moves the logits by less than this share of their size.
_SLIGHT_BATCH_EFFECT = 0.05
# How PyTorch says that an operation has no derivative, as opposed to failing while it takes one.
_NO_DERIVATIVE = re.compile(r"(?i)requires?[ _]grad|not ?implemented|must implement|differentia|derivative")


class ModuleFails(Exception):
    """PyTorch itself can't run the module on images of this shape."""


class Traits(NamedTuple):
    """What JAX has to know of a model that runs in PyTorch."""

    classes: int
    ending: str | None  # see `LastLayer.ending`
    returns_vector: bool
    is_random: bool
    output_layout: OutputLayout


class Runner:
    """Learns from a few calls how the model has to be run, and then runs it so.

    Attributes:
        one_at_a_time: Whether each image gets a call of its own.
        pads: Whether it needs at least two images.
        mixes_images: Whether an image's logits still depend on its batch.
        seen: What was noticed during one call.
        autocast_failure: How it failed in bfloat16, if it has.
        device_failure: How it failed on its own device, if it runs on the CPU for that reason.
        changed_late: Whether it changed its state on some input, though not on the first few.
    """

    loan: Loan
    one_at_a_time: bool
    changes_state: bool

    def __init__(self, model: Any, shape: tuple[int, ...], stochastic: bool = False) -> None:
        self.shape, self.pads = shape, False
        self.changed_late = self._is_probed = False
        self.autocast_failure = self.device_failure = ""
        self._aid: Callable[[], Any] = contextlib.nullcontext
        probe = self._first_working_way(model)
        if not probe.repeats():
            raise InputError(
                "The module gives different logits for the same images and seed, so no witness could be "
                "checked. It keeps state, or has a random generator, inside an object that a3jax can't open, "
                "such as an iterator. Keep that state in a number or a tensor."
            )
        effect = probe.batch_effect()
        if not self.one_at_a_time and effect > ROUNDING and self._should_run_alone(probe, effect):
            self.one_at_a_time = True
            probe = self._probe()
        self.mixes_images = effect > ROUNDING and not self.one_at_a_time
        self.pads, self.classes = not probe.takes_one_image(), probe.logits.shape[1]
        self.is_random, self._always_draws = probe.is_random or stochastic, probe.draws
        self.export_records_draws = probe.export_records_draws or (stochastic and not probe.draws)
        self._is_probed = True

    def on(self, loan: Loan) -> Self:
        """The same way of running, for another loan of the same model."""
        other = copy.copy(self)
        other.loan, loan.copies_each_time = loan, self.changes_state
        return other

    @contextlib.contextmanager
    def running(self, seed: int, precision: str = "float32") -> Iterator[Network]:
        """The model may be called within, as often as is needed. It is given back afterwards."""
        with self.loan.generators.seeded(seed), self.computing_in(precision), self.loan.lent() as network:
            yield network

    @contextlib.contextmanager
    def computing_in(self, precision: str) -> Iterator[None]:
        """Also undoes the caller's `inference_mode` and `autocast`."""
        device, autocasts = self.loan.device.type, precision == "bfloat16"
        with (
            torch.inference_mode(False),
            # Even when it is off, its type would become the default for the module's own autocast.
            torch.autocast(device, torch.bfloat16 if autocasts else None, enabled=autocasts),
            with_tf32(precision != "float32") if device == "cuda" else contextlib.nullcontext(),
        ):
            yield

    def in_working_precision(self, precision: str, work: Callable[[str], T]) -> T:
        """`work(precision)`, but in TF32 from the moment that the module fails under autocast."""
        if precision != "bfloat16":
            return work(precision)
        if self.autocast_failure:
            return work("tf32")
        try:
            return work(precision)
        except Exception as error:  # the user's code can raise anything
            if out_of_memory(error):
                raise
            failure = described(error)
        self.loan.undo_writes()
        result = work("tf32")
        self.autocast_failure = failure
        return result

    def repeatable(self, seed: int, work: Callable[[], np.ndarray]) -> np.ndarray:
        """The outputs from `work`. Only those of a model that is known to be random may follow the seed."""
        with self.running(seed):
            before = self.loan.generators.states()
            outputs = work()
            if self.is_random or before == self.loan.generators.states():
                return outputs
        # Some networks draw a number at every call and never use it, and must not pay dearly for that.
        for other in range(1, 2 if self._always_draws else SEEDS_TRIED):
            with self.running(seed + other):
                if gap(np.concatenate(work()), np.concatenate(outputs)) > ROUNDING:
                    raise InputError(
                        "The module is random on some inputs, though it was not on the first few, so it has "
                        "to be evaluated as a randomised model. Pass `a3jax.from_torch(module, "
                        "images.shape[1:], channels_first=True, stochastic=True)`, and a new folder if the "
                        "run is saved."
                    )
        return outputs

    def __call__(self, images: torch.Tensor, behind_ending: bool = False) -> torch.Tensor:
        """Float32 outputs, on the model's device. They have a gradient if the images ask for one.

        With `behind_ending`, they are the logits behind any final softmax or sigmoid.
        """
        outputs = self._outputs(images, behind_ending)
        # Whatever it also set for the noise images has been seen not to matter.
        is_new = not (self.changes_state or self.loan.ever_rebound <= self._usually_rebound)
        if not (self.loan.undo_writes() or is_new):
            return outputs
        self.changes_state, self.changed_late = True, self._is_probed
        if self._is_probed and not (self.pads or self.mixes_images):
            self.one_at_a_time = True  # one image may have changed the state that answered for another
        return self._outputs(images, behind_ending)

    def _outputs(self, images: torch.Tensor, behind_ending: bool) -> torch.Tensor:
        def call(images: torch.Tensor) -> torch.Tensor:
            if not (behind_ending and self.ends_in_probabilities):
                return self.loan(images)
            with LastLayer() as last:
                outputs = self.loan(images)
            return last.behind(outputs, str(self.ending))

        with (
            torch.set_grad_enabled(images.requires_grad or self._needs_autograd),
            self._aid() if images.requires_grad else contextlib.nullcontext(),
        ):
            if self.pads and len(images) == 1:
                return self._outputs(torch.cat([images, images]), behind_ending)[:1]
            images = images.to(self.loan.device, self.input_type).contiguous()
            return torch.cat(list(map(call, images.split(1)))) if self.one_at_a_time else call(images)

    def logits(self, images: np.ndarray, seed: int = 0, behind_ending: bool = False) -> np.ndarray:
        with self.running(seed):
            return self(torch.from_numpy(images), behind_ending).numpy(force=True)

    def gradient(self, images: torch.Tensor, logits: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor:
        """While running: the gradient of `logits`, which came from these images, weighted by `slopes`."""
        gradient = pulled_back(logits, images, slopes) if images.requires_grad else None
        return torch.zeros_like(images) if gradient is None else gradient

    @property
    def traits(self) -> Traits:
        return Traits(self.classes, self.ending, self.returns_vector, self.is_random, self.output_layout)

    @property
    def ends_in_probabilities(self) -> bool:
        return self.ending in ("softmax", "sigmoid")

    @property
    def precisions(self) -> set[str]:
        """Those that the search may run it in. A T4 has neither bfloat16 nor TF32."""
        device = self.loan.device
        is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        return {"bfloat16", "tf32", "float32"} if is_recent and not self.coarse_rounding else {"float32"}

    @property
    def coarse_rounding(self) -> float:
        return self.seen.resolution if self.seen.resolution > torch.finfo(torch.float32).eps else 0.0

    def saved_bytes(self) -> float:
        """What the forward pass keeps for the backward pass, for each image."""
        images = torch.from_numpy(noise_images(self.shape)[:2]).requires_grad_(not self.why_no_gradient)
        sizes = {images.data_ptr(): images.nbytes}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            is_weight = (tensor if tensor._base is None else tensor._base).is_leaf
            if not is_weight and tensor.layout == torch.strided:
                sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        # `torch.func` forbids these hooks. The batch is then halved if it turns out not to fit.
        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with contextlib.suppress(RuntimeError), self.running(0), hooks:
            self(images)
        return sum(sizes.values()) / len(images)

    @functools.cached_property
    def why_no_gradient(self) -> str | None:
        """Why PyTorch has no gradient, if it has none. Any other failure of the backward pass is refused."""
        reason = "no differentiable path leads from the images to the logits"
        aids = {"cudnn": _without_cudnn, "inplace operation": _CopyingInPlace}
        while True:
            try:
                if self._has_gradient():
                    return None
                aid: Any = None if self._aid is _IgnoringNoGrad else _IgnoringNoGrad
            except Exception as error:  # the user's code can raise anything
                aid = next((aids.pop(sign) for sign in list(aids) if sign in str(error).lower()), None)
                if self._aid is _IgnoringNoGrad:
                    aid = None
                elif _NO_DERIVATIVE.search(f"{type(error).__name__} {error}") and not aid:
                    reason = described(error)
                elif not aid:
                    raise InputError(f"The module's backward pass fails, with {described(error)}") from error
            self._aid = aid or contextlib.nullcontext
            if not aid:
                return reason

    def _has_gradient(self) -> bool:
        images = torch.from_numpy(noise_images(self.shape)[: 1 + self.mixes_images]).requires_grad_()
        with self.running(0):
            logits = self(images)
            return pulled_back(logits, images, torch.ones_like(logits)) is not None

    def _probe(self) -> Probe:
        def call(images: torch.Tensor) -> torch.Tensor:
            with self.computing_in("float32"):
                return self(images)

        return Probe(call, self.loan.generators, self.shape)

    def _first_working_way(self, model: Any) -> Probe:
        errors: list[Exception] = []
        devices = []
        for self.placement in _PLACEMENTS:
            self.loan = Loan(model, **self.placement)
            devices.append(self.loan.device)
            if self.loan.device != devices[0]:
                self.device_failure = f"on {devices[0]}, with {described(errors[0])}"
            types = [torch.float32, *sorted(self.loan.weight_types - {torch.float32}, key=str)]
            ways = itertools.product((False, True), types[: 1 if self.placement else None], (False, True))
            for self.one_at_a_time, self.input_type, self._needs_autograd in ways:
                try:
                    self._try_out()
                    return self._probe()
                except Exception as error:  # the user's code can raise anything
                    if out_of_memory(error):
                        raise InputError(
                            f"The module runs out of memory on {self.loan.device} with a few images "
                            f"({described(error)}). If JAX shares that device, set the environment variable "
                            "XLA_PYTHON_CLIENT_PREALLOCATE=false."
                        ) from error
                    errors.append(error)
        if isinstance(errors[0], InputError):
            raise errors[0]
        raise ModuleFails(described(errors[0])) from errors[0]

    def _try_out(self) -> None:
        """Two calls in a row, on copies that can be compared with the snapshot afterwards."""
        loan, copies, self.seen = self.loan, self.loan.copied_leaves(), Watcher()
        images = torch.from_numpy(noise_images(self.shape)[: 1 if self.one_at_a_time else 2])

        def call() -> np.ndarray:
            last, autograd = LastLayer(), torch.set_grad_enabled(self._needs_autograd)
            with autograd, loan.generators.seeded(0), self.seen, last:
                outputs = loan.carry_on(images.to(loan.device, self.input_type))
            self.ending = last.ending(outputs, max(ROUNDING, 2 * self.coarse_rounding))
            return outputs.numpy(force=True)

        with loan.lent(copies), self.computing_in("float32"):
            contents = loan.reach.read()
            remembers = gap(call(), call()) > ROUNDING
            loan.note_rebound(contents)
        self._usually_rebound = set(loan.ever_rebound)
        before = digests.parts([leaf for leaf in loan.leaves if id(leaf) in copies])
        writes = not all(map(np.array_equal, before, digests.parts(copies)))
        loan.copies_each_time = self.changes_state = remembers or writes
        self.output_layout: OutputLayout = loan.output_layout
        self.returns_vector = self.output_layout.shapes == ((),)

    def _should_run_alone(self, probe: Probe, effect: float) -> bool:
        """Whether the batch matters by accident, as to a quantiser's range, a branch or the order of draws.

        A module that is built on its batch's statistics means nothing on one image. It keeps its batch,
        and `evaluate` refuses it.
        """
        if self.seen.normalises or not probe.takes_one_image():
            return False
        alone = [probe.run(image[None]) for image in probe.images]
        if all(np.array_equal(logits, alone[0]) for logits in alone):
            return False
        with self.loan.lent() as network:
            quantises = any(type(layer).__module__.startswith("torch.ao.") for layer in network.modules())
        explained = quantises or self.changes_state or self.seen.reads_values or probe.draws
        return explained or effect < _SLIGHT_BATCH_EFFECT


def _without_cudnn() -> Any:
    """Its recurrent layers have no gradient in inference mode."""
    return setting([torch.backends.cudnn], "enabled", False)


class _CopyingInPlace(torch.autograd.graph.saved_tensors_hooks):
    """Saves copies for the backward pass, for a module that overwrites what its gradient needs."""

    def __init__(self) -> None:
        super().__init__(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)


class _IgnoringNoGrad(TorchFunctionMode):
    """For a module that runs under its own `no_grad`, which hides a gradient that it does have."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.enable_grad():
            return function(*args, **kwargs or {})


@contextlib.contextmanager
def with_tf32(allowed: bool) -> Iterator[None]:
    """PyTorch's default on a GPU is TF32 for convolutions, and float32 for matrix products.

    PyTorch 2.9 added a second setting. The first, which `cudnn.flags` reads, raises unless the two agree.
    """
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    newer = [cudnn.conv, cudnn.rnn, matmul] if hasattr(cudnn, "conv") else []
    precision = "tf32" if allowed else "ieee"
    with contextlib.ExitStack() as stack:
        for owner in newer:
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        # The caller may have made them disagree already.
        with contextlib.suppress(RuntimeError):
            stack.enter_context(setting([cudnn], "allow_tf32", allowed))
        with contextlib.suppress(RuntimeError):
            if torch.get_float32_matmul_precision() == "medium":  # which a flag can't bring back
                stack.callback(torch.set_float32_matmul_precision, "medium")
            stack.enter_context(setting([matmul], "allow_tf32", allowed))
        for owner in newer:
            owner.fp32_precision = precision
        yield


@contextlib.contextmanager
def setting(owners: list[Any], name: str, value: Any) -> Iterator[None]:
    """Sets one of PyTorch's global options for a while."""
    before = [getattr(owner, name) for owner in owners]
    try:
        for owner in owners:
            setattr(owner, name, value)
        yield
    finally:
        for owner, earlier in zip(owners, before, strict=True):
            setattr(owner, name, earlier)
