"""Users' own images and labels in NumPy's files."""

import gzip
from pathlib import Path

import numpy as np
import pytest

import a3jax
from a3jax.data import load_files, load_npz
from tests.data_files import manuals_examples, noise, npy_bytes


@pytest.mark.parametrize(
    "names", [("images", "labels"), ("x_test", "y_test"), ("X", "y"), ("arr_0", "arr_1")]
)
def test_npz_names(tmp_path, linear, names):
    np.savez(
        tmp_path / "data.npz", x_train=[0], **dict(zip(names, (linear.images, linear.labels), strict=True))
    )
    np.testing.assert_equal(load_npz(tmp_path / "data.npz", 5), (linear.images[:5], linear.labels[:5]))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.array([{}]), "labels": [0]}, "Object arrays"),
        ({"pixels": [0]}, r"\['pixels'\], not images and labels"),
        ({f"arr_{index}": [0] for index in range(4)}, "arr_3'], not images and labels"),
        ({"images": np.zeros((3, 2)), "labels": [0, 1]}, "3 images and 2 labels"),
    ],
)
def test_npz_refusals(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(a3jax.InputError, match=message):
        load_npz(tmp_path / "data.npz", 1)


def test_npy_is_memory_mapped(tmp_path):
    np.save(tmp_path / "x.npy", noise(5, 4, 4, 3))
    np.save(tmp_path / "y.npy", [3, 1, 4, 1, 5])
    images, labels = load_files(tmp_path / "x.npy", 3, labels=tmp_path / "y.npy")
    assert isinstance(images, np.memmap)
    np.testing.assert_equal((images, labels), (noise(5, 4, 4, 3)[:3], [3, 1, 4]))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (npy_bytes(np.array([{}])), "Python objects"),
        (npy_bytes(noise(3, 9))[:-1], "can't be read"),
        (b"<html>Not found</html>", "can't be read"),
        (npy_bytes(noise(3, 9)), "holds no labels.*--labels"),
    ],
    ids=["pickled", "cut short", "a web page", "no labels"],
)
def test_npy_refusals(tmp_path, contents, message):
    (tmp_path / "x.npy").write_bytes(contents)
    with pytest.raises(a3jax.InputError, match=message):
        load_files(tmp_path / "x.npy")


def test_idx_files_are_named_and_the_manuals_recipe_reads_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + noise(2, 28, 28).tobytes()))
    Path("t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes([7, 2])))
    for path, labels in [
        ("t10k-images-idx3-ubyte.gz", None),
        (".", None),
        ("x.npy", "t10k-labels.idx1-ubyte"),
    ]:
        with pytest.raises(a3jax.InputError, match=r"IDX format.*docs/data.md"):
            load_files(path, labels=labels)
    exec(manuals_examples()[1], {})
    np.testing.assert_equal(load_files("test.npz"), (noise(2, 28, 28, 1), [7, 2]))
