"""Small data sets in the layouts that their publishers use, and a loopback server for them."""

import contextlib
import functools
import http.server
import io
import re
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

# ImageNet's tench, tiger shark and toilet paper.
WNIDS = {"n01440764": 0, "n01491361": 3, "n15075141": 999}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def save_image(path, pixels, mode=None):
    """Always as PNG, whatever the suffix, so that the pixels survive."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(path, "PNG")


def save_flat(path, value, size=(4, 4)):
    save_image(path, np.full((*size, 3), value, np.uint8))


def npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, contents in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(contents)
            archive.addfile(header, io.BytesIO(contents))


@contextlib.contextmanager
def serving(folder):
    """The URL of a folder, on loopback."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def library(name):
    """A module that needs torchvision, or else a skip."""
    torch = pytest.importorskip("torch")
    try:
        pytest.importorskip("torchvision")
    except RuntimeError:
        # Beside a CPU build of PyTorch, PyPI's torchvision lacks two detection operators that it expects.
        schema = "(Tensor boxes, Tensor scores, float iou) -> Tensor"
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", schema)
        for loaded in [each for each in sys.modules if each.startswith("torchvision")]:
            del sys.modules[loaded]
    return pytest.importorskip(name)


def manuals_examples():
    page = (Path(__file__).parents[1] / "docs/data.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", page, re.S)
