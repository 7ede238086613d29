"""The commands for RobustBench: its zoo, its benchmark, and outside evaluations."""

import shlex
from typing import Any

from a3jax import hub, robustbench, zoo
from a3jax.cli import commands, options, sources
from a3jax.cli.command import Values, command, text
from a3jax.cli.process import POD_FLAGS
from a3jax.core.errors import InputError
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.reports.printing import format_eps
from a3jax.evaluation.reports.storage import load_report
from a3jax.output import tables
from a3jax.robustbench import protocol
from a3jax.robustbench.entries import percent


@command(
    "zoo [TEXT]",
    dataset=text("Only those for cifar10, cifar100 or imagenet."),
    threat_model=text("Only those under Linf, L2 or corruptions."),
    out=text("A CSV file to write the list to."),
)
def list_entries(values: Values, wanted: str = "") -> None:
    """List the RobustBench models, or those with TEXT in their name or architecture."""
    found = [
        entry
        for entry in zoo.entries(values.dataset, values.threat_model)
        if wanted.lower() in "\n".join([entry.name, entry.architecture, entry.network or ""]).lower()
    ]
    if not found:
        raise InputError("No zoo entry matches. See them all with: a3jax zoo")
    found.sort(key=lambda entry: (entry.dataset, entry.threat_model.lower(), -entry.best_known_accuracy))
    rows = list(map(_row, found))
    if values.out:
        tables.write_csv(values.out, rows)
        print(f"Saved {len(rows)} entries in {values.out}")
    else:
        print(tables.markdown(rows), end="\n\n")
        print("The accuracies are RobustBench's, in percent. Evaluate one with: a3jax evaluate --model=NAME")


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
        "eps": "" if entry.eps is None else format_eps(entry.eps),
        "network": entry.network or "",
        "clean": percent(entry.clean_accuracy),
        "autoattack": "" if entry.autoattack_accuracy is None else percent(entry.autoattack_accuracy),
        "best_known": percent(entry.best_known_accuracy),
        "notes": "; ".join(note for note, applies in notes.items() if applies),
    }


@command(
    "convert",
    **options.MODEL,
    dataset=text("cifar10, cifar100 or imagenet: which zoo entry of that name."),
    out=text("The safetensors file to write your --checkpoint to."),
)
def convert(values: Values) -> None:
    """Fetch and convert a zoo model ahead of a run, or check and convert your own checkpoint."""
    source = options.given(values)
    sources.check_model(source)
    name = source["model"]
    if name == sources.DEMO or sources.runs_code(name) or hub.is_name(name):
        raise InputError("Only a zoo entry, or an architecture with its --checkpoint, can be converted.")

    from a3jax.zoo import loading  # only here, since importing Flax takes a second

    if "checkpoint" in source:
        if not values.out:
            raise InputError("--out is missing. Name the file to write, as in --out=model.safetensors.")
        loading.convert_checkpoint(name, source["checkpoint"], values.out, source.get("checkpoint_key"))
        print(f"Saved. Use it with: {shlex.join([f'--model={name}', f'--checkpoint={values.out}'])}")
    elif values.out:
        raise InputError("A zoo entry is converted beside its checkpoint, in --model_dir. Leave --out out.")
    else:
        entry = zoo.find_entry(name, values.dataset, values.threat_model)
        paths = loading.convert_entry(entry, source.get("model_dir", "models"))
        print(f"{entry}, licensed under {entry.licence}, is converted in:", *paths, sep="\n")


@command(
    "benchmark",
    **options.MODEL | {"threat_model": text("Linf, L2 or corruptions. By default the zoo entry's, or Linf.")},
    **{name: flag for name, flag in options.DATA.items() if name not in ("corruption", "severity", "split")},
    **options.shared("seed", "batch_size", "out", "progress"),
    eps=text("The radius. By default the zoo entry's, or the protocol's."),
    attack=text("By default autoattack. No other fills autoattack_acc."),
    name=text("What to call the model in the entry."),
    corruptions_data_dir=text("Where the corrupted images lie, if not in --data_dir."),
    **POD_FLAGS,
)
def benchmark(values: Values) -> None:
    """Run RobustBench's benchmark, and write a leaderboard entry."""
    given = options.given(values)
    if given.get("model") == sources.DEMO and not {"data", "dataset"} & set(given):
        given["data"] = sources.DEMO
    given.pop("threat_model", None)  # here it need not be the zoo entry's
    source = sources.with_entry(given, values.threat_model)
    listed = sources.find_entry(source)
    if "data" in source and not listed:
        source.pop("dataset", None)  # --dataset then only says what --data holds
    sources.check_model(source)
    threat_model = protocol.threat_model_named(values.threat_model or source.get("threat_model", "Linf"))
    radii = options.parse_radii(values.eps) or []
    if len(radii) > 1:
        raise InputError("An entry is for one radius. Give one --eps, or run `a3jax evaluate` for a curve.")
    dataset = values.dataset or source.get("dataset")
    eps = protocol.radius(dataset, threat_model, radii[0] if radii else None, values.attack, listed)

    model, images, labels = sources.load_inputs(source)
    result = robustbench.benchmark(
        model,
        dataset=dataset,
        threat_model=threat_model,
        eps=eps,
        model_name=values.name or source["model"],
        data=(images, labels),
        corruptions_data_dir=values.corruptions_data_dir or source.get("data_dir"),
        image_list=source.get("image_list"),
        **{name: values[name].value for name in ("attack", "seed", "batch_size", "progress")},
        out_dir=values.out,
        source=source,
    )
    if Hosts().leads:
        print(result)
        if values.out:
            print(f"Saved the entry as {values.out.rstrip('/')}/{robustbench.ENTRY}")


@command("merge DIR FILE", name=text("The name of the attack that made the images."), **options.MODEL)
def merge(values: Values, folder: str, file: str) -> None:
    """Verify anyone's adversarial images, and add them to a saved run."""
    if values.name is None:
        raise InputError("--name is missing. Say whose attack made the images, as in --name=Tramer2020.")
    model = commands.saved_model(load_report(folder), values, folder)
    merged = robustbench.merge(folder, model, file, name=values.name)
    print(merged)
    if merged.changed:
        print(f"Saved. Check it with: a3jax verify {shlex.quote(folder)}")
