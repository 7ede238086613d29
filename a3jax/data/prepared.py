"""Image sets that tensorflow-datasets has prepared, read without TensorFlow."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from a3jax.core.errors import InputError
from a3jax.data import archives
from a3jax.data.pictures import Listing
from a3jax.data.selection import how_many


def is_prepared(name: str, data_dir: Path) -> bool:
    folder = data_dir / name.partition(":")[0]
    return any(not path.parent.name.startswith("incomplete") for path in folder.glob("**/dataset_info.json"))


def list_split(
    name: str, data_dir: Path, split: str | None, n: int | None, files: Sequence[str] | None = None
) -> Listing:
    """Lists the first `n` images of a split, or those whose `file_name` is among `files`.

    MNIST and CIFAR come in their authors' order, and any other set in TFDS's.
    """
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core.read_only_builder import builder_from_files
        from tensorflow_datasets.core.utils import gcs_utils, temporary_assignment
    except ImportError as error:
        advice = 'pip install "a3jax[data]"'
        raise InputError(f"This data set needs tensorflow-datasets ({error}): {advice}.") from error

    # TFDS is kept from asking Google Cloud Storage for anything.
    with temporary_assignment(gcs_utils, "_is_gcs_disabled", True), _reading(name, data_dir):
        builder = builder_from_files(name, data_dir=str(data_dir))
        split = _choose_split(name, list(builder.info.splits), split)
        images = _Images(tfds, builder, split)
        if files is not None:
            images.order = _by_file_name(images, files)
        elif name.partition(":")[0] in archives.SOURCES:
            images.order = _original_order(images, split)
        count = how_many(n, len(images), f"{name}'s {split} split")
        labels = np.array([images.example(index)[images.label] for index in range(count)], np.int64)
    if labels.min() < 0:
        raise InputError(f"The {split} split of {name} has no labels. Choose another with --split.")
    return Listing(images, labels, 1 if builder.info.features[images.image].shape[2:] in ((), (1,)) else 3)


@contextlib.contextmanager
def _reading(name: str, data_dir: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # from TFDS, protobuf, ArrayRecord or Arrow
        reason = " ".join(str(error).split())[:300]  # TFDS's messages run to pages
        raise InputError(
            f"The data set {name} in {data_dir} can't be read ({type(error).__name__}: {reason}). Check its "
            "config and version, as in NAME/CONFIG:1.0.0, or prepare it again."
        ) from error


def _choose_split(name: str, splits: list[str], asked: str | None) -> str:
    for split in [asked] if asked else ["test", "validation"]:
        if split in splits:
            return split
    raise InputError(f"{name} has no {asked or 'test'} split. Give --split as one of: {', '.join(splits)}.")


class _Images(Sequence[Any]):
    """A split's images, still encoded. `order` holds the positions of their records."""

    def __init__(self, tfds: Any, builder: Any, split: str) -> None:
        self.info = info = builder.info
        self.image = _feature(info, "image", 0, tfds.features.Image)
        self.label = _feature(info, "label", 1, tfds.features.ClassLabel)
        image = info.features[self.image]
        if image.np_dtype != np.uint8 or len(image.shape) not in (2, 3):
            raise InputError(f"The images of {info.name} are not 8-bit pictures. Save them in an .npy file.")
        # We decode, since TFDS would use OpenCV where it is installed, whose JPEG pixels differ.
        self._decoders = {key: tfds.decode.SkipDecoding() for key in _of_kind(info, tfds.features.Image)}
        if info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            self._records: Any = _TFRecords(info.splits[split].filepaths)
        else:
            raw = tfds.decode.DeserializeMethod.RAW_BYTES
            self._records = builder.as_data_source(split, deserialize_method=raw)
        self.order = np.arange(len(self._records))
        if len(self) != info.splits[split].num_examples:
            raise ValueError(f"its files hold {len(self)} of {info.splits[split].num_examples} examples")

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: Any) -> Any:
        return self.example(index)[self.image]

    def example(self, index: int) -> dict[str, Any]:
        with _reading(self.info.name, self.info.data_dir):
            record = self._records[self.order[index]]
            return self.info.features.deserialize_example_np(record, decoders=self._decoders)


class _TFRecords:
    """Random access to TFDS's default format, which TFDS itself reads only through TensorFlow."""

    _HEAD = struct.Struct("<QI")  # the record's length, and a checksum; another follows the record

    def __init__(self, paths: Sequence[Any]) -> None:
        self._places: list[tuple[Path, int, int]] = []
        for path in map(Path, paths):
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                while head := file.read(self._HEAD.size):
                    length, _ = self._HEAD.unpack(head)
                    self._places.append((path, file.tell(), length))
                    if file.seek(length + 4, 1) > size:
                        raise ValueError(f"{path.name} is cut short")

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:
        path, start, length = self._places[index]
        return np.fromfile(path, np.uint8, length, offset=start).tobytes()


def _of_kind(info: Any, kind: type) -> list[str]:
    return [key for key, feature in info.features.items() if isinstance(feature, kind)]


def _feature(info: Any, role: str, position: int, kind: type) -> str:
    """Finds the image or label feature: the declared one, the one so named, or the only one of its kind."""
    declared = info.supervised_keys[position] if info.supervised_keys else None
    of_kind = _of_kind(info, kind)
    for key in (declared, role, *(of_kind if len(of_kind) == 1 else ())):
        if key in list(info.features.keys()):
            return str(key)
    raise InputError(f"{info.name} has no one {role} among its features, {', '.join(info.features.keys())}.")


def _by_file_name(images: _Images, files: Sequence[str]) -> np.ndarray:
    positions = {images.example(index)["file_name"].decode(): index for index in range(len(images))}
    if lacking := [file for file in files if file not in positions]:
        raise InputError(
            f"{images.info.name} lacks {len(lacking):,} of the listed images, such as {lacking[0]}."
        )
    return np.array([positions[file] for file in files])


def _original_order(images: _Images, split: str) -> np.ndarray:
    """Returns the records' positions in the authors' order. TFDS sorts them by a hash of their index."""
    from tensorflow_datasets.core.hashing import Hasher

    positions = range(len(images))
    if "id" in images.info.features:  # as in b"test_00016"
        return np.argsort([int(images.example(index)["id"].rpartition(b"_")[2]) for index in positions])
    if images.info.disable_shuffling:
        return images.order
    return np.argsort(sorted(positions, key=Hasher(split).hash_key))
