"""Opens the two formats that torch.save writes, and says what any other file is."""

import io
import re
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

from a3jax.convert.limits import check_expansion
from a3jax.convert.tensors import parse_storage
from a3jax.convert.unpickle import unpickle
from a3jax.core.errors import InputError

# The saved object, and a function that reads a storage by its key.
Contents = tuple[Any, Callable[[str], bytes]]

_LEGACY_MAGIC = b"\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_LEGACY_START = re.compile(rb"\x80.(\x95.{8})?" + re.escape(_LEGACY_MAGIC), re.DOTALL)
_ZIP_START = b"PK\x03\x04"
_CUT_SHORT = "it is cut short. Download or copy it again."
_UNPACK = "Unpack it and pass the checkpoint inside."
_DOWNLOAD = "Download the checkpoint again."
RESAVE = "Save the weights with torch.save(model.state_dict(), path)."
RECIPES = (
    "write a function that loads the model, and give it as --model=nets.py:load. docs/recipes.md shows how."
)
_ARCHIVE_ENDINGS = (".pt", ".pth", ".ckpt", ".tar", ".bin", ".model", "data.pkl")

# How files that are not checkpoints start, and what to tell the user about each.
_SIGNATURES = {
    rb"(?i)(\xef\xbb\xbf)?\s*<.*(too many users|quota exceeded)": (
        "an HTML page saying that the download quota is used up. Download the checkpoint again later."
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*(<.*)?<(!doctype html|html|head|body)": (
        f"an HTML page, such as a sign-in, warning or error page saved in its place. {_DOWNLOAD}"
    ),
    rb"version https://(git-lfs|hawser)": "a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer. Fetch the real file with `git annex get`.",
    rb"\x1f\x8b": f"a gzip archive. {_UNPACK}",
    rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!": f"a compressed archive. {_UNPACK}",
    rb".{257}ustar": f"a tar archive. {_UNPACK}",
    rb"\x93NUMPY": f"a NumPy .npy array. {RESAVE}",
    rb"\x89HDF": f"an HDF5 file, as Keras writes. To evaluate it, {RECIPES}",
    # The format's version, then the name of the program that wrote it, a domain or the graph.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x3a]": f"an ONNX model. To evaluate it, {RECIPES}",
    # A map, whose first key is a short name.
    rb"([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)[ -~]": f"a Flax msgpack file. To evaluate it, {RECIPES}",
    rb".{4}TFL3": "a TensorFlow Lite model, which has no gradients. Evaluate the one it was made from.",
    rb"\x89PNG|\xff\xd8\xff": "an image. Pass the file that torch.save wrote.",
    rb"\x80[\x02-\x05]": f"a plain Python pickle, which torch.save didn't write. {RESAVE}",
    rb"\x00+\Z": f"filled with zero bytes at its start, as an unfinished download can be. {_DOWNLOAD}",
    rb"[\t\n\r -~]+\Z": "a text file. Open it to see whether it is an error message from a download.",
}


def open_contents(file: BinaryIO, file_size: int) -> Contents:
    head = file.read(4096)
    file.seek(0)
    if head.startswith((_ZIP_START, b"PK\x05\x06")):
        return _open_zip(file, file_size)
    if _LEGACY_START.match(head):
        return _open_legacy(file.read())
    if _ZIP_START.startswith(head) or (b"\x80\x02" + _LEGACY_MAGIC).startswith(head):
        raise InputError(_CUT_SHORT)
    for signature, description in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise InputError(f"it is {description}")
    raise InputError(
        f"it is not a PyTorch checkpoint: it starts with the bytes {head[:8].hex(' ')}. {RESAVE}"
    )


def _open_zip(file: BinaryIO, file_size: int) -> Contents:
    if not zipfile.is_zipfile(file):  # A zip's directory comes last.
        raise InputError(_CUT_SHORT)
    archive = zipfile.ZipFile(file)
    if description := _describe_zip(archive.namelist()):
        raise InputError(f"it is {description}")
    check_expansion(sum(member.file_size for member in archive.infolist()), file_size)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def read(name: str) -> bytes:
        if name not in members:
            raise ValueError(f"the archive lacks {name[:80]!r}")
        member = members[name]
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed in a way that PyTorch can't read either")
        if member.CRC == 0:  # torch.save can be told to leave out checksums.
            del member.CRC
        with archive.open(member) as stream:
            return stream.read(member.file_size)  # Without a size, zipfile inflates past the declared one.

    if "byteorder" in members and read("byteorder") == b"big":
        raise InputError("it was written on a big-endian machine. Load and save it on a little-endian one.")
    return unpickle(io.BytesIO(read("data.pkl")))[0], lambda key: read(f"data/{key}")


def _describe_zip(members: list[str]) -> str | None:
    """What a zip file with these members is, or None if it is a checkpoint."""
    inside_folder = [member.partition("/")[2] for member in members]
    if "constants.pkl" in inside_folder:
        return "a TorchScript program. Save torch.jit.load(path).state_dict() with torch.save."
    if "archive_format" in inside_folder or "serialized_exported_program.json" in members:
        return "a torch.export program. Save torch.export.load(path).state_dict with torch.save."
    if inside_folder.count("data.pkl") == 1:
        return None
    if "model.weights.h5" in members:
        return f"a Keras model. To evaluate it, {RECIPES}"
    if members and all(member.endswith(".npy") for member in members):
        return f"a NumPy .npz archive. {RESAVE}"
    if any(member.endswith(_ARCHIVE_ENDINGS) for member in members):
        return f"an ordinary zip archive. {_UNPACK}"
    return "an ordinary zip archive with no checkpoint in it. Pass the file that torch.save wrote."


def _open_legacy(data: bytes) -> Contents:
    stream = io.BytesIO(data)  # Unlike a file, it allocates nothing for a length that points past its end.
    try:
        for _ in ("magic number", "version", "system information"):
            unpickle(stream)
        saved, persistent_ids = unpickle(stream)
        keys, _ = unpickle(stream)
    except ValueError:
        if stream.tell() == len(data):
            raise InputError(_CUT_SHORT) from None
        raise
    storages = (parse_storage(entry) for entry in persistent_ids if entry[0] == "storage")
    dtypes = {key: dtype for key, dtype, _ in storages}
    spans, end = {}, stream.tell()
    for key in keys:
        if not isinstance(key, str):
            raise ValueError("a storage has no name")
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little") * dtypes[key].itemsize
        if end > len(data):
            raise InputError(_CUT_SHORT)
        spans[key] = slice(start, end)
    return saved, lambda key: data[spans[key]]
