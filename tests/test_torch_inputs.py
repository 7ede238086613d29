"""`evaluate` and its kin on a PyTorch module and its own data, against the linear model's closed form."""

import collections
import dataclasses
import re
from unittest import mock

import jax
import numpy as np
import pytest

import a3jax
from tests.linear import QUICK, Linear, assert_witnesses, suggestions

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, IterableDataset, TensorDataset  # noqa: E402

from a3jax.adapters import classifier_for  # noqa: E402
from a3jax.core.images import Images  # noqa: E402
from a3jax.core.loaders import gathered  # noqa: E402
from a3jax.engine import calibration, platform, verdict  # noqa: E402
from a3jax.pytorch.rules import table  # noqa: E402
from a3jax.robustbench import protocol  # noqa: E402
from a3jax.transforms import jumps  # noqa: E402
from experiments import engine_costs  # noqa: E402
from tests.torch_layers import Call  # noqa: E402
from tests.torch_modules import LINEAR, autocasting, module_of, unconvertible  # noqa: E402

pytestmark = pytest.mark.usefixtures("wide_batches")


@pytest.fixture(scope="module")
def linear():
    return LINEAR


@pytest.fixture(scope="module")
def dataset(linear):
    return TensorDataset(torch.tensor(linear.images), torch.tensor(linear.labels))


@pytest.mark.parametrize("before", [[], [unconvertible()]], ids=["converted", "in PyTorch"])
def test_a_module_and_its_loader_are_exact(linear, dataset, before):
    module, loader = module_of(linear, *before), DataLoader(dataset, 5)
    report = a3jax.evaluate(module, loader, eps=linear.half_eps("Linf"), attack=QUICK, progress=False)
    linear.assert_exact(report)
    verification = a3jax.verify(report, module, loader)
    assert verification.passed and verification.same_fingerprint and module.training
    assert_witnesses(report, linear.images, lambda x: module.eval()(torch.tensor(x)).detach())


def test_the_wrapper_that_is_suggested_for_standardised_pixels_is_exact(linear):
    mean, std = torch.full((3, 1, 1), 0.5), 0.25
    module = module_of(linear, Call(lambda x: x * std + mean))
    with pytest.raises(a3jax.InputError, match="standardised") as refusal:
        linear.evaluate(module, images=(linear.images - 0.5) / 0.25)
    code = re.search(r"lambda x: model\(.*?std\)", str(refusal.value))[0]
    report = linear.evaluate(eval(code, {"model": module, "mean": mean, "std": std}), attack=QUICK)
    linear.assert_exact(report)
    assert report.notes == [] and module.training


def test_a_bound_method_is_a_pytorch_model_and_a_function_that_calls_back_is_not(linear):
    module = module_of(linear).eval()

    def calling_back(x):
        logits = jax.ShapeDtypeStruct((len(x), 10), np.float32)
        return jax.pure_callback(lambda x: module(torch.tensor(np.array(x))).numpy(force=True), logits, x)

    assert classifier_for(module.forward, (3, 4, 5)).original.is_translated
    assert classifier_for(calling_back, (3, 4, 5)).original is None


def test_foolboxs_model_works_within_its_own_bounds(linear):
    foolbox = pytest.importorskip("foolbox")
    model = foolbox.PyTorchModel(module_of(linear).eval(), (0, 255), preprocessing={"mean": 0, "std": 255})
    with pytest.raises(a3jax.InputError, match=r"within \(0, 255\)") as refusal:
        linear.evaluate(model)
    linear.assert_exact(linear.evaluate(eval(suggestions(refusal)[0], {"model": model}), attack=QUICK))


def test_the_module_judges_and_leads_where_its_translation_rounds_otherwise(linear):
    """XLA turns the division into a product, which puts some levels on the other side of a step."""
    step, eps = 8 / 255, 8 / 255
    module = module_of(linear, Call(lambda x: x + (torch.floor(x / step) * step - x).detach())).eval()
    levels = np.arange(256, dtype=np.float32) / 255
    differing = levels[np.floor(levels / step) != jax.jit(lambda x: jax.numpy.floor(x / step))(levels)]
    images = np.where(linear.images < 0.5, np.resize(differing, linear.images.shape), linear.images)

    def logits(x):
        return module(torch.tensor(x)).numpy(force=True)

    labels = logits(images).argmax(1)
    report = a3jax.evaluate(module, images, labels, eps=eps, attack=QUICK, progress=False)
    assert report.clean_accuracy == 1 and "took its logits from the module" in report.notes[0]
    assert_witnesses(report, images, logits)
    # The steps only rise, so the best point against each class is still a corner.
    slopes = np.sign(linear.params["w"].T[:, None] - linear.params["w"].T[labels]).reshape(10, *images.shape)
    corners = (images + np.float32(eps) * slopes).clip(0, 1)
    np.testing.assert_array_equal(report.robust, np.all([logits(x).argmax(1) == labels for x in corners], 0))
    assert 0 < report.robust_count < len(images) and a3jax.verify(report, module)


def test_a_wrong_translation_is_given_up(linear, monkeypatch):
    module = module_of(linear, Call(lambda x: x.neg().neg().neg() + 2 * x))
    monkeypatch.setitem(table._RULES, "aten::neg", table.elementwise(lambda x: -1.5 * x))
    report = linear.evaluate(module, attack=QUICK)
    linear.assert_exact(report)
    assert "So the search ran in PyTorch" in report.notes[0]
    with pytest.warns(UserWarning, match="in JAX its logits differed"):
        logits = a3jax.from_torch(module, (3, 4, 5), channels_first=True)(linear.images)
    np.testing.assert_allclose(logits, linear.logits(linear.images), atol=1e-5)


def test_a_translation_that_is_known_to_differ_gives_no_verdict(linear, monkeypatch):
    """Its error is small enough to pass for TF32's."""
    monkeypatch.setattr(calibration._Sample, "tolerates", lambda *_: False)
    monkeypatch.setattr(calibration._Sample, "disagreement", lambda *_: "It differed.")
    with platform.acting_as(platform.ACCELERATOR):
        report = linear.evaluate(module_of(linear), attack=QUICK)
    linear.assert_exact(report)
    assert re.search("can't stand in.*the PyTorch module gave every verdict", " ".join(report.notes))


def test_a_run_is_made_again_when_the_stand_in_is_caught_out(linear, monkeypatch, tmp_path):
    """The translation is right on the clean images, and favours class 0 wherever the search goes."""

    def faulty(x):
        is_moved = jax.numpy.tanh(1e3 * jax.nn.relu(jax.numpy.abs(255 * x - jax.numpy.round(255 * x)) - 0.01))
        return -x + is_moved.mean() * linear.params["w"][:, 0].reshape(3, 4, 5)

    module = module_of(linear, Call(lambda x: x.neg() + 2 * x + 0))
    monkeypatch.setitem(table._RULES, "aten::neg", table.elementwise(faulty))
    monkeypatch.setattr(jumps, "can_jump", lambda _: False)
    monkeypatch.setattr(verdict, "_SPOT_CHECK_EVERY", 2)
    with platform.acting_as(platform.ACCELERATOR):
        report = linear.evaluate(module, attack=QUICK, out_dir=tmp_path)
    linear.assert_exact(report)
    assert re.search("judged twice.*the PyTorch module gave every verdict", " ".join(report.notes))


def test_a_module_in_pytorch_searches_in_the_stated_precision_within_its_memory(linear, monkeypatch):
    calls = mock.Mock(return_value=None)
    overflow = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))

    def cramped(x):
        if len(x) > 16 and x.requires_grad:
            overflow()
        return calls(x.requires_grad, torch.is_autocast_enabled("cpu")) or x

    module = nn.Sequential(
        module_of(linear, unconvertible(), Call(cramped)), Call(lambda z: (9 * z).softmax(1))
    )
    model = a3jax.from_torch(module, (3, 4, 5), channels_first=True)
    # Each image saves at least itself and its probabilities, and a few times that at most.
    assert 4 * 70 < 1e6 / model.original.rows_that_fit(1e6) < 40 * 70
    calls.reset_mock()
    with autocasting(monkeypatch):
        report = linear.evaluate(model, attack=QUICK)
    linear.assert_exact(report)
    overflow.assert_called()
    seen = collections.Counter(call.args for call in calls.call_args_list)
    assert (
        report.precision == "bfloat16" and seen[True, True] > 10 * seen[True, False] and not seen[False, True]
    )


def test_the_columns_that_are_suggested_for_an_unclear_output_work(linear):
    module = Call(lambda x: x.flatten(1).abs().mean(1) + 2)
    with pytest.raises(a3jax.InputError, match="unclear") as refusal:
        linear.evaluate(module, labels=linear.labels % 2)
    x = torch.tensor(linear.images)
    logits, probabilities = (
        eval(code, {"torch": torch, "model": module})(x) for code in suggestions(refusal)
    )
    torch.testing.assert_close((logits.diff()[:, 0], probabilities[:, 1]), (module(x), module(x)))


def test_signals_are_exact_and_subnormal_constants_raise_no_false_alarm():
    linear = Linear.make(n=8, shape=(3, 16))
    images, labels = torch.tensor(linear.images, requires_grad=True), torch.tensor(linear.labels)
    module = nn.Sequential(module_of(linear), Call(lambda z: (20 * z).softmax(1).clamp(1e-40).log()))
    report = linear.evaluate(module, images=images, labels=labels, attack=QUICK)
    linear.assert_exact(report)
    assert report.findings == [] and "as small as the module's 1e-40" in report.notes[0]


def test_a_run_on_an_accelerator_compiles_no_float32_pass_and_a_second_one_nothing(linear, compilations):
    traffic = engine_costs.Traffic()
    with platform.acting_as(platform.ACCELERATOR):
        with traffic.counting():
            linear.assert_exact(linear.evaluate(module_of(linear), attack=QUICK))
        compilations.clear()
        linear.assert_exact(linear.evaluate(module_of(linear), attack=QUICK))
        assert not compilations
    assert {precision for _, precision, _ in traffic.rows()} == {"bfloat16", "tf32"}


@pytest.mark.parametrize("before", [[], [unconvertible()]], ids=["converted", "in PyTorch"])
def test_faint_noise_makes_a_randomised_report_near_the_exact_one(linear, before):
    module = module_of(linear, *before, Call(lambda x: x + 1e-4 * torch.randn_like(x)))
    with platform.acting_as(dataclasses.replace(platform.CPU, batch_range=(32, 32), verdict_batch=16)):
        report = linear.evaluate(module, attack=QUICK)
    assert report.stochastic
    np.testing.assert_array_equal(report.robust, linear.exact("Linf", report.eps))


def test_check_takes_a_module_and_a_dataset(linear, dataset):
    found = a3jax.check(module_of(linear, unconvertible()), dataset, eps=0.01, attack=QUICK)
    assert found.clean_accuracy == np.mean(linear.logits(linear.images).argmax(1) == linear.labels)


def test_benchmark_gives_a_module_the_data_sets_with_channels_first(linear, monkeypatch):
    monkeypatch.setattr(
        protocol, "load_dataset", lambda *_, **__: (np.moveaxis(linear.images, 1, -1), linear.labels)
    )
    options = {"dataset": "cifar10", "eps": linear.half_eps("Linf"), "attack": QUICK, "progress": False}
    linear.assert_exact(a3jax.benchmark(module_of(linear), **options).report)


def test_a_module_can_be_converted_while_jax_traces(linear):
    module = module_of(linear)
    logits = jax.jit(lambda x: a3jax.from_torch(module, x.shape[1:], channels_first=True)(x))(linear.images)
    np.testing.assert_allclose(logits, linear.logits(linear.images), atol=1e-5)


def test_benchmark_refuses_to_mix_layouts(linear):
    with pytest.raises(a3jax.InputError, match="corrupted sets have channels last"):
        a3jax.benchmark(
            module_of(linear),
            dataset="cifar10",
            threat_model="corruptions",
            data=(linear.images, linear.labels),
        )


def test_the_remedies_for_other_layouts_work():
    module, right = nn.Sequential(nn.Conv2d(1, 2, 5), nn.Flatten()), np.zeros((4, 1, 5, 5), np.float32)
    for wrong in (np.moveaxis(right, 1, -1), right[:, 0]):
        with pytest.raises(a3jax.InputError, match="channel") as refusal:
            a3jax.evaluate(module, wrong, [0] * 4, eps=0.1)
        for images in (wrong, torch.tensor(wrong)):
            assert eval(suggestions(refusal)[0], {"torch": torch, "images": images}).shape == right.shape


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def test_datasets_are_read_in_order(linear, dataset):
    columns = TensorDataset(dataset.tensors[0], dataset.tensors[1][:, None])
    for source in (dataset, columns, Stream(dataset), DataLoader(Stream(dataset), 3), list(dataset)):
        images, labels = gathered(source, None)
        np.testing.assert_array_equal(images, linear.images, strict=True)
        np.testing.assert_array_equal(labels.ravel(), linear.labels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_tensors_of_any_precision_are_read_exactly(dataset, dtype):
    tensor = dataset.tensors[0].to(dtype).requires_grad_()
    np.testing.assert_array_equal(Images(tensor)[:], tensor.detach().float(), strict=True)
