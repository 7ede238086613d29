"""`from_torch` against PyTorch itself."""

import collections
import itertools
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import a3jax
from a3jax.pytorch.layout import Tensor
from a3jax.transforms import jaxprs, tracing
from a3jax.transforms.gradients import heads, surrogates

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from a3jax.pytorch import translation  # noqa: E402
from experiments import torch_parity  # noqa: E402
from experiments.reference import Setting  # noqa: E402
from tests import torch_layers  # noqa: E402
from tests.torch_layers import Call, randomised  # noqa: E402
from tests.torch_modules import SHAPE, head, images, nchw  # noqa: E402


def converted(module, shape=SHAPE):
    """`from_torch`, for a module that must not be left to PyTorch."""
    model = a3jax.from_torch(module, shape)
    assert model.notes == ()
    return model


def assert_same_logits(model, module, count=3):
    expected = module(nchw(images(count))).detach()
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(model(images(count)), expected, atol=1e-5, strict=True)


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the comparison at the first use, which compiles the model."""
    monkeypatch.setattr(translation, "_check_in_jax", lambda *_: None)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("make_cases", [torch_layers.common_cases, torch_layers.further_cases])
def test_layers_have_pytorchs_values_and_gradients(make_cases, unchecked):
    torch.manual_seed(0)
    cases = make_cases()
    module = randomised(torch_layers.SideBySide(cases.values()))
    batch = images(2, (torch_layers.HEIGHT * len(cases), torch_layers.WIDTH, torch_layers.CHANNELS))
    sizes = [part.shape[1] for part in module.each(nchw(batch))]
    ours, theirs = torch_parity.both_passes(converted(module, batch.shape[1:]), module, batch)

    def by_case(logits, gradient):
        return zip(np.split(logits, np.cumsum(sizes)[:-1], 1), np.split(gradient, len(cases), 1), strict=True)

    wrong = [
        f"{name} ({kind})"
        for name, *sides in zip(cases, by_case(*ours), by_case(*theirs), strict=True)
        for kind, found, expected in zip(("values", "gradient"), *sides, strict=True)
        if not np.allclose(found, expected, rtol=0, atol=3e-5 * np.abs(expected).max())
    ]
    assert wrong == []


def test_reshapes_keep_pytorchs_element_order_in_any_layout():
    plain = np.arange(24).reshape(2, 1, 3, 4)
    shapes = [(24,), (6, 4), (2, 12), (4, 6), (1, 2, 3, 2, 2, 1), (3, 2, 4), (2, 3, 1, 4)]
    for order, shape in itertools.product(itertools.permutations(range(4)), shapes):
        reshaped = Tensor(plain.transpose(order), order).reshaped(shape)
        np.testing.assert_array_equal(reshaped.plain, plain.reshape(shape), strict=True)


def test_a_reference_model_gives_pytorchs_logits(reference_dir):
    setting = Setting("cifar10_cnn_a_adv", n=3)
    module, batch = setting.module(), setting.data()[0] / np.float32(255)
    with jax.default_matmul_precision("highest"):
        logits = converted(module, batch.shape[1:])(batch)
    expected = module(nchw(batch)).detach().numpy()
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Conv2d(6, 6, 1), nn.GroupNorm(2, 6), nn.LeakyReLU(), nn.Dropout())
        self.classifier = nn.Linear(12, 3)

    def forward(self, x):
        x = self.stem(x.sub_(0.5))
        x = torch.cat([x, x + self.block(x)], 1)
        x = nn.functional.adaptive_avg_pool2d(nn.functional.max_pool2d(x, 2), 1)
        return self.classifier(x.view(x.size(0), -1)).softmax(1)


@pytest.fixture(scope="module")
def residual():
    """A module that was converted in training mode, its state before that, and the result."""
    torch.manual_seed(0)
    module = randomised(Residual()).train()
    module.block.eval()
    before = {name: (tensor, tensor.clone()) for name, tensor in module.state_dict(keep_vars=True).items()}
    with torch.inference_mode():
        return module, before, converted(module)


def test_the_module_is_unchanged_and_the_result_is_in_inference_mode(residual):
    module, before, model = residual
    assert (module.training, module.stem[1].training, module.block.training) == (True, True, False)
    for name, tensor in module.state_dict(keep_vars=True).items():
        assert tensor is before[name][0] and torch.equal(tensor, before[name][1])
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
    for count in (1, 7):
        assert_same_logits(model, module.eval(), count)


def test_weights_are_params_in_jax_layout(residual):
    module, _, model = residual
    np.testing.assert_array_equal(
        model.params["stem.0.weight"], module.stem[0].weight.detach().permute(2, 3, 1, 0)
    )
    assert jax.make_jaxpr(model.apply)(model.params, images(2)).consts == []
    slopes = jax.eval_shape(jax.grad(lambda params: model.apply(params, images(2)).sum()), model.params)
    assert slopes["classifier.weight"].shape == (12, 3)


def test_the_search_sees_nhwc_its_relus_and_its_softmax(residual):
    traced, _ = tracing.trace(residual[2], (2, *SHAPE))
    equations = list(jaxprs.equations(traced))
    nhwc = jax.lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))
    assert [e.params["dimension_numbers"] for e in equations if "dimension_numbers" in e.params][:2] == [
        nhwc
    ] * 2
    for equation in equations:
        if equation.primitive.name == "transpose":
            moved = [
                axis for axis in equation.params["permutation"] if equation.invars[0].aval.shape[axis] > 1
            ]
            assert moved == sorted(moved)
    assert len(heads._cuts(jaxprs.inlined(traced))) == 1


@pytest.mark.parametrize(
    ("layer", "kinks"),
    [(nn.ReLU(), True), (nn.ReLU6(), True), (nn.PReLU(), True), (nn.Tanh(), False)],
    ids=str,
)
def test_relus_can_be_smoothed(layer, kinks, unchecked):
    traced, _ = tracing.trace(converted(head(lambda x: x - 0.5, layer), SHAPE), (2, *SHAPE))
    assert (surrogates.RELU in surrogates.replaced(traced)) is kinks


@pytest.mark.parametrize("batch", [nchw(images(2)).numpy(), images(2).astype(np.uint8), images(1)[0]])
def test_other_images_are_refused(residual, batch):
    with pytest.raises(a3jax.InputError, match=r"floats in \[0, 1\] shaped \(N, 4, 5, 3\)"):
        residual[2](batch)


def test_greyscale_images_need_no_channel_axis(unchecked):
    module, batch = head(), images(2, (6, 10, 1))
    with jax.default_matmul_precision("highest"):
        logits = converted(module, (6, 10, 1))(batch[..., 0])
    np.testing.assert_allclose(logits, module(nchw(batch)).detach(), atol=1e-5)


Output = collections.namedtuple("Output", "features logits")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module: Call(
            lambda x, f: Output(x, f(x)), torch.compile(nn.DataParallel(module), backend="eager")
        ),
        lambda module: Call(lambda x, f: {"logits": f(x).squeeze()}, module),
        lambda module: Call(lambda x, f: f(x).squeeze().flip(1).flip(1), module),
    ],
    ids=["compiled and parallel, with named outputs", "squeezed, in a dict", "needs two images"],
)
def test_wrappers(wrap):
    assert_same_logits(converted(wrap(head()), SHAPE), head())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_precisions_translate_to_float32_and_judge_in_their_own(dtype):
    module = head(lambda x: x.to(dtype)).to(dtype)
    model = a3jax.from_torch(module, SHAPE)
    assert_same_logits(model, head().to(dtype).float())
    own = module(nchw(images(4))).detach().float()
    np.testing.assert_array_equal(model.original.outputs(images(4), 0, 1)[0], own)
    assert ("less than float32" in " ".join(model.notes)) is (dtype is not torch.float64)
    assert module[-1].weight.dtype == dtype


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, slope):
        (x,) = context.saved_tensors
        return slope * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def without_gradient(x):
    with torch.no_grad():
        return x.sin()


def assert_same_passes(module, twin):
    with torch.inference_mode():  # which must not hide the module's gradient from the conversion
        model = converted(module)
    ours, theirs = torch_parity.both_passes(model, twin, images(3))
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_gradient_stops_and_custom_functions_with_the_true_derivative_are_kept():
    module = head(
        lambda x: x + (x.round() - x).detach() + x.cos().data, lambda x: x * without_gradient(x), Swish.apply
    )
    assert_same_passes(module, module)


def test_pixels_at_the_bounds_of_a_clamp_keep_their_gradient():
    def straight_through(x):
        return x + (x.round() - x).detach()

    assert_same_passes(head(straight_through, lambda x: x.clamp(0, 1)), head(straight_through))


def test_a_backbone_under_no_grad_gets_its_true_gradient():
    assert_same_passes(head(without_gradient), head(torch.sin))


def binarising(x, layer):
    layer.weight.data = layer.weight.data.sign()
    return layer(x.cuda()) + torch.ones(3, device="cuda:1").to("cuda")


def test_code_written_for_a_gpu_may_assign_to_its_weights():
    module, twin = head(), head()
    twin[-1].weight.data.sign_()
    twin[-1].bias.data.add_(1)
    model = a3jax.from_torch(Call(lambda x, layer: binarising(x.flatten(1), layer), module[-1]), SHAPE)
    assert (
        model.original.is_translated or torch.__version__ < "2.13"
    )  # an older export can't follow the assignment
    assert_same_logits(model, twin)
    assert torch.equal(module[-1].weight, head()[-1].weight)


def test_a_write_through_a_detached_alias_is_kept():
    def capped(x):
        x.detach().clamp_(max=1.5)  # which no image in [0, 1] reaches
        return x

    model = converted(head(capped), SHAPE)
    expected = head(capped)(nchw(3 * images(3))).detach()
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(model(3 * images(3)), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(60,), (20, 3), (2, 2, 5, 3)], ids=["flat", "signal", "video"])
def test_inputs_of_any_rank_have_their_channels_moved_first(shape):
    layer = {1: nn.Identity, 2: nn.Conv1d, 4: nn.Conv3d}[len(shape)](3, 3, 3, padding=1)
    module, batch = head(layer), images(3, shape)
    expected = module(torch.from_numpy(batch).movedim(-1, 1)).detach()
    np.testing.assert_allclose(converted(module, shape)(batch), expected, atol=1e-5)


@pytest.mark.parametrize(
    "ending",
    [lambda z: z[:, :1], lambda z: z[:, :1].sigmoid().squeeze(), lambda z: z.sigmoid()[:, 0]],
    ids=["column", "squeezed sigmoid", "vector"],
)
def test_one_number_for_each_image_keeps_its_shape(ending):
    module = nn.Sequential(head(), Call(ending))
    assert_same_logits(converted(module), module)


def test_a_final_sigmoid_comes_last_of_all(unchecked):
    model = converted(nn.Sequential(nn.Flatten(), nn.Linear(60, 1), nn.Sigmoid(), nn.Flatten(0)))
    *_, last = jaxprs.equations(jax.make_jaxpr(model)(images(2)))
    assert last.primitive.name == "logistic"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["FakeQuantize", "FusedMovingAvgObsFakeQuantize"])
def test_calibrated_fake_quantisers_are_converted(kind):
    quantiser = getattr(pytest.importorskip("torch.ao.quantization"), kind)(quant_min=0, quant_max=15)
    quantiser(torch.linspace(0, 0.83, 5))
    quantiser.disable_observer()
    assert_same_passes(head(quantiser), head(quantiser))


def _like(fill):
    return lambda x: fill(torch.empty_like(x))


DRAWS = {
    "rand": lambda x: torch.rand(x.shape) + 2 * torch.rand_like(x),
    "randn": lambda x: torch.randn(x.shape) + torch.randn_like(x),
    "normal": lambda x: torch.normal(x, 0.5) + torch.normal(1.0, 2.0, x.shape) + torch.normal(x, x),
    "normal_": _like(lambda x: x.normal_(1, 2)),
    "uniform_": _like(lambda x: x.uniform_(-1, 3)),
    "exponential_": _like(lambda x: x.exponential_(2)),
    "bernoulli": lambda x: torch.bernoulli(x) + torch.empty_like(x).bernoulli_(0.2),
    "randint": lambda x: torch.randint(3, x.shape) + torch.randint(2, 6, x.shape) + 0 * x,
    "randint_like": lambda x: torch.randint_like(x, 3) + torch.randint_like(x, 2, 6),
    "randperm": lambda x: torch.randperm(x.shape[1]).expand_as(x) / x.shape[1],
    "dropout": lambda x: nn.functional.dropout(x, 0.3),
}


def test_draws_have_pytorchs_distributions():
    names = list(DRAWS)
    module = Call(lambda x: torch.cat([DRAWS[name](x) for name in names], 1))
    batch = np.full((1, 4000), 0.3, np.float32)
    ours = np.asarray(converted(module, (4000,))(batch, jax.random.key(0))).reshape(len(names), -1)
    torch.manual_seed(0)
    theirs = module(torch.from_numpy(batch)).reshape(len(names), -1).numpy()
    tests = {
        name: stats.ks_2samp(a.round(4), b.round(4)) for name, a, b in zip(names, ours, theirs, strict=True)
    }
    assert [name for name, test in tests.items() if test.pvalue < 1e-4] == []


def test_noise_follows_the_key_and_is_shared_where_pytorch_shares_it():
    def noisy(x):
        return torch.cat([x + torch.randn_like(x), x + torch.randn(2), x + torch.randn(2)], 1)

    state = torch.get_rng_state()
    model, batch = converted(Call(noisy), (2,)), np.zeros((2, 2), np.float32)
    assert model.stochastic and torch.equal(state, torch.get_rng_state())
    first, again, other = (np.asarray(model(batch, jax.random.key(seed))) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first != other).all() and len(set(first[0])) == 6
    assert (first[0] == first[1]).tolist() == [False] * 2 + [True] * 4


def test_a_hard_gumbel_softmax_keeps_its_straight_through_gradient():
    model = converted(Call(lambda x: nn.functional.gumbel_softmax(x, hard=True)), (2,))
    gradient = jax.grad(lambda x: model(x, jax.random.key(0))[0, 0])(np.zeros((1, 2), np.float32))
    # It is that of the softmax, p(1 - p) and its negative.
    assert 0 < gradient[0, 0] <= 0.25 and np.isclose(gradient[0, 0], -gradient[0, 1], atol=1e-6)


def counting():
    calls = itertools.count(1)
    return lambda x: x * next(calls)


REFUSALS = {
    "hidden state": (lambda: head(counting()), "keeps state.*such as an iterator"),
    "two outputs": (lambda: Call(lambda x: (x, x)), "returns a tuple"),
    "no logits": (nn.Identity, r"shaped \(2, 3, 4, 5\)"),
    "wrong size": (lambda: nn.Conv2d(1, 1, 1), r"(?s)shaped \(3, 4, 5\).*in Conv2d.*input_shape=\(4, 5, 3\)"),
    "no weights": (lambda: head(nn.LazyConv2d(3, 1)), "0.weight has no values"),
    "state dict": (lambda: head().state_dict(), "not a OrderedDict"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals_name_the_cause(case, capfd):
    build, message = REFUSALS[case]
    module = build()
    with pytest.raises(a3jax.InputError, match=message):
        a3jax.from_torch(module, SHAPE)
    assert getattr(module, "training", True)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 32, 32, 3), (28, 28), (4, 0, 3), (4.0, 5, 3), 28, None])
def test_input_shape_is_checked(shape):
    with pytest.raises(a3jax.InputError, match=r"\(H, W, C\)"):
        a3jax.from_torch(head(), shape)


def test_without_pytorch_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(a3jax.InputError, match=r"a3jax\[torch\]"):
        a3jax.from_torch(None, SHAPE)


def test_the_manuals_example_runs(capsys, wide_batches):
    page = (Path(__file__).parents[1] / "docs" / "pytorch.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
    assert "Robust accuracy" in capsys.readouterr().out
