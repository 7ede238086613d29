"""Loads the model and the data that flags name."""

import difflib
import hashlib
import importlib
import importlib.util
import operator
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import a3jax
from a3jax import data, demo, hub, zoo
from a3jax.adapters import is_pytorch
from a3jax.core.classifier import Model, is_torch_module
from a3jax.core.errors import InputError
from a3jax.core.goal import GoalChoice
from a3jax.core.outputs import WholeOutput
from a3jax.transforms.tracing import first_line

# The model and data flags that were given, by name.
Source = dict[str, Any]

DEMO = "demo"
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar", ".safetensors")
_OTHER_FORMATS = {
    (".onnx",): "an ONNX model",
    (".msgpack", ".flax"): "a Flax msgpack file",
    (".keras", ".h5", ".hdf5"): "a Keras model",
    (".eqx",): "an Equinox file",
    (".pkl", ".pickle", ".npz"): "a file of weights",
}
_FILE_OPTIONS = ("labels", "first_label", "classes", "preprocessing", "channels")
_DATASET_OPTIONS = ("data_dir", "image_list", "preprocessing", "channels", "split")
_CORRUPTED_OPTIONS = ("data_dir", "image_list", "preprocessing", "corruption", "severity")
DATA_OPTIONS = tuple(dict.fromkeys(_FILE_OPTIONS + _DATASET_OPTIONS + _CORRUPTED_OPTIONS))


def runs_code(model: str) -> bool:
    return ":" in model


def reads_data_its_own_way(source: Source) -> bool:
    """Whether the model supplies settings such as the preprocessing."""
    return bool(find_entry(source)) or hub.is_name(source.get("model"))


def find_entry(source: Source, norm: str | None = None) -> zoo.Entry | None:
    """The zoo entry that --model names, if it names one. `norm` picks among entries of one name."""
    namesakes = [entry for entry in zoo.entries() if entry.name == source.get("model")]
    if not namesakes or "checkpoint" in source:
        return None
    # Other data for the same models starts with their set's name, as imagenet_v2 and cifar10_1 do.
    kin = {entry.dataset for entry in zoo.entries() if source.get("dataset", "").startswith(entry.dataset)}
    dataset = max(kin, key=len, default=None)
    for_norm = (
        entry.threat_model
        for entry in namesakes
        if entry.threat_model.lower() == str(norm).lower() and dataset in (None, entry.dataset)
    )
    return zoo.find_entry(namesakes[0].name, dataset, source.get("threat_model") or next(for_norm, None))


def load_inputs(source: Source, whole_output: bool = False) -> tuple[Model, Any, Any]:
    """The model, the images and the labels."""
    check_model(source)  # before any data is downloaded
    if (entry := find_entry(source)) and not entry.network:
        load_model(source)  # refuses it, with the way to from_torch
    images, labels = load_data(source)
    return load_model(source, images.shape[1:], whole_output), images, labels


def check_model(source: Source) -> None:
    """Refuses model flags that can't work, and reads no file."""
    if not (name := source.get("model")):
        raise InputError("--model is missing. Give it as in --model=Carmon2019Unlabeled.")
    if hub.is_name(name):
        hub.Repository(name)
        if unused := pick(source, ("checkpoint", "checkpoint_key")):
            raise InputError(f"--model={name} has its own weights. Leave --{min(unused)} out.")
        return
    for suffixes, description in _OTHER_FORMATS.items():
        if name.lower().endswith(suffixes):
            raise InputError(
                f"--model={name} is {description}, which a3jax doesn't open itself. Write a function that "
                "loads it, and give that as --model=nets.py:load. docs/recipes.md shows how."
            )
    if name.endswith(".py"):
        raise InputError(
            f"--model={name} needs the function that returns the model, as in --model={name}:load."
        )
    if name.lower().endswith(_CHECKPOINT_SUFFIXES):
        raise InputError(
            f"--model={name} is a file. Give it as --checkpoint, and as --model its architecture, such as "
            "wrn-28-10, or a package.module:function that loads it."
        )
    if "checkpoint_key" in source and (runs_code(name) or "checkpoint" not in source):
        raise InputError("--checkpoint_key picks weights from an architecture's --checkpoint. Leave it out.")
    if name == DEMO and "checkpoint" in source:
        raise InputError("--model=demo has its own weights. Leave --checkpoint out.")
    if name == DEMO or runs_code(name) or find_entry(source):
        return

    from a3jax import models  # only here, since importing Flax takes a second

    try:
        models.find_architecture(name)
    except InputError as error:
        in_zoo = {entry.name.lower(): entry.name for entry in zoo.entries()}
        nearest = [in_zoo[match] for match in difflib.get_close_matches(name.lower(), in_zoo, n=1)]
        if nearest == [name]:
            raise InputError(
                f"--model={name} has its own weights, which are looked for in --model_dir. For yours, name "
                f"an architecture. {error}"
            ) from error
        if nearest:
            raise InputError(
                f"Unknown model {name!r}. Did you mean {nearest[0]!r}? See: a3jax zoo"
            ) from error
        raise InputError(
            f"{error}\nA model may also be a name in `a3jax zoo`, timm/NAME, hf/OWNER/NAME or "
            "module:function."
        ) from error
    if "checkpoint" not in source:
        raise InputError(f"--model={name} is an architecture. Give its weights with --checkpoint=FILE.")


def load_model(
    source: Source, image_shape: tuple[int, ...] | None = None, whole_output: bool = False
) -> Model:
    """Only a PyTorch model needs one image's shape, and to know if a goal function reads its output."""
    check_model(source)
    name = source["model"]
    if name == DEMO:
        return demo.load_model()
    if hub.is_name(name):
        return hub.load_model(name, image_shape, channels_first=_has_channels_first(image_shape or ()))
    if runs_code(name):
        return _in_jax(_call_loader(name, source.get("checkpoint")), image_shape, whole_output)
    if entry := find_entry(source):
        return zoo.load_model(
            name, dataset=entry.dataset, threat_model=entry.threat_model, **pick(source, ("model_dir",))
        )

    from a3jax import models

    return models.load_checkpoint(name, source["checkpoint"], key=source.get("checkpoint_key"))


def load_data(source: Source) -> data.Labelled:
    """A zoo entry or a model from the hub supplies the settings that the flags leave open."""
    entry, n = find_entry(source), source.get("n")
    usual: Source = {"preprocessing": entry.preprocessing, "channels": 3} if entry else {}
    named: Source = {}
    if hub.is_name(source.get("model")):
        published = hub.look_up(source["model"])
        usual, named = {"preprocessing": published.pixels, "channels": 3}, {"classes": published.classes}
    if "data" in source:
        if "dataset" in source and not entry:
            raise InputError("Give --data or --dataset, not both. A data set's folder goes in --data_dir.")
        path = demo.DIGITS if source["data"] == DEMO else source["data"]
        if Path(path).is_dir():
            usual |= named
        else:
            usual = named if "labels" in source else {}
        return data.load_files(path, n, **usual | _only(source, _FILE_OPTIONS, "--data"))

    dataset = source.get("dataset") or (entry and entry.dataset)
    if not dataset:
        raise InputError("--data is missing. Give it as in --data=FILE.npz, or name one: --dataset=cifar10.")
    if "corruption" in source or "severity" in source:
        options = _only(source, _CORRUPTED_OPTIONS, "corrupted images")
        if not {"corruption", "severity"} <= set(options):
            raise InputError("Corrupted images need both flags, as in --corruption=fog --severity=3.")
        if named and dataset != "imagenet":  # ImageNet-C is resized and cropped already
            options = pick(usual, ("preprocessing",)) | options
        return data.load_corrupted(dataset, n=n, **options)
    return data.load_dataset(dataset, n, **usual | _only(source, _DATASET_OPTIONS, "--dataset"))


def pick(source: Source, names: tuple[str, ...]) -> Source:
    return {name: source[name] for name in names if name in source}


def _only(source: Source, names: tuple[str, ...], subject: str) -> Source:
    """Any other data flag is refused, since passing over it would evaluate other images than were meant."""
    if unused := [name for name in pick(source, DATA_OPTIONS) if name not in (*names, "data_dir")]:
        raise InputError(f"--{unused[0]} does not apply to {subject}. Leave it out.")
    return pick(source, names)


def load_goal(name: str | None) -> GoalChoice:
    """The function that --goal names, or else its text."""
    if not name or not runs_code(name):
        return name or None
    try:
        return _find_function(name, "goal")
    except InputError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise InputError(
            f"--goal={name} failed with {first_line(error)}\nIt must name a function goal(output, label), as "
            "in goals.py:drifted or package.module:function."
        ) from error


def _find_function(name: str, flag: str) -> Any:
    """`package.module:function` or `FILE.py:function`."""
    place, _, function_name = name.rpartition(":")
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
    module = _import_file(place, flag) if place.endswith(".py") else importlib.import_module(place)
    return operator.attrgetter(function_name)(module)


def _call_loader(name: str, checkpoint: str | None) -> Any:
    """It is called with the checkpoint's path if there is one."""
    try:
        loader = _find_function(name, "model")
        return loader(checkpoint) if checkpoint else loader()
    except InputError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise InputError(
            f"--model={name} failed with {first_line(error)}\nIt must name a function, as in "
            "nets.py:load or package.module:function, that returns the model. It is passed --checkpoint if "
            "that is given."
        ) from error


def _import_file(file: str, flag: str) -> ModuleType:
    """Imports it once, under a name of its own, since a sweep may have a nets.py in several folders."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"--{flag} names the file {path}, which does not exist.")
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}".replace(".", "_")
    if name not in sys.modules:
        sys.path.insert(0, str(path.parent))  # as `python FILE` does
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _in_jax(model: Any, shape: tuple[int, ...] | None, whole_output: bool) -> Model:
    if shape is None:
        if is_torch_module(model):
            raise InputError("A PyTorch model is converted for one image size. Give --data or --dataset.")
        return model
    if len(shape) == 2:  # greyscale, to which `evaluate` adds the channel axis
        shape = (*shape, 1)
    if not is_pytorch(model, shape):
        return model
    module = WholeOutput(model) if whole_output else model
    return a3jax.from_torch(module, shape, channels_first=_has_channels_first(shape))


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4
