"""Modules that can't be converted run in PyTorch, and give PyTorch's own answers."""

import copy
import random
import re
from unittest import mock

import jax
import numpy as np
import pytest

import a3jax

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.torch_layers import Call, randomised  # noqa: E402
from tests.torch_modules import SHAPE, guarded, head, images, nchw  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"),
]


def with_backward(forward, backward):
    methods = {"forward": lambda _, x: forward(x), "backward": lambda _, slope: backward(slope)}
    return type("Own", (torch.autograd.Function,), {k: staticmethod(f) for k, f in methods.items()}).apply


def jit():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit


def assigning(x):
    x.data = x.data.clamp(max=0.9)
    return x


def reversing_hook(x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def through_numpy(x):
    return torch.from_numpy(np.sqrt(x.numpy()))


def checkpointed():
    return Call(
        lambda x, f: checkpoint(f, guarded(x), use_reentrant=True), head(randomised(nn.BatchNorm2d(3)))
    )


LEFT_TO_PYTORCH = {
    "unknown operator": (lambda: head(torch.special.i0), r"aten.i0\)? in 0 \(Call\)\. "),
    "branch": (lambda: head(guarded), r"can't trace.*x\.max\(\) > 2"),
    "own backward": (lambda: head(with_backward(lambda x: (8 * x).round(), torch.clone)), "Function Own"),
    "slightly other backward": (lambda: head(with_backward(torch.clone, lambda g: 1.01 * g)), "Function Own"),
    "hook": (lambda: head(reversing_hook), "gradient hook"),
    "data": (lambda: head(assigning), r"assigning to \.data"),
    "scripted": (lambda: jit().script(head(nn.Dropout(), nn.Tanh())), "TorchScript"),
    "traced part": (lambda: head(jit().trace(nn.Conv2d(3, 3, 1), nchw(images(2)))), "TorchScript"),
    "reentrant checkpoint": (checkpointed, "can't trace"),
    "size from pixels": (lambda: head(lambda x: x + 0 * x[x > 0.5].sum()), "size depends on the pixels"),
    "disagreement": (lambda: head(lambda x: x if len(x) > 1 else -x), "differed from PyTorch's"),
}


@pytest.mark.parametrize("case", LEFT_TO_PYTORCH)
def test_logits_and_gradients_are_pytorchs_and_the_note_says_why(case, capfd):
    build, reason = LEFT_TO_PYTORCH[case]
    module = build().train()
    before = copy.deepcopy(module.state_dict())
    model = a3jax.from_torch(module, SHAPE)
    (note,) = model.notes
    assert "runs in PyTorch, on cpu" in note and re.search(reason, note)
    assert capfd.readouterr().err == ""

    logits, pull_back = jax.vjp(model, images(3))
    (gradient,) = pull_back(logits)
    assert all(layer.training for layer in module.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)

    points = nchw(images(3)).requires_grad_()
    expected = module.eval()(points.clone())
    expected.backward(expected)
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-6)
    np.testing.assert_allclose(gradient, points.grad.permute(0, 2, 3, 1), atol=1e-6)


@pytest.fixture(scope="module")
def counted():
    """A module that runs in PyTorch, the sizes of the batches that it has seen, and its classifier."""
    calls = mock.Mock(return_value=None)  # a list would be put back as it was
    module = head(lambda x: calls(len(x)) or guarded(x).tanh())
    return module, calls, a3jax.from_torch(module, SHAPE)


def test_a_gradient_takes_one_forward_pass(counted):
    _, calls, model = counted
    calls.reset_mock()
    jax.block_until_ready(jax.jit(jax.value_and_grad(lambda x: model(x).sum()))(images(5)))
    calls.assert_called_once_with(5)


def test_backward_passes_may_come_late_twice_or_under_vmap(counted):
    module, _, model = counted
    _, pull_back = jax.vjp(model, images(2))
    jax.vjp(model, 1 - images(2))
    (rows,) = jax.vmap(pull_back)(np.eye(6, dtype=np.float32).reshape(6, 2, 3))
    expected = torch.autograd.functional.jacobian(module, nchw(images(2))).flatten(0, 1)
    np.testing.assert_allclose(rows, expected.movedim(2, -1), atol=1e-6)


def test_the_weights_are_a_snapshot_that_the_parameters_identify():
    def fingerprint(module):
        return a3jax.from_torch(module, SHAPE).params["fingerprint"].tobytes()

    module = jit().script(head(nn.ReLU()))
    model, before = a3jax.from_torch(module, SHAPE), fingerprint(module)
    assert before == model.params["fingerprint"].tobytes() != fingerprint(jit().script(head(nn.Tanh())))
    next(module.parameters()).data[0, 0] += 1e-6
    assert fingerprint(module) != before
    next(module.parameters()).data.zero_()
    np.testing.assert_allclose(model(images(2)), head(nn.ReLU())(nchw(images(2))).detach(), atol=1e-6)


def statically_quantised():
    quantization = pytest.importorskip("torch.ao.quantization")
    module = nn.Sequential(
        quantization.QuantStub(), *head(nn.Conv2d(3, 3, 1)), quantization.DeQuantStub()
    ).eval()
    module.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(module, inplace=True)(nchw(images(8)))
    return quantization.convert(module)


def observing():
    return head(pytest.importorskip("torch.ao.quantization").FakeQuantize())


class Drifting(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("drift", torch.zeros(1))

    def forward(self, x):
        return x + self.drift.add_(self.step)


def counting():
    calls = 0

    def scale(x):
        nonlocal calls
        calls += 1
        return x * calls

    return scale


def fixed_noise(x):
    torch.manual_seed(0)
    return x + torch.randn_like(x)


def sparsely_mixing():
    matrix = torch.eye(60).roll(1, 0).to_sparse_csr()
    return head(lambda x: (matrix @ x.flatten(1).T).T)


SPECIAL = {
    "compressed sparse matrix": (sparsely_mixing, "runs in PyTorch"),
    "numpy": (lambda: head(through_numpy), "no gradient"),
    "static int8": (statically_quantised, "no gradient"),
    "dynamic int8": (
        lambda: pytest.importorskip("torch.ao.quantization").quantize_dynamic(head()),
        "(?s)dynamically quantised.*one image at a time",
    ),
    "observers left on": (observing, "(?s)one image at a time.*own state"),
    "branch on the batch": (lambda: head(lambda x: x if x.mean() > 0.45 else -x), "one image at a time"),
    "fixed batch size": (lambda: head(lambda x: x.view(1, 60)), "one image at a time"),
    "fixed seed": (lambda: head(fixed_noise), "one image at a time"),
    "state": (lambda: head(Drifting(0.1)), "own state"),
    "slow state": (lambda: head(Drifting(1e-9)), "own state"),
    "state in a closure": (lambda: head(counting()), "own state"),
    "one number": (lambda: Call(lambda x: guarded(x).mean((1, 2, 3))), "runs in PyTorch"),
}


@pytest.mark.parametrize("case", SPECIAL)
def test_each_image_gets_the_logits_that_it_gets_alone_from_a_new_module(case):
    build, note = SPECIAL[case]
    model = a3jax.from_torch(build(), SHAPE)
    assert re.search(note, " ".join(model.notes)) and not model.stochastic
    batch = images(3) * np.float32([1, 0.3, 0.9])[:, None, None, None]
    expected = torch.cat([build().eval()(image[None]) for image in nchw(batch)]).detach()
    for _ in range(2):
        np.testing.assert_allclose(model(batch), expected, atol=1e-6, strict=True)


def test_a_module_with_no_gradient_has_one_of_zero():
    model = a3jax.from_torch(head(through_numpy), SHAPE)
    np.testing.assert_array_equal(jax.grad(lambda x: model(x).sum())(images(2)), np.zeros((2, *SHAPE)))


def test_a_module_that_needs_its_own_precision_gets_it():
    module = head(lambda x: torch.from_numpy(x.numpy().astype(np.float64))).double()
    expected = module(nchw(images(2))).detach()
    np.testing.assert_allclose(a3jax.from_torch(module, SHAPE)(images(2)), expected, atol=1e-6)


class OwnGenerators(nn.Module):
    def __init__(self):
        super().__init__()
        self.numpy, self.torch = np.random.default_rng(0), torch.Generator()

    def forward(self, x):
        return x * self.numpy.normal() * torch.randn((), generator=self.torch)


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: x * random.random(),
        lambda x: x * np.random.normal(),  # noqa: NPY002
        lambda x: guarded(x) * torch.randn(()),
        OwnGenerators(),
    ],
    ids=["python", "numpy", "pytorch", "its own"],
)
def test_draws_follow_the_key_in_both_passes(scale):
    def states():
        own = (scale.numpy.bit_generator.state, scale.torch.get_state().tolist()) if held else ()
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), own  # noqa: NPY002

    held = isinstance(scale, nn.Module)
    before = states()
    model = a3jax.from_torch(nn.Sequential(scale if held else Call(scale), nn.Flatten()), (2,))
    ones, keys = np.ones((1, 2), np.float32), [jax.random.key(seed) for seed in (0, 1)]
    first, pull_back = jax.vjp(lambda x: model(x, keys[0]), ones)
    assert (model(ones, keys[1]) != first).all() and (model(ones, keys[0]) == first).all()
    for _ in range(2):  # the second time, the forward pass is made again
        np.testing.assert_allclose(pull_back(ones)[0], first, rtol=1e-6)
    assert states() == before


def test_a_rare_random_branch_is_noticed():
    assert a3jax.from_torch(head(lambda x: x.flip(3) if random.random() < 0.2 else x), SHAPE).stochastic


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm2d(3, track_running_stats=False),
        lambda x: x - x.mean(0),
        lambda x: (x - x.mean(0)) * torch.rand(()),
    ],
    ids=["norm", "mean", "mean and noise"],
)
def test_a_module_built_on_its_batchs_statistics_gets_no_figure(layer):
    with pytest.raises(a3jax.InputError, match="other images in its batch"):
        a3jax.evaluate(head(layer), nchw(images(4)), [0, 1, 2, 0], eps=0.1)


@pytest.mark.parametrize(
    ("combine", "chooses"),
    [
        (lambda x, gate, logits: logits if gate.softmax(1).max().item() > 0.6 else -logits, True),
        (lambda x, gate, logits: logits * gate.argmax(1, keepdim=True), True),
        (lambda x, gate, logits: logits + logits[gate[:, 0] > -9].sum(), True),
        (lambda x, gate, logits: logits / 255 if x.max() > 2 else logits, False),
        (lambda x, gate, logits: -logits if gate.isnan().any() else logits - gate.max(1, True).values, False),
    ],
    ids=["early-exit", "argmax", "dispatch", "input-guard", "nan-guard"],
)
def test_a_choice_is_seen_in_a_module_that_runs_in_pytorch(combine, chooses):
    class Gated(nn.Linear):
        def forward(self, x):
            return combine(x, *super().forward(x).split([2, 3], 1))

    assert a3jax.from_torch(Gated(4, 5), (4,)).original.makes_hard_choices() == chooses
