"""Downloads over a bad line, and by many processes at once. The server is on loopback."""

import contextlib
import hashlib
import http.server
import importlib.metadata
import multiprocessing
import subprocess
import sys
import threading

import pytest

import a3jax
from a3jax.data import download
from tests.data_files import noise

# Several of gdown's blocks, so that a stall leaves some of them on the disk.
CONTENTS = noise(3 << 20).tobytes()
CHECKSUM = hashlib.sha256(CONTENTS).hexdigest()
needs_gdown_7 = pytest.mark.skipif(
    int(importlib.metadata.version("gdown").partition(".")[0]) < 7,
    reason="needs gdown 7's retries and time-outs",
)


class Handler(http.server.BaseHTTPRequestHandler):
    """Gives each request the server's next fault, and refuses any other program's User-Agent."""

    def do_GET(self):
        server = self.server
        fault = server.faults.pop(0) if server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        if self.headers["User-Agent"] != f"a3jax/{a3jax.__version__}":
            return self.send_error(403)
        if fault == "silence":
            return server.closing.wait()
        if fault == "busy":
            return self.send_error(503)
        start *= server.resumes
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(CONTENTS) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(CONTENTS) - 1}/{len(CONTENTS)}")
        self.end_headers()
        end = {None: None, "drip": start + 600_000}.get(fault, len(CONTENTS) * 9 // 10)
        with contextlib.suppress(ConnectionError):  # gdown hangs up on a reply that it doesn't need
            self.wfile.write(CONTENTS[start:end])
        if fault == "stall":
            server.closing.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("random.uniform", lambda low, high: 0)  # gdown's pause between retries
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.faults, running.starts, running.resumes, running.closing = [], [], True, threading.Event()
        running.file = download.PublishedFile(
            f"http://127.0.0.1:{running.server_port}/a", len(CONTENTS), CHECKSUM
        )
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.closing.set()
        running.shutdown()


def test_a3jax_names_itself_to_the_server(server, tmp_path):
    assert download.fetch(server.file, tmp_path / "a").read_bytes() == CONTENTS
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@needs_gdown_7
@pytest.mark.parametrize(
    "faults",
    [
        ["break"],
        ["stall"],
        ["silence", "break"],
        ["drip"] * 7,
        ["break", "busy"],
        ["break", "busy", None, "busy", "busy"],
    ],
)
def test_a_transfer_resumes(server, tmp_path, monkeypatch, faults):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.3)
    server.faults = list(faults)
    assert download.fetch(server.file, tmp_path / "a").read_bytes() == CONTENTS
    assert server.starts[-1] > 0.8 * len(CONTENTS)


@needs_gdown_7
def test_a_server_that_cant_resume_sends_it_all_again(server, tmp_path):
    server.faults, server.resumes = ["break"], False
    assert download.fetch(server.file, tmp_path / "a").read_bytes() == CONTENTS


@needs_gdown_7
@pytest.mark.parametrize(("fault", "cause"), [("silence", "timed out"), ("break", "byte range")])
def test_a_server_that_never_delivers_is_given_up(server, tmp_path, monkeypatch, fault, cause):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05 if fault == "silence" else 30)
    server.faults, server.resumes = [fault] * 100, False
    with pytest.raises(a3jax.InputError, match=f"(?s){cause}.*open {server.file.url} in a browser"):
        download.fetch(server.file, tmp_path / "a")
    assert not (tmp_path / "a").exists()
    server.faults = []
    assert download.fetch(server.file, tmp_path / "a").read_bytes() == CONTENTS
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@needs_gdown_7
@pytest.mark.parametrize("outage", [["busy"] * 100, ["busy", *[None, "busy"] * 4, "drip", *["busy"] * 100]])
def test_what_arrived_outlasts_an_outage(server, tmp_path, outage):
    server.faults = ["break", *outage]
    with pytest.raises(a3jax.InputError, match=r"first 2,\d{3},\d{3} bytes are kept"):
        download.fetch(server.file, tmp_path / "a")
    server.faults = []
    assert download.fetch(server.file, tmp_path / "a").read_bytes() == CONTENTS
    assert server.starts[-1] > 0.8 * len(CONTENTS)


@needs_gdown_7
def test_the_next_run_resumes_one_that_was_stopped(server, tmp_path, monkeypatch):
    def interrupt(low, high):
        raise KeyboardInterrupt

    server.faults = ["break"]
    monkeypatch.setattr("random.uniform", interrupt)
    with pytest.raises(KeyboardInterrupt):
        download.fetch(server.file, tmp_path / "a")
    assert download.fetch(server.file, tmp_path / "a").read_bytes() == CONTENTS
    assert server.starts[-1] > 0.8 * len(CONTENTS)


MANY_PROCESSES = """
import multiprocessing, pathlib, sys
import gdown
from a3jax.data.download import PublishedFile, fetch

url, size, checksum, _, path = sys.argv[1:]
context = multiprocessing.get_context("fork")
barrier = context.Barrier(32)

def need():
    barrier.wait()
    assert fetch(PublishedFile(url, int(size), checksum), pathlib.Path(path)).stat().st_size == int(size)

processes = [context.Process(target=need) for _ in range(32)]
for process in processes:
    process.start()
for process in processes:
    process.join()
sys.exit(any(process.exitcode for process in processes))
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_32_processes_make_one_download(server, tmp_path):
    """They fork from a new interpreter, since JAX's threads are running in this one."""
    subprocess.run([sys.executable, "-c", MANY_PROCESSES, *map(str, server.file), tmp_path / "a"], check=True)
    assert server.starts == [0]
