"""The four loaders. Each picks the reader for a data set's name, or for a path."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from a3jax.core.errors import InputError
from a3jax.data import archives, arrays, folders, imagenet, lists, prepared
from a3jax.data.paths import data_folder, local_path
from a3jax.data.pictures import Labelled, Listing, require_files
from a3jax.data.preprocessing import IMAGENET_DEFAULT, Preprocessing, Transform
from a3jax.data.selection import choose, take
from a3jax.output.folders import StrPath

# Those of Hendrycks and Dietterich (2019), in RobustBench's order.
CORRUPTIONS = (
    *("shot_noise", "motion_blur", "snow", "pixelate", "gaussian_noise", "defocus_blur", "brightness", "fog"),
    *("zoom_blur", "frost", "glass_blur", "impulse_noise", "contrast", "jpeg_compression"),
    "elastic_transform",
)
SEVERITIES = (1, 2, 3, 4, 5)
_CORRUPTED = {"cifar10": "CIFAR-10-C", "cifar100": "CIFAR-100-C", "imagenet": "ImageNet-C"}
# NAME/CONFIG:VERSION. TFDS would look a name with a namespace up on the network.
_TFDS_NAME = re.compile(r"\w{1,100}(/\w[\w.+-]{0,100})?(:[\d*]+\.[\d*]+\.[\d*]+)?")


def load_dataset(
    name: str,
    n: int | None = None,
    *,
    data_dir: StrPath | None = None,
    split: str | None = None,
    preprocessing: str | Transform | None = None,
    channels: int | None = None,
    image_list: StrPath | None = None,
) -> Labelled:
    """Loads a standard test set, or its first `n` images, as uint8 NHWC images and their labels.

    Args:
        name: "mnist", "cifar10" or "cifar100", which are downloaded if need be and come in their authors'
            order; "imagenet", for RobustBench's 5,000 images; or any image set that tensorflow-datasets
            has prepared in `data_dir`.
        data_dir: By default $TFDS_DATA_DIR, or else ~/tensorflow_datasets. ImageNet lies in its `val`,
            or is TFDS's imagenet2012.
        split: By default "test", or "validation" where there is none.
        preprocessing: A name such as "Res256Crop224", which is ImageNet's default, or a hub model's own.
        channels: 1 for greyscale or 3 for RGB. By default the set's own.
        image_list: A file that lists the ImageNet images. By default RobustBench's, which is downloaded.
    """
    folder = data_folder(data_dir)
    Preprocessing.named(preprocessing)  # refuses before any download
    if name == "imagenet":
        refuse_unused(name, split=None if split in ("val", "validation") else split)
        preprocessing = preprocessing or IMAGENET_DEFAULT
        return imagenet.list_validation(folder, image_list, n).decode(preprocessing, channels)

    refuse_unused(name, image_list=image_list)
    if _TFDS_NAME.fullmatch(name) and prepared.is_prepared(name, folder):
        return prepared.list_split(name, folder, split, n).decode(preprocessing, channels)
    if name not in archives.SOURCES:
        raise InputError(
            f"Unknown data set {name!r}. Give {', '.join(archives.SOURCES)}, imagenet, or a set that "
            f"tensorflow-datasets has prepared in {folder} (see --data_dir). Your own files go in --data, "
            "and corrupted images need --corruption."
        )
    path = archives.unpacked(name, split or "test", folder)
    pixels, labels = take(*arrays.read_npz(path), n, path, first=True)
    return Listing(pixels, labels, pixels.shape[-1]).decode(preprocessing, channels)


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
    """Loads the images of `load_dataset(dataset, n)` under a common corruption, and their labels.

    Args:
        dataset: "cifar10", "cifar100" or "imagenet".
        corruption: A name from `CORRUPTIONS`, such as "fog".
        severity: From 1 to 5.
        data_dir: The folder that holds `CIFAR-10-C`, `CIFAR-100-C` or `ImageNet-C`, or that folder itself.
            CIFAR's archives are downloaded there if they are missing.
        preprocessing: By default RobustBench's for every model: none on CIFAR, and "Res224" on ImageNet-C.
    """
    for kind, value, known in (
        ("corrupted data set", dataset, tuple(_CORRUPTED)),
        ("corruption", corruption, CORRUPTIONS),
        ("severity", severity, SEVERITIES),
    ):
        if value not in known:
            raise InputError(f"The {kind} is {value!r}. Choose from: {', '.join(map(str, known))}.")
    root, severity = data_folder(data_dir), int(severity)
    folder = root if root.name == _CORRUPTED[dataset] else root / _CORRUPTED[dataset]

    if dataset == "imagenet":
        folder = folder / corruption / str(severity)
        if not folder.is_dir():
            raise InputError(
                f"The folder {folder} does not exist. Unpack the archives of "
                f"https://zenodo.org/records/2235448 in {folder.parents[1]}, or give another --data_dir."
            )
        return imagenet.list_folder(folder, image_list, n).decode(preprocessing or "Res224")

    images, labels = (archives.corrupted_array(folder, name) for name in (corruption, "labels"))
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


def load_npz(path: StrPath, n: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Loads the images and labels of an .npz file, or `n` of them, chosen as in `load_files`."""
    return take(*arrays.read_npz(local_path(path)), n, path)


def load_files(
    path: StrPath,
    n: int | None = None,
    *,
    labels: StrPath | None = None,
    classes: StrPath | Mapping[str, int] | None = None,
    preprocessing: str | Transform | None = None,
    channels: int | None = None,
    first_label: int | None = None,
) -> Labelled:
    """Loads your own images and their labels from an .npz, .npy or .pt file, or from a folder.

    Args:
        n: Only the first `n` images. If they are grouped by class, the first of each class in proportion.
        labels: For a file of images alone, an .npy, .pt or text file of labels. For a folder, a CSV file
            of paths and labels, in place of class folders.
        classes: A text file of class names in the model's order, for named folders or labels. It may
            also be a mapping from names to numbers, such as a hub model's `classes`.
        preprocessing: For a folder, a name such as "Res256Crop224", or a hub model's `preprocessing`.
        channels: For a folder, 1 for greyscale or 3 for RGB. By default 1 only if every file is greyscale.
        first_label: The label that stands for the model's class 0. Give 1 for labels that count from 1.
    """
    if first_label not in (None, 0, 1):
        raise InputError(f"--first_label is {first_label!r}. Give 1 for labels that count from 1, or else 0.")
    path = local_path(path)
    names = classes if isinstance(classes, Mapping | None) else lists.read_classes(classes)
    if labels is not None:
        arrays.refuse_other_format(local_path(labels))
    if not path.is_dir():
        arrays.refuse_other_format(path)
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            raise InputError(f"{path} holds no images. Give their folder as --data, and this as --labels.")
        refuse_unused(f"the arrays of {path}", preprocessing=preprocessing, channels=channels)
        images, numbers = _read_arrays(path, labels, names, first_label)
        return take(images, _from_zero(numbers, first_label, labels or path), n, path)

    if labels is None:
        paths, numbers = folders.by_class(path, names)
    else:
        listed, numbers = lists.read_labelled_files(labels, names or imagenet.classes(), first_label)
        paths = folders.locate(path, listed)
        require_files(paths, f"The paths in {labels} start from {path}.")
    chosen, numbers = choose(_from_zero(numbers, first_label, labels or path), n, labels or path)
    # The defaults follow from the whole folder, so that `n` changes no pixel.
    preprocessing = folders.usual_preprocessing(paths) if preprocessing is None else preprocessing
    channels = folders.usual_channels(paths) if channels is None else channels
    files = [paths[index] for index in chosen]
    return Listing(files, numbers, channels, folders.is_turned_upright).decode(preprocessing)


def _from_zero(labels: np.ndarray, first_label: int | None, origin: StrPath) -> np.ndarray:
    if not first_label:
        return labels
    if labels.dtype.kind not in "iuf" or (labels < 1).any():
        raise InputError(f"The labels of {origin} don't count from 1. Leave --first_label out.")
    return labels - 1


def _read_arrays(
    path: Path, labels: StrPath | None, names: Mapping[str, int] | None, first_label: int | None
) -> tuple[np.ndarray, np.ndarray]:
    is_torch = path.suffix.lower() in arrays.TORCH_SUFFIXES
    if path.suffix.lower() == ".npy":
        images = arrays.map_npy(path)
    elif is_torch and labels is not None:
        images = arrays.channels_last(arrays.read_torch_array(path), path)
    else:
        refuse_unused(f"{path}, which holds its labels", labels=labels, classes=names)
        return arrays.read_torch_pair(path) if is_torch else arrays.read_npz(path)

    if labels is None:
        raise InputError(f"{path} holds no labels. Give them as --labels=FILE, in an .npy or text file.")
    file = local_path(labels)
    if file.suffix.lower() == ".npy":
        return images, arrays.map_npy(file)
    if file.suffix.lower() in arrays.TORCH_SUFFIXES:
        return images, arrays.read_torch_array(file)
    return images, lists.read_label_column(labels, names or imagenet.classes(), first_label)


def refuse_unused(subject: str, **options: object) -> None:
    """Refuses any of these options that is set. Ignoring it would evaluate other images than were meant."""
    for option, value in options.items():
        if value is not None:
            raise InputError(f"--{option} does not apply to {subject}. Leave it out.")
