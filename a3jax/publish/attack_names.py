"""What a saved run says of its attacks, in words that are true of it."""

import math
import re
from typing import NamedTuple

from a3jax.attacks.minimal import Minimal
from a3jax.attacks.registry import resolve
from a3jax.evaluation.reports import outside
from a3jax.evaluation.reports.report import Report, format_eps
from a3jax.publish import citations
from a3jax.publish.citations import Citation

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
# As they come, these are full evaluations. The others are baselines or parts of one.
_THOROUGH = ("autoattack", "autoattack-plus", "a3-plus", "a3")
_ADDITIONS = {"adi": "adaptive direction initialisation", "osd": "online statistics-based discarding"}
_LENGTHS = (("steps", "step"), ("queries", "query"))
# The settings that a description spells out. A change to any other makes the attack "modified".
_SPELLED_OUT = re.compile(
    r"\b(budget|restarts|targets|base=\w+\((?:steps|queries))=(?:np\.\w+\()?([\w.+]+)\)?"
)
# The loss is spelled out for these two attacks only, and the step's size for pgd-K only.
_ANY_LOSS = ("apgd", "fgsm")
_LOSS = re.compile(r", loss=<(?:Loss\.(MARGIN|CROSS_ENTROPY|DLR|TARGETED_DLR): \d+|function [^,)]*)>")
_LOSSES = {"MARGIN": "margin", "CROSS_ENTROPY": "cross-entropy", "TARGETED_DLR": "targeted DLR"}
_STEP = re.compile(r", (step_size|relative_step)=(?:np\.\w+\(([\d.e+-]+)\)|([\d.e+-]+))")
_KERNEL = re.compile(r"base=.*(?=, start=)")
_CODE = re.compile(r", code=(\w+)$")


class Described(NamedTuple):
    label: str
    phrase: str
    papers: tuple[Citation, ...]
    details: list[str]
    thorough: bool = False


def own_attacks(report: Report) -> list[Described]:
    """The attacks that a3jax ran, in turn."""
    names, settings = report.attack.split(","), _split_settings(_CODE.sub("", report.attack_settings))
    if len(settings) < len(names):  # a name of the user's has a comma in it
        return [Described(report.attack, f'the custom attack "{report.attack}"', (), [])]
    return [_describe(name, given, report) for name, given in zip(names, settings, strict=False)]


def code_hash(report: Report) -> str:
    """Of the user's own norm, losses and kernels, or empty if the run had none."""
    return "".join(_CODE.findall(report.attack_settings))


def outside_attacks(report: Report) -> dict[str, int]:
    """How many images each merged outside attack broke."""
    return {s.name.removeprefix(outside.PREFIX): s.broken for s in outside.outside_shares(report)}


def attack_label(report: Report) -> str:
    labels = [attack.label for attack in own_attacks(report)]
    return " + ".join(labels + [f"{name} (outside)" for name in outside_attacks(report)])


def is_thorough(report: Report) -> bool:
    return any(attack.thorough for attack in own_attacks(report))


def counted(count: float, noun: str) -> str:
    plural = noun.removesuffix("y") + "ies" if noun.endswith("y") else f"{noun}s"
    return f"{count:,.10g} {noun if count == 1 else plural}"


def _describe(name: str, settings: str, report: Report) -> Described:
    base, *additions = name.split("+")
    known = _KNOWN.get(base)
    if _PGD_K.fullmatch(base):
        known = (base.upper(), "PGD on the cross-entropy loss from a random start", citations.PGD)
    if not known or not set(additions) <= set(_ADDITIONS):
        return Described(name, f'the custom attack "{name}"', (), [])
    label, phrase, paper = known
    papers = [paper] if paper else []
    papers += [citations.L1_APGD] * (report.norm == "L1" and paper == _AUTOATTACK) + [_A3] * bool(additions)
    cited = tuple(dict.fromkeys(papers))
    stock = repr(Minimal() if base == Minimal.name else resolve(base)[0])
    label = "+".join([label, *map(str.upper, additions)])
    if _unspoken(base, settings, bool(additions)) != _unspoken(base, stock, bool(additions)):
        return Described(
            f"{label}, modified", f"a modified {label}", cited, _details(settings, report.classes)
        )
    if additions:
        phrase += " with " + " and ".join(_ADDITIONS[addition] for addition in additions)
    details = _own_details(base, settings, report.classes)
    if details and details != _own_details(base, stock, report.classes):
        label += f" ({', '.join(details)})"
    return Described(label, phrase, cited, details, name in _THOROUGH and settings == stock)


def _unspoken(base: str, settings: str, has_additions: bool) -> tuple[str, list[str]]:
    """The settings that the attack's name stands for. ADI and OSD change all of them but its kernel."""
    if has_additions:
        settings = "".join(_KERNEL.findall(settings))
    if base in _ANY_LOSS:
        settings = _LOSS.sub("", settings)
    if is_pgd_k := bool(_PGD_K.fullmatch(base)):
        settings = _STEP.sub(", step", settings)
    steps = re.findall(r"\(steps=\d+", settings) if is_pgd_k or base == "fgsm" else []
    return _SPELLED_OUT.sub("", settings), steps


def _own_details(base: str, settings: str, classes: int) -> list[str]:
    details = _details(settings, classes)
    if _PGD_K.fullmatch(base):
        ((kind, *value),) = _STEP.findall(settings)
        size = float("".join(value))
        details[0] += f" of {format_eps(size)}" if kind == "step_size" else f" of {size:.4g} eps"
    if base in _ANY_LOSS:
        (loss,) = _LOSS.findall(settings)[:1] or ["MARGIN"]  # PGD's repr leaves out its default
        details.insert(0, f"{_LOSSES.get(loss, loss) or 'custom'} loss")
    return details


def _details(settings: str, classes: int) -> list[str]:
    values = {key.rpartition("(")[2]: value for key, value in _SPELLED_OUT.findall(settings)}
    if values.get("budget", "None") != "None":
        return [f"a budget of {counted(float(values['budget']), 'gradient')} per image"]
    details = [counted(int(values[key]), noun) for key, noun in _LENGTHS if key in values]
    restarts, targets = int(values.get("restarts", 1)), int(values.get("targets", 0))
    if targets:
        # A model with few classes has fewer targets, and so fewer restarts.
        aimed_at = min(targets, classes - 1, restarts)
        runs = sum(math.ceil((restarts - first) / targets) for first in range(aimed_at))
        return [*details, f"{counted(runs, 'run')} over {counted(aimed_at, 'target')}"]
    return details + [counted(restarts, "restart")] * (restarts > 1)


def _split_settings(settings: str) -> list[str]:
    """Each attack's repr, cut at the commas outside all brackets."""
    parts, depth = [""], 0
    for character in settings:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]
