"""Checks the zoo's Flax networks against RobustBench's own classes, on made-up weights."""

import gc
import gzip
import json
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyautoattack
import timm
import torch
from absl import flags
from flax import nnx

import a3jax
from a3jax import models, zoo
from a3jax.output.tables import grouped
from a3jax.zoo.loading import checkpoint_paths
from experiments import launch, zoo_weights

sys.modules["autoattack"] = pyautoattack  # RobustBench imports its dependency under another name.
with warnings.catch_warnings(action="ignore"):
    from robustbench.model_zoo import model_dicts
    from robustbench.model_zoo.enums import BenchmarkDataset, ThreatModel

FLAGS = flags.FLAGS
LOGITS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-2
_LARGE = 30_000_000  # Networks with more parameters run on one image, and the others on two.
# One network of each kind, which the tests run with fewer blocks.
_RECORDED = (
    *("wrn-28-4+per-image", "wrn-34-20-cosine+cifar10", "wrn-28-10-pssilu+none", "wrn-34-r+none"),
    *("wrn-a4+cifar10", "dm-wrn-82-8+cifar10", "ra-wrn-70-16+cifar10", "dm-preact-resnet18+cifar100"),
    *("preact-resnet18+cifar10", "preact-resnet18-raw-nobn+none"),
    *("card-binary+cifar100", "card-lrr+cifar100"),
    *("cifar-resnet18+file", "cifar-preact-resnet50+imagenet", "resnext29+half", "resnet50+imagenet"),
    *("ra-resnet101+imagenet", "alexnet+imagenet", "convnext-t-convstem+none", "convnext-b+imagenet"),
    *("vit-s+imagenet", "vit-s-convstem+imagenet", "xcit-s12-cifar+cifar10", "mimir-swin-b+none"),
)
_STAGE = re.compile(
    r"(model\.|branch\d\.)?"
    r"(block\d\.layer|blocks\.\d\.layer|layer\.\d\.block|layer_?\d|stage_\d|stages\.stage\d|(\w+\.\d\.)?blocks)"
)


class _NoInitialisation(torch.overrides.TorchFunctionMode):
    """Drawing weights that are replaced at once would be most of the run's time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if re.search("(normal|uniform|erfinv|mul|add|clamp)_$", function.__name__):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_floating_point():  # Swin works out its indices in place.
                return tensor
        return function(*args, **kwargs or {})


def _build(entry: zoo.Entry) -> Any:
    """The module that RobustBench's `load_model` would fill."""
    in_timm = f"{entry.name}_{entry.dataset}_{entry.threat_model}".lower().replace("-", "_")
    with _NoInitialisation():
        if timm.is_model(in_timm):
            return timm.create_model(in_timm, num_classes=entry.classes, pretrained=False).eval()
        if entry.name == "Standard_R50":  # Its constructor downloads. This one is the same without that.
            entry = zoo.find_entry("Salman2020Do_R50")
        by_name = model_dicts[BenchmarkDataset(entry.dataset)][ThreatModel(entry.threat_model)]
        return by_name[entry.name]["model"]().eval()


def _constants(module: Any) -> list[list[float]]:
    """The per-channel means and deviations, which are buffers in some classes and attributes in others."""
    held = (value for layer in module.modules() for value in (vars(layer) | layer._buffers).values())
    return [value.flatten().tolist() for value in held if torch.is_tensor(value) and value.numel() == 3]


def _description(module: Any) -> str:
    """A text that is equal for two modules only if they have the same classes, settings and constants."""
    parts: list[Any] = [_constants(module)]
    for name, layer in module.named_modules():
        settings = [item for item in vars(layer).items() if isinstance(item[1], int | float | tuple)]
        parts.append((name, type(layer), settings))
    return repr(parts)


def _members(module: Any) -> list[Any]:
    return list(getattr(module, "models", [module]))


def _randomise(module: Any, entry: zoo.Entry) -> Iterator[dict[str, Any]]:
    """Gives each member made-up weights, and yields what its file would hold."""
    for index, member in enumerate(_members(module)):
        # The files of networks behind a normalising wrapper hold only the network.
        state = getattr(member, "model", member).state_dict()
        for name, tensor in list(state.items()):
            if name.rpartition(".")[2] in ("mu", "sigma", "mean", "std"):
                if str(entry.network).endswith("+file"):
                    tensor += torch.tensor([-0.1, 0.05, -0.2]).view_as(tensor)
                else:
                    del state[name]  # Our own constants have to be right.
            elif tensor.is_floating_point() and not name.endswith("attn_mask"):
                tensor.copy_(torch.from_numpy(zoo_weights.weights(f"{index}/{name}", tuple(tensor.shape))))
        yield state


def _save(state: dict[str, Any], entry: zoo.Entry, path: Path, legacy: bool) -> None:
    """Saves weights as a training run would: from DataParallel, under a key, and beside other weights."""
    key = entry.keys[0].partition("/")[0] if entry.keys else "state_dict"
    saved = {"epoch": 3, "best": {"weight": torch.ones(1)}, key: {f"module.{n}": state[n] for n in state}}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(saved, path, _use_new_zipfile_serialization=not legacy)


def _epsilons(module: Any) -> list[float]:
    """The normalising layers' epsilons, which matter too little with made-up weights to show in logits."""
    return sorted(
        layer.eps
        for name, layer in module.named_modules()
        if "Norm" in type(layer).__name__ and hasattr(layer, "eps") and not name.startswith("sub_block1")
    )


def _compare(entry: zoo.Entry, folder: str) -> launch.Row:
    """The errors of the logits and of the input gradient, and whether the norms' epsilons agree."""
    module = _build(entry).requires_grad_(False)
    for state, path in zip(_randomise(module, entry), checkpoint_paths(entry, folder), strict=True):
        _save(state, entry, path, legacy="2019" in entry.name)
    # On one image alone, PyTorch's CPU gradient of XCiT disagrees with its own finite differences.
    count = 2 if entry.family == "XCiT" or sum(map(torch.numel, module.parameters())) < _LARGE else 1
    images = zoo_weights.images(count, models.find_architecture(entry.supported_network()).input_shape[0])
    direction = zoo_weights.weights("direction", (count, entry.classes))
    inputs = torch.from_numpy(images).requires_grad_()
    outputs = module(inputs.permute(0, 3, 1, 2).contiguous())
    (gradient,) = torch.autograd.grad(outputs, inputs, torch.from_numpy(direction))
    logits, epsilons = outputs.detach().numpy(), _epsilons(module)
    del module, state, outputs
    gc.collect()

    place = {"dataset": entry.dataset, "threat_model": entry.threat_model, "model_dir": folder}
    model: Any = a3jax.load_model(entry.name, **place)
    norms = [layer for _, layer in nnx.iter_graph(model) if isinstance(layer, nnx.BatchNorm | nnx.LayerNorm)]
    # Without jit, equal layers share one compilation. Compiling each whole network would take far longer.
    with jax.default_matmul_precision("highest"):
        our_logits, pull_back = jax.vjp(model, images)
        (our_gradient,) = pull_back(direction)
    logit_error = np.abs(our_logits - logits).max() / np.abs(logits).max()
    truth = gradient.double().numpy()  # whose squares would underflow in float32
    gradient_error = np.linalg.norm(np.asarray(our_gradient) - truth) / np.linalg.norm(truth)
    same_epsilons = sorted(layer.epsilon for layer in norms) == epsilons
    agrees = logit_error <= LOGITS_TOLERANCE and gradient_error <= GRADIENT_TOLERANCE and same_epsilons
    return {
        "Logit error": f"{logit_error:.0e}",
        "Gradient error": f"{gradient_error:.0e}",
        "Agrees": "yes" if agrees else "NO",
    }


def _check(entries: Sequence[zoo.Entry]) -> Iterator[launch.Row]:
    """Yields a row for each group of entries that have the same network on both sides."""
    groups = grouped(entries, lambda entry: (entry.network, len(entry.sources), _description(_build(entry))))
    differing = []
    for first, *others in groups.values():
        with tempfile.TemporaryDirectory() as folder:
            row = _compare(first, folder)
        gc.collect()
        if row["Agrees"] != "yes":
            differing.append(first.name)
        yield {"Network": first.network, "First entry": first.name, "Entries": 1 + len(others)} | row
    if differing:
        sys.exit(f"These differ from RobustBench's: {', '.join(differing)}.")


def _shorten(module: Any) -> list[int]:
    """Leaves one block in each stage and two in the first, and returns those depths."""
    named = {name: layer for name, layer in module.named_modules() if _STAGE.fullmatch(name)}
    stages = [
        layer for name, layer in named.items() if not any(other.startswith(f"{name}.") for other in named)
    ]
    count = len(stages) // len(_members(module))
    for index, stage in enumerate(stages):
        for name in list(stage._modules)[1 if index % count else 2 :]:
            delattr(stage, name)
    if hasattr(module, "sub_block1"):
        del module.sub_block1.layer[1:]
    return [len(stage) for stage in stages[:count]]


def _record(entries: Sequence[zoo.Entry], path: Path) -> None:
    cases = {}
    for network in _RECORDED:
        entry = next(entry for entry in entries if entry.network == network)
        module = _build(entry).requires_grad_(False)
        depths = _shorten(module)
        state, *_ = _randomise(module, entry)
        architecture = models.find_architecture(network)
        side = min(architecture.input_shape[0], 64) if architecture.any_size else 224
        images = torch.from_numpy(zoo_weights.images(1, side)).permute(0, 3, 1, 2).contiguous()
        cases[network] = {
            "entry": [entry.name, entry.dataset, entry.threat_model],
            "depths": depths,
            "side": side,
            "shapes": {name: list(tensor.shape) for name, tensor in state.items()},
            "constants": {name: state[name].flatten().tolist() for name in ("mu", "sigma") if name in state},
            "epsilons": _epsilons(module),
            "logits": module(images)[0, :10].tolist(),
        }
    constants = {str(entry): _constants(_build(entry)) for entry in entries}
    text = json.dumps({"format_version": 1, "cases": cases, "constants": constants})
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def rows() -> Iterator[launch.Row]:
    entries = [entry for entry in zoo.entries() if entry.network and re.search(FLAGS.only, entry.network)]
    if not entries:
        raise a3jax.InputError(f"No network's name matches --only={FLAGS.only}.")
    if FLAGS.record:
        _record(entries, Path(FLAGS.record))
    else:
        yield from _check(entries)


if __name__ == "__main__":
    flags.DEFINE_string("only", "", "A regular expression: check only the networks whose names it finds.")
    flags.DEFINE_string("record", None, "Write the tests' known answers instead: tests/fixtures/zoo.json.gz.")
    launch.tabulate(rows)
