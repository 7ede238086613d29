"""A run that is cut short, and started again in the same process. test_pods.py kills real ones."""

import dataclasses
import errno
import io
import os
import shutil
import signal

import fsspec
import jax
import numpy as np
import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem

import a3jax
from a3jax import attacks
from a3jax.engine import archive, threads
from a3jax.engine.journal import Journal
from a3jax.engine.search import Search
from a3jax.evaluation.reports import storage
from a3jax.output import folders
from tests.linear import QUICK, Linear, apply
from tests.saved_runs import changed


class Crash(BaseException):
    """Like a kill, it is nothing that a3jax handles."""


def on_call(patch, owner, name, number, act):
    """Acts before that call of a function, counted from 0. Returns the list of calls."""
    original, calls = getattr(owner, name), []

    def counted(*arguments, **options):
        calls.append(arguments)
        if len(calls) == number + 1:
            act()
        return original(*arguments, **options)

    patch.setattr(owner, name, counted)
    return calls


def throw(error):
    def act():
        raise error

    return act


def crash_at_step(linear, folder, step, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        on_call(patch, Journal, "_write_step", step, throw(Crash()))
        linear.evaluate(out_dir=folder, **options)


def assert_same_run(resumed, unbroken):
    assert not resumed.partial
    for name in ("robust", "adversarial", "broken_by", "best_margin", "robust_accuracy", "backward_passes"):
        np.testing.assert_array_equal(getattr(resumed, name), getattr(unbroken, name), name)


def saved_witnesses(folder):
    """By image, from the files themselves."""
    found = {}
    for path in sorted(folder.glob("progress/*.npz")):
        arrays = archive.unpack(path.read_bytes())
        for part in archive.unnest(arrays) or [arrays]:
            if "witnesses" in part:
                ids = part["worse"] if "worse" in part else part["ids"][part["has_witness"]]
                found |= zip(ids.tolist(), part["witnesses"], strict=True)
    return found


def assert_keeps(report, witnesses):
    assert witnesses
    assert not report.partial
    assert (report.status[list(witnesses)] == "broken").all()
    kept = [np.array_equal(report.adversarial[image], point) for image, point in witnesses.items()]
    assert all(kept)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}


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


def test_a_long_round_resumes_from_its_middle(linear, tmp_path):
    long = attacks.pgd(steps=400, restarts=1)
    with pytest.MonkeyPatch.context() as patch:
        steps = on_call(patch, Search, "_take_step", -1, None)
        expected = linear.evaluate(attack=long)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(threads, "SAVE_EVERY", 0)
        on_call(patch, Search, "_take_step", len(steps) // 2, throw(Crash()))
        linear.evaluate(attack=long, out_dir=tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        later = on_call(patch, Search, "_take_step", -1, None)
        assert_same_run(linear.evaluate(attack=long, out_dir=tmp_path), expected)
    assert len(later) < len(steps)


@pytest.fixture
def ctrl_c_is_heard():
    """A shell's background jobs start with SIGINT ignored, and a3jax would leave it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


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


@pytest.mark.parametrize("renames", range(6))
def test_a_kill_while_a_report_is_replaced_leaves_one_whole_report(unbroken, tmp_path, renames):
    with storage.claim(tmp_path) as folder:
        storage.save_report(unbroken, folder)
        other = changed(unbroken, seed=1, adversarial=unbroken.adversarial * 0, labels=unbroken.labels * 0)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
            on_call(patch, type(folder), "replace", renames, throw(Crash()))
            storage.save_report(other, folder)
    found = a3jax.load_report(tmp_path)
    assert (found.seed == 0) == found.adversarial.any() == found.labels.any() == (renames < 3)


@pytest.fixture
def bucket(monkeypatch):
    """An object store in memory, in the place of S3."""

    class Store(MemoryFileSystem):
        store, pseudo_dirs, protocol = {}, [""], "s3"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("s3://"))

    store = Store()
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: store if "://" in str(path) else local)
    local = fsspec.filesystem("file")
    monkeypatch.setattr(folders, "LEASE_SECONDS", 0.05)
    return store


def test_a_run_in_an_object_store_resumes_and_loads(linear, unbroken, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = "s3://bucket/run"
    crash_at_step(linear, url, 5, attack=QUICK)
    assert len(bucket.ls(f"{url}/progress")) == 5
    bucket.pipe(f"{url}/.lock", b"the lease of a run that was killed")
    assert_same_run(linear.evaluate(attack=QUICK, out_dir=url), unbroken)
    assert_same_run(a3jax.load_report(url), unbroken)
    assert not list(tmp_path.iterdir())


def test_two_runs_cannot_share_a_folder_in_an_object_store(bucket, monkeypatch):
    monkeypatch.setattr(folders, "_LEASE_MISSES", 1000)
    with (
        storage.claim("s3://bucket/run"),
        pytest.raises(a3jax.InputError, match="Another evaluation"),
        storage.claim("s3://bucket/run"),
    ):
        pass


def test_other_urls_are_refused(linear):
    with pytest.raises(a3jax.InputError, match="gs://"):
        linear.evaluate(attack=QUICK, out_dir="https://localhost/run")


def test_an_object_store_needs_no_seeking(linear, unbroken, bucket, monkeypatch):
    """Where TensorFlow is installed, etils opens such files through it, and those can't seek."""

    class Forwards(io.RawIOBase):
        def __init__(self, file):
            self.read, self.write, self.close = file.read, file.write, file.close

        def tell(self):
            return 0

    opened = backend.fsspec_backend.open
    monkeypatch.setattr(backend.fsspec_backend, "open", lambda *given: Forwards(opened(*given)))
    crash_at_step(linear, "s3://bucket/run", 5, attack=QUICK)
    linear.evaluate(attack=QUICK, out_dir="s3://bucket/run")
    assert_same_run(a3jax.load_report("s3://bucket/run"), unbroken)


@pytest.mark.parametrize(
    "moment", [(Journal, "_write_step", 3), (storage, "save_report", 0)], ids=["midway", "end"]
)
def test_a_run_whose_folder_was_taken_over_leaves_the_other_runs_report(
    linear, tmp_path, monkeypatch, moment
):
    folder, other = tmp_path / "run", tmp_path / "other"
    linear.evaluate(attack=QUICK, out_dir=other, seed=1)
    before = contents(other)

    def take_over():
        shutil.rmtree(folder)
        shutil.copytree(other, folder)

    on_call(monkeypatch, *moment, take_over)
    with pytest.raises(a3jax.InputError, match="taken over by another run"):
        linear.evaluate(attack=QUICK, out_dir=folder)
    assert contents(folder) == before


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
