"""A run that is cut short, and started again in the same process. test_pods.py kills real ones."""

import dataclasses
import errno
import os
import signal

import jax
import pytest

import a3jax
from a3jax import attacks
from a3jax.engine.journal import Journal
from tests.crashes import (
    Crash,
    assert_keeps,
    assert_same_run,
    contents,
    crash_at_step,
    on_call,
    saved_witnesses,
    throw,
)
from tests.linear import QUICK, Linear, apply

pytestmark = pytest.mark.usefixtures("wide_batches")


@pytest.fixture(scope="module")
def unbroken(linear):
    return linear.evaluate(attack=QUICK)


@pytest.fixture
def crashed(linear, tmp_path):
    crash_at_step(linear, tmp_path, 5, attack=QUICK)
    return tmp_path


@pytest.mark.parametrize(
    "options",
    [
        {"attack": QUICK},
        {"budget": 60},
        {"budget": 60, "eps": [0.01, 0.03]},
        {"attack": attacks.pgd(3, 4).with_adi(2).with_osd(attacks.Osd(floor=1))},
    ],
)
def test_a_resumed_run_is_the_unbroken_one_and_repeats_only_the_lost_step(linear, tmp_path, options):
    with pytest.MonkeyPatch.context() as patch:
        steps = on_call(patch, Journal, "_write_step", -1, None)
        expected = linear.evaluate(out_dir=tmp_path / "whole", **options)
    for lost in (1, len(steps) // 2, len(steps) - 1):
        crash_at_step(linear, tmp_path / str(lost), lost, **options)
        with pytest.MonkeyPatch.context() as patch:
            later = on_call(patch, Journal, "_write_step", -1, None)
            assert_same_run(linear.evaluate(out_dir=tmp_path / str(lost), **options), expected)
        assert len(later) == len(steps) - lost
        assert set(contents(tmp_path / str(lost))) == {"report.json", "arrays.npz", "adversarial.npy"}


def test_a_randomised_model_resumes_with_the_same_draws(linear, tmp_path):
    def noisy(params, images, key):
        return apply(params, images) + 0.1 * jax.random.normal(key, (len(images), 10))

    model = a3jax.Classifier(noisy, linear.params, stochastic=True)
    options = {"model": model, "attack": attacks.pgd(4, 3), "batch_size": 4}
    crash_at_step(linear, tmp_path, 3, **options)
    assert_same_run(linear.evaluate(out_dir=tmp_path, **options), linear.evaluate(**options))


@pytest.mark.usefixtures("ctrl_c_is_heard")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_partial_report_and_the_run_resumes(linear, unbroken, tmp_path, number):
    handler = signal.getsignal(number)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match=number.name) as stop:
        on_call(patch, Journal, "_write_step", 2, lambda: os.kill(os.getpid(), number))
        linear.evaluate(attack=QUICK, out_dir=tmp_path)
    assert stop.value.exit_status == 128 + number
    assert signal.getsignal(number) is handler
    partial = a3jax.load_report(tmp_path)
    assert partial.partial
    assert str(partial).startswith("PARTIAL")
    assert unbroken.robust_count <= partial.robust_count < partial.clean_count
    assert a3jax.verify(partial, linear.model)
    with pytest.raises(a3jax.InputError, match="seed"):
        linear.evaluate(attack=QUICK, out_dir=tmp_path, seed=1)
    assert_same_run(linear.evaluate(attack=QUICK, out_dir=tmp_path), unbroken)
    assert not a3jax.load_report(tmp_path).partial


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"eps": 0.5}, "eps"),
        ({"attack": attacks.pgd(4, 1)}, r"attack \(mt-pgd there, pgd now\)"),
        ({"model": Linear.make(1).model}, "weights"),
        ({"images": Linear.make(1).images}, "the data"),
    ],
)
def test_another_evaluation_never_touches_saved_progress(linear, crashed, change, named):
    before = contents(crashed)
    with pytest.raises(a3jax.InputError, match=f"saved progress.*{named}"):
        linear.evaluate(**{"attack": QUICK, "out_dir": crashed, **change})
    assert contents(crashed) == before


@pytest.mark.parametrize(
    ("step", "damage"),
    [
        (0, lambda data: b""),
        (1, lambda data: data[:-100]),
        (2, lambda data: data[:900] + b"????" + data[904:]),
    ],
)
def test_a_damaged_step_is_named_and_the_later_ones_keep_their_witnesses(linear, tmp_path, step, damage):
    attack = [attacks.pgd(1, 1), QUICK]
    crash_at_step(linear, tmp_path, 5, attack=attack)
    path = tmp_path / f"progress/step-{step:06d}.npz"
    path.write_bytes(damage(path.read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(a3jax.InputError, match=f"{path.name} is damaged"):
        linear.evaluate(attack=attack, out_dir=tmp_path)
    assert contents(tmp_path) == before
    path.unlink()
    witnesses = saved_witnesses(tmp_path)
    crash_at_step(linear, tmp_path, 0, attack=attack)
    report = linear.evaluate(attack=attack, out_dir=tmp_path)
    assert_keeps(report, witnesses)
    assert f"{len(witnesses)} witnesses were saved under another plan" in str(report)
    linear.assert_exact(report)


@pytest.mark.parametrize("radii", [1, 2])
def test_witnesses_outlive_a_plan_that_could_not_find_them_again(linear, tmp_path, monkeypatch, radii):
    eps = [linear.half_eps("Linf") * factor for factor in (1, 1.5)[:radii]]
    crash_at_step(linear, tmp_path, 9 * radii + 1, attack=QUICK, eps=eps)
    witnesses, rounds = saved_witnesses(tmp_path), attacks.Restarts.rounds

    def feeble(attack, ledger):
        (first, *_) = rounds(attack, ledger)
        yield dataclasses.replace(
            first, tries=(attacks.Tries(first.ids[:1], (a3jax.kernels.RandomCorner(),)),)
        )

    monkeypatch.setattr(attacks.Restarts, "rounds", feeble)
    report = linear.evaluate(attack=QUICK, eps=eps, out_dir=tmp_path)
    assert_keeps(report, witnesses)
    assert [point.robust_count for point in report.curve] == [linear.exact("Linf", r).sum() for r in eps]
    assert sum(share.broken for share in report.shares) == len(witnesses)
    assert a3jax.verify(report, linear.model)


def test_a_full_disk_keeps_the_last_good_state(linear, unbroken, crashed):
    before = contents(crashed)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(a3jax.InputError, match="No space left"):
        on_call(patch, os, "fsync", 0, throw(OSError(errno.ENOSPC, "No space left on device")))
        linear.evaluate(attack=QUICK, out_dir=crashed)
    assert contents(crashed) == before
    assert_same_run(linear.evaluate(attack=QUICK, out_dir=crashed), unbroken)


def test_minimal_distances_resume_keep_to_their_budget_and_give_the_curve(linear, tmp_path):
    def search(**options):
        return a3jax.minimal_distances(linear.model, linear.images, linear.labels, progress=False, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        on_call(patch, Journal, "_write_step", 5, throw(Crash()))
        search(out_dir=tmp_path)
    assert_same_run(found := search(out_dir=tmp_path), search())
    assert found.backward_passes - found.padding_gradients <= 300 * found.n
    assert a3jax.load_report(tmp_path).curve == found.curve
    assert [point.robust_count for point in found.curve] == list(range(found.clean_count, -1, -1))
    assert found.accuracy_at(eps := linear.half_eps("L2")) == linear.exact("L2", eps).mean()
