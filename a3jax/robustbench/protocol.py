"""`benchmark`: RobustBench's protocol for one model, data set and threat model."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from a3jax.adapters import is_pytorch
from a3jax.attacks.registry import AttackChoice
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.images import Images, read_labels
from a3jax.core.threat import make_threat
from a3jax.data import SEVERITIES, Labelled, load_corrupted, load_dataset
from a3jax.data.selection import how_many
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.checks import mismatch
from a3jax.evaluation.evaluate import evaluate
from a3jax.evaluation.identity.model_identity import ModelIdentity
from a3jax.evaluation.inputs.opening import open_model
from a3jax.evaluation.inputs.request import choose_attacks
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.report import Report
from a3jax.output import tables
from a3jax.output.folders import Folder, StrPath, as_folder, locked
from a3jax.pytorch import from_torch
from a3jax.robustbench import corruptions, entries
from a3jax.robustbench.entries import SIZES, ModelInfo, percent

CORRUPTED = "corruptions"
THREAT_MODELS = ("Linf", "L2", CORRUPTED)
TABLE = "corruptions.csv"
_RANDOMISED = "The model is randomised, which RobustBench doesn't admit."
_FIGURES = {
    "clean_acc": "Clean accuracy",
    "autoattack_acc": "AutoAttack",
    "external": "Best known",
    "corruptions_acc": "Under corruption",
    "corruptions_mce": "mCE",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Benchmark:
    """What `benchmark` measured. It prints as a summary, and its accuracies are fractions.

    Attributes:
        entry: The leaderboard entry, with the fields of RobustBench's `model_info` files.
        robust_accuracy: The best known accuracy under attack, or the mean over the corrupted sets.
        report: The attack's report, under Linf and L2.
        corruptions: Each corruption's accuracy at the five severities. It is None under Linf and L2.
    """

    entry: ModelInfo
    clean_accuracy: float
    robust_accuracy: float
    report: Report | None = None
    corruptions: dict[str, list[float]] | None = None

    def rows(self) -> list[dict[str, Any]]:
        """The corruptions' accuracies as a table."""
        return [
            {"corruption": name, **{f"severity {s}": a for s, a in zip(SEVERITIES, five, strict=True)}}
            | {"mean": float(np.mean(five))}
            for name, five in (self.corruptions or {}).items()
        ]

    def __repr__(self) -> str:
        entry = self.entry
        threat = entry["threat_model"] + (f" eps={entry['eps']}" if entry["eps"] else "")
        lines = [
            str(self.report) if self.report else tables.markdown(self.rows()),
            f"{entry['model_id']} on {entry['dataset'] or 'its own data'}, {threat}",
            *(f"  {label:<17}{entry[name]:>6}%" for name, label in _FIGURES.items() if name in entry),
        ]
        return "\n".join([*lines, f"  {entry['footnote']}"]).rstrip()


def benchmark(
    model: Model,
    *,
    dataset: str | None = None,
    threat_model: str | None = None,
    n_examples: int | None = None,
    eps: float | None = None,
    model_name: str | None = None,
    data: tuple[Any, Any] | None = None,
    data_dir: StrPath | None = None,
    corruptions_data_dir: StrPath | None = None,
    preprocessing: str | None = None,
    image_list: StrPath | None = None,
    attack: AttackChoice | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    out_dir: StrPath | None = None,
    progress: bool = True,
    source: Mapping[str, Any] | None = None,
) -> Benchmark:
    """Runs RobustBench's benchmark. A zoo model supplies its own name, data set, threat model and radius.

    Args:
        dataset: "cifar10", "cifar100" or "imagenet". Under Linf and L2, any other name works given `eps`.
        threat_model: "Linf" (the default), "L2" or "corruptions".
        n_examples: Only the first n images. The protocol takes 10,000 of CIFAR and 5,000 of ImageNet.
        eps: By default the protocol's: 8/255 or 0.5 on CIFAR, and 4/255 on ImageNet.
        model_name: The entry's `model_id`.
        data: The clean images and labels, in place of loading `dataset`.
        data_dir: As for `a3jax.data.load_dataset`, and so are `preprocessing` and `image_list`.
        corruptions_data_dir: The folder that holds CIFAR-10-C, CIFAR-100-C or ImageNet-C, if not `data_dir`.
        attack: By default the standard AutoAttack. No other fills the entry's `autoattack_acc`.
        out_dir: A folder for `model_info.json`, and for the run or `corruptions.csv`.
        seed: As for `evaluate`, and so are `batch_size`, `progress` and `source`.
    """
    listed = getattr(model, "entry", None)
    if data is None:
        dataset = dataset or getattr(listed, "dataset", None)
        if not dataset:
            raise InputError("Name the data set, as in dataset='cifar10', or pass data=(images, labels).")
    elif not (isinstance(data, tuple | list) and len(data) == 2):
        raise InputError(f"data must be the pair (images, labels), not a {type(data).__name__}.")
    threat_model = threat_model_named(threat_model or getattr(listed, "threat_model", "Linf"))
    eps = radius(dataset, threat_model, eps, attack, listed)
    hosts = Hosts()
    with hosts.in_step():  # the folder may be on one host alone
        saved = {} if out_dir is None else entries.read_entry(out_dir) or {}
        if (other := saved.get("threat_model", threat_model)) != threat_model:
            raise InputError(f"{out_dir} holds a benchmark under {other}. Choose another folder.")
        hosts.meet()
    model_id = str(model_name or saved.get("model_id") or getattr(listed, "name", "model"))

    if data is None:
        assert dataset
        preprocessing = preprocessing or getattr(listed, "preprocessing", None)
        data = load_dataset(
            dataset, n_examples, data_dir=data_dir, preprocessing=preprocessing, image_list=image_list
        )
        *sides, channels = data[0].shape[1:]  # the data sets that we load have channels last
        if is_pytorch(model, (channels, *sides)):
            model = from_torch(model, data[0].shape[1:])
    elif threat_model == CORRUPTED and is_pytorch(model, np.shape(data[0][:1])[1:]):
        raise InputError(
            "The corrupted sets have channels last. Leave out data, or pass a3jax.from_torch(module, "
            "(H, W, C)) and NHWC data."
        )
    elif n_examples is not None:
        count = how_many(n_examples, len(data[0]), "data")
        data = data[0][:count], data[1][:count]

    if threat_model == CORRUPTED:
        folder, n = corruptions_data_dir or data_dir, len(data[0])
        load = functools.partial(load_corrupted, str(dataset), n=n, data_dir=folder, image_list=image_list)
        return _under_corruptions(model, data, load, model_id, str(dataset), seed, out_dir, progress)

    images, labels = data
    attack = attack or "autoattack"
    report = evaluate(
        model, images, labels, threat_model, eps, attack, seed, batch_size, out_dir, progress, source=source
    )
    entry = entries.attack_entry(report, model_id, dataset or saved.get("dataset"))
    if out_dir is not None and hosts.leads:
        with locked(as_folder(out_dir)):
            entry = entries.write_entry(out_dir, entry)
    return Benchmark(entry, report.clean_accuracy, report.robust_accuracy, report=report)


def threat_model_named(name: object) -> str:
    for known in THREAT_MODELS:
        if str(name).lower() == known.lower():
            return known
    raise InputError(f"The threat model {name!r} is unknown. Choose from {', '.join(THREAT_MODELS)}.")


def radius(
    dataset: str | None, threat_model: str, eps: float | None, attack: AttackChoice | None, listed: Any
) -> float | None:
    """Returns the benchmark's eps, after the checks that need no file. `listed` is a zoo entry or None."""
    if threat_model == CORRUPTED:
        if eps is not None or attack is not None:
            raise InputError("The corruptions have no eps and no attack. Leave both out.")
        if dataset not in SIZES:
            raise InputError(f"Corrupted images exist for {', '.join(SIZES)}. Name one as the dataset.")
        return None
    if eps is None and getattr(listed, "threat_model", None) == threat_model:
        eps = listed.eps
    if eps is None:
        eps = entries.RADII.get((dataset or "", threat_model))
    if eps is None:
        raise InputError(
            f"RobustBench has no {threat_model} radius for {dataset or 'your own data'}. "
            "Give eps, such as 8/255."
        )
    threat = make_threat(threat_model, eps)
    choose_attacks(attack or "autoattack", None, [threat])
    return threat.eps


def _under_corruptions(
    model: Model,
    data: tuple[Any, Any],
    load: Callable[[str, int], Labelled],
    model_id: str,
    dataset: str,
    seed: int,
    out_dir: StrPath | None,
    progress: bool,
) -> Benchmark:
    images = Images(data[0])
    labels = read_labels(data[1], len(images))
    traced = open_model(model, images, labels, seed)
    mismatch.check_images(traced, images, labels)
    identity = {
        "model_fingerprint": ModelIdentity.of(traced, images).fingerprint,
        "data_fingerprint": images.fingerprint(labels),
    }
    hosts = Hosts()
    folder = as_folder(out_dir) if out_dir is not None and hosts.leads else None
    with hosts.in_step(), locked(folder) if folder else contextlib.nullcontext():
        if folder:
            _refuse_other_results(folder, identity)
        table = corruptions.corrupted_accuracies(model, load, labels, seed, progress)
        clean, mean = corruptions.accuracy(traced, images, labels), float(np.mean(list(table.values())))
        figures = {"eps": None, "clean_acc": percent(clean), "corruptions_acc": percent(mean)}
        if dataset == "imagenet":
            figures["corruptions_mce"] = percent(corruptions.mean_corruption_error(table))
        remarks = [_RANDOMISED] if traced.classifier.stochastic else []
        entry = entries.new_entry(model_id, dataset, CORRUPTED, len(images), remarks, **figures, **identity)
        result = Benchmark(entry, clean, mean, corruptions=table)
        if not folder:
            return result
        tables.write_csv(folder / TABLE, result.rows())
        return dataclasses.replace(result, entry=entries.write_entry(folder, entry))


def _refuse_other_results(folder: Folder, identity: Mapping[str, str]) -> None:
    if storage.holds_report(folder):
        raise InputError(f"{folder} holds an attack's run. Choose another folder.")
    saved = entries.read_entry(folder) or identity
    if differing := [key.removesuffix("_fingerprint") for key in identity if saved.get(key) != identity[key]]:
        raise InputError(
            f"{folder} holds another benchmark, which differs in the {' and the '.join(differing)}. "
            "Choose another folder, or delete that one."
        )
