"""`table`: runs and sweeps as one table of models and attacks."""

import functools
import math
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from a3jax.core.errors import InputError
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.report import Report, format_eps
from a3jax.output.folders import StrPath
from a3jax.publish import data_sets, styles, table_formats, table_rows
from a3jax.publish.attack_names import attack_key
from a3jax.publish.runs import RunOrFolder, robust_images
from a3jax.publish.table_formats import Block, Row, Table
from a3jax.publish.table_inputs import Model, open_models
from a3jax.publish.table_rows import (
    CUT_SHORT,
    FLAGGED,
    INCOMPLETE,
    Ball,
    Outcome,
    Setting,
    grouped,
    runs_of,
    told_apart,
)

Radii = float | Sequence[float] | Mapping[str, float] | None

SPREADS = ("auto", "interval", "seeds", "none")
_MOST_LEFT_OUT = 6


def table(
    runs: Sequence[RunOrFolder],
    out: StrPath | None = None,
    *,
    names: Sequence[str] | None = None,
    eps: Radii = None,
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
        table_formats.checked_path(out)
    if spread not in SPREADS:
        raise InputError(f"The spread {spread!r} is unknown. Choose from {', '.join(SPREADS)}.")
    wanted = _wanted(eps)
    models, left_out = open_models(runs, names)
    if not models:
        causes = f" These have no figure: {_some(left_out)}." if left_out else ""
        raise InputError(f"There is no finished run to put in a table.{causes}")

    outcomes = list(_outcomes(models, wanted))
    model_names = told_apart({number: model.name for number, model in enumerate(models)})
    if by_norm:
        result = _by_norm(outcomes, model_names, spread)
    else:
        result = _by_attack(outcomes, model_names, spread, over_norms)
    result.notes.extend(_warnings(result, outcomes, model_names))
    if left_out:
        result.notes.append(f"Left out as unfinished: {_some(left_out)}.")
    if out is not None:
        result.write(out)
    return result


def _by_attack(outcomes: list[Outcome], names: dict[int, str], spread: str, over_norms: bool) -> Table:
    settings = grouped(outcomes, lambda outcome: outcome.setting)
    if over_norms:
        settings |= _unions(outcomes)
    blocks = _blocks(settings, lambda setting, own: _rows(setting, own, names))
    attacks = list(dict.fromkeys(outcome.attack for outcome in outcomes))
    seeds = {figure.seeds for block in blocks for row in block.rows for figure in row.attacks.values()}
    if spread == "seeds" and max(seeds) == 1:
        raise InputError("No figure has several seeds, so there is no spread. Sweep with --seeds=0,1,2.")
    if spread == "auto":
        spread = "seeds" if max(seeds) > 1 else "interval"
    has_worst_case = over_norms or max(seeds) > 1 or any(len(r.attacks) > 1 for b in blocks for r in b.rows)
    return Table(attacks, blocks, spread, has_worst_case, list(_legend(spread, seeds, has_worst_case)))


def _by_norm(outcomes: list[Outcome], names: dict[int, str], spread: str) -> Table:
    if spread == "seeds":
        raise InputError(
            "In a table by norm, each figure is a worst case over seeds, and has no spread over them."
        )
    by_norm = grouped((outcome.setting.balls[0] for outcome in outcomes), lambda ball: ball[:2])
    norms = told_apart({norm: norm[0] for norm in by_norm})
    balls = {ball: (norms[norm], ball.eps) for norm, own in by_norm.items() for ball in sorted(own)}
    columns = {ball: styles.PLAIN.threat(norm, [eps]) for ball, (norm, eps) in balls.items()}

    def rows(_: Setting, alike: list[Outcome]) -> Iterator[Row]:
        by_model = grouped(alike, lambda outcome: outcome.model)
        most = functools.reduce(operator.or_, map(table_rows.effort, by_model.values()))
        for model, own in by_model.items():
            short = {setting.balls[0] for setting, _ in most - table_rows.effort(own)}
            by_ball = grouped(own, lambda outcome: outcome.setting.balls[0])
            cells = {columns[ball]: table_rows.lowest(same, ball in short) for ball, same in by_ball.items()}
            union = table_rows.worst_case(own, bool(short)) if len(cells) == len(columns) else None
            yield Row(names[model], table_rows.clean(own), cells, union)

    blocks = _blocks(grouped(outcomes, lambda outcome: outcome.setting._replace(balls=())), rows)
    attacks = styles.listed(list(dict.fromkeys(outcome.attack for outcome in outcomes)))
    notes = [f"An image counts as robust only if it withstood every run of {attacks}."]
    if has_union := len(by_norm) > 1:
        notes.append("For the union, it must do so under every threat model.")
    spread = "interval" if spread == "auto" else spread
    threats = {columns[ball]: threat for ball, threat in balls.items()}
    return Table(list(threats), blocks, spread, has_union, [*notes, *_legend(spread, {1}, False)], threats)


def _wanted(eps: Radii) -> list[tuple[str | None, float]] | None:
    """Each radius, with its norm if it is for one alone."""
    if eps is None:
        return None
    given = eps.items() if isinstance(eps, Mapping) else [(None, radius) for radius in np.ravel(eps).tolist()]
    wanted = [(None if norm is None else str(norm), radius) for norm, radius in given]
    if not wanted or not all(isinstance(r, numbers.Real) and 0 <= float(r) < math.inf for _, r in wanted):
        raise InputError(f"eps must hold finite radii that are not negative, such as 8/255, and is {eps!r}.")
    return [(norm, float(radius)) for norm, radius in wanted]


def _setting(report: Report, eps: float) -> Setting:
    conditions = tuple(sorted(report.conditions.items()))
    return Setting(
        report.data_fingerprint, conditions, (Ball(report.norm, report.description.threat.code, eps),)
    )


def _outcomes(models: list[Model], wanted: list[tuple[str | None, float]] | None) -> Iterator[Outcome]:
    reports = [report for model in models for report in model.reports]
    at_radii = [report for report in reports if not isinstance(report, Distances)]
    columns = _columns(reports)

    def is_for(norm: str | None, report: Report) -> bool:
        return norm is None or norm.lower() == report.norm.lower()

    def radii_of(report: Report) -> list[float]:
        asked = None if wanted is None else [eps for norm, eps in wanted if is_for(norm, report)]
        if not isinstance(report, Distances):
            return [eps for eps in report.radii if asked is None or eps in asked]
        if asked is None:
            asked = [eps for r in at_radii if _setting(r, 0) == _setting(report, 0) for eps in r.radii]
            if not asked:
                raise InputError(
                    f"Minimal {report.norm} distances give the accuracy at any radius, and no other run says "
                    "which to show. Give the radii, as in --eps=0.5,1."
                )
        return sorted(set(asked))

    for norm, eps in wanted or ():
        if not any(is_for(norm, report) and eps in radii_of(report) for report in reports):
            there = dict.fromkeys(
                f"{r.norm}:{format_eps(radius, r.norm)}" for r in at_radii for radius in r.radii
            )
            raise InputError(
                f"No finished run is at {norm or 'the radius'} {format_eps(eps)}. They are at "
                f"{', '.join(there) or 'other norms'}."
            )
    for number, model in enumerate(models):
        for report in model.reports:
            for eps in radii_of(report):
                robust = robust_images(report, eps)
                accuracy = report.robust_accuracy if report.stochastic else float(robust.mean())
                attack = columns[attack_key(report)]
                yield Outcome(_setting(report, eps), number, attack, report.seed, accuracy, robust, (report,))


def _columns(reports: list[Report]) -> dict[tuple[str, str, bool], str]:
    attacks = dict.fromkeys(map(attack_key, reports))
    labels = {
        (label, settings, curve): label + " (curve)" * (curve and (label, settings, False) in attacks)
        for label, settings, curve in attacks
    }
    return told_apart(labels, table_formats.HEADINGS)


def _unions(outcomes: list[Outcome]) -> dict[Setting, list[Outcome]]:
    """For each set of images and conditions, a setting with all its norms, and the outcomes under those."""
    unions = {}
    for (data, conditions), alike in grouped(
        outcomes, lambda o: (o.setting.data, o.setting.conditions)
    ).items():
        balls = tuple(dict.fromkeys(ball for outcome in alike for ball in outcome.setting.balls))
        by_norm = grouped(balls, lambda ball: (ball.norm, ball.code))
        if len(by_norm) == 1:
            continue
        if (most := max(by_norm.values(), key=len))[1:]:
            raise InputError(
                f"A worst case over norms needs one radius for each, and {most[0].norm} has {len(most)}. "
                "Choose them, as in --eps=Linf:8/255,L2:0.5."
            )
        unions[Setting(data, conditions, balls)] = alike
    if not any(
        table_rows.covers(own, setting)
        for setting, alike in unions.items()
        for own in grouped(alike, lambda outcome: outcome.model).values()
    ):
        raise InputError(
            "A worst case over norms needs a model that was run under each of several norms, with the same "
            "images and conditions. No model here was."
        )
    return unions


def _blocks(
    settings: dict[Setting, list[Outcome]], rows_of: Callable[[Setting, list[Outcome]], Iterable[Row]]
) -> list[Block]:
    """In the order first given, but with the radii of one norm rising."""
    first = {setting: outcomes[0].reports[0] for setting, outcomes in settings.items()}
    data = told_apart({s.data: data_sets.identify(first[s]).phrase for s in first})
    conditions = told_apart({s.conditions: styles.listed(r.condition_phrases) for s, r in first.items()})
    norms = told_apart({(ball.norm, ball.code): ball.norm for setting in first for ball in setting.balls})
    blocks = []
    for same_data in grouped(settings, lambda setting: setting.data).values():
        for alike in grouped(same_data, lambda s: (s.conditions, *(ball[:2] for ball in s.balls))).values():
            for setting in sorted(alike):
                threats = tuple((norms[ball.norm, ball.code], ball.eps) for ball in setting.balls)
                rows = list(rows_of(setting, settings[setting]))
                blocks.append(
                    Block(data[setting.data], first[setting].n, threats, conditions[setting.conditions], rows)
                )
    return blocks


def _rows(setting: Setting, outcomes: list[Outcome], names: dict[int, str]) -> list[Row]:
    by_model = grouped(outcomes, lambda outcome: outcome.model)
    most = functools.reduce(operator.or_, map(table_rows.effort, by_model.values()))
    rows = []
    for model, own in by_model.items():
        shown = own
        if len(setting.balls) > 1:
            tries = grouped(own, lambda outcome: (outcome.attack, outcome.seed)).values()
            shown = [union for same in tries if (union := table_rows.over_norms(same, setting))]
        cells = {attack: table_rows.cell(same) for attack, same in grouped(shown, lambda o: o.attack).items()}
        incomplete = bool(most - table_rows.effort(own))
        worst = table_rows.worst_case(own, incomplete) if table_rows.covers(own, setting) else None
        rows.append(Row(names[model], table_rows.clean(own), cells, worst))
    return rows


def _legend(spread: str, seeds: set[int], has_worst_case: bool) -> Iterator[str]:
    if max(seeds) > 1:
        count = f"{'up to ' * (len(seeds) > 1)}{max(seeds)} seeds"
        deviation = ", ± the sample standard deviation" * (spread == "seeds")
        yield f"An attack's figure is the mean over {count}{deviation}."
    if spread == "interval":
        yield "Parentheses hold 95% Clopper-Pearson intervals."
    if has_worst_case:
        runs = "every attack" + " and seed" * (max(seeds) > 1)
        yield f"The worst case counts an image as robust only if it withstood {runs} of its row."


def _warnings(result: Table, outcomes: list[Outcome], names: dict[int, str]) -> Iterator[str]:
    blocks, has_worst_case = result.blocks, result.has_worst_case
    if any(INCOMPLETE in result.marks(row) for block in blocks for row in block.rows):
        yield f"{INCOMPLETE} marks a worst case over fewer attacks or seeds than another model had."
    if any(report.cut_short for report in runs_of(outcomes)):
        yield f"{CUT_SHORT} marks an attack that was cut short by its budget while images were still falling."
    for model, own in grouped(outcomes, lambda outcome: outcome.model).items():
        if codes := dict.fromkeys(finding.code for report in runs_of(own) for finding in report.findings):
            yield f"{FLAGGED} The evaluation's checks flagged {names[model]}: {', '.join(codes)}."
        if any(report.stochastic for report in runs_of(own)):
            undefined = ", and it has no worst case for each image" * has_worst_case
            yield f"{names[model]} is randomised, so its accuracies are means over draws{undefined}."
    repeats = grouped(outcomes, lambda o: (o.setting, o.model, o.attack, o.seed)).values()
    if any(len({outcome.accuracy for outcome in same}) > 1 for same in repeats):
        yield "Where runs with the same settings and seed disagree, the lowest accuracy is used."
    labels = [
        *names.values(),
        *(o.attack for o in outcomes),
        *(block.title(styles.PLAIN) for block in blocks),
        *result.threats,
    ]
    if any(re.search(r" #\d+\b", label) for label in labels):
        yield "A number after # tells apart weights, images or settings that differ but have the same name."


def _some(phrases: list[str]) -> str:
    more = len(phrases) - _MOST_LEFT_OUT
    return "; ".join(phrases[:_MOST_LEFT_OUT]) + f"; and {more:,} more" * (more > 0)
