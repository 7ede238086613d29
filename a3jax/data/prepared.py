"""Image sets that tensorflow-datasets has prepared, read without TensorFlow."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from a3jax.core.errors import InputError
from a3jax.data import pictures
from a3jax.data.lazy import Labelled
from a3jax.data.preprocessing import Transform
from a3jax.data.selection import how_many


@contextlib.contextmanager
def _tensorflow_datasets() -> Iterator[Any]:
    """The library, kept from asking Google Cloud Storage for anything."""
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core.utils import gcs_utils, temporary_assignment
    except ImportError as error:
        raise InputError(
            f'This data set needs tensorflow-datasets ({error}): pip install "a3jax[data]".'
        ) from error
    with temporary_assignment(gcs_utils, "_is_gcs_disabled", True):
        yield tfds


def _one_line(error: Exception) -> str:
    """TFDS's messages run to pages."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def is_prepared(name: str, data_dir: Path) -> bool:
    folder = data_dir / name.partition(":")[0]
    return any(not path.parent.name.startswith("incomplete") for path in folder.glob("**/dataset_info.json"))


def load_prepared(
    name: str,
    data_dir: Path,
    split: str | None,
    n: int | None,
    preprocessing: str | Transform | None,
    channels: int | None,
    *,
    unshuffle: bool = False,
    files: Sequence[str] | None = None,
) -> Labelled:
    """A split's images in TFDS's order, unless a keyword gives another.

    Args:
        unshuffle: Restores the source files' order, for a set whose records are keyed by their index.
        files: Takes the records that have these in `file_name`.
    """
    with _tensorflow_datasets() as tfds, _reading(name, data_dir):
        from tensorflow_datasets.core.read_only_builder import builder_from_files

        builder = builder_from_files(name, data_dir=str(data_dir))
        split = _choose_split(name, list(builder.info.splits), split)
        examples = _Examples(tfds, builder, split)
        order = _original_order(examples, split) if unshuffle else np.arange(len(examples))
        if files is not None:
            order = _by_file_name(examples, files)
        order = order[: how_many(n, len(order), f"{name}'s {split} split")]
        labels = np.array([examples[index][examples.label] for index in order], np.int64)
    if labels.min() < 0:
        raise InputError(f"The {split} split of {name} has no labels. Choose another with --split.")
    if channels is None:
        channels = 1 if builder.info.features[examples.image].shape[2:] in ((), (1,)) else 3
    return pictures.decode(_Pictures(examples, order), preprocessing, channels), labels


@contextlib.contextmanager
def _reading(name: str, data_dir: object) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # from TFDS, protobuf, ArrayRecord or Arrow
        raise InputError(
            f"The data set {name} in {data_dir} can't be read ({_one_line(error)}). Check its config and "
            "version, as in NAME/CONFIG:1.0.0, or prepare it again."
        ) from error


def _choose_split(name: str, splits: list[str], asked: str | None) -> str:
    for split in [asked] if asked else ["test", "validation"]:
        if split in splits:
            return split
    raise InputError(f"{name} has no {asked or 'test'} split. Give --split as one of: {', '.join(splits)}.")


class _Examples:
    """A split's examples by position, with their images still encoded."""

    def __init__(self, tfds: Any, builder: Any, split: str) -> None:
        self.info = info = builder.info
        self.image = _feature(info, "image", 0, tfds.features.Image)
        self.label = _feature(info, "label", 1, tfds.features.ClassLabel)
        image = info.features[self.image]
        if image.np_dtype != np.uint8 or len(image.shape) not in (2, 3):
            raise InputError(f"The images of {info.name} are not 8-bit pictures. Save them in an .npy file.")
        # We decode, since TFDS would use OpenCV where it is installed, whose JPEG pixels differ.
        self._decoders = {
            key: tfds.decode.SkipDecoding()
            for key, feature in info.features.items()
            if isinstance(feature, tfds.features.Image)
        }
        if info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            self._records: Any = _TFRecords(info.splits[split].filepaths)
        else:
            raw = tfds.decode.DeserializeMethod.RAW_BYTES
            self._records = builder.as_data_source(split, deserialize_method=raw)
        if len(self) != info.splits[split].num_examples:
            raise ValueError(f"its files hold {len(self)} of {info.splits[split].num_examples} examples")

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        with _reading(self.info.name, self.info.data_dir):
            return self.info.features.deserialize_example_np(self._records[index], decoders=self._decoders)


class _Pictures(Sequence[Any]):
    def __init__(self, examples: _Examples, order: np.ndarray) -> None:
        self._examples, self._order = examples, order

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: Any) -> Any:
        return self._examples[self._order[index]][self._examples.image]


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
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)


def _feature(info: Any, role: str, position: int, kind: type) -> str:
    """The feature that the set declares for this role, or that has its name, or the only one of its kind."""
    declared = info.supervised_keys[position] if info.supervised_keys else None
    of_kind = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    for key in (declared, role, *(of_kind if len(of_kind) == 1 else ())):
        if key in list(info.features.keys()):
            return str(key)
    raise InputError(f"{info.name} has no one {role} among its features, {', '.join(info.features.keys())}.")


def _by_file_name(examples: _Examples, files: Sequence[str]) -> np.ndarray:
    positions = {examples[index]["file_name"].decode(): index for index in range(len(examples))}
    if missing := [file for file in files if file not in positions]:
        raise InputError(
            f"{examples.info.name} lacks {len(missing):,} of the listed images, such as {missing[0]}."
        )
    return np.array([positions[file] for file in files])


def _original_order(examples: _Examples, split: str) -> np.ndarray:
    """Where each image of the source files lies, now that TFDS has sorted them by a hash of their index."""
    from tensorflow_datasets.core.hashing import Hasher

    positions = range(len(examples))
    if "id" in examples.info.features:  # as in b"test_00016"
        return np.argsort([int(examples[index]["id"].rpartition(b"_")[2]) for index in positions])
    if examples.info.disable_shuffling:
        return np.array(positions)
    return np.argsort(sorted(positions, key=Hasher(split).hash_key))
