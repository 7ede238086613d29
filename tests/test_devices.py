"""An accelerator's sizes and precision acted out on the CPU, a lack of memory, and private clients."""

import gc
import os
import re
import sys

import jax
import numpy as np
import pytest

import a3jax
from a3jax import attacks, demo
from a3jax.core.classifier import as_classifier
from a3jax.core.images import Images
from a3jax.engine import batches, search_model, threads
from a3jax.engine.batches import BatchSizes, ResidentImages
from a3jax.engine.devices import Devices
from a3jax.engine.executable import Executable
from a3jax.engine.model import TracedModel
from a3jax.engine.search import Search
from a3jax.engine.search_model import SearchModel
from a3jax.transforms import unstable
from a3jax.transforms.speed import precision
from a3jax.transforms.speed.precision import Precision
from tests.crashes import on_call
from tests.linear import QUICK, Linear, assert_witnesses


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        ("a3-plus", "bfloat16"),
        ("a3", "bfloat16"),
        # test_accelerator_command.py runs these at their full lengths.
        (
            [attacks.apgd_ce(5), attacks.apgd_targeted(20), attacks.fab_targeted(5), attacks.square(20)],
            "tf32",
        ),
    ],
    ids=["a3-plus", "a3", "autoattack"],
)
def test_the_main_attacks_are_exact_as_on_an_accelerator_and_lower_for_one(
    accelerator, monkeypatch, attack, expected
):
    calls, linear = on_call(monkeypatch, Executable, "__call__", -1, None), Linear.make(n=64)
    report = linear.evaluate(attack=attack)
    linear.assert_exact(report)
    assert_witnesses(report, linear.images, linear.logits)
    assert (report.precision, report.batch_size, report.findings) == (expected, 64, [])
    assert expected in str(report)
    for executable in {call[0] for call in calls}:
        assert (
            "func.func public @main" in executable.trace().lower(lowering_platforms=("cuda", "tpu")).as_text()
        )


def test_the_demo_model_is_defended_and_has_float32s_count_in_bfloat16(accelerator):
    eps = 1.003 * demo.EPS  # at EPS one digit falls by 0.001, and the seed decides it in either precision
    rough, exact = (
        a3jax.evaluate(
            demo.load_model(), *demo.load_digits(), eps=eps, budget=20, precision=p, progress=False
        )
        for p in ("auto", "float32")
    )
    assert (rough.precision, exact.precision, exact.notes) == ("bfloat16", "float32", [])
    assert (exact.n, exact.findings) == (500, [])
    assert 0.85 < exact.robust_accuracy < exact.clean_accuracy
    np.testing.assert_array_equal(rough.robust, exact.robust)
    assert all(run.backward_passes - run.padding_gradients <= 20 * 500 for run in (rough, exact))


@pytest.mark.parametrize("target", ["cuda", "tpu"])
def test_an_accelerators_products_are_in_the_chosen_precision(accelerator, monkeypatch, target):
    monkeypatch.setattr(Devices, "are_cpus", False)
    traced = TracedModel(as_classifier(demo.load_model()), (28, 28, 1), 0)

    def products(chosen):
        model = SearchModel(traced, BatchSizes(32, 32), always_smooth=True, precision=chosen)
        text = model.executable(32, True).trace().lower(lowering_platforms=(target,)).as_text()
        assert model.notes == []
        # XLA knows a strided layer's gradient by the flip of its kernel.
        flipped = re.findall(r"(%\w+) = stablehlo.reverse", text)
        strided = re.findall(r"convolution\(%\w+, (%\w+)\).*lhs_dilate = \[2, 2\]", text)
        assert len(strided) == 2
        assert set(strided) <= set(flipped)
        return re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)

    assert all("HIGHEST" in line for line in products(Precision.FLOAT32))
    assert all(re.search(r"HIGH\b", line) for line in products(Precision.TF32))
    first, *rest = products(Precision.BFLOAT16)
    assert "bf16" not in first
    assert len(rest) >= 5
    # On a GPU, a convolution that returns float32 is computed in float32.
    assert all(line.count("xbf16>") == 2 + ("convolution" in line) for line in rest)


def test_acting_out_bfloat16_rounds_as_real_bfloat16_does():
    rng = np.random.default_rng(0)
    images, kernel = (
        rng.integers(0, 1000, (2, 8, 6, 6)).astype("f"),
        rng.normal(size=(8, 8, 3, 3)).astype("f"),
    )
    layer = lambda x: jax.lax.conv(x @ np.eye(6, dtype="f"), kernel, (1, 1), "SAME")
    real, acted = (precision.lowered(layer, Precision.BFLOAT16, (), emulate=e)(images) for e in (False, True))
    # A CPU may skip the rounding of the result.
    real, exact = (np.asarray(result).astype(jax.numpy.bfloat16) for result in (real, layer(images)))
    assert np.mean(real == acted) > 0.99 > 0.7 > np.mean(exact == acted)


@pytest.mark.parametrize(("size", "expected"), [(0, "bfloat16"), (8, "tf32"), (300, "float32")])
def test_the_precision_is_the_fastest_that_the_model_tolerates(linear, accelerator, size, expected):
    large = size * np.random.default_rng(0).normal(size=linear.params["w"].shape).astype("f")

    def cancelling(weights, images):
        hidden = images.reshape(len(images), -1) @ np.eye(48, dtype="f")
        return hidden @ weights[0] - hidden @ weights[1] + linear.params["b"]

    model = a3jax.Classifier(cancelling, [linear.params["w"] + large, large])
    report = linear.evaluate(model, attack=QUICK)
    assert report.precision == expected
    linear.assert_exact(report)


def test_another_precision_is_refused(linear):
    with pytest.raises(a3jax.InputError, match="'auto' or 'float32'"):
        linear.evaluate(precision="float16")


def test_a_float32_run_is_never_answered_by_a_rougher_one(linear, accelerator, tmp_path):
    linear.evaluate(attack=QUICK, out_dir=tmp_path)
    with pytest.raises(a3jax.InputError, match=r"precision \(auto there, float32 now\)"):
        linear.evaluate(attack=QUICK, out_dir=tmp_path, precision="float32")


def test_an_accelerator_pads_up_where_a_cpu_splits(accelerator):
    sizes = BatchSizes.choose(Devices.local(), 256, 10_000)
    assert [sizes.cover(count) for count in (60, 250, 350)] == [[64], [256], [256, 64, 64]]
    assert [sizes.for_rows(count) for count in (147, 210)] == [64, 256]


def test_the_batch_size_follows_from_the_compiled_programs_memory(accelerator, monkeypatch):
    traced = TracedModel(as_classifier(demo.load_model()), (28, 28, 1), 0)
    model = SearchModel(traced, BatchSizes(512, 64), always_smooth=True, precision=Precision.BFLOAT16)
    for_512 = (
        model.executable(64, True).working_bytes() * 8 * traced.devices.threads / search_model._MEMORY_SHARE
    )
    for share, expected in ((1.01, 512), (0.6, 256), (0.01, 64)):
        monkeypatch.setattr(Devices, "free_bytes", lambda _, share=share: share * for_512)
        assert model.within_free_memory().sizes == BatchSizes(expected, 64)


def test_resident_bytes_come_back_as_exactly_the_hosts_pixels(accelerator):
    images = Images(np.arange(256, dtype=np.uint8).reshape(8, 4, 8))
    resident = ResidentImages(images, Devices.local())
    for ids in map(np.array, ([7, 0, 0, 2], [1, 2, 3, 4], [5, 6, 7, 0])):
        np.testing.assert_array_equal(resident.batch(ids), images[ids])


def test_a_few_rows_of_an_array_are_fetched_alone(monkeypatch):
    array, copies = (
        np.arange(80, dtype="f").reshape(20, 2, 2),
        on_call(monkeypatch, batches, "_row", -1, None),
    )
    for rows in map(np.int32, ([], [7, 3], range(20))):
        np.testing.assert_array_equal(batches.fetch(jax.device_put(array), rows, False), array[rows])
    assert [row for _, row in copies] == [7, 3]


@pytest.fixture
def run_out_above(monkeypatch):
    """Makes larger batches of the search fail, with each of JAX's two errors in turn."""
    run, errors = Executable.__call__, [jax.errors.JaxRuntimeError, ValueError]

    def limit(fitting):
        def call(executable, *arguments, on=None):
            if executable.role == "model" and (rows := len(arguments[-1])) > fitting:
                raise errors[rows.bit_length() % 2]("RESOURCE_EXHAUSTED: Out of memory allocating 1 bytes.")
            return run(executable, *arguments, on=on)

        monkeypatch.setattr(Executable, "__call__", call)

    gc.freeze()  # each retry collects garbage, which is slow with the earlier tests' objects
    yield limit
    gc.unfreeze()


def test_the_batch_shrinks_until_it_fits(linear, run_out_above, monkeypatch):
    monkeypatch.setattr("a3jax.engine.devices.cores", lambda: 2)
    halvings = on_call(monkeypatch, BatchSizes, "halved", -1, None)
    run_out_above(4)
    report = linear.evaluate(attack=QUICK)
    linear.assert_exact(report)
    assert [sizes.large for (sizes,) in halvings] + [report.batch_size] == [16, 8, 4]


def test_a_model_that_never_fits_is_refused(linear, run_out_above):
    run_out_above(0)
    with pytest.raises(a3jax.InputError, match="out of memory with a batch of one"):
        linear.evaluate(attack=QUICK, batch_size=4)


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and 2 cores"
)
@pytest.mark.parametrize("copied", [True, False], ids=["copied", "compiled-again"])
def test_private_clients_find_the_same_witnesses(linear, monkeypatch, copied):
    def evaluate():
        # A program of its own, so that nothing is compiled yet.
        model = lambda x: linear.model.apply(linear.params, x) * (2 + copied)
        return linear.evaluate(model, attack=QUICK, batch_size=4)

    cores = os.sched_getaffinity(0)
    with monkeypatch.context() as patch:
        searches = on_call(patch, Search, "steps", -1, None)
        patch.setattr(threads, "_HEAVY_WEIGHTS", 0)
        if not copied:
            patch.setattr(unstable, "serialise", lambda compiled: None)
        apart = evaluate()
    assert len({devices.members[0] for _, devices in searches} - set(jax.devices())) >= 2
    assert (os.sched_getaffinity(0), apart.notes) == (cores, [])
    linear.assert_exact(apart)
    np.testing.assert_array_equal(apart.adversarial, evaluate().adversarial)
