"""Describes a saved run's attacks for tables and papers, and says so if their settings were changed."""

import math
import re
from typing import Any, NamedTuple

from a3jax.attacks.minimal import Minimal
from a3jax.attacks.registry import resolve
from a3jax.core.settings import BY_USER, as_data
from a3jax.core.threat import BUILT_IN_NORMS
from a3jax.evaluation.identity.description import AttackDescription
from a3jax.evaluation.reports.printing import format_eps
from a3jax.evaluation.reports.report import OUTSIDE, Report
from a3jax.publish import citations
from a3jax.publish.citations import Citation
from a3jax.publish.styles import counted

Settings = dict[str, Any]

_AUTOATTACK, _A3 = citations.AUTOATTACK, citations.A3
# The label in a table, the phrase in a sentence, and the paper.
_KNOWN: dict[str, tuple[str, str, Citation | None]] = {
    "a3-plus": ("a3-plus", "a3-plus, an extension of Adaptive Auto Attack", _A3),
    "a3": ("A3", "Adaptive Auto Attack", _A3),
    "a3-paper": ("A3, paper's schedule", "the paper's schedule of Adaptive Auto Attack", _A3),
    "autoattack": ("AutoAttack", "the standard version of AutoAttack", _AUTOATTACK),
    "autoattack-plus": ("AutoAttack, plus", "the plus version of AutoAttack", _AUTOATTACK),
    "autoattack-rand": ("AutoAttack, rand", "the rand version of AutoAttack", _AUTOATTACK),
    "apgd": ("APGD", "APGD", _AUTOATTACK),
    "apgd-ce": ("APGD-CE", "APGD on the cross-entropy loss", _AUTOATTACK),
    "apgd-dlr": ("APGD-DLR", "APGD-DLR", _AUTOATTACK),
    "apgd-t": ("APGD-T", "targeted APGD", _AUTOATTACK),
    "fab": ("FAB", "FAB", citations.FAB),
    "fab-t": ("FAB-T", "targeted FAB", citations.FAB),
    "square": ("Square", "Square Attack", citations.SQUARE),
    "sparse-search": ("Sparse search", "a random search after Sparse-RS", citations.SPARSE_RS),
    "fgsm": ("FGSM", "FGSM", citations.FGSM),
    "i-fgsm": ("I-FGSM", "I-FGSM on the margin loss", citations.IFGSM),
    "pgd": ("PGD", "PGD on the margin loss", citations.PGD),
    "odi": ("ODI-PGD", "PGD with output diversified initialisation", citations.ODI),
    "mt-pgd": ("MT-PGD", "multi-targeted PGD", citations.MULTI_TARGETED),
    "adi": ("ADI-PGD", "PGD with adaptive direction initialisation", _A3),
    "r-adi": ("R-ADI-PGD", "PGD with reversed adaptive direction initialisation", _A3),
    Minimal.name: ("Minimal distances", "a gradient search for minimal distances", None),
}
_PGD_K = re.compile(r"pgd-[1-9][0-9]{0,5}")
# At their defaults, these are full evaluations. The others are baselines or parts of one.
_THOROUGH = ("autoattack", "autoattack-plus", "a3-plus", "a3")
_ADDITIONS = {"adi": "adaptive direction initialisation", "osd": "online statistics-based discarding"}
# The loss is stated for these two attacks only.
_ANY_LOSS = ("apgd", "fgsm")
_LOSSES = {"dlr": "DLR", "targeted-dlr": "targeted DLR"}


class Described(NamedTuple):
    """An attack's `label` for tables and `phrase` for sentences. `thorough` marks a full evaluation."""

    label: str
    phrase: str
    papers: tuple[Citation, ...]
    details: list[str]
    thorough: bool = False


def own_attacks(report: Report) -> list[Described]:
    """Describes the attacks that a3jax ran, in order. Merged outside attacks are left out."""
    return [_describe(attack, report) for attack in report.description.attacks]


def outside_attacks(report: Report) -> dict[str, int]:
    """How many images each merged outside attack broke."""
    return {share.name.removeprefix(OUTSIDE): share.broken for share in report.outside_shares}


def attack_label(report: Report) -> str:
    labels = [attack.label for attack in own_attacks(report)]
    return " + ".join(labels + [f"{name} (outside)" for name in outside_attacks(report)])


def attack_key(report: Report) -> tuple[str, str, bool]:
    """What two runs must share to count as one attack: the label, the settings, and being a curve or not."""
    return attack_label(report), report.description.attack_key, len(report.radii) > 1


def is_thorough(report: Report) -> bool:
    return any(attack.thorough for attack in own_attacks(report))


def _describe(attack: AttackDescription, report: Report) -> Described:
    name, settings = attack.name, attack.settings
    base, *additions = name.split("+")
    known = _KNOWN.get(base)
    if _PGD_K.fullmatch(base):
        known = (base.upper(), "PGD on the cross-entropy loss from a random start", citations.PGD)
    if not known or not set(additions) <= set(_ADDITIONS):
        return Described(name, f'the custom attack "{name}"', (), [])
    label, phrase, paper = known
    l1_paper = citations.L1_APGD if report.norm == "L1" and paper == _AUTOATTACK else None
    papers = tuple(dict.fromkeys(filter(None, (paper, l1_paper, _A3 if additions else None))))
    stock = as_data(Minimal() if base == Minimal.name else resolve(base)[0])
    label = "+".join([label, *map(str.upper, additions)]) + attack.earlier_version
    if _unstated(name, settings) != _unstated(name, stock):
        return Described(f"{label}, modified", f"a modified {label}", papers, _details("", settings, report))
    if additions:
        phrase += " with " + " and ".join(_ADDITIONS[addition] for addition in additions)
    if attack.earlier_version:
        phrase = f"the earlier{attack.earlier_version} of {phrase}"
    details = _details(base, settings, report)
    if details and details != _details(base, stock, report):
        label += f" ({', '.join(details)})"
    # The published attacks were made for the standard norms.
    is_suited = name == "a3-plus" or report.norm in BUILT_IN_NORMS
    return Described(label, phrase, papers, details, name in _THOROUGH and settings == stock and is_suited)


def _unstated(name: str, settings: Settings) -> tuple[Settings, Settings]:
    """The attack's and the kernel's settings that `_details` omits. Changing one makes it "modified"."""
    base, *additions = name.split("+")
    stated = [] if base == "fgsm" else ["steps", "queries"]
    kernel = _kernel(settings)
    if _PGD_K.fullmatch(base):  # its name gives the number of steps, and a detail their size
        stated, kernel = ["step_size", "relative_step"], kernel | {"has a step": _step(kernel) is not None}
    if base in _ANY_LOSS:
        stated.append("loss")
    # ADI and OSD change all but the kernel.
    own = () if additions else settings.keys() - {"base", "budget", "restarts", "targets"}
    return {key: settings[key] for key in own}, {key: kernel[key] for key in kernel.keys() - stated}


def _details(base: str, settings: Settings, report: Report) -> list[str]:
    """Phrases for the main settings, such as "100 steps". `base` is the attack's name, or "" if modified."""
    if BY_USER in settings:  # the fields of a user's own class may mean anything
        return []
    if settings.get("budget") is not None:
        return [f"a budget of {counted(settings['budget'], 'gradient')} per image"]
    kernel, details = _kernel(settings), []
    if base in _ANY_LOSS:
        loss = kernel["loss"] if isinstance(kernel["loss"], str) else "custom"
        details.append(f"{_LOSSES.get(loss, loss)} loss")
    if isinstance(kernel.get("steps"), int):
        size = f" of {_step(kernel)}" if _PGD_K.fullmatch(base) else ""
        details.append(counted(kernel["steps"], "step") + size)
    if isinstance(kernel.get("queries"), int):
        details.append(counted(kernel["queries"], "query", "queries"))
    restarts, targets = settings.get("restarts", 1), settings.get("targets", 0)
    if targets:
        # A model with few classes has fewer targets, and so fewer restarts.
        aimed_at = min(targets, report.classes - 1, restarts)
        runs = sum(math.ceil((restarts - first) / targets) for first in range(aimed_at))
        details.append(f"{counted(runs, 'run')} over {counted(aimed_at, 'target')}")
    elif restarts > 1:
        details.append(counted(restarts, "restart"))
    return details


def _kernel(settings: Settings) -> Settings:
    return kernel if isinstance(kernel := settings.get("base"), dict) else {}


def _step(kernel: Settings) -> str | None:
    if kernel.get("step_size") is not None:
        return format_eps(float(kernel["step_size"]))
    return None if kernel.get("relative_step") is None else f"{kernel['relative_step']:.4g} eps"
