"""Downloads a file once, however many processes need it. gdown does the transfer, from any host."""

import hashlib
import inspect
import random
import shutil
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from a3jax.core.errors import InputError
from a3jax.data.paths import sole_writer
from a3jax.version import __version__

Contents = TypeVar("Contents")

DRIVE = "https://drive.google.com/uc?id="
TIMEOUT_SECONDS = 30.0
RETRIES = 3


class PublishedFile(NamedTuple):
    url: str
    size: int
    checksum: str
    algorithm: str = "sha256"

    def check(self, path: Path) -> None:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.new(self.algorithm, usedforsecurity=False))
        if digest.hexdigest() != self.checksum:
            raise InputError(f"Its {path.stat().st_size:,} bytes have the wrong checksum.")


def fetch(published: PublishedFile, path: Path) -> Path:
    """Downloads to `path`, unless it is there already. A file with other contents never gets that name."""
    download(published.url, path, published.check, published.size)
    return path


def download(url: str, path: Path, read: Callable[[Path], Contents], max_bytes: int) -> Contents | None:
    """Downloads `url` to `path`, and returns the result of `read`, which checks the file before it is kept.

    Returns None if `path` is there already, or if another process has fetched it meanwhile.
    """
    if path.is_file():
        return None
    # A transfer that fails or is killed leaves its bytes here, and the next one resumes from them.
    staging = path.with_name(f"{path.name}.download")
    arrival = staging / path.name
    try:
        with sole_writer(path):
            if path.is_file():
                return None
            staging.mkdir(exist_ok=True)
            try:
                _transfer(url, arrival, max_bytes)
                contents = read(arrival)
                # gdown makes it private, which would shut colleagues out of a shared folder.
                arrival.chmod(staging.stat().st_mode & 0o666)
                arrival.replace(path)
            except Exception as error:
                # An InputError is about what arrived, which is then of no use.
                if isinstance(error, InputError) or not _received(staging):
                    shutil.rmtree(staging)
                raise
            shutil.rmtree(staging)
            return contents
    except Exception as error:  # gdown, requests, urllib3 and the disk each raise their own kinds
        received = _received(staging)
        kept = f"its first {received:,} bytes are kept for the next try" if received else "nothing was saved"
        raise InputError(
            f"The download of {url} failed, and {kept}. {_reason(error)}\nTry again, or open "
            f"{url} in a browser and save the file as {path}"
        ) from error


def _transfer(url: str, target: Path, max_bytes: int) -> None:
    """Downloads or resumes. If the server won't resume, it starts afresh, and keeps the longer attempt."""
    try:
        _persist(url, target, max_bytes)
    except Exception as error:
        if not _would_not_resume(error):
            raise
        beside = target.parent / "anew"
        shutil.rmtree(beside, ignore_errors=True)
        beside.mkdir()
        try:
            _persist(url, beside / target.name, max_bytes)
            (beside / target.name).replace(target)
        finally:
            if _received(beside) > _received(target.parent):
                _parts(beside)[0].replace(_parts(target.parent)[0])
            shutil.rmtree(beside)


def _persist(url: str, target: Path, max_bytes: int) -> None:
    """Retries a download for as long as each attempt gets further, and waits for a server that is busy."""
    furthest, waits = _received(target.parent), 0
    while True:
        try:
            return _run_gdown(url, target, max_bytes)
        except InputError:
            raise
        except Exception as error:
            if (received := _received(target.parent)) > furthest:
                furthest, waits = received, 0
            elif waits < RETRIES and _may_be_busy(error):
                waits += 1
                time.sleep(random.uniform(2**waits, 2 ** (waits + 1)))
            else:
                raise


def _run_gdown(url: str, target: Path, max_bytes: int) -> None:
    import gdown

    def check_size(received: int, total: int | None) -> None:
        if received > max_bytes:
            raise InputError(f"It has more than {max_bytes:,} bytes.")

    options: dict[str, Any] = {
        "resume": True,
        "retries": RETRIES,
        "timeout": TIMEOUT_SECONDS,
        "progress": check_size,
        "use_cookies": False,
        # gdown poses as a browser by default, and knows Google Drive's pages as a browser gets them.
        "user_agent": None if url.startswith(DRIVE) else f"a3jax/{__version__}",
        "log_messages": {"start": f"Downloading {target.name}\n", "output": ""},
    }
    # RobustBench pins gdown 5.1.0, which lacks some of these.
    known = inspect.signature(gdown.download).parameters
    gdown.download(url, str(target), **{name: options[name] for name in options if name in known})
    check_size(target.stat().st_size, None)  # gdown 5 reports no progress


def _parts(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if path.is_file()]


def _received(folder: Path) -> int:
    return sum(part.stat().st_size for part in _parts(folder))


def _would_not_resume(error: Exception) -> bool:
    return "byte range" in str(error)


def _may_be_busy(error: Exception) -> bool:
    """Whether waiting may help. gdown words a 503 in mid-transfer like a server that can't resume."""
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return status == HTTPStatus.TOO_MANY_REQUESTS or status >= 500 or _would_not_resume(error)


def _reason(error: Exception) -> str:
    # gdown's advice is for its own command line.
    text = str(error).partition("The received bytes are kept")[0].partition("; the partial file")[0]
    if "too many users" in text.lower():
        return "Google Drive's quota for this file is used up, which can last for a day."
    return " ".join(text.split())[:500] or type(error).__name__
