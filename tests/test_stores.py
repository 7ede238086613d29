"""Object stores, with a file system in memory in the place of each client."""

import fsspec
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

import a3jax
from a3jax.output import folders, tables


class HttpError(Exception):
    """As gcsfs's is, this is no OSError."""


class Store(MemoryFileSystem):
    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).rpartition("://")[2])


@pytest.fixture
def store(monkeypatch):
    store, local = Store(), fsspec.filesystem("file")
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: store if "://" in str(path) else local)
    monkeypatch.setattr(folders, "LEASE_SECONDS", 0.05)
    return store


@pytest.mark.parametrize("scheme", ["s3", "az"])
def test_tensorflow_is_not_used_where_it_is_installed(store, monkeypatch, scheme):
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: True)
    monkeypatch.setattr(backend, "tf_backend", None)
    folder = folders.as_folder(f"{scheme}://bucket/run")
    with folders.locked(folder):
        tables.write_text(folder / "table.md", "kept")
    assert [path.read_text() for path in (folder / "x").parent.iterdir()] == ["kept"]
    assert store.cat("bucket/run/table.md") == b"kept"


@pytest.mark.parametrize("failing", ["exists", "open", "rename"])
def test_a_failed_request_gives_a_message(linear, store, monkeypatch, failing):
    def fail(*arguments, **options):
        raise HttpError("Service unavailable, 503")

    monkeypatch.setattr(store, failing, fail)
    with pytest.raises(a3jax.InputError, match=r"gs://bucket/run.*503"):
        linear.evaluate(eps=0, out_dir="gs://bucket/run")


def test_a_report_that_cant_be_reached_is_not_called_missing_or_damaged(linear, store, monkeypatch):
    def fail(*arguments, **options):
        raise HttpError("Invalid credentials, 401")

    linear.evaluate(eps=0, out_dir="gs://bucket/run")
    monkeypatch.setattr(store, "open", fail)
    with pytest.raises(a3jax.InputError, match=r"^A request for gs://bucket/run.*401"):
        a3jax.load_report("gs://bucket/run")


def test_a_missing_client_is_named(monkeypatch):
    def fail(path):
        raise ImportError

    monkeypatch.setattr(backend.fsspec_backend, "fs", fail)
    with pytest.raises(a3jax.InputError, match="pip install s3fs"):
        a3jax.load_report("s3://bucket/run")
