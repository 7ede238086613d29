"""The commands that attack a model, or check an attack's result."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import flags

import a3jax
from a3jax import demo, hub
from a3jax.attacks.minimal import Minimal
from a3jax.cli import conditions, options, sources
from a3jax.cli.command import Values, command, text
from a3jax.cli.process import POD_FLAGS
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.goal import GoalChoice
from a3jax.core.threat import NORMS, norm_named
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.inputs.request import choose_attacks, make_threats

SAVED_GOAL = text("The run's goal function, if it had one, as in goals.py:drifted.")
_INPUTS = options.MODEL | options.DATA
_RUN = options.OUTPUT | conditions.FLAGS
_DISTANCES = options.shared("seed", "batch_size", "trust_labels") | {
    "norm": text("Linf, L2, L1, L0, L0-entries or patch. By default the zoo entry's, or else L2."),
    "budget": (flags.DEFINE_float, Minimal.budget, "The most gradients for each image."),
}


@command("evaluate", **_INPUTS, **options.SEARCH, **_RUN, **POD_FLAGS)
def evaluate(values: Values) -> None:
    """Measure a model's robust accuracy."""
    _run(a3jax.evaluate, values, *options.source_and_search(values))


@command("distances", **_INPUTS, **_DISTANCES, **_RUN, **POD_FLAGS)
def distances(values: Values) -> None:
    """Find each image's smallest perturbation, and so the accuracy at every radius."""
    _run(a3jax.minimal_distances, values, *options.source_and_search(values, "L2"))


@command("check", **_INPUTS, **options.SEARCH, **_RUN)
def check(values: Values) -> None:
    """Run the model checks alone, and estimate the full run's time."""
    print(a3jax.check(**_arguments(values, *options.source_and_search(values))))


@command("verify DIR", **_INPUTS, goal=SAVED_GOAL)
def verify(values: Values, folder: str) -> None:
    """Re-check a saved run's witnesses against the model."""
    report, given = a3jax.load_report(folder), options.given(values)
    goal, model = saved_goal(report, values, folder), saved_model(report, values, folder)
    data: Any = ()
    if sources.pick(given, options.DATA):
        data = sources.load_data(_data_source(report, given, folder))
    if report.has_goal_function and not report.labels.any():
        data = data[:1]  # the data's classes were not the run's labels
    result = a3jax.verify(report, model, *data, goal=goal)
    if not result.passed:
        raise InputError(str(result))
    print(result)


@command("demo", **options.shared("n"), **options.SEARCH, **_RUN, **POD_FLAGS)
def run_demo(values: Values) -> None:
    """Evaluate the bundled model on 500 MNIST digits."""
    source, search = options.source_and_search(values)
    if search["eps"] is None and search["norm"].lower() == "linf":
        search["eps"] = demo.EPS
    _run(a3jax.evaluate, values, {"model": sources.DEMO, "data": sources.DEMO} | source, search)


def _run(run: Callable[..., Any], values: Values, source: sources.Source, search: dict[str, Any]) -> None:
    arguments = _arguments(values, source, search)
    named = source | {name: values[name].value for name in conditions.FLAGS if values[name].present}
    report = run(**arguments, out_dir=values.out, progress=values.progress, source=named)
    if Hosts().leads:
        print(report)
        if values.out:
            goal = [f"--goal={values.goal}"] if report.has_goal_function else []
            print(f"Saved. Check it with: a3jax verify {shlex.join([values.out, *goal])}")


def _arguments(values: Values, source: sources.Source, search: dict[str, Any]) -> dict[str, Any]:
    """Builds the arguments of `evaluate` and similar calls, checking the flags before any slow loading."""
    sources.check_model(source)
    given, whole_output = conditions.read(values)
    surrogate = conditions.surrogate_source(values.surrogate) if values.surrogate else None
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
    for name in sources.pick(given, ("mask", "targets", "goal_labels")):
        has_rows = name != "mask" or given[name].ndim == len(images.shape)
        if "n" in source and has_rows and given[name].shape[:1] > (len(images),):
            picked = f"--n picks {len(images):,} images"
            raise InputError(f"{picked}, so --{name} must hold the rows of those alone.")
    given["labels"] = given.pop("goal_labels", labels)
    given["surrogate"] = surrogate and sources.load_model(surrogate, images.shape[1:], whole_output)
    return search | given | {"model": model, "images": images}


def saved_model(report: a3jax.Report, values: Values, folder: str) -> Model:
    """Loads the model that a saved report names, unless the flags name another."""
    source = _model_source(report, options.given(values), folder)
    return sources.load_model(source, report.adversarial.shape[1:], report.has_goal_function)


def saved_goal(report: a3jax.Report, values: Values, folder: str) -> GoalChoice:
    """Loads the goal of a saved run. A goal function is code, so it is loaded only if --goal names it."""
    if report.has_goal_function and not values.goal:
        saved = report.source.get("goal")
        name = saved if isinstance(saved, str) and saved.isprintable() else "FILE.py:function"
        raise _untrusted(f"The report in {folder} was made with a goal function", f"--goal={name}")
    return sources.load_goal(values.goal)


def _untrusted(problem: str, flag: str) -> InputError:
    remedy = f"If you trust it, add {shlex.quote(flag)}."
    return InputError(f"{problem}, and a3jax runs only code that you name. {remedy}")


def _saved_flags(report: a3jax.Report) -> sources.Source:
    # A report may be a stranger's, so nothing in it is trusted to have the right type.
    kinds = {name: int if flag[0] is flags.DEFINE_integer else str for name, flag in _INPUTS.items()}
    return {name: value for name, value in report.source.items() if isinstance(value, kinds.get(name, ()))}


def _model_source(report: a3jax.Report, given: sources.Source, folder: str) -> sources.Source:
    saved = _saved_flags(report)
    if given.get("model", saved.get("model")) != saved.get("model"):
        saved = sources.pick(saved, ("dataset",))
    if not Path(saved.get("model_dir", ".")).is_dir():  # made on another machine
        del saved["model_dir"]
    source = sources.pick(saved | given, (*options.MODEL, "dataset"))
    if "model" not in source:
        raise InputError(f"The report in {folder} doesn't name its model. Add --model=module:function.")
    if sources.runs_code(source["model"]) and "model" not in given:
        raise _untrusted(f"The report in {folder} names code to run", f"--model={source['model']}")
    return source


def _data_source(report: a3jax.Report, given: sources.Source, folder: str) -> sources.Source:
    """The flags with which to load the data. If it is the run's own data, the run's settings apply."""
    saved, model = _saved_flags(report), _model_source(report, given, folder)
    named, run = (sources.pick(of, ("data",)) or sources.pick(of, ("dataset",)) for of in (given, saved))
    settings = sources.pick(saved, options.DATA) if named in ({}, run) else {}
    # A published model supplies settings such as the preprocessing.
    published = model if sources.find_entry(model) or hub.is_name(model["model"]) else {}
    return published | settings | sources.pick(given, options.DATA) | {"n": given.get("n", report.n)}
