"""Checkpoints written without PyTorch, and files that are mistaken for them."""

import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np

from experiments import zoo_weights


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return stream.getvalue()


def written(write):
    stream = io.BytesIO()
    write(stream)
    return stream.getvalue()


def write_tar(stream):
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.pt"))


def literal(value):
    """The pickle instructions that push a value."""
    return pickle.dumps(value, 2)[2:-1]


def dictionary(items):
    return b"}(" + b"".join(literal(name) + value for name, value in items.items()) + b"u"


OTHER_FILES = {
    "empty": b"",
    "an HTML page, such as": b"\n<!DOCTYPE html><html><title>Sign in</title>",
    "an HTML page saying that the download quota": b"<!DOCTYPE html><title>Google Drive - Quota exceeded",
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "a git-annex pointer": b"/annex/objects/SHA256E-s9--00.pt\n",
    "a text file": b"404: Not Found",
    "a NumPy .npz": written(lambda stream: np.savez(stream, weight=np.ones(2))),
    "a NumPy .npy": written(lambda stream: np.save(stream, np.ones(2))),
    "an ordinary zip archive. Unpack": zipped({"model.pt": b""}),
    "an ordinary zip archive with no checkpoint": zipped({}),
    "a TorchScript program": zipped({"a/data.pkl": b"", "a/constants.pkl": b""}),
    "an ONNX model.*docs/recipes.md": b"\x08\x09\x12\x0bkeras2onnx",
    "a Flax msgpack file.*docs/recipes.md": b"\x81\xa6params\x81\xa7Dense_0",
    "a Keras model.*docs/recipes.md": zipped({"config.json": b"", "model.weights.h5": b""}),
    "a gzip archive": gzip.compress(b"weights"),
    "a tar archive": written(write_tar),
    "a plain Python pickle": pickle.dumps({"weight": 1}),
    "filled with zero bytes": bytes(5000),
    "not a PyTorch checkpoint": b"\xfe\x01\x02",
}


def wrn_10_1(classes=10, seed=""):
    """The tensors of TRADES's wide ResNet at depth 10 and width 1, in half precision."""
    shapes, norms = (
        {"conv1.weight": (16, 3, 3, 3), "fc.weight": (classes, 64), "fc.bias": (classes,)},
        {"bn1": 64},
    )
    for stage, (inputs, outputs) in enumerate([(16, 16), (16, 32), (32, 64)], 1):
        block = f"block{stage}.layer.0"
        norms |= {f"{block}.bn1": inputs, f"{block}.bn2": outputs}
        shapes[f"{block}.conv1.weight"] = (outputs, inputs, 3, 3)
        shapes[f"{block}.conv2.weight"] = (outputs, outputs, 3, 3)
        if stage > 1:
            shapes[f"{block}.convShortcut.weight"] = (outputs, inputs, 1, 1)
    for part in ("weight", "bias", "running_mean", "running_var"):
        shapes |= {f"{name}.{part}": (channels,) for name, channels in norms.items()}
    return {name: zoo_weights.weights(seed + name, shape).astype("<f2") for name, shape in shapes.items()}


def torch_file(tensors, key="state_dict", decoy_key="best", **others):
    """What torch.save writes for a DataParallel model on a GPU. `others` are pickle instructions."""
    members, items = {}, {}
    for index, (name, array) in enumerate(tensors.items()):
        members[f"a/data/{index}"] = array.astype("<f2").tobytes()
        storage = b"(Vstorage\nctorch\nHalfStorage\nV%d\nVcuda:0\nI%d\ntQ" % (index, array.size)
        view = (0, array.shape, tuple(stride // array.itemsize for stride in array.strides))
        items[f"module.{name}"] = (
            b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"".join(map(literal, view)) + b"tR"
        )
    decoy = dictionary({"fc.bias": next(iter(items.values()))})
    return zipped(
        members | {"a/data.pkl": dictionary({decoy_key: decoy, key: dictionary(items), **others}) + b"."}
    )


TENSORS = wrn_10_1()
GOOD = torch_file(TENSORS)


def put(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
