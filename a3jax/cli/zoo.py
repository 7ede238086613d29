"""The commands that list the zoo and convert checkpoints."""

import shlex
from typing import Any

from absl import flags

from a3jax import hub, zoo
from a3jax.cli import options, sources
from a3jax.cli.command import Command
from a3jax.core.errors import InputError
from a3jax.output import tables


def list_entries(values: flags.FlagValues, text: str = "") -> None:
    found = [
        entry
        for entry in zoo.entries(values.dataset, values.threat_model)
        if any(
            text.lower() in str(part).lower()
            for part in (entry.name, entry.architecture, entry.network or "")
        )
    ]
    if not found:
        raise InputError("No zoo entry matches. See them all with: a3jax zoo")
    found.sort(key=lambda entry: (entry.dataset, entry.threat_model.lower(), -entry.best_known_accuracy))
    rows = list(map(_row, found))
    if values.out:
        tables.write_csv(values.out, rows)
        print(f"Saved {len(rows)} entries in {values.out}")
    else:
        print(tables.markdown(rows))
        print(
            "\nThe accuracies are RobustBench's, in percent. Evaluate one with: a3jax evaluate --model=NAME"
        )


def _row(entry: zoo.Entry) -> dict[str, Any]:
    notes = {
        "no Flax network": not entry.network,
        f"non-commercial: {entry.licence}": entry.non_commercial,
        "AutoAttack is unreliable here": entry.unreliable,
    }
    return {
        "name": entry.name,
        "dataset": entry.dataset,
        "threat_model": entry.threat_model,
        "eps": _radius(entry.eps),
        "network": entry.network or "",
        "clean": _percent(entry.clean_accuracy),
        "autoattack": _percent(entry.autoattack_accuracy),
        "best_known": _percent(entry.best_known_accuracy),
        "notes": "; ".join(note for note, applies in notes.items() if applies),
    }


def _radius(eps: float | None) -> str:
    if eps is None:
        return ""
    return f"{round(eps * 255)}/255" if round(eps * 255) / 255 == eps else f"{eps:g}"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.2f}"


def convert(values: flags.FlagValues) -> None:
    source = options.given(values)
    sources.check_model(source)
    name = source["model"]
    if name == sources.DEMO or sources.runs_code(name) or hub.is_name(name):
        raise InputError("Only a zoo entry, or an architecture with its --checkpoint, can be converted.")

    from a3jax.zoo import conversion  # only here, since importing Flax takes a second

    if "checkpoint" in source:
        if not values.out:
            raise InputError("--out is missing. Name the file to write, as in --out=model.safetensors.")
        conversion.convert_checkpoint(name, source["checkpoint"], values.out, source.get("checkpoint_key"))
        print(f"Saved. Use it with: {shlex.join([f'--model={name}', f'--checkpoint={values.out}'])}")
    elif values.out:
        raise InputError("A zoo entry is converted beside its checkpoint, in --model_dir. Leave --out out.")
    else:
        entry = zoo.find_entry(name, values.dataset, values.threat_model)
        paths = conversion.convert_entry(entry, source.get("model_dir", "models"))
        print(f"{entry}, licensed under {entry.licence}, is converted in:", *paths, sep="\n")


COMMANDS = {
    "zoo": Command(
        list_entries,
        "List the RobustBench models, or those with TEXT in their name or architecture.",
        {
            "dataset": (flags.DEFINE_string, None, "Only those for cifar10, cifar100 or imagenet."),
            "threat_model": (flags.DEFINE_string, None, "Only those under Linf, L2 or corruptions."),
            "out": (flags.DEFINE_string, None, "A CSV file to write the list to."),
        },
        ("[TEXT]",),
    ),
    "convert": Command(
        convert,
        "Fetch and convert a zoo model ahead of a run, or check and convert your own checkpoint.",
        options.shared(*options.MODEL)
        | {
            "dataset": (
                flags.DEFINE_string,
                None,
                "cifar10, cifar100 or imagenet: which zoo entry of that name.",
            ),
            "out": (flags.DEFINE_string, None, "The safetensors file to write your --checkpoint to."),
        },
    ),
}
