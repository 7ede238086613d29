"""The commands that attack a model, or check an attack's result."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import a3jax
from a3jax import demo
from a3jax.attacks.minimal import Minimal
from a3jax.cli import conditions, options, sources
from a3jax.cli.command import Command, Flag
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.goal import GoalChoice
from a3jax.core.threat import NORMS, norm_named
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.inputs.request import choose_attacks, make_threats


def _inputs(values: flags.FlagValues, source: sources.Source, search: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of a search. What can be refused before any file is read is refused first."""
    sources.check_model(source)
    given = conditions.read(values)
    whole_output = conditions.reads_whole_output(given["goal"])
    goal_labels, surrogate = (
        conditions.goal_labels(values, whole_output),
        conditions.surrogate(values, whole_output),
    )
    if "eps" not in search:
        norm_named(search["norm"])
    elif search["eps"] is None and (entry := sources.find_entry(source)):
        raise InputError(
            f"{entry.name} is listed under {entry.threat_model}, and has no {search['norm']} radius. Give "
            "--eps, or run `a3jax benchmark` for its published figure."
        )
    # A model's own file may define the norm.
    elif search["norm"].lower() in map(str.lower, NORMS) or not sources.runs_code(source["model"]):
        threats = make_threats(search["norm"], search["eps"], given["bounds"])
        choose_attacks(search["attack"], search["budget"], threats)
    model, images, labels = sources.load_inputs(source, whole_output)
    mask = given.get("mask", ())
    by_image: dict[str, Any] = {
        "mask": mask if np.ndim(mask) == len(images.shape) else None,
        "targets": given.get("targets"),
        "goal_labels": goal_labels,
    }
    for name, rows in by_image.items():
        if "n" in source and np.shape(rows)[:1] > (len(images),):
            raise InputError(
                f"--n picks {len(images):,} images, so --{name} must hold the rows of those alone."
            )
    labels = labels if goal_labels is None else goal_labels
    given |= {"model": model, "images": images, "labels": labels, "surrogate": surrogate(images.shape[1:])}
    return search | given


def _search(
    run: Callable[..., a3jax.Report], values: flags.FlagValues, source: sources.Source, search: dict[str, Any]
) -> None:
    named = source | {name: values[name].value for name in conditions.FLAGS if values[name].present}
    report = run(
        **_inputs(values, source, search), out_dir=values.out, progress=values.progress, source=named
    )
    if Hosts().leads:
        print(report)
        if values.out:
            goal = [f"--goal={values.goal}"] if report.has_goal_function else []
            print(f"Saved. Check it with: a3jax verify {shlex.join([values.out, *goal])}")


def distances(values: flags.FlagValues) -> None:
    source, search = options.source(values), {name: values[name].value for name in _DISTANCES}
    norm = values.norm or source.get("threat_model", "L2").replace("corruptions", "L2")
    _search(a3jax.minimal_distances, values, source, search | {"norm": norm})


def evaluate(values: flags.FlagValues) -> None:
    _search(a3jax.evaluate, values, options.source(values), options.search(values))


def run_demo(values: flags.FlagValues) -> None:
    search = options.search(values)
    if search["eps"] is None and search["norm"].lower() == "linf":
        search["eps"] = demo.EPS
    _search(
        a3jax.evaluate, values, {"model": sources.DEMO, "data": sources.DEMO} | options.given(values), search
    )


def check(values: flags.FlagValues) -> None:
    search = options.search(values)
    print(a3jax.check(**_inputs(values, options.source(values), search)))


def verify(values: flags.FlagValues, folder: str) -> None:
    report, given = a3jax.load_report(folder), options.given(values)
    goal, model = saved_goal(report, values, folder), saved_model(report, values, folder)
    data: Any = (
        sources.load_data(_data_source(report, given, folder)) if sources.pick(given, options.DATA) else ()
    )
    if report.has_goal_function and not report.labels.any():
        data = data[:1]  # the data's classes were not the run's labels
    result = a3jax.verify(report, model, *data, goal=goal)
    if not result.passed:
        raise InputError(str(result))
    print(result)


def saved_model(report: a3jax.Report, values: flags.FlagValues, folder: str) -> Model:
    """The report's model, unless the flags name another."""
    source = _model_source(report, options.given(values), folder)
    return sources.load_model(source, report.adversarial.shape[1:], report.has_goal_function)


def saved_goal(report: a3jax.Report, values: flags.FlagValues, folder: str) -> GoalChoice:
    """A goal function is code, which runs only if a flag names it."""
    if report.has_goal_function and not values.goal:
        saved = report.source.get("goal")
        name = saved if isinstance(saved, str) and saved.isprintable() else "FILE.py:function"
        raise InputError(
            f"The report in {folder} was made with a goal function, and a3jax runs only code that you name. "
            f"If you trust it, add {shlex.quote('--goal=' + name)}."
        )
    return sources.load_goal(values.goal)


def _saved_flags(report: a3jax.Report) -> sources.Source:
    # A report may be a stranger's, so nothing in it is trusted to have the right type.
    return {
        name: value
        for name, value in report.source.items()
        if name in _INPUTS and isinstance(value, int if name in _INTEGERS else str)
    }


def _model_source(report: a3jax.Report, given: sources.Source, folder: str) -> sources.Source:
    saved = _saved_flags(report)
    if given.get("model", saved.get("model")) != saved.get("model"):
        saved = sources.pick(saved, ("dataset",))
    if not Path(saved.get("model_dir", ".")).is_dir():  # made on another machine
        del saved["model_dir"]
    source = sources.pick(saved | given, (*options.MODEL, "dataset"))
    if "model" not in source:
        raise InputError(
            f"The report in {folder} doesn't name its model. Add --model=package.module:function."
        )
    if sources.runs_code(source["model"]) and "model" not in given:
        raise InputError(
            f"The report in {folder} names code to run, and a3jax runs only code that you name. "
            f"If you trust it, add {shlex.quote('--model=' + source['model'])}."
        )
    return source


def _data_source(report: a3jax.Report, given: sources.Source, folder: str) -> sources.Source:
    """The data that the flags name, read with the run's own settings where it is the run's data."""
    saved, model = _saved_flags(report), _model_source(report, given, folder)
    named, run = (sources.pick(of, ("data",)) or sources.pick(of, ("dataset",)) for of in (given, saved))
    settings = sources.pick(saved, options.DATA) if named in ({}, run) else {}
    entry = model if sources.reads_data_its_own_way(model) else {}
    return entry | settings | sources.pick(given, options.DATA) | {"n": given.get("n", report.n)}


_INPUTS = options.shared(*options.MODEL, *options.DATA)
_INTEGERS = [name for name, (definer, _, _) in _INPUTS.items() if definer is flags.DEFINE_integer]
SAVED_GOAL: dict[str, Flag] = {
    "goal": (flags.DEFINE_string, None, "The run's goal function, if it had one, as in goals.py:drifted.")
}
_RUN = options.shared(*options.SEARCH, *options.OUTPUT) | conditions.FLAGS
_DISTANCES: dict[str, Flag] = options.shared("seed", "batch_size", "trust_labels") | {
    "norm": (
        flags.DEFINE_string,
        None,
        "Linf, L2, L1, L0, L0-entries or patch. By default the zoo entry's, or else L2.",
    ),
    "budget": (flags.DEFINE_float, Minimal.budget, "The most gradients for each image."),
}
COMMANDS = {
    "evaluate": Command(evaluate, "Measure a model's robust accuracy.", _INPUTS | _RUN, distributed=True),
    "distances": Command(
        distances,
        "Find each image's smallest perturbation, and so the accuracy at every radius.",
        _INPUTS | _DISTANCES | options.shared(*options.OUTPUT) | conditions.FLAGS,
        distributed=True,
    ),
    "check": Command(check, "Run the model checks alone, and estimate the full run's time.", _INPUTS | _RUN),
    "verify": Command(
        verify, "Re-check a saved run's witnesses against the model.", _INPUTS | SAVED_GOAL, ("DIR",)
    ),
    "demo": Command(
        run_demo,
        "Evaluate the bundled model on 500 MNIST digits.",
        options.shared("n") | _RUN,
        distributed=True,
    ),
}
