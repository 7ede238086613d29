"""The flags that several commands share, and how flags are read."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from absl import flags

from a3jax.attacks import ATTACKS
from a3jax.cli import sources
from a3jax.cli.command import Flag, Values, integer, switch, text
from a3jax.core.errors import InputError, shortened
from a3jax.data.paths import local_path
from a3jax.data.text import parse_fraction, read_text
from a3jax.evaluation.reports.printing import is_counted

MODEL = {
    "model": text(
        "A name from `a3jax zoo`, timm/NAME, hf/OWNER/NAME, an architecture, FILE.py:function, "
        "package.module:function, or demo."
    ),
    "checkpoint": text("A PyTorch checkpoint for the architecture, or a path for the function."),
    "checkpoint_key": text("Which weights to take from a checkpoint that has several sets."),
    "threat_model": text("Linf, L2 or corruptions: which zoo entry of that name. It sets the norm too."),
    "model_dir": text("The folder of zoo checkpoints, in RobustBench's layout. By default ./models."),
}
DATA = {
    "dataset": text("mnist, cifar10, cifar100, imagenet or a prepared TFDS set. It picks the zoo entry too."),
    "data": text("Your own images: an .npz, .npy or .pt file, or a folder of class folders; or demo."),
    "n": integer(
        "Use only the first n images. If they are grouped by class, the first of each class in proportion."
    ),
    "labels": text("The labels of an .npy or .pt file, or a CSV file of paths and labels for a folder."),
    "first_label": integer("1 if the labels of --data count from 1, so that 1 is the model's class 0."),
    "classes": text("A file of class names in the model's order, for named folders or labels."),
    "preprocessing": text("How to resize and crop, such as Res256Crop224, or ToTensor for not at all."),
    "channels": integer("1 to read images as greyscale, or 3 as RGB. By default as they are stored."),
    "data_dir": text("Where --dataset lies. By default $TFDS_DATA_DIR, or else ~/tensorflow_datasets."),
    "image_list": text("A file that lists the ImageNet images. By default RobustBench's 5,000."),
    "split": text("The split of --dataset. By default test, or validation where there is none."),
    "corruption": text("Take --dataset under this common corruption, such as fog."),
    "severity": integer("The corruption's severity, from 1 to 5."),
}
SEARCH = {
    "norm": text("Linf, L2, L1, L0, L0-entries or patch. By default the zoo entry's, or else Linf."),
    "eps": text(
        "The radius, such as 8/255 or 0.3 for pixels in [0, 1], or several with commas between. Under L0 it "
        "counts pixels, and under patch it is the side. A sweep takes several norms: Linf:8/255,L2:0.5."
    ),
    "attack": text(f"One or more, with commas between, of: {', '.join(ATTACKS)}."),
    "budget": text("The most gradients for each image, or quick. For a3-plus."),
    "seed": integer("Picks every random draw.", 0),
    "batch_size": integer("The most images in one pass. By default it follows from the model."),
    "precision": text("auto, or float32 to keep an accelerator's search exact.", "auto"),
    "trust_labels": switch("The labels are right, even if others fit the model."),
}
OUTPUT = {
    "out": text("A folder or object-store URL to save the report and the witnesses in."),
    "progress": switch("Show progress on standard error.", True),
}
_PATHS = ("checkpoint", "model_dir", "data", "labels", "classes", "data_dir", "image_list")
# A spreadsheet quotes a whole line, and Windows' "copy as path" a value.
_QUOTED = re.compile(r"""(--?\w+=)?(["'])(.*)\2""")
_FLAG = re.compile(r"(--?)([^=]+)(=.*)?", re.DOTALL)
_MAX_ARGUMENT_LENGTH, _MAX_NAME_LENGTH = 4096, 100
_MAX_FLAG_FILES, _MAX_NESTING = 1000, 20


def shared(*names: str) -> dict[str, Flag]:
    return {name: (MODEL | DATA | SEARCH | OUTPUT)[name] for name in names}


def define(table: Mapping[str, Flag], values: flags.FlagValues | None = None) -> flags.FlagValues:
    """Defines the flags in `values`, or in a new set. absl's global set may hold a user's own flags."""
    values = flags.FlagValues() if values is None else values
    for name, (definer, default, description) in table.items():
        definer(name, default, description, flag_values=values)
    return values


def parse(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Reads flags and flag files into `values`, and returns the other arguments."""
    expanded = _with_flag_files(arguments, itertools.count(1))
    spelled = [_as_defined(argument, values) for argument in expanded]
    try:
        return values(["a3jax", *spelled])[1:]
    except flags.UnrecognizedFlagError as error:
        raise InputError(_unknown_flag(error.flagname, values)) from error
    except (flags.Error, ValueError) as error:  # the second for a value after --noprogress
        raise InputError(shortened(error, 300)) from error


def _as_defined(argument: str, values: flags.FlagValues) -> str:
    """Respells a flag as it was defined: --batch-size as --batch_size, --no-progress as --noprogress."""
    flag = _FLAG.fullmatch(argument)
    if len(argument) > _MAX_ARGUMENT_LENGTH or (flag and len(flag[2]) > _MAX_NAME_LENGTH):
        raise InputError(f"The argument {shortened(argument)} is too long. Write each flag as --name=VALUE.")
    if not flag:
        return argument
    name = re.sub("^no_", "no", flag[2].replace("-", "_"))
    is_defined = name in values or name.removeprefix("no") in values
    return f"{flag[1]}{name}{flag[3] or ''}" if is_defined else argument


def _unknown_flag(name: str, values: flags.FlagValues) -> str:
    """Words the refusal of an unknown flag. absl's own suggestions would miss --eps for --epsilon."""
    if re.search(r"\s", name):
        return f"Unknown flag {name!r}. Write each flag as --name=VALUE, and one to a line in a flag file."
    known = sorted(values, key=len, reverse=True)
    nearest = [flag for flag in known if len(flag) > 1 and name.startswith(flag)][:1]
    nearest = nearest or difflib.get_close_matches(name.lower(), known, n=1)
    if not nearest:
        return f"Unknown flag --{name}. --help lists the flags."
    return f"Unknown flag --{name}. Did you mean: {nearest[0]}? Write it as --{nearest[0]}."


def _with_flag_files(
    arguments: Iterable[str], opened: Iterator[int], reading: tuple[str, ...] = ()
) -> Iterator[str]:
    """Expands --flagfile. absl would read the file in the locale's encoding, and keep a byte-order mark."""
    rest = iter(arguments)
    for argument in rest:
        flag, equals, name = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        name = name if equals else next(rest, "")
        if name in reading:
            raise InputError(f"The flag file {name} includes itself.")
        if len(reading) == _MAX_NESTING or next(opened) > _MAX_FLAG_FILES:
            raise InputError(
                f"The flag file {shortened(name, 200)} is one too many. Flag files may be nested "
                f"{_MAX_NESTING} deep, and a command may read {_MAX_FLAG_FILES:,} of them."
            )
        lines = (_unquoted(_unquoted(line.strip())) for line in read_text(name).split("\n"))
        uncommented = (line for line in lines if line and not line.startswith(("#", "//")))
        yield from _with_flag_files(uncommented, opened, (*reading, name))


def _unquoted(line: str) -> str:
    quoted = _QUOTED.fullmatch(line)
    return (quoted[1] or "") + quoted[3].replace('""', '"') if quoted else line


def parse_norms(eps: str | None) -> dict[str, list[float]]:
    """Parses text such as Linf:4/255,8/255,L2:0.5 into radii by norm. Plain radii give an empty dict."""
    if eps is None or ":" not in eps:
        return {}
    before, *rest = re.split(r"(?:^|,)\s*([^,:]*?)\s*:", eps)
    if before or not all(rest[::2]):
        raise InputError(f"--eps={eps} must name a norm before its radii, as in Linf:8/255,L2:0.5.")
    radii: dict[str, list[float]] = {}
    for norm, own in zip(rest[::2], rest[1::2], strict=True):
        radii.setdefault(norm, []).extend(parse_radii(own, norm) or ())
    return radii


def parse_radii(eps: str | None, norm: str = "") -> list[float] | None:
    """Parses radii with commas between. 1,5 might mean 1.5, so it is refused unless eps is a count."""
    if eps is not None and not is_counted(norm) and re.fullmatch(r"\d{1,20},\d{1,20}", eps):
        whole, rest = eps.split(",")
        remedy = f"Write {whole}.{rest} for one radius, or {whole}.0,{rest} for two."
        raise InputError(f"--eps={eps} is ambiguous. {remedy}")
    return None if eps is None else [parse_eps(radius) for radius in eps.split(",")]


def parse_eps(eps: str) -> float:
    try:
        return parse_fraction(eps)
    except ValueError as error:
        raise InputError(f"--eps={error}. Write it like 8/255 or 0.3.") from error


def parse_budget(budget: str | None) -> float | str | None:
    """Returns --budget as a number if it is one. Other text, such as "quick", is left to the library."""
    try:
        return budget and float(budget)
    except ValueError:
        return budget


def given(values: Values) -> sources.Source:
    """Returns the model and data flags that are set, with their paths made absolute."""
    found: sources.Source = {name: getattr(values, name, None) for name in MODEL | DATA}
    found = {name: value for name, value in found.items() if value not in (None, "")}
    for name in _PATHS:
        if name in found and (name, found[name]) != ("data", sources.DEMO):
            found[name] = str(local_path(found[name]).absolute())
    return found


def source_and_search(values: Values, usual_norm: str = "Linf") -> tuple[sources.Source, dict[str, Any]]:
    """Returns the model and data flags, and the search's arguments. A zoo entry supplies defaults."""
    search = {name: getattr(values, name) for name in SEARCH if hasattr(values, name)}
    norm, eps = search.get("norm"), search.get("eps")
    by_norm = parse_norms(eps)
    if norm and by_norm and norm.lower() not in map(str.lower, by_norm):
        raise InputError(f"--eps={eps} has no radius for --norm={norm}. Leave --norm out.")
    if not norm and len(by_norm) > 1:
        raise InputError(f"--eps={eps} has several norms, and a run has one. Use `a3jax sweep`.")
    norm = norm or next(iter(by_norm), None)
    source = sources.with_entry(given(values), norm)
    entry, threat_model = sources.find_entry(source), source.get("threat_model", "corruptions")
    norm = norm or (usual_norm if threat_model == "corruptions" else threat_model)

    if by_norm:
        search["eps"] = {name.lower(): radii for name, radii in by_norm.items()}[norm.lower()]
    elif eps is not None:
        search["eps"] = parse_radii(eps, norm)
    elif "eps" in search and entry and entry.eps and entry.threat_model.lower() == norm.lower():
        search["eps"] = [entry.eps]
    return source, search | {"norm": norm, "budget": parse_budget(search.get("budget"))}
