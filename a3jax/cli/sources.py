"""Loads the model and the data that flags name."""

import contextlib
import hashlib
import importlib
import importlib.util
import operator
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import a3jax
from a3jax import data, demo, hub, zoo
from a3jax.adapters import is_pytorch
from a3jax.core.classifier import Model, is_torch_module
from a3jax.core.errors import InputError, first_line
from a3jax.core.goal import GoalChoice
from a3jax.core.outputs import WholeOutput
from a3jax.data.loading import refuse_unused
from a3jax.zoo import catalogue

# The model and data flags that were given, by name.
Source = dict[str, Any]

DEMO = "demo"
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".tar", ".safetensors")
_LOAD_IT = (
    "which a3jax doesn't open itself. Write a function that loads it, and give that as "
    "--model=nets.py:load. docs/recipes.md shows how."
)
# What is wrong with a --model that has one of these endings.
_FILES = {
    (".onnx",): f"is an ONNX model, {_LOAD_IT}",
    (".msgpack", ".flax"): f"is a Flax msgpack file, {_LOAD_IT}",
    (".keras", ".h5", ".hdf5"): f"is a Keras model, {_LOAD_IT}",
    (".eqx",): f"is an Equinox file, {_LOAD_IT}",
    (".pkl", ".pickle", ".npz"): f"is a file of weights, {_LOAD_IT}",
    (".py",): "needs the function that returns the model, as in --model={name}:load.",
    _CHECKPOINTS: "is a file. Give it as --checkpoint, and as --model its architecture, such as wrn-28-10, "
    "or a package.module:function that loads it.",
}
# What the function that each flag names must be.
_FUNCTIONS = {
    "goal": "goal(output, label), as in goals.py:drifted or package.module:function.",
    "model": "that returns the model, as in nets.py:load or package.module:function. It is passed "
    "--checkpoint if that is given.",
}
_FILE_OPTIONS = ("labels", "first_label", "classes", "preprocessing", "channels")
_DATASET_OPTIONS = ("data_dir", "image_list", "preprocessing", "channels", "split")
_CORRUPTED_OPTIONS = ("data_dir", "image_list", "preprocessing", "corruption", "severity")


def pick(source: Source, names: Iterable[str]) -> Source:
    return {name: source[name] for name in names if name in source}


def runs_code(model: str) -> bool:
    return ":" in model


def find_entry(source: Source, norm: str | None = None) -> zoo.Entry | None:
    """The zoo entry that --model names, if it names one. `norm` picks among entries of one name."""
    namesakes = [entry for entry in zoo.entries() if entry.name == source.get("model")]
    if not namesakes or "checkpoint" in source:
        return None
    # Other data for the same models starts with their set's name, as imagenet_v2 and cifar10_1 do.
    kin = {entry.dataset for entry in zoo.entries() if source.get("dataset", "").startswith(entry.dataset)}
    dataset = max(kin, key=len, default=None)
    fitting = (entry for entry in namesakes if dataset in (None, entry.dataset))
    for_norm = (entry.threat_model for entry in fitting if entry.threat_model.lower() == str(norm).lower())
    return zoo.find_entry(source["model"], dataset, source.get("threat_model") or next(for_norm, None))


def with_entry(source: Source, norm: str | None) -> Source:
    """Adds the flags that pin down the zoo entry, if there is one, so that a saved run finds it again."""
    if not (entry := find_entry(source, norm)):
        return source
    dataset = {} if "data" in source else {"dataset": entry.dataset}
    return dataset | {"model_dir": str(Path.cwd() / "models")} | source | {"threat_model": entry.threat_model}


def load_inputs(source: Source, whole_output: bool = False) -> tuple[Model, Any, Any]:
    """Loads the model, the images and the labels. Bad model flags are refused before any download."""
    check_model(source)
    if entry := find_entry(source):
        entry.supported_network()
    images, labels = load_data(source)
    return load_model(source, images.shape[1:], whole_output), images, labels


def check_model(source: Source) -> None:
    """Refuses model flags that can't work, without reading any file."""
    if not (name := source.get("model")):
        raise InputError("--model is missing. Give it as in --model=Carmon2019Unlabeled.")
    if hub.is_name(name):
        hub.Repository(name)
    if hub.is_name(name) or name == DEMO:
        if unused := pick(source, ("checkpoint", "checkpoint_key")):
            raise InputError(f"--model={name} has its own weights. Leave --{min(unused)} out.")
        return
    for endings, problem in _FILES.items():
        if name.lower().endswith(endings):
            raise InputError(f"--model={name} {problem.format(name=name)}")
    if "checkpoint_key" in source and (runs_code(name) or "checkpoint" not in source):
        raise InputError("--checkpoint_key picks weights from an architecture's --checkpoint. Leave it out.")
    if runs_code(name) or find_entry(source):
        return

    from a3jax import models  # only here, since importing Flax takes a second

    try:
        models.find_architecture(name)
    except InputError as error:
        raise InputError(_unknown_model(name, str(error))) from error
    if "checkpoint" not in source:
        raise InputError(f"--model={name} is an architecture. Give its weights with --checkpoint=FILE.")


def _unknown_model(name: str, as_architecture: str) -> str:
    nearest = catalogue.nearest_name(name)
    if nearest == name:
        own_weights = f"--model={name} has its own weights, which are looked for in --model_dir."
        return f"{own_weights} For yours, name an architecture. {as_architecture}"
    if nearest:
        return f"Unknown model {name!r}. Did you mean {nearest!r}? See: a3jax zoo"
    others = "a name in `a3jax zoo`, timm/NAME, hf/OWNER/NAME or module:function"
    return f"{as_architecture}\nA model may also be {others}."


def load_model(
    source: Source, image_shape: tuple[int, ...] | None = None, whole_output: bool = False
) -> Model:
    """Loads the model that the flags name.

    Only a PyTorch model needs `image_shape`, and `whole_output`, which says that a goal function reads all of
    the model's output and not just logits.
    """
    check_model(source)
    name = source["model"]
    if name == DEMO:
        return demo.load_model()
    if hub.is_name(name):
        return hub.load_model(name, image_shape, channels_first=_has_channels_first(image_shape or ()))
    if runs_code(name):
        with _users_function("model", name) as load:
            model = load(source["checkpoint"]) if source.get("checkpoint") else load()
        return _in_jax(model, image_shape, whole_output)
    if entry := find_entry(source):
        folder = pick(source, ("model_dir",))
        return zoo.load_model(name, dataset=entry.dataset, threat_model=entry.threat_model, **folder)

    from a3jax import models

    return models.load_checkpoint(name, source["checkpoint"], key=source.get("checkpoint_key"))


def load_data(source: Source) -> data.Labelled:
    """Loads the images and labels that the flags name. A zoo entry or a hub model supplies defaults."""
    entry, n = find_entry(source), source.get("n")
    usual: Source = {"preprocessing": entry.preprocessing, "channels": 3} if entry else {}
    hub_classes: Source = {}
    if hub.is_name(source.get("model")):
        published = hub.look_up(source["model"])
        usual = {"preprocessing": published.pixels, "channels": 3}
        hub_classes = {"classes": published.classes}
    if "data" in source:
        if "dataset" in source and not entry:
            raise InputError("Give --data or --dataset, not both. A data set's folder goes in --data_dir.")
        path = demo.DIGITS if source["data"] == DEMO else source["data"]
        if Path(path).is_dir():
            usual |= hub_classes
        else:
            usual = hub_classes if "labels" in source else {}
        return data.load_files(path, n, **usual | _only(source, _FILE_OPTIONS, "--data"))

    dataset = source.get("dataset") or (entry and entry.dataset)
    if not dataset:
        raise InputError("--data is missing. Give it as in --data=FILE.npz, or name one: --dataset=cifar10.")
    if "corruption" in source or "severity" in source:
        options = _only(source, _CORRUPTED_OPTIONS, "corrupted images")
        if not {"corruption", "severity"} <= set(options):
            raise InputError("Corrupted images need both flags, as in --corruption=fog --severity=3.")
        if (
            hub.is_name(source.get("model")) and dataset != "imagenet"
        ):  # ImageNet-C is resized and cropped already
            options = pick(usual, ("preprocessing",)) | options
        return data.load_corrupted(dataset, n=n, **options)
    return data.load_dataset(dataset, n, **usual | _only(source, _DATASET_OPTIONS, "--dataset"))


def _only(source: Source, names: tuple[str, ...], subject: str) -> Source:
    """Picks these flags, and refuses any other data flag, since it doesn't apply to `subject`."""
    given = pick(source, _FILE_OPTIONS + _DATASET_OPTIONS + _CORRUPTED_OPTIONS)
    refuse_unused(subject, **{name: given[name] for name in given if name not in (*names, "data_dir")})
    return pick(source, names)


def load_goal(name: str | None) -> GoalChoice:
    """Imports the function that --goal names. Other text, such as "top-5", is returned as it is."""
    if not name or not runs_code(name):
        return name or None
    with _users_function("goal", name) as goal:
        return goal


@contextlib.contextmanager
def _users_function(flag: str, name: str) -> Iterator[Any]:
    """Finds `package.module:function` or `FILE.py:function`, and explains any failure to find or call it."""
    place, _, function_name = name.rpartition(":")
    try:
        sys.path.insert(0, str(Path.cwd()))  # as `python -m` does
        module = _import_file(place, flag) if place.endswith(".py") else importlib.import_module(place)
        yield operator.attrgetter(function_name)(module)
    except InputError:
        raise
    except Exception as error:  # the user's code can raise anything
        failure = f"--{flag}={name} failed with {first_line(error)}"
        raise InputError(f"{failure}\nIt must name a function {_FUNCTIONS[flag]}") from error


def _import_file(file: str, flag: str) -> ModuleType:
    """Imports a file once. Its path enters its name, since a sweep may have several called nets.py."""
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
    """Converts a PyTorch model for images of this shape, and returns any other model as it is."""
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
