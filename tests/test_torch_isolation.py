"""A module is run as its user would call it, and nothing that it can reach is changed."""

import copy
import functools
import gc
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest

import a3jax
from tests.linear import QUICK, suggestions

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from a3jax.pytorch import exporting  # noqa: E402
from experiments.torch_defences import DEFENCES  # noqa: E402
from tests.torch_layers import Call, randomised  # noqa: E402
from tests.torch_modules import LINEAR, SHAPE, guarded, head, images, module_of, nchw  # noqa: E402

pytestmark = pytest.mark.usefixtures("wide_batches")

SETTINGS = types.SimpleNamespace(gain=1.0)
FEATURES = {}
RNG = np.random.default_rng(0)


def own_logits(model, count=3):
    """From the module that gives the verdicts."""
    return model.original.outputs(images(count), 0, 1)[0]


def assert_like(model, function):
    expected = function(nchw(images(3))).detach()
    np.testing.assert_allclose(own_logits(model), expected, atol=1e-5)
    np.testing.assert_allclose(model(images(3)), expected, atol=1e-5)


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.members = [head(randomised(nn.BatchNorm2d(3))).train() for _ in range(2)]

    def forward(self, x):
        return sum(member(x) for member in self.members)


def test_members_in_a_plain_list_keep_their_statistics_through_a_refusal():
    ensemble = Ensemble().eval()
    before = copy.deepcopy([member.state_dict() for member in ensemble.members])
    with pytest.raises(a3jax.InputError, match=r"BatchNorm2d.*Call eval\(\) on those.*plain list"):
        a3jax.evaluate(ensemble, nchw(images(4)), [0, 1, 2, 0], eps=0.1)
    # With no sign that the modes are meant, all of it is put in inference mode.
    model = a3jax.from_torch(ensemble.train(), SHAPE)
    torch.testing.assert_close([member.state_dict() for member in ensemble.members], before, rtol=0, atol=0)
    assert all(member.training for member in ensemble.members)
    for member in ensemble.members:
        member.eval()
    assert model.notes == ()
    assert_like(model, ensemble)


class Hooked(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.body, self.head, self.store = nn.Tanh(), head(), store
        self.body.register_forward_hook(lambda _, __, output: store.update(features=output))

    def forward(self, x):
        self.body(x)
        return self.head(self.store["features"])


def hooked_through_a_global():
    body = nn.Tanh()
    body.register_forward_hook(lambda _, __, output: FEATURES.update(features=output))
    return head(Call(lambda x, f: (f(x), FEATURES["features"])[1], body))


@pytest.mark.parametrize("build", [lambda: Hooked(FEATURES), hooked_through_a_global])
def test_a_hook_still_fills_the_dictionary_that_forward_reads(build):
    module = build()
    module(1 - nchw(images(3)))
    stale = FEATURES["features"]
    model = a3jax.from_torch(module, SHAPE)
    assert model.original.is_translated and FEATURES["features"] is stale
    assert_like(model, module)


class Adapting(nn.Module):
    """Takes a step of entropy minimisation before it answers."""

    def __init__(self):
        super().__init__()
        self.network = head()
        self.optimiser = torch.optim.SGD(self.network.parameters(), 0.5, momentum=0.9)

    def forward(self, x):
        self.optimiser.zero_grad()
        logits = self.network(x.detach())
        torch.sum(-logits.softmax(1) * logits.log_softmax(1)).backward()
        self.optimiser.step()
        return self.network(x)


def test_a_stored_optimiser_adapts_the_weights_that_answer():
    module = Adapting()
    model = a3jax.from_torch(module, SHAPE)
    assert_like(model, lambda x: torch.cat([Adapting()(image[None]) for image in x]))
    torch.testing.assert_close(module.network.state_dict(), head().state_dict(), rtol=0, atol=0)
    assert not module.optimiser.state and all(weight.grad is None for weight in module.parameters())


class Counting(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.seen, self.total = [], np.zeros(1)
        self.add = functools.partial(torch.Tensor.add_, torch.zeros(()))

    def forward(self, x):
        Counting.calls += 1
        SETTINGS.gain *= 2
        self.seen.append(RNG.random())
        self.total += 1
        return x * self.add(1.0)


def test_classes_globals_arrays_and_generators_are_left_as_they_were():
    layer, state = Counting(), RNG.bit_generator.state
    assert_like(a3jax.from_torch(head(layer), SHAPE), head())
    assert (Counting.calls, SETTINGS.gain, layer.seen, layer.total[0], layer.add.args[0]) == (0, 1, [], 0, 0)
    assert RNG.bit_generator.state == state


def test_dropout_that_was_put_back_in_training_mode_is_deliberate():
    module = head(nn.Dropout(), randomised(nn.BatchNorm2d(3)))
    assert not a3jax.from_torch(module, SHAPE).stochastic
    module.eval()[0].train()
    for given in (module, nn.Sequential(module), lambda x: module(x)):
        model = a3jax.from_torch(given, SHAPE)
        assert model.stochastic and "(Dropout). That was taken to be deliberate" in model.notes[0]
    draws = model.original.outputs(images(1), 0, 400)[:, 0]
    # The model is linear, so dropout leaves its mean alone.
    mean = module.eval()(nchw(images(1)))[0].detach()
    np.testing.assert_array_less(np.abs(draws.mean(0) - mean.numpy()), 4 * draws.std(0) / 20)


def test_autocast_is_left_to_pytorch_and_named():
    def in_bfloat16(x, network):
        with torch.autocast("cpu", torch.bfloat16):
            return network(x).float()

    module = Call(in_bfloat16, head())
    model = a3jax.from_torch(module, SHAPE)
    assert "because it uses torch.autocast" in model.notes[0]
    assert_like(model, module)


@pytest.mark.parametrize("defence", DEFENCES[2:8], ids=lambda kind: kind.__name__)
def test_defences_as_they_are_published(defence):
    module = defence(head(nn.Flatten(), nn.Linear(60, 60), nn.ReLU())).eval()
    model = a3jax.from_torch(module, SHAPE)
    assert model.stochastic is (defence.__name__ in ("RandomPadding", "ActivationPruning"))
    assert model.original.is_translated is (
        defence.__name__ not in ("RandomPadding", "Jpeg", "AntiAdversary")
    )
    assert all(weight.grad is None for weight in module.parameters()) and not hasattr(module, "thresholds")
    if not model.stochastic:
        assert_like(model, module)


class LikeCudnn(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.used_cudnn = torch.backends.cudnn.enabled
        return 2 * x

    @staticmethod
    def backward(context, slope):
        if context.used_cudnn:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return 2 * slope


@pytest.mark.parametrize(
    ("layer", "twin"),
    [
        (LikeCudnn.apply, lambda x: 2 * x),
        (lambda x: x.exp().mul_(2), lambda x: 2 * x.exp()),
        (torch.no_grad()(torch.sin), torch.sin),
    ],
    ids=["cuDNN's LSTM", "overwritten", "under no_grad"],
)
def test_a_gradient_is_found_wherever_pytorch_can_give_one(layer, twin):
    original = a3jax.from_torch(head(guarded, layer), SHAPE).original
    _, gradient = original.search_pass(images(2), 0, "float32", np.ones_like)
    points = nchw(images(2)).requires_grad_()
    head(twin)(points).sum().backward()
    np.testing.assert_allclose(gradient, points.grad.permute(0, 2, 3, 1), atol=1e-6)
    assert torch.backends.cudnn.enabled


def test_any_other_failure_of_the_backward_pass_is_the_refusal():
    def failing(x):
        if x.requires_grad:
            x.register_hook(mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
        return guarded(x)

    with pytest.raises(a3jax.InputError, match="backward pass fails, with OutOfMemoryError: CUDA out"):
        a3jax.from_torch(head(failing), SHAPE)


@pytest.mark.parametrize("before", [[], [guarded]], ids=["translated", "in PyTorch"])
def test_the_default_device_does_not_matter(before, monkeypatch):
    # Once PyTorch 2.7 has had its default set back to None, transformers fails in later tests.
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())
    module = head(*before, lambda x: x + torch.ones(5))
    torch.set_default_device("meta")
    try:
        model = a3jax.from_torch(module, SHAPE)
    finally:
        torch.set_default_device(None)
    assert model.original.is_translated is not bool(before) and len(model.notes) == len(before)
    assert_like(model, module)


@pytest.mark.parametrize(
    "function",
    [lambda x, network, train: network(x), lambda x, network: (network(x), x)],
    ids=["takes", "gives"],
)
def test_the_suggested_wrappers_work(function):
    class Awkward(Call):
        def forward(self, x, *others):
            return self.function(x, *self.layers, *others)

    module = Awkward(function, head())
    with pytest.raises(a3jax.InputError) as refusal:
        a3jax.from_torch(module, SHAPE)
    model = a3jax.from_torch(eval(suggestions(refusal)[0], {"model": module}), SHAPE)
    assert model.notes == ()
    assert_like(model, head())


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.scale, self.shift = head(), 1.0, torch.zeros(())
        self.register_buffer("order", torch.arange(3))

    def forward(self, x):
        return self.network(SETTINGS.gain * self.scale * x[:, self.order] + self.shift)


def test_an_export_is_reused_and_never_stale(monkeypatch, compilations):
    exports = mock.Mock(wraps=exporting._export)
    monkeypatch.setattr(exporting, "_export", exports)
    module = Scaled()

    def exports_again():
        before = exports.call_count
        model = a3jax.from_torch(module, SHAPE)
        assert model.notes == ()
        assert_like(model, module)
        return exports.call_count > before

    exports_again()
    compilations.clear()
    module = Scaled()
    module.network[-1].weight.data.mul_(2)
    assert not exports_again() and not compilations
    module.order = module.order.flip(0)
    assert not exports_again()
    for change in (
        lambda: setattr(module, "scale", 1 + 1e-4),
        lambda: module.shift.add_(1e-4),
        lambda: monkeypatch.setattr(SETTINGS, "gain", 1 + 1e-4),
        lambda: module.network.register_forward_hook(lambda _, __, output: output + 1e-4),
        lambda: monkeypatch.setattr(Scaled, "forward", lambda self, x: self.network(x)),
    ):
        change()
        assert exports_again()


def test_nothing_keeps_a_copy_of_the_weights_after_an_evaluation():
    def copies_used(module):
        model = a3jax.from_torch(module, (3, 4, 5), channels_first=True)
        LINEAR.evaluate(model, attack=QUICK)
        snapshot = model.original.runner.snapshot
        with snapshot.installed() as network:
            return list(map(weakref.ref, (*snapshot.leaves, *network.parameters(), *model.params.values())))

    translated, in_pytorch = copies_used(module_of(LINEAR)), copies_used(module_of(LINEAR, Call(guarded)))
    gc.collect()
    assert [copy() for copy in translated + in_pytorch] == [None] * len(translated + in_pytorch)


def test_a_slot_behind_a_property_is_left_alone():
    class Number:
        __slots__ = ("parts",)

    class Constant(Number):  # as mpmath's constants are
        @property
        def parts(self):
            return [2.0]

    gain, network = Constant(), head()

    def function(x):
        return gain.parts[0] * network(x)

    assert_like(a3jax.from_torch(function, SHAPE), function)
