"""A run's folder when it lies in an object store, is being replaced, or is taken over by another run."""

import io
import shutil

import fsspec
import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem

import a3jax
from a3jax.engine.journal import Journal
from a3jax.evaluation.reports import storage
from a3jax.output import folders
from tests.crashes import Crash, assert_same_run, contents, crash_at_step, on_call, throw
from tests.linear import QUICK
from tests.saved_runs import changed

pytestmark = pytest.mark.usefixtures("wide_batches")


@pytest.fixture(scope="module")
def unbroken(linear):
    return linear.evaluate(attack=QUICK)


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
