"""MNIST, CIFAR and corrupted CIFAR from their authors' archives.

The builders of tensorflow-datasets need TensorFlow to unpack them, and then shuffle the images.
"""

import gzip
import io
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from a3jax.core.errors import InputError, adding, refusing
from a3jax.data.arrays import UNREADABLE, map_npy
from a3jax.data.download import PublishedFile, fetch
from a3jax.data.paths import sole_writer
from a3jax.output.folders import as_folder, replacing

_FORMAT_VERSION = 1
_DELETE_IT = "Delete it, and it is downloaded again."


class Source(NamedTuple):
    files: tuple[PublishedFile, ...]
    members: tuple[str, ...] = ()  # of a CIFAR archive, in order
    label_bytes: int = 1  # CIFAR-100 has a coarse label before the fine one


def _mnist(name: str, size: int, sha256: str) -> PublishedFile:
    return PublishedFile(f"https://storage.googleapis.com/cvdf-datasets/mnist/{name}-ubyte.gz", size, sha256)


def _cifar(classes: int, size: int, sha256: str) -> PublishedFile:
    return PublishedFile(f"https://www.cs.toronto.edu/~kriz/cifar-{classes}-binary.tar.gz", size, sha256)


# The sizes and checksums are those that tensorflow-datasets lists.
_MNIST_TEST = (
    _mnist("t10k-images-idx3", 1_648_877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
    _mnist("t10k-labels-idx1", 4_542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
)
_MNIST_TRAIN = (
    _mnist("train-images-idx3", 9912422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
    _mnist("train-labels-idx1", 28_881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
)
_CIFAR10 = _cifar(10, 170_052_171, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd")
_CIFAR100 = _cifar(100, 168_513_733, "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec")
SOURCES = {
    "mnist": {"test": Source(_MNIST_TEST), "train": Source(_MNIST_TRAIN)},
    "cifar10": {
        "test": Source((_CIFAR10,), ("test_batch.bin",)),
        "train": Source((_CIFAR10,), tuple(f"data_batch_{part}.bin" for part in range(1, 6))),
    },
    "cifar100": {split: Source((_CIFAR100,), (f"{split}.bin",), 2) for split in ("test", "train")},
}
CORRUPTED = {
    name: PublishedFile(f"https://zenodo.org/records/{record}/files/{name}.tar", size, checksum, "md5")
    for name, record, size, checksum in (
        ("CIFAR-10-C", 2535967, 2_918_471_680, "56bf5dcef84df0e2308c6dcbcbbd8499"),
        ("CIFAR-100-C", 3555552, 2_918_473_216, "11f0ed0f1191edbf9fa23466ae6021d3"),
    )
}


def unpacked(name: str, split: str, data_dir: Path) -> Path:
    """Returns the path of a split's .npz file. The first call downloads the archives and makes it."""
    if not (source := SOURCES[name].get(split)):
        raise InputError(f"{name} has no {split} split. Give --split as one of: {', '.join(SOURCES[name])}.")
    path = data_dir / "a3jax" / f"{name}_{split}_v{_FORMAT_VERSION}.npz"
    if path.is_file():
        return path
    with refusing(OSError, f"{path} can't be written", "Give another --data_dir."), sole_writer(path):
        if not path.is_file():  # another process may have made it while this one waited
            files = [_archive(published, data_dir / "downloads" / "manual") for published in source.files]
            images, labels = _read_cifar(files[0], source) if source.members else _read_mnist(files)
            with replacing(as_folder(path)) as file:
                np.savez(file, images=images, labels=labels.astype(np.int64))
    return path


def corrupted_array(folder: Path, name: str) -> np.ndarray:
    """Reads one array of corrupted CIFAR from its folder, or else from the archive, without unpacking it."""
    if folder.is_dir():
        return map_npy(folder / f"{name}.npy")
    path = fetch(CORRUPTED[folder.name], folder.with_suffix(".tar"))
    damage = (*UNREADABLE, tarfile.TarError, KeyError)
    with refusing(damage, f"{path} is damaged", _DELETE_IT), tarfile.open(path) as archive:
        member = archive.extractfile(f"{folder.name}/{name}.npy")
        return np.load(io.BytesIO(member.read() if member else b""))


def _archive(published: PublishedFile, downloads: Path) -> Path:
    path = fetch(published, downloads / published.url.rpartition("/")[2])
    with adding(f"{path} is damaged. ", f" {_DELETE_IT}"):
        published.check(path)  # it may have been put there by hand
    return path


def _read_mnist(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    pixels, labels = (np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8) for path in paths)
    return pixels[16:].reshape(-1, 28, 28, 1), labels[8:]  # without their headers


def _read_cifar(path: Path, source: Source) -> tuple[np.ndarray, np.ndarray]:
    parts = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name
            if name in source.members and (file := archive.extractfile(member)):
                parts[name] = file.read()
    records = np.frombuffer(b"".join(parts[name] for name in source.members), np.uint8)
    labels, pixels = np.hsplit(records.reshape(-1, source.label_bytes + 3 * 32 * 32), [source.label_bytes])
    return np.ascontiguousarray(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), labels[:, -1]
