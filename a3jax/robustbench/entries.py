"""A leaderboard entry, with the fields of RobustBench's `model_info` files."""

import json
from typing import Any

from a3jax.attacks import AutoAttack
from a3jax.core.errors import InputError, refusing
from a3jax.evaluation.checks.findings import MASKING_CODES
from a3jax.evaluation.identity.description import AttackDescription
from a3jax.evaluation.reports.printing import format_eps
from a3jax.evaluation.reports.report import OUTSIDE, Distances, Report
from a3jax.output import tables
from a3jax.output.folders import StrPath, as_folder

ModelInfo = dict[str, Any]

ENTRY = "model_info.json"
FORMAT_VERSION = 1
# The protocol's number of images and radii.
SIZES = {"cifar10": 10_000, "cifar100": 10_000, "imagenet": 5_000}
RADII = {
    **{(dataset, "Linf"): 8 / 255 for dataset in ("cifar10", "cifar100")},
    **{(dataset, "L2"): 0.5 for dataset in ("cifar10", "cifar100")},
    ("imagenet", "Linf"): 4 / 255,
}
# What only a model's authors know. They fill these in, and a later write keeps them.
_DESCRIPTION = (
    *("link", "name", "authors", "venue"),
    *("architecture", "additional_data", "number_forward_passes", "reported"),
)
# The findings that mark an entry as unreliable.
_UNRELIABLE = MASKING_CODES | {"black-box-beats-gradients", "non-finite-gradients"}
_UNRELIABLE |= {"loop", "randomised", "fixed-key"}  # models that RobustBench doesn't admit


def percent(share: float) -> str:
    return f"{100 * share:.2f}"


def autoattack_accuracy(report: Report) -> float | None:
    """The robust accuracy under standard AutoAttack, before any outside attack was merged in.

    It is None unless all of AutoAttack ran alone, on a deterministic model and under standard conditions.
    """
    # Without gradients, three of its four attacks are passed over.
    whole = not report.partial and all(finding.code != "no-gradients" for finding in report.findings)
    alone = report.description.attacks == (AttackDescription.of(AutoAttack()),)
    if not (whole and alone and report.is_standard) or report.stochastic:
        return None
    return report.robust_accuracy + sum(share.broken for share in report.outside_shares) / report.n


def attack_entry(report: Report, model_id: str, dataset: str | None) -> ModelInfo:
    """Makes a run's entry. `autoattack_acc` is standard AutoAttack's figure, and `external` any other."""
    if isinstance(report, Distances):
        raise InputError("An entry is for one radius, and minimal distances have none. Run `benchmark`.")
    merged = ", ".join(share.name.removeprefix(OUTSIDE) for share in report.outside_shares if share.broken)
    standard = autoattack_accuracy(report)
    figures = {} if standard is None else {"autoattack_acc": percent(standard)}
    if merged or standard is None:
        figures["external"] = percent(report.robust_accuracy)

    attacks = report.description.attack_label
    remarks = [f"Not a standard AutoAttack run: measured by {attacks}."] if standard is None else []
    if report.cut_short:
        remarks.append("The attack was cut short by its budget.")
    remarks += [f"Measured with {phrase}." for phrase in report.condition_phrases]
    if merged:
        remarks.append(f"{figures['external']}% includes verified images from: {merged}.")
    if (usual := RADII.get((dataset or "", report.norm), report.eps)) != report.eps:
        remarks.append(f"The protocol's radius is {format_eps(usual)}.")
    if codes := [finding.code for finding in report.findings]:
        remarks.append(f"Findings: {', '.join(codes)}.")
    measured = {
        "eps": format_eps(report.eps),
        "clean_acc": percent(report.clean_accuracy),
        **figures,
        "unreliable": not _UNRELIABLE.isdisjoint(codes),
        "model_fingerprint": report.model_fingerprint,
        "data_fingerprint": report.data_fingerprint,
    }
    return new_entry(model_id, dataset, report.norm, report.n, remarks, **measured)


def new_entry(
    model_id: str, dataset: str | None, threat_model: str, n: int, remarks: list[str], **measured: Any
) -> ModelInfo:
    if (size := SIZES.get(dataset or "", n)) != n:
        remarks = [f"On {n:,} images, where the protocol has {size:,}.", *remarks]
    return {
        "format_version": FORMAT_VERSION,
        "model_id": model_id,
        "threat_model": threat_model,
        "n_examples": n,
        **dict.fromkeys(_DESCRIPTION),
        "dataset": dataset,
        **measured,
        "footnote": " ".join(remarks),
    }


def read_entry(out_dir: StrPath) -> ModelInfo | None:
    """Reads `model_info.json` in a benchmark's folder as a dict, or returns None if there is none."""
    path = as_folder(out_dir) / ENTRY
    if not path.exists():
        return None
    remedy = "Mend or delete it, and run the benchmark again."
    with refusing((OSError, ValueError, RecursionError), f"{path} can't be read as JSON in UTF-8", remedy):
        entry = json.loads(path.read_bytes().decode("utf-8-sig"))
    required = "model_id", "threat_model"
    if not isinstance(entry, dict) or not all(isinstance(entry.get(name), str) for name in required):
        raise InputError(f"{path} lacks the model_id and threat_model of a benchmark's entry. {remedy}")
    if entry.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{path} has format {entry.get('format_version')!r}, and this a3jax reads format "
            f"{FORMAT_VERSION}. Upgrade a3jax."
        )
    if not isinstance(entry.setdefault("dataset", None), str | None):
        raise InputError(f"The dataset in {path} is not a name. {remedy}")
    return entry


def write_entry(out_dir: StrPath, entry: ModelInfo) -> ModelInfo:
    """Writes an entry, keeping what the authors added to the old one, and returns what was written."""
    old = read_entry(out_dir) or {}
    measured = {*entry, "autoattack_acc", "external"} - set(_DESCRIPTION)
    entry = entry | {name: value for name, value in old.items() if name not in measured and value is not None}
    tables.write_text(as_folder(out_dir) / ENTRY, json.dumps(entry, indent=2, ensure_ascii=False) + "\n")
    return entry
