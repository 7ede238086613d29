"""Tries side by side, stops within a round, and the verdict's last word."""

import dataclasses
import math
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import a3jax
from a3jax import attacks, kernels
from a3jax.attacks import Round, Tries
from a3jax.engine import batches, platform, threads
from a3jax.engine.interrupts import Interrupts
from a3jax.engine.journal import Journal
from a3jax.engine.search import Search
from tests.crashes import Crash, assert_same_run, on_call, throw
from tests.linear import QUICK, Linear, assert_witnesses


@dataclasses.dataclass(frozen=True)
class EveryPair(attacks.Attack):
    """One round, with a try for every image and wrong class. Their kernels and lengths differ."""

    margins: list = dataclasses.field(default_factory=list, repr=False)
    name: str = "every-pair"

    def rounds(self, ledger):
        ids, starts = (
            ledger.survivors,
            [(), (kernels.UniformNoise(),), (kernels.UniformNoise(), kernels.Odi(2))],
        )
        tries = [
            Tries(ids, (*starts[shift % 3], kernels.Pgd(11 + shift, 1)), (ledger.labels[ids] + shift) % 10)
            for shift in range(1, 10)
        ]
        yield Round(self.name, 0, "all", tuple(tries))
        self.margins.append(ledger.try_margins)


def test_one_round_holds_many_tries_of_an_image_and_the_batch_size_changes_no_draw():
    linear, attack = Linear.make(n=36), EveryPair()
    first, *others = (linear.evaluate(attack=attack, batch_size=size) for size in (None, 1, 7, 1000))
    linear.assert_exact(first)
    assert_witnesses(first, linear.images, linear.logits)
    optimum = linear.worst_margins("Linf", first.eps)
    np.testing.assert_allclose(first.best_margin[first.robust], optimum[first.robust], atol=1e-4)
    for report, margins in zip(others, attack.margins[1:], strict=True):
        linear.assert_exact(report)
        np.testing.assert_allclose(report.adversarial, first.adversarial, atol=1e-6)
        np.testing.assert_allclose(margins, attack.margins[0], atol=1e-4)


@dataclasses.dataclass(frozen=True)
class UntilSpent(attacks.Attack):
    margins: list = dataclasses.field(default_factory=list, repr=False)
    name: str = "until-spent"

    def rounds(self, ledger):
        while ledger.useful_gradients < 500:
            twice = np.tile(ledger.survivors, 2)
            yield Round(
                self.name, len(self.margins), "", (Tries(twice, (kernels.UniformNoise(), kernels.Pgd(1))),)
            )
            self.margins.append(ledger.try_margins.reshape(2, -1))


def test_an_attack_may_loop_until_it_has_spent_enough_and_repeats_get_their_own_draws(linear):
    attack = UntilSpent()
    assert 500 <= linear.evaluate(attack=attack, progress=True).backward_passes < 800
    assert np.mean(attack.margins[0][0] != attack.margins[0][1]) > 0.9
    assert "doesn't declare" in str(
        a3jax.check(linear.model, linear.images, linear.labels, "Linf", 0.1, attack)
    )


def test_a_kernel_that_was_not_declared_is_still_refused_under_the_wrong_norm(linear, monkeypatch):
    monkeypatch.setattr(kernels.Pgd, "norms", ("Linf", "L2"))
    with pytest.raises(a3jax.InputError, match="not defined for L1"):
        linear.evaluate(attack=UntilSpent(), norm="L1")


def test_an_accelerator_stays_full_runs_ahead_and_gets_each_image_once(accelerator, monkeypatch):
    linear, reads, read = Linear.make(n=1000), [], Search._read
    monkeypatch.setattr(
        Search, "_read", lambda self, news: (reads.append(self._launches - news.launch), read(self, news))
    )
    uploads = on_call(monkeypatch, batches, "_with_rows", -1, None)
    report = linear.evaluate(attack=[attacks.pgd(30, 1), EveryPair()], precision="float32")
    linear.assert_exact(report)
    assert report.padding_passes < 0.08 * report.forward_passes
    assert np.mean(np.array(reads) == 2) > 0.95
    assert len(uploads) == math.ceil(report.clean_count / report.batch_size)
    with platform.acting_as(platform.CPU):
        on_a_cpu = linear.evaluate(attack=[attacks.pgd(30, 1), EveryPair()])
    np.testing.assert_allclose(report.adversarial, on_a_cpu.adversarial, atol=1e-6)


def test_an_accelerator_resumes_with_steps_and_verdicts_still_unread(accelerator, tmp_path):
    linear, saved = Linear.make(n=400), []
    options = {"attack": EveryPair(), "precision": "float32"}
    write = Journal.write_search

    def write_and_crash(journal, numbers, sizes, state):
        saved.append(state["counts"])
        if len(saved) > 20 and state["counts"][2:].all():
            write(journal, numbers, sizes, state)
            raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(threads, "SAVE_EVERY", 0)
        patch.setattr(Journal, "write_search", write_and_crash)
        linear.evaluate(out_dir=tmp_path, **options)
    with pytest.MonkeyPatch.context() as patch:
        steps = on_call(patch, Search, "_take_step", -1, None)
        resumed = linear.evaluate(out_dir=tmp_path, **options)
        later = len(steps)
        assert_same_run(resumed, linear.evaluate(**options))
    assert len(steps) - 2 * later == saved[-1][1]


def test_a_long_round_resumes_from_its_middle_after_a_crash_or_a_signal(linear, tmp_path, monkeypatch):
    def run(stop=None, **options):
        with pytest.MonkeyPatch.context() as patch:
            steps = on_call(patch, Search, "_take_step", whole // 2 if stop else -1, stop)
            return linear.evaluate(attack=attacks.pgd(steps=60, restarts=1), **options), len(steps)

    def preempt():
        heard, raise_pending = threading.Event(), Interrupts.raise_pending
        monkeypatch.setattr(
            Interrupts, "raise_pending", lambda self: (self.pending and heard.set(), raise_pending(self))
        )
        signal.raise_signal(signal.SIGTERM)
        assert heard.wait(60)  # or the round might end first

    expected, whole = run()
    monkeypatch.setattr(threads, "TICK", 0.001)
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        run(preempt, out_dir=tmp_path / "signal")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(threads, "SAVE_EVERY", 0)
        run(throw(Crash()), out_dir=tmp_path / "crash")
    for folder in ("signal", "crash"):
        resumed, later = run(out_dir=tmp_path / folder)
        assert_same_run(resumed, expected)
        assert later <= whole - whole // 2 + 2


@pytest.mark.parametrize("bias", [1.5, -1.5], ids=["too-hopeful", "too-gloomy"])
def test_a_try_goes_on_when_the_search_and_the_verdict_disagree(bias):
    linear = Linear.make(classes=2, seed=1)

    @jax.custom_jvp
    def biased(logits):
        return logits

    # Under differentiation, the runner-up's logit is off.
    biased.defjvp(lambda z, dz: (z[0] + bias * (z[0] == z[0].min(1, keepdims=True)), dz[0]))
    report = linear.evaluate(lambda x: biased(linear.logits(x)), attack=attacks.pgd(20, 1))
    linear.assert_exact(report)
    assert (report.rejected_points > 0) == (bias > 0) == ("rejected" in str(report))


def test_a_tie_within_rounding_is_told_from_a_failure():
    def model(threshold):
        return a3jax.Classifier(lambda t, x: 1 + jnp.concatenate([x - t, t - x], 1), np.float32([threshold]))

    report = a3jax.evaluate(model(0.6), [[0.5]], [1], eps=0.2, attack=QUICK, progress=False)
    for point, ties in ((0.599999, (0,)), (0.599, None)):
        moved = np.float32([[point]])
        result = a3jax.verify(
            dataclasses.replace(report, adversarial=moved, witness_distance=moved[0].astype(float) - 0.5),
            model(0.6),
        )
        assert (result.ties if result.passed else None) == ties
        assert ("ties within rounding" in str(result)) == result.passed
