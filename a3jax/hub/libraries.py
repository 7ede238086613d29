"""Builds a network and its preprocessing with timm or transformers, from a repository's settings."""

import collections
import dataclasses
import json
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from a3jax.core.errors import InputError
from a3jax.data import imagenet
from a3jax.data.text import composed
from a3jax.hub.modules import Normalised, is_from_timm, is_from_transformers
from a3jax.hub.pixels import Pixels
from a3jax.hub.repository import Repository, explaining_failure, without_code

Settings = dict[str, Any]
Tensors = dict[str, torch.Tensor]

_CONFIG, _PROCESSOR = "config.json", "preprocessor_config.json"
# Those of timm's settings that describe the network and its images. The others say where weights lie.
_TIMM_SETTINGS = {
    *("input_size", "fixed_input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std"),
    *("num_classes", "label_offset", "pool_size", "first_conv", "classifier"),
}
_CLASSIFIER = re.compile(r"\w+ForImageClassification\w*")
_ENCODER = re.compile(r"\w+Model(WithProjection)?")


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A model before its weights are fetched. `ids` name the classes as a data set's folders may."""

    repository: Repository
    build: Callable[[Tensors], torch.nn.Module]
    pixels: Pixels
    is_encoder: bool
    class_names: tuple[str, ...] | None = None
    ids: Sequence[str] = ()

    def load(self) -> Normalised:
        tensors = {name: torch.tensor(array) for name, array in self.repository.tensors().items()}
        network = self.build({name: x.float() if x.is_floating_point() else x for name, x in tensors.items()})
        return Normalised(network, self.pixels.mean, self.pixels.std, self.pixels.order.tolist()).eval()

    @property
    def classes(self) -> Mapping[str, int] | None:
        """Maps each class's numeral, id, name and other unambiguous spellings to its number."""
        if not self.class_names:
            return None
        spellings, exact = collections.defaultdict(set), collections.defaultdict(set)
        for number, name in enumerate(map(composed, self.class_names)):
            exact[name].add(number)
            for synonym in map(str.strip, name.split(",")):
                for spelling in (synonym, synonym.lower(), synonym.title()):
                    spellings[spelling].add(number)
                    spellings[spelling.replace(" ", "_")].add(number)
        numerals = {str(number): number for number in range(len(self.class_names))}
        named = {name: min(numbers) for name, numbers in (spellings | exact).items() if len(numbers) == 1}
        named.pop("", None)
        return numerals | named | {name: number for number, name in enumerate(self.ids)}


def look_up(repository: Repository) -> Blueprint:
    config = repository.settings(_CONFIG)
    if config is None:
        raise InputError(
            f"The hub has no {repository.id} with a {_CONFIG}, or can't be reached. Check the name. timm's "
            "end in a tag, as in timm/resnet18.a1_in1k."
        )
    return (_from_timm if "architecture" in config else _from_transformers)(repository, config)


def _from_timm(repository: Repository, config: Settings) -> Blueprint:
    import timm

    declared = config.get("pretrained_cfg", config) | config
    architecture, arguments = config["architecture"], config.get("model_args") or {}
    if not (re.fullmatch(r"\w+", architecture) and timm.is_model(architecture)):
        raise InputError(f"timm {timm.__version__} has no architecture {architecture!r}. Upgrade it.")
    if sources := [name for name in arguments if name.startswith(("pretrained", "checkpoint", "cache"))]:
        raise InputError(f"Its settings name other files to load, in {sources}.")
    settings = {name: declared[name] for name in declared.keys() & _TIMM_SETTINGS}
    if settings.get("input_size", [3])[0] != 3:
        raise InputError("It doesn't take RGB images. Build it with timm, and pass the module.")

    def build(tensors: Tensors) -> torch.nn.Module:
        weights = settings | {"state_dict": tensors}
        network = timm.create_model(architecture, pretrained=True, pretrained_cfg=weights, **arguments)
        network.pretrained_cfg.pop("state_dict", None)
        return network

    pixels = Pixels(timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings)))
    if ids := declared.get("label_names") or declared.get("labels"):
        descriptions = declared.get("label_descriptions") or {}
        ids, names = list(map(str, ids)), tuple(str(descriptions.get(name, name)) for name in ids)
    elif subset := timm.data.infer_imagenet_subset(settings):
        info = timm.data.ImageNetInfo(subset)
        ids, names = info.label_names(), tuple(info.label_descriptions(detailed=False))
    else:
        ids, names = [], ()
    return Blueprint(repository, build, pixels, settings.get("num_classes") == 0, names or None, ids)


def _from_transformers(repository: Repository, config: Settings) -> Blueprint:
    import transformers

    architecture = str((config.get("architectures") or [None])[0])
    is_classifier = bool(_CLASSIFIER.fullmatch(architecture))
    if not (is_classifier or _ENCODER.fullmatch(architecture)):
        raise InputError(f"It is a {architecture}, which is neither an image classifier nor an encoder.")
    kind: Any = getattr(transformers, architecture, None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise InputError(
            f"transformers {transformers.__version__} has no {architecture}, and a3jax runs no code from the "
            "hub. If you trust that code, build the model yourself and pass the module."
        )
    if "quantization_config" in config:
        raise InputError("Its weights are quantised. Build it with transformers, and pass the module.")
    pixels = _processor(config, repository.settings)

    def build(tensors: Tensors) -> torch.nn.Module:
        network, loading = kind.from_pretrained(
            None,
            config=kind.config_class.from_dict(config),
            state_dict=tensors,
            attn_implementation="eager",
            output_loading_info=True,
        )
        missing = sorted(loading["missing_keys"])
        if missing and all(name.startswith("pooler.") for name in missing):
            network.pooler = None  # as DINO's has none
        elif missing:
            raise InputError(f"Its weights lack {len(missing)} tensors, such as {missing[0]}.")
        return network

    labels = config.get("id2label") or {}
    names = tuple(str(labels[key]) for key in sorted(labels, key=int))
    if not (is_classifier and names) or names[0] == "LABEL_0":
        return Blueprint(repository, build, pixels, not is_classifier)
    # Some ImageNet models have a class for the background ahead of the usual 1,000.
    first = len(names) - len(imagenet.classes())
    is_imagenet = first in (0, 1) and names[first].startswith("tench")
    ids = [*names[:first], *imagenet.classes()] if is_imagenet else []
    return Blueprint(repository, build, pixels, False, names, ids)


def _processor(config: Settings, read: Callable[[str], Settings | None]) -> Pixels:
    import transformers

    settings = read(_PROCESSOR) or (read("processor_config.json") or {}).get("image_processor")
    if not settings:
        raise InputError(f"It has no {_PROCESSOR}, so how it takes images is unknown.")
    with tempfile.TemporaryDirectory() as folder:
        for file, contents in ((_CONFIG, config), (_PROCESSOR, settings)):
            Path(folder, file).write_text(json.dumps(contents), encoding="utf-8")
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    return Pixels(lambda image: processor(images=image, return_tensors="pt")["pixel_values"][0])


def declared_pixels(module: Any, *, offline: bool = False) -> Pixels:
    """The preprocessing declared in the folder or repository that a transformers module came from."""
    from transformers.utils import cached_file

    def read(file: str) -> Settings | None:
        try:
            path = cached_file(module.name_or_path, file, local_files_only=offline)
        except OSError:
            return None
        return path and without_code(json.loads(Path(path).read_bytes()))

    if not module.name_or_path:
        raise InputError("It was built from a configuration, which has no normalisation. Give mean and std.")
    return _processor({"model_type": module.config.model_type}, read)


def normalised(module: Any, mean: Any, std: Any) -> Normalised:
    if not isinstance(module, torch.nn.Module) or (mean is None) != (std is None):
        raise InputError("normalised takes a PyTorch module, and both mean and std or neither.")
    if mean is not None:
        return Normalised(module, mean, std)
    if is_from_timm(module):
        return Normalised(module, module.pretrained_cfg["mean"], module.pretrained_cfg["std"])
    if not is_from_transformers(module):
        raise InputError(f"A {type(module).__name__} declares no normalisation. Give mean and std.")
    with explaining_failure(f"the normalisation of this {type(module).__name__}"):
        pixels = declared_pixels(module)
    return Normalised(module, pixels.mean, pixels.std, pixels.order.tolist())
