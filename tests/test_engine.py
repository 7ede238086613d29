"""Tries side by side, the verdict's last word, and what is compiled."""

import dataclasses
import math
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import a3jax
from a3jax import attacks, kernels
from a3jax.attacks import Passes, Round, Tries
from a3jax.engine import batches, platform, threads
from a3jax.engine.interrupts import Interrupts
from a3jax.engine.journal import Journal
from a3jax.engine.search import Search
from a3jax.evaluation.running import progress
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


def test_the_default_attack_compiles_little_and_only_what_it_runs():
    script = """
import jax, a3jax, numpy as np
from tests.linear import Linear
from a3jax.engine import devices, executable, platform
devices.cores = lambda: 1  # or each core's client would count its own loads from the persistent cache
compiled, called, call = [], set(), executable.Executable.__call__
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **about: "backend_compile" in event and compiled.append(about["fun_name"])
)
executable.Executable.__call__ = lambda self, *a, **k: (called.add(self), call(self, *a, **k))[1]
linear = Linear.make(n=128)
blur = np.full((3, 3, 3, 3), 0.01, np.float32)
def model(x):
    hidden = jax.lax.conv_general_dilated(x, blur, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return linear.logits(x + jax.nn.relu(hidden - 0.1))
images, labels = linear.images, linear.labels
for numbers in (platform.CPU, platform.ACCELERATOR):
    with platform.acting_as(numbers):
        a3jax.evaluate(model, images, labels, eps=0.02, progress=False)
    copying = {"jit(zeros)", "jit(_with_rows)", "jit(_rows)", "jit(getitem)"}
    compiled[:] = [name for name in compiled if name not in copying]
    print(len(compiled), sum(name in ("jit(search)", "jit(verdict)") for name in compiled), len(called))
    compiled.clear(), called.clear()
"""
    # A CPU has the verdict, and two passes at two sizes. An accelerator has no large forward pass here,
    # and adds TF32 forms of the verdict and of the gradient.
    for line, most in zip(run_python(script).splitlines(), (5, 6), strict=True):
        in_all, with_the_model, called = map(int, line.split())
        assert in_all == called <= 25
        assert 3 <= with_the_model <= most


def run_python(script):
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_runs_inside_a_sharded_training_jobs_mesh():
    run_python("""
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
import a3jax, numpy as np
from jax.sharding import AxisType
from tests.linear import Linear, apply, codes
linear, QUICK = Linear.make(), a3jax.attacks.mt_pgd(steps=5, restarts=9, targets=9)
twice_relu = lambda z: jax.lax.scan(lambda z, _: (jax.nn.relu(z + 50), None), z, length=2)[0]
for axes in (AxisType.Auto, AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), axis_types=(axes,))):
        params = jax.device_put(linear.params, {"w": jax.P("rows"), "b": jax.P()})
        images, before = jax.device_put(linear.images, jax.P("rows")), jax.typeof(params["w"])
        closure = lambda x: twice_relu(apply(params, x)) @ np.eye(10)
        for model in (a3jax.Classifier(apply, params), closure):
            report = linear.evaluate(model, images=images, attack=QUICK, batch_size=4)
            linear.assert_exact(report)
            assert (len(report.passes_by_device), report.notes) == (4, []), report
            assert codes(report) <= {"loop"}
        assert a3jax.verify(report, model).same_fingerprint
        assert jax.typeof(params["w"]) == before

        place = jax.reshard if axes == AxisType.Explicit else jax.lax.with_sharding_constraint
        report = linear.evaluate(lambda x: apply(params, place(x, jax.P())), attack=QUICK, batch_size=4)
        linear.assert_exact(report)
        assert len(report.passes_by_device) == 4

placed = lambda x: linear.logits(x) + jax.jit(lambda: jax.numpy.zeros(10), out_shardings=first)()
first = jax.sharding.SingleDeviceSharding(jax.devices()[0])
report = linear.evaluate(placed, attack=QUICK, batch_size=4)
linear.assert_exact(report)
assert "one of 4 devices" in str(report)
""")


def test_it_does_without_what_jax_may_take_away():
    printed = run_python("""
import sys, jax.extend.core, jaxlib.xla_client
jax.config.update("jax_enable_compilation_cache", False)
from jax.experimental import serialize_executable
del jax.extend.core.DebugInfo
from a3jax.engine import devices, threads
from a3jax.transforms import options
from a3jax.transforms.cpu import clients
from tests.linear import QUICK, Linear
options.ON_CPU["model"]["xla_cpu_option_of_the_past"] = True
threads._HEAVY_WEIGHTS, linear = 0, Linear.make()
for owner, name in ((serialize_executable, "deserialize_and_load"), (jaxlib.xla_client, "make_cpu_client")):
    delattr(owner, name)
    clients._device_on.cache_clear()
    report = linear.evaluate(attack=QUICK, batch_size=4)
    linear.assert_exact(report)
    print(sys.platform == "linux" and devices.cores() > 1, *report.notes)
""")
    without_loading, without_clients = printed.splitlines()
    assert "XLA refused xla_cpu_option_of_the_past," in without_loading
    assert ("compiled again for each core" in without_loading) == without_loading.startswith("True")
    assert ("shared one CPU client" in without_clients) == without_clients.startswith("True")


@pytest.mark.parametrize(
    ("broken", "note"),
    [("frozen.split", "ran the model as it is"), ("surrogates.replaced", "no surrogate gradient")],
)
def test_a_rewrite_that_fails_is_noted(linear, monkeypatch, broken, note):
    monkeypatch.setattr(f"a3jax.transforms.{broken}", lambda *_: throw(TypeError("no such thing"))())
    # A program of its own, so that nothing is compiled yet.
    report = linear.evaluate(lambda x: linear.logits(x) * len(note), budget=40, batch_size=4)
    linear.assert_exact(report)
    assert [note in text and "no such thing" in text for text in report.notes] == [True]


def test_progress_appears_while_the_model_is_still_being_traced(linear, monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_LINE", 0)
    shown = []

    def waits_for_progress(images):
        for _ in range(600):
            shown.append(capsys.readouterr().err)
            if any(shown):
                break
            time.sleep(0.05)
        return linear.logits(images)

    linear.evaluate(waits_for_progress, eps=0, progress=True)
    assert "".join(shown).startswith("checking the model, ")


@pytest.mark.parametrize("attack", ["a3-plus", attacks.apgd_targeted(20)], ids=["adaptive", "fixed"])
def test_the_time_left_is_an_estimate_and_not_the_worst_case(monkeypatch, attack):
    updates = on_call(monkeypatch, progress.Progress, "update", -1, None)
    report = Linear.make(n=500).evaluate(attack=attack, progress=True)
    total = report.forward_passes + report.backward_passes
    expected = [
        sum(done.plus(left)) / total for _, _, _, done, left, *_ in updates if sum(done) > 0.15 * total
    ]
    assert 0.6 < min(expected) <= max(expected) < 1.9


def test_the_pace_leaves_out_compilation(monkeypatch):
    clock = iter([0, 0, 100, 102, 102])
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    line = progress.Progress(False)
    for done, steady in ((0, True), (10, False), (210, True)):
        line.update("searching", 0.5, Passes(done), Passes(3000), steady)
    assert line.line() == "searching, robust 50.00%, 2 min so far, about 30 s left"
