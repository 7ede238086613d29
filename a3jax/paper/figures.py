"""The measurements behind Figures 1 to 3. `screen` is as in the tables, and needs an `out_dir`."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from scipy import stats

from a3jax.attacks import A3, Attack, baselines, osd
from a3jax.attacks.registry import resolve
from a3jax.core.errors import InputError, checked_count
from a3jax.engine.hosts import HostLost, Hosts
from a3jax.engine.ledger import Ledger
from a3jax.evaluation.evaluate import evaluate
from a3jax.evaluation.reports.report import Report
from a3jax.output.folders import StrPath
from a3jax.paper import grid
from a3jax.paper.grid import rounded_p
from a3jax.paper.wrappers import CutOff, Screened, Watched
from a3jax.publish.comparison import paired_difference
from a3jax.subjects import Subject
from a3jax.sweep import Row, explain

# In the paper, breakable images rank in the top 60% by loss after 100 iterations, and later in the top 5%.
TOP_SHARES = (60, 5)
_UNSCREENED_ITERATIONS = 100


def figure1(
    subjects: Iterable[Subject],
    out_dir: StrPath | None = None,
    *,
    restarts: int = 50,
    steps: int = 30,
    odi_steps: int = 7,
    seed: int = 0,
    screen: int | None = None,
    progress: bool = True,
) -> list[Row]:
    """Figure 1: the mean weight of the true and the reached class in the ODI directions that broke an image.

    Directions are drawn with mean 0, and each image counts once. The p-values are from t-tests against 0.
    """

    def summarise(broken: np.ndarray, directions: list[np.ndarray]) -> list[Row]:
        row: Row = {"successes": int(broken.sum())}
        if row["successes"] > 1:
            for name, weights in zip(("true", "reached"), directions[-1][broken].T, strict=True):
                row[name] = round(float(weights.mean()), 4)
                row[f"{name} standard error"] = round(float(stats.sem(weights)), 4)
                row[f"{name} p"] = rounded_p(stats.ttest_1samp(weights, 0).pvalue)
        return [row]

    attack, read = baselines.odi(steps, restarts, odi_steps), operator.attrgetter("fell_with_direction")
    return _watch(attack, read, summarise, subjects, out_dir, seed, screen, progress)


def figure2(
    subjects: Iterable[Subject],
    out_dir: StrPath | None = None,
    *,
    restarts: int = 40,
    steps: int = 43,
    odi_steps: int = 7,
    seed: int = 0,
    screen: int | None = None,
    progress: bool = True,
) -> list[Row]:
    """Figure 2: how OSD ranks the images that later fall among all unbroken ones, before each ODI restart.

    A rank is in percent from the highest loss. OSD loses no image while it keeps the `lowest rank`.
    `rose` and `sank` count the breakable images that stand higher and lower than their clean loss would put
    them among the same unbroken images, and `p` is from a sign test of those two counts.
    The defaults come to the paper's 2,000 iterations. A screen applies only after the first 100.
    """
    attack, each = baselines.odi(steps, restarts, odi_steps), odi_steps + steps

    def summarise(broken: np.ndarray, rankings: list[np.ndarray]) -> Iterator[Row]:
        for done, ranking in enumerate(rankings):
            yield {"iterations": done * each} | _ranks(ranking, rankings[0], broken)

    unscreened = math.ceil(_UNSCREENED_ITERATIONS / max(each, 1))
    return _watch(attack, osd.nearest_first, summarise, subjects, out_dir, seed, screen, progress, unscreened)


def _ranks(ranking: np.ndarray, clean_ranking: np.ndarray, breakable: np.ndarray) -> Row:
    places = np.flatnonzero(breakable[ranking])
    row: Row = {"unbroken": len(ranking), "breakable": len(places)}
    if not len(places):
        return row
    ranks = 100 * (1 + places) / len(ranking)
    row |= {"median rank": round(float(np.median(ranks)), 2), "lowest rank": round(float(ranks[-1]), 2)}
    row |= {f"in top {share}%": int(np.sum(ranks <= share)) for share in TOP_SHARES}
    # Among the same images, since every rank improves when an image above it falls.
    clean_places = np.zeros(len(breakable), int)
    clean_places[clean_ranking[np.isin(clean_ranking, ranking)]] = range(len(ranking))
    rose, sank = places < clean_places[ranking[places]], places > clean_places[ranking[places]]
    p_value = rounded_p(paired_difference(rose, sank).p_value)
    return row | {"rose": int(rose.sum()), "sank": int(sank.sum()), "p": p_value}


def figure3(
    subjects: Iterable[Subject],
    out_dir: StrPath,
    *,
    baseline: str = "autoattack",
    gradients: int = 500,
    seeds: Sequence[int] = (0,),
    screen: int | None = None,
    progress: bool = True,
) -> list[Row]:
    """Figure 3: robust accuracy against iterations (forward passes per image), for A3 with and without OSD.

    No attack starts a restart once it has taken `gradients` for each image of the set. The curves are means
    over the seeds. After a model's curves come its paired tests: a row with `against` has how many more
    images its attack leaves robust than that one at the end.
    """
    checked_count(gradients, "The number of gradients")
    whole = [*resolve(baseline), AblatedA3("adi", False), AblatedA3("adi+osd", True)]
    attacks = [CutOff(attack, gradients) for attack in whole]
    rows = []
    for outcome in grid.run("figure3", subjects, attacks, out_dir, seeds, progress, screen):
        opening = outcome.heading()
        for attack in outcome.cells:
            rows += [opening | {"attack": attack} | point for point in _descent(outcome.reports(attack))]
        for earlier, later in itertools.combinations(outcome.cells, 2):
            test = outcome.compare(later, earlier, "difference")
            rows.append(opening | {"attack": later, "against": earlier} | test)
        if outcome.error:
            rows.append(opening | {"error": outcome.error})
    return rows


def _descent(reports: Iterable[Report]) -> Iterator[Row]:
    """The mean robust accuracy at the start, each time that images fell, and when the last seed ends."""
    falls, ends = [], []
    for report in reports:
        falls.append(np.where(report.robust, np.inf, report.broken_at_forward.clip(0)) / report.n)
        ends.append(report.forward_passes / report.n)
    # In iterations, by seed and image. It is 0 for a misclassified image, and infinite for a robust one.
    fell_at = np.round(falls, 2)
    for at in np.unique([0, *fell_at[np.isfinite(fell_at)], np.round(max(ends), 2)]):
        yield {"iterations": float(at), "robust": round(100 * float(np.mean(fell_at > at)), 3)}


@dataclasses.dataclass(frozen=True)
class AblatedA3(A3):
    """The released schedule, with or without its discarding."""

    discards: bool = True

    def keep(self, share: float) -> osd.Keep:
        # The release's floor of 100 images would turn discarding off on a small set.
        return osd.Keep(share if self.discards else 1.0)


def _watch(
    attack: Attack,
    read: Callable[[Ledger], np.ndarray],
    summarise: Callable[[np.ndarray, list[np.ndarray]], Iterable[Row]],
    subjects: Iterable[Subject],
    out_dir: StrPath | None,
    seed: int,
    screen: int | None,
    progress: bool,
    unscreened_rounds: int = 0,
) -> list[Row]:
    """Attacks each subject, and calls `read` on the ledger before the first round and after each.

    `summarise` makes the subject's rows from a mask of its broken images and the list of those readings.
    """
    subjects, screens = grid.checked(subjects), {}
    if screen is not None:
        if out_dir is None:
            raise InputError("A screen is kept in a folder. Give an out_dir, or leave out the screen.")
        screens = grid.screens(subjects, screen, out_dir, progress)

    def rows(subject: Subject) -> list[Row]:
        if isinstance(found := screens.get(subject), str):
            return [{"error": found}]
        seen: list[np.ndarray] = []
        screened = Screened(attack, found, unscreened_rounds) if found else attack
        watched = Watched(screened, lambda ledger: seen.append(read(ledger).copy()))
        try:
            with Hosts().in_step():  # a file may be missing on one host alone
                inputs = subject.load()
            report = evaluate(*inputs, subject.norm, subject.eps, watched, seed, progress=progress)
        except HostLost:
            raise
        except Exception as error:  # as in a sweep, the other models go on
            return [{"error": explain(error)}]
        return [{"n": report.n} | row for row in summarise(report.status == "broken", seen)]

    return [grid.heading(subject) | row for subject in subjects for row in rows(subject)]
