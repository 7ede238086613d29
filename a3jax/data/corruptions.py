"""CIFAR-10-C, CIFAR-100-C and ImageNet-C (Hendrycks and Dietterich, 2019), from their published files."""

import io
import tarfile
from pathlib import Path

import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.refusals import refusing
from a3jax.data import imagenet
from a3jax.data.arrays import UNREADABLE, map_npy
from a3jax.data.download import Published, fetch
from a3jax.data.paths import StrPath, data_folder
from a3jax.data.pictures import Labelled, Listing
from a3jax.data.preprocessing import Transform
from a3jax.data.selection import take

# In RobustBench's order.
CORRUPTIONS = (
    *("shot_noise", "motion_blur", "snow", "pixelate", "gaussian_noise", "defocus_blur", "brightness", "fog"),
    *("zoom_blur", "frost", "glass_blur", "impulse_noise", "contrast", "jpeg_compression"),
    "elastic_transform",
)
SEVERITIES = (1, 2, 3, 4, 5)
ARCHIVES = {
    name: Published(f"https://zenodo.org/records/{record}/files/{name}.tar", size, checksum, "md5")
    for name, record, size, checksum in (
        ("CIFAR-10-C", 2535967, 2_918_471_680, "56bf5dcef84df0e2308c6dcbcbbd8499"),
        ("CIFAR-100-C", 3555552, 2_918_473_216, "11f0ed0f1191edbf9fa23466ae6021d3"),
    )
}
_FOLDERS = {"cifar10": "CIFAR-10-C", "cifar100": "CIFAR-100-C", "imagenet": "ImageNet-C"}


def load_corrupted(
    dataset: str,
    corruption: str,
    severity: int,
    n: int | None = None,
    *,
    data_dir: StrPath | None = None,
    image_list: StrPath | None = None,
    preprocessing: str | Transform | None = None,
) -> Labelled:
    """The images of `load_dataset(dataset, n)` under one corruption at one severity, and their labels.

    Args:
        dataset: "cifar10", "cifar100" or "imagenet".
        data_dir: The folder that holds `CIFAR-10-C`, `CIFAR-100-C` or `ImageNet-C`, or that folder itself.
            CIFAR's archives are downloaded there if they are missing.
        preprocessing: RobustBench uses none on CIFAR and Res224 on ImageNet-C, whatever the model.
    """
    for kind, value, known in (
        ("corrupted data set", dataset, tuple(_FOLDERS)),
        ("corruption", corruption, CORRUPTIONS),
        ("severity", severity, SEVERITIES),
    ):
        if value not in known:
            raise InputError(f"The {kind} is {value!r}. Choose from: {', '.join(map(str, known))}.")
    root, severity = data_folder(data_dir), int(severity)
    folder = root if root.name == _FOLDERS[dataset] else root / _FOLDERS[dataset]

    if dataset == "imagenet":
        folder = folder / corruption / str(severity)
        if not folder.is_dir():
            raise InputError(
                f"The folder {folder} does not exist. Unpack the archives of "
                f"https://zenodo.org/records/2235448 in {folder.parents[1]}, or give another --data_dir."
            )
        return imagenet.list_folder(folder, image_list, n).decode(preprocessing or "Res224")

    images, labels = _cifar_array(folder, corruption), _cifar_array(folder, "labels")
    if images.ndim != 4 or images.dtype != np.uint8 or len(images) % len(SEVERITIES) or labels.ndim != 1:
        raise InputError(
            f"{corruption}.npy of {folder} is {images.dtype} shaped {images.shape}, with labels shaped "
            f"{labels.shape}. The published files hold five equal blocks of uint8 NHWC images."
        )
    size = len(images) // len(SEVERITIES)
    block = slice((severity - 1) * size, severity * size)
    labels = labels[block] if len(labels) == len(images) else labels
    images, labels = take(images[block], labels, n, f"each severity in {folder}", first=True)
    return Listing(images, labels.astype(np.int64), images.shape[-1]).decode(preprocessing)


def _cifar_array(folder: Path, name: str) -> np.ndarray:
    if folder.is_dir():
        return map_npy(folder / f"{name}.npy")
    # Read in place: unpacking would take another 2.9 GB.
    path = fetch(ARCHIVES[folder.name], folder.with_suffix(".tar"))
    damage = (*UNREADABLE, tarfile.TarError, KeyError)
    remedy = "Delete it, and it is downloaded again."
    with refusing(damage, f"{path} is damaged", remedy), tarfile.open(path) as archive:
        member = archive.extractfile(f"{folder.name}/{name}.npy")
        return np.load(io.BytesIO(member.read() if member else b""))
