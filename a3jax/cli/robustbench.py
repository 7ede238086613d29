"""The commands of RobustBench's protocol: its benchmark, and outside evaluations."""

import shlex

import jax
from absl import flags

from a3jax import robustbench
from a3jax.cli import commands, options, sources
from a3jax.cli.command import Command
from a3jax.core.errors import InputError
from a3jax.evaluation.reports.storage import load_report
from a3jax.robustbench import protocol


def benchmark(values: flags.FlagValues) -> None:
    source = _source(values)
    sources.check_model(source)
    listed = sources.find_entry(source)
    threat_model = protocol.threat_model_named(
        values.threat_model or (listed.threat_model if listed else "Linf")
    )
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
    if jax.process_index() == 0:
        print(result)
        if values.out:
            print(f"Saved the entry as {values.out.rstrip('/')}/{robustbench.ENTRY}")


def _source(values: flags.FlagValues) -> sources.Source:
    """Here --threat_model need not be the zoo entry's, and --dataset may say what --data holds."""
    given = options.given(values)
    if given.get("model") == sources.DEMO and not {"data", "dataset"} & set(given):
        given["data"] = sources.DEMO
    given.pop("threat_model", None)
    listed = sources.find_entry(given, values.threat_model)
    if listed:
        usual = {"model_dir": options.default_model_dir()} | (
            {} if "data" in given else {"dataset": listed.dataset}
        )
        return usual | given | {"threat_model": listed.threat_model}
    return {name: value for name, value in given.items() if name != "dataset" or "data" not in given}


def merge(values: flags.FlagValues, folder: str, file: str) -> None:
    if values.name is None:
        raise InputError("--name is missing. Say whose attack made the images, as in --name=Tramer2020.")
    model = commands.saved_model(load_report(folder), values, folder)
    merged = robustbench.merge(folder, model, file, name=values.name)
    print(merged)
    if merged.changed:
        print(f"Saved. Check it with: a3jax verify {shlex.quote(folder)}")


_DATA = [name for name in options.DATA if name not in ("corruption", "severity", "split")]
COMMANDS = {
    "benchmark": Command(
        benchmark,
        "Run RobustBench's benchmark, and write a leaderboard entry.",
        options.shared(*options.MODEL, *_DATA, "seed", "batch_size", *options.OUTPUT)
        | {
            "threat_model": (
                flags.DEFINE_string,
                None,
                "Linf, L2 or corruptions. By default the zoo entry's, or Linf.",
            ),
            "eps": (flags.DEFINE_string, None, "The radius. By default the zoo entry's, or the protocol's."),
            "attack": (flags.DEFINE_string, None, "By default autoattack. No other fills autoattack_acc."),
            "name": (flags.DEFINE_string, None, "What to call the model in the entry."),
            "corruptions_data_dir": (
                flags.DEFINE_string,
                None,
                "Where the corrupted images lie, if not in --data_dir.",
            ),
        },
        distributed=True,
    ),
    "merge": Command(
        merge,
        "Verify anyone's adversarial images, and add them to a saved run.",
        {"name": (flags.DEFINE_string, None, "The name of the attack that made the images.")}
        | options.shared(*options.MODEL),
        ("DIR", "FILE"),
    ),
}
