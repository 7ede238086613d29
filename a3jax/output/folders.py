"""Output folders, on a disk or in an object store."""

import contextlib
import io
import os
import secrets
import shutil
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import filelock
from etils import epath
from etils.epath import backend, gpath

from a3jax.core.errors import InputError

Folder: TypeAlias = epath.Path
StrPath = str | os.PathLike[str]

_STORES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}
_LOCK = ".lock"
# Object stores have no locks, so a run keeps rewriting a lease file. After four misses it counts as dead.
LEASE_SECONDS, _LEASE_MISSES = 5.0, 4

# For each folder that this process has locked, whether it still holds the lock.
_locks: dict[Folder, Callable[[], bool]] = {}


class StoreError(InputError, OSError):
    """A request to an object store failed."""


@contextlib.contextmanager
def _store_errors(url: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, FileExistsError, InputError):
        raise
    except ImportError as error:
        package = _STORES[url.partition(":")[0]]
        raise StoreError(f"Using {url} needs {package}: pip install {package}") from error
    except Exception as error:  # each store's client has its own kinds
        raise StoreError(f"A request for {url} failed with {type(error).__name__}: {error}") from error


class _StoreBackend:
    """etils' backend for fsspec, whose every failure is a `StoreError`."""

    @contextlib.contextmanager
    def open(self, url: str, mode: str) -> Iterator[IO[Any]]:
        with _store_errors(url), backend.fsspec_backend.open(url, mode) as file:
            yield file

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        def request(url: str, *arguments: Any, **options: Any) -> Any:
            with _store_errors(url):
                return getattr(backend.fsspec_backend, operation)(url, *arguments, **options)

        return request


class _StorePath(gpath.PosixGPath):
    """A path that always uses fsspec. etils prefers TensorFlow, which can't reach S3 or Azure by itself."""

    _backend = _StoreBackend()


def as_folder(path: StrPath) -> Folder:
    text = os.fspath(path)
    scheme, is_url, _ = text.partition("://")
    if is_url and scheme == "file":
        text = urllib.request.url2pathname(urllib.parse.urlsplit(text).path)
    elif is_url and scheme not in _STORES:
        raise InputError(f"{text} is not a folder that a3jax can use. URLs start with gs://, s3:// or az://.")
    elif is_url:
        return _StorePath(text)
    return epath.Path(text).expanduser()


def is_local(path: Folder) -> bool:
    return "://" not in os.fspath(path)


@contextlib.contextmanager
def replacing(path: Folder) -> Iterator[IO[Any]]:
    """Yields a binary file to write to, which replaces `path` only once it is complete."""
    temporary = path.with_name(f"{path.name}.part")
    confirm_lock(path)
    try:
        if is_local(path):
            with Path(temporary).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # a pre-empted machine may simply lose power
        else:
            # NumPy seeks while it writes, which an object store's files may not allow.
            with tempfile.TemporaryFile() as buffer:
                yield buffer
                buffer.seek(0)
                with temporary.open("wb") as upload:
                    shutil.copyfileobj(buffer, upload)
        confirm_lock(path)
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def readable(path: Folder) -> IO[bytes]:
    """Opens a file for binary reading with seeks. One in an object store is read into memory."""
    return Path(path).open("rb") if is_local(path) else io.BytesIO(path.read_bytes())


def confirm_lock(path: Folder) -> None:
    """Raises if `path` is in a folder that this process locked, and the lock has since been lost."""
    for folder, still_held in list(_locks.items()):
        if path.is_relative_to(folder) and not still_held():
            raise InputError(
                f"{folder} was deleted or taken over by another run while this one was using it, so this one "
                "has stopped writing there. Choose another folder."
            )


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Makes the folder and keeps other runs out. A run that is killed leaves nothing to clear by hand."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            still_held = stack.enter_context((_file_lock if is_local(folder) else _lease)(folder / _LOCK))
        except TimeoutError as error:
            raise InputError(f"Another evaluation is writing to {folder}. Choose another folder.") from error
        except StoreError:
            raise
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"Can't write to the output folder {folder}: {cause}.") from error
        _locks[folder] = still_held
        stack.callback(_locks.pop, folder, None)
        yield


@contextlib.contextmanager
def _file_lock(path: Folder) -> Iterator[Callable[[], bool]]:
    def still_held() -> bool:
        try:
            return os.path.samestat(Path(path).stat(), ours)
        except OSError:
            return False

    # While the lock's file is open, no new file can have its inode.
    with filelock.FileLock(os.fspath(path), blocking=False):
        ours = Path(path).stat()
        yield still_held


@contextlib.contextmanager
def _lease(path: Folder) -> Iterator[Callable[[], bool]]:
    """Locks a folder in an object store by a file that a thread keeps renewing. Yields `still_held`."""
    owner = secrets.token_bytes(16)

    def read() -> bytes:
        return path.read_bytes() if path.exists() else b""

    def still_held() -> bool:
        return read().startswith(owner)

    def renew() -> None:
        path.write_bytes(owner + secrets.token_bytes(16))

    def keep() -> None:
        while not released.wait(LEASE_SECONDS):
            with contextlib.suppress(Exception):  # the next renewal may get through
                if still_held():
                    renew()

    if found := read():
        for _ in range(_LEASE_MISSES):
            time.sleep(LEASE_SECONDS)
            if read() != found:
                raise TimeoutError
    # Of two runs that start together, the one that wrote last goes on.
    renew()
    time.sleep(LEASE_SECONDS / 5)
    if not still_held():
        raise TimeoutError
    released, keeper = threading.Event(), threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield still_held
    finally:
        released.set()
        keeper.join()
        with contextlib.suppress(OSError):
            if still_held():
                path.unlink()
