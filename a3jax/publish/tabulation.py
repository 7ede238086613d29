"""`table`: which runs belong in one cell of a table of models and attacks, and the figures that they give."""

import collections
import functools
import math
import numbers
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.printing import confidence_interval, format_eps
from a3jax.evaluation.reports.report import Distances, Report
from a3jax.output.folders import StrPath
from a3jax.output.tables import grouped
from a3jax.publish import data_sets, runs, styles
from a3jax.publish.attack_names import attack_key
from a3jax.publish.runs import RunOrFolder, name_each, open_all, output_path, setting, told_apart
from a3jax.publish.styles import PLAIN
from a3jax.publish.table_formats import HEADINGS, SUFFIXES, Ball, Block, Figure, ModelRow, Table

Radii = float | Sequence[float] | Mapping[str, float]

SPREADS = ("auto", "interval", "seeds", "none")
FLAGGED, INCOMPLETE, CUT_SHORT = "‡", "†", "§"
_MOST_LEFT_OUT = 6


class _Result(NamedTuple):
    """One run at one radius. Things that differ have different labels, so the labels alone group these."""

    data: str
    conditions: str
    model: str
    attack: str
    norm: str
    eps: float
    seed: int
    report: Report

    @property
    def ball(self) -> Ball:
        return self.norm, self.eps


def _by(results: Iterable[_Result], *fields: str) -> dict[Any, list[_Result]]:
    return grouped(results, operator.attrgetter(*fields))


def table(
    runs: Sequence[RunOrFolder],
    out: StrPath | None = None,
    *,
    names: Sequence[str] | None = None,
    eps: Radii | None = None,
    over_norms: bool = False,
    by_norm: bool = False,
    spread: str = "auto",
) -> Table:
    """Sets out robust accuracies with a row for each model and a column for each attack.

    Runs share a row only if they have the same weights, images, norm, radius, bounds, mask, targets and
    surrogate. The row's worst case counts an image as robust only if it withstood all of them. Partial runs
    and a sweep's unfinished cells are left out, and the table's notes name them.

    Args:
        runs: Reports, or the folders of runs and sweeps.
        out: A .tex, .md or .csv file to write the table to.
        names: What to call each run's model. An empty name leaves it its own.
        eps: The radii to show, or a mapping from norms to one radius each. By default all are shown, and
            minimal distances are read at the radii of the other runs.
        over_norms: Whether to add rows in which an image must withstand every norm.
        by_norm: Whether to give each model one row instead, with a column for each norm and radius, and one
            for their union. Each figure is then a worst case over attacks and seeds.
        spread: "interval" for 95% intervals, "seeds" for the standard deviation over seeds, or "none".
            "auto" means "seeds" if any figure has several, and else "interval".

    Raises:
        InputError: A run can't be read, or there is nothing to show. No file is written.
    """
    if out is not None:
        output_path(out, *SUFFIXES)
    if spread not in SPREADS:
        raise InputError(f"The spread {spread!r} is unknown. Choose from {', '.join(SPREADS)}.")
    asked = None if eps is None else _read_radii(eps)
    finished, left_out = open_all(name_each(runs, names))
    if not finished:
        causes = f" These have no figure: {_some(left_out)}." if left_out else ""
        raise InputError(f"There is no finished run to put in a table.{causes}")
    results = list(_results(finished, asked))
    made = _table_by_norm(results, spread) if by_norm else _table_by_attack(results, spread, over_norms)
    made.notes.extend(_further_notes(made, results))
    if left_out:
        made.notes.append(f"Left out as unfinished: {_some(left_out)}.")
    if out is not None:
        made.write(out)
    return made


def _read_radii(eps: Radii) -> list[Ball]:
    """Reads `eps` as pairs of a norm and a radius. The norm is empty where a radius is for every norm."""
    given = eps.items() if isinstance(eps, Mapping) else [("", radius) for radius in np.ravel(eps).tolist()]
    if not given or not all(isinstance(r, numbers.Real) and 0 <= float(r) < math.inf for _, r in given):
        raise InputError(f"eps must hold finite radii that are not negative, such as 8/255, and is {eps!r}.")
    return [(str(norm), float(radius)) for norm, radius in given]


def _results(finished: list[runs.NamedRun], asked: list[Ball] | None) -> Iterator[_Result]:
    models = runs.by_model(finished)
    model_of = {run.report: number for number, model in enumerate(models) for run in model}
    reports = list(model_of)
    radii = _own_radii(reports) if asked is None else _asked_radii(reports, asked)
    shown = {report: setting(report) for report in reports if report in radii}
    data = told_apart({key.data: data_sets.identify(r).phrase for r, key in shown.items()})
    conditions = told_apart({key.conditions: styles.conditions(r) for r, key in shown.items()})
    norms = told_apart({key.norm: r.norm for r, key in shown.items()})
    names = told_apart(dict(enumerate(map(runs.model_name, models))))
    attacks = _attack_labels(reports)
    for report, key in shown.items():
        labels = data[key.data], conditions[key.conditions], names[model_of[report]]
        for eps in sorted(radii[report]):
            yield _Result(*labels, attacks[attack_key(report)], norms[key.norm], eps, report.seed, report)


def _own_radii(reports: list[Report]) -> dict[Report, set[float]]:
    """The radii at which each run is shown. Minimal distances take those of the runs in their setting."""
    radii = {report: set(report.radii) for report in reports if not isinstance(report, Distances)}
    attacked = grouped(radii, setting)
    for report in reports:
        if report not in radii:
            radii[report] = {eps for other in attacked.get(setting(report), ()) for eps in other.radii}
        if not radii[report]:
            raise InputError(
                f"Minimal {report.norm} distances give the accuracy at any radius, and no other run says "
                "which to show. Give the radii, as in --eps=0.5,1."
            )
    return radii


def _asked_radii(reports: list[Report], asked: list[Ball]) -> dict[Report, set[float]]:
    radii = collections.defaultdict(set)
    for norm, radius in asked:
        of_norm = [report for report in reports if norm.lower() in ("", report.norm.lower())]
        found = [report for report in of_norm if isinstance(report, Distances) or radius in report.radii]
        if not found:
            attacked = [report for report in reports if not isinstance(report, Distances)]
            there = dict.fromkeys(f"{r.norm}:{format_eps(own, r.norm)}" for r in attacked for own in r.radii)
            raise InputError(
                f"No finished run is at {norm or 'the radius'} {format_eps(radius)}. They are at "
                f"{', '.join(there) or 'other norms'}."
            )
        for report in found:
            radii[report].add(radius)
    return radii


def _attack_labels(reports: list[Report]) -> dict[tuple[str, str, bool], str]:
    labels = {key: key[0] for key in map(attack_key, reports)}
    for label, settings, is_curve in labels:
        if is_curve and (label, settings, False) in labels:
            labels[label, settings, is_curve] += " (curve)"
    return told_apart(labels, HEADINGS)


def _table_by_attack(results: list[_Result], spread: str, over_norms: bool) -> Table:
    blocks = []
    for alike in _by(results, "data", "conditions", "norm").values():
        blocks += [_block(same) for _, same in sorted(_by(alike, "ball").items())]
    blocks = _in_order(blocks + _unions(results) if over_norms else blocks)
    rows = [row for block in blocks for row in block.rows]
    seeds = {figure.seeds for row in rows for figure in row.attacks.values()}
    has_seeds, notes = max(seeds) > 1, []
    if spread == "seeds" and not has_seeds:
        raise InputError("No figure has several seeds, so there is no spread. Sweep with --seeds=0,1,2.")
    if spread == "auto":
        spread = "seeds" if has_seeds else "interval"
    if has_seeds:
        count = f"up to {max(seeds)}" if len(seeds) > 1 else max(seeds)
        deviation = ", ± the sample standard deviation" if spread == "seeds" else ""
        notes.append(f"An attack's figure is the mean over {count} seeds{deviation}.")
    if has_worst_case := over_norms or has_seeds or any(len(row.attacks) > 1 for row in rows):
        every = "every attack and seed" if has_seeds else "every attack"
        notes.append(f"The worst case counts an image as robust only if it withstood {every} of its row.")
    return Table(list(_by(results, "attack")), blocks, spread, has_worst_case, notes)


def _unions(results: list[_Result]) -> list[Block]:
    """A worst case over the norms, for each set of images and conditions that has several."""
    blocks, is_covered = [], False
    for alike in _by(results, "data", "conditions").values():
        balls = _by(alike, "ball").keys()
        (norm, count), *others = collections.Counter(norm for norm, _ in balls).most_common()
        if others and count > 1:
            raise InputError(
                f"A worst case over norms needs one radius for each, and {norm} has {count}. "
                "Choose them, as in --eps=Linf:8/255,L2:0.5."
            )
        if others:
            blocks.append(_block(alike))
            is_covered |= any(_by(own, "ball").keys() == balls for own in _by(alike, "model").values())
    if not is_covered:
        raise InputError(
            "A worst case over norms needs a model that was run under each of several norms, with the same "
            "images and conditions. No model here was."
        )
    return blocks


def _in_order(blocks: Iterable[Block]) -> list[Block]:
    """Reorders the blocks so that those on the same images stand together."""
    return [block for same in grouped(blocks, lambda block: block.data).values() for block in same]


def _table_by_norm(results: list[_Result], spread: str) -> Table:
    if spread == "seeds":
        raise InputError(
            "In a table by norm, each figure is a worst case over seeds, and has no spread over them."
        )
    norms = _by(results, "norm")
    columns = {ball: PLAIN.threat(*ball) for own in norms.values() for ball in sorted(_by(own, "ball"))}
    blocks = _in_order(_block(alike, columns) for alike in _by(results, "data", "conditions").values())
    attacks = styles.joined_by_and(list(_by(results, "attack")))
    notes = [f"An image counts as robust only if it withstood every run of {attacks}."]
    if has_union := len(norms) > 1:
        notes.append("For the union, it must do so under every threat model.")
    threats = {label: ball for ball, label in columns.items()}
    return Table(list(threats), blocks, "interval" if spread == "auto" else spread, has_union, notes, threats)


def _block(results: list[_Result], columns: dict[Ball, str] | None = None) -> Block:
    """A row for each model. It has a figure for each attack, or else for each of these `columns`."""
    balls = tuple(columns or _by(results, "ball"))
    models = _by(results, "model")
    most_seeds = functools.reduce(operator.or_, map(_count_seeds, models.values()))
    rows = []
    for model, own in models.items():
        short = {ball for ball, _ in most_seeds - _count_seeds(own)}  # where another model had more runs
        if columns:
            by_ball = _by(own, "ball").items()
            cells = {columns[ball]: _figure([_worst(same)], same, ball in short) for ball, same in by_ball}
        else:
            by_attack = _by(own, "attack").items()
            cells = {attack: mean for attack, same in by_attack if (mean := _mean_over_seeds(same, balls))}
        # The runs agree on clean accuracy, unless the model is randomised or devices break a tie differently.
        clean = _figure([float(np.mean([r.report.clean_accuracy for r in own]))], own)._replace(mark="")
        worst = _figure([_worst(own)], own, bool(short)) if _has_worst_case(own, balls) else None
        rows.append(ModelRow(model, clean, cells, worst))
    first = results[0]
    return Block(first.data, first.report.n, () if columns else balls, first.conditions, rows)


def _count_seeds(results: list[_Result]) -> collections.Counter[tuple[Ball, str]]:
    return collections.Counter((ball, attack) for ball, attack, _ in _by(results, "ball", "attack", "seed"))


def _mean_over_seeds(results: list[_Result], balls: Collection[Ball]) -> Figure | None:
    seeds = list(_by(results, "seed").values())
    if len(balls) == 1:  # a seed counts once, by its lowest accuracy, however often it was run or named
        return _figure([min(_worst([r]) for r in same) for same in seeds], results)
    seeds = [same for same in seeds if _has_worst_case(same, balls)]
    return _figure([_worst(same) for same in seeds], [r for same in seeds for r in same]) if seeds else None


def _has_worst_case(results: list[_Result], balls: Collection[Ball]) -> bool:
    return {r.ball for r in results} == set(balls) and not any(r.report.stochastic for r in results)


def _worst(results: list[_Result]) -> float:
    return runs.worst_accuracy([(r.report, r.eps) for r in results])


def _figure(accuracies: list[float], results: list[_Result], incomplete: bool = False) -> Figure:
    mean = float(np.mean(accuracies))
    deviation = float(np.std(accuracies, ddof=1)) if len(accuracies) > 1 else None
    marks = {
        FLAGGED: any(r.report.findings for r in results),
        CUT_SHORT: any(r.report.cut_short for r in results),
        INCOMPLETE: incomplete,
    }
    interval = confidence_interval(mean, results[0].report.n)
    return Figure(mean, interval, deviation, len(accuracies), "".join(filter(marks.get, marks)))


def _further_notes(made: Table, results: list[_Result]) -> Iterator[str]:
    if made.spread == "interval":
        yield "Parentheses hold 95% Clopper-Pearson intervals."
    if any(INCOMPLETE in made.marks(row) for block in made.blocks for row in block.rows):
        yield f"{INCOMPLETE} marks a worst case over fewer attacks or seeds than another model had."
    if any(r.report.cut_short for r in results):
        yield f"{CUT_SHORT} marks an attack that was cut short by its budget while images were still falling."
    for model, own in _by(results, "model").items():
        if codes := dict.fromkeys(finding.code for r in own for finding in r.report.findings):
            yield f"{FLAGGED} The evaluation's checks flagged {model}: {', '.join(codes)}."
        if any(r.report.stochastic for r in own):
            undefined = ", and it has no worst case for each image" if made.has_worst_case else ""
            yield f"{model} is randomised, so its accuracies are means over draws{undefined}."
    repeats = _by(results, "data", "conditions", "ball", "model", "attack", "seed")
    if any(len({_worst([r]) for r in same}) > 1 for same in repeats.values()):
        yield "Where runs with the same settings and seed disagree, the lowest accuracy is used."
    labels = {label for r in results for label in (r.data, r.conditions, r.model, r.attack, r.norm)}
    if any(re.search(r" #\d+\b", label) for label in labels):
        yield "A number after # tells apart weights, images or settings that differ but have the same name."


def _some(phrases: list[str]) -> str:
    shown, more = "; ".join(phrases[:_MOST_LEFT_OUT]), len(phrases) - _MOST_LEFT_OUT
    return f"{shown}; and {more:,} more" if more > 0 else shown
