"""Takes the search's points to the verdict. Only the verdict can break an image."""

from typing import Any, NamedTuple

import jax
import numpy as np

from a3jax.core.goal import Goal
from a3jax.core.images import Images
from a3jax.core.threat import Threat
from a3jax.engine import batches
from a3jax.engine.cost import Meter
from a3jax.engine.ledger import Ledger
from a3jax.engine.model import TracedModel, Verdict
from a3jax.engine.outcome import Outcome
from a3jax.engine.rounds import Round
from a3jax.engine.search_model import SearchModel
from a3jax.kernels.batch import Rows
from a3jax.kernels.observation import Health, is_clear

_TELLING_DRAWS = 10


class Admission(NamedTuple):
    """What became of some would-be witnesses."""

    points: np.ndarray  # pulled in, where rounding had left them just outside the threat
    admissible: np.ndarray  # whether each lies within the threat, the bounds and the mask
    verdict: Verdict


def admit(
    traced: TracedModel,
    threat: Threat,
    points: np.ndarray,
    clean: np.ndarray,
    goal: Goal,
    masks: np.ndarray | None = None,
    meter: Meter | None = None,
    from_search: bool = False,
) -> Admission:
    """Every witness passes through here, whoever found it."""
    points = threat.pull_inside(points, clean)
    verdict = traced.verdict(points, goal, meter, from_search=from_search)
    return Admission(points, threat.admits(points, clean, masks), verdict)


class Ruling(NamedTuple):
    """For each row of a batch that the judge has reviewed."""

    over: Any  # False if its claim was rejected and it has steps left
    margins: Any  # as far as they are known


class Judge:
    """Keeps the results of one cohort's tries. `places` are always those of tries in that cohort."""

    def __init__(
        self, model: SearchModel, images: Images, ledger: Ledger, round_: Round, numbers: np.ndarray
    ) -> None:
        self._model, self._images, self._ledger = model, images, ledger
        self.meter = Meter(
            (ledger.problem.radii_done, round_.attack, round_.restart, int(numbers[0]), "judge")
        )
        self._witnesses: dict[int, np.ndarray] = {}
        self._stochastic = bool(model.traced.classifier.stochastic)

        def full(value: Any, dtype: Any, *shape: int) -> np.ndarray:
            return np.full((len(numbers), *shape), value, dtype)

        self._results = Outcome(
            numbers=numbers,
            ids=round_.ids[numbers],
            margin=full(-np.inf, np.float32),
            best_gaps=full(-np.inf, np.float32, ledger.classes),
            logits=full(0, np.float32, ledger.classes if round_.saves_ranking else 0),
            health=full(0, np.int32, len(Health)),
            rejected=full(0, np.int32),
            has_witness=full(False, bool),
            correct=ledger.to_beat[round_.ids[numbers]].astype(float),
            predictions=full(-1, np.int64),
            clear=full(False, bool),
            found_at=full(0, np.int32),
            direction=full(0, np.float32, 2),
            witnesses=np.zeros((0, *images.shape[1:]), np.float32),
        )

    @property
    def broken(self) -> int:
        return int(self._results.clear.sum())

    @property
    def trusts_claims(self) -> bool:
        """With only a few draws of a randomised model, the search's best point is merely its luckiest."""
        return not self._stochastic or self._model.draws >= _TELLING_DRAWS

    def outcome(self) -> Outcome:
        witnesses = [self._witnesses[place][None] for place in sorted(self._witnesses)]
        return self._results._replace(witnesses=np.concatenate([self._results.witnesses, *witnesses]))

    def restore(self, saved: Outcome) -> None:
        self._witnesses = dict(zip(np.flatnonzero(saved.has_witness).tolist(), saved.witnesses, strict=True))
        self._results = saved._replace(witnesses=saved.witnesses[:0])

    def needs_verdict(self, record: Any, was_rejected: np.ndarray) -> np.ndarray:
        """Which tries, if they stopped with these records, would have a point to judge."""
        # Any point may lower a randomised model's accuracy, though no draw of the search showed it.
        return (record.misclassified > 0) | self._is_close(record) | was_rejected | self._stochastic

    def review(self, places: np.ndarray, rows: Rows, ending: np.ndarray, steps: np.ndarray) -> Ruling:
        """Judges a batch of tries that have stopped after so many `steps`. A place of -1 is padding."""
        ruling, live = Ruling(np.ones(len(places), bool), np.zeros(len(places), np.float32)), places >= 0
        left_on_device: Any = None
        record = batches.take(rows.record._replace(point=left_on_device), live)
        results, places, ending = self._results, places[live], ending[live]
        was_rejected = results.rejected[places] > 0
        judged = self.needs_verdict(record, was_rejected)
        # The last pass is the more exact, so the last point may hold where a rough claim doesn't.
        doubtful = ending & (was_rejected | ((record.misclassified > 0) & ~record.clearly_misclassified))
        doubtful &= self.trusts_claims & (record.found_at < steps[live] - 1)
        first = rows.record.point if self.trusts_claims else rows.query.point
        margin = self._judge(
            places, record, np.flatnonzero(live), [(first, judged), (rows.query.point, doubtful)]
        )
        if not self._stochastic:
            results.rejected[places] += (record.misclassified > 0) & (results.correct[places] > 0)

        exact = judged & self._model.has_verdicts_margins & (np.abs(margin) < self._model.largest_margin)
        margin = np.where(exact, margin, record.margin).astype(np.float32)
        results.margin[places] = np.maximum(results.margin[places], margin)
        ceiling = np.where(exact, results.margin[places], np.inf)
        results.best_gaps[places] = np.minimum(record.best_gaps, ceiling[:, None])
        results.logits[places] = record.logits[:, : results.logits.shape[1]]
        results.health[places] = record.health
        ruling.over[live], ruling.margins[live] = ending | results.clear[places], margin
        return ruling

    def _is_close(self, record: Any) -> np.ndarray:
        """A try that ends within the search's error of the boundary may really have crossed it."""
        error = self._model.gap_error
        return (error > 0) & (record.margin > -error)

    def _judge(
        self, places: np.ndarray, record: Any, rows: np.ndarray, offers: list[tuple[jax.Array, np.ndarray]]
    ) -> np.ndarray:
        """Keeps the points that are better witnesses. Returns each try's best margin, or -inf if it had none.

        Args:
            rows: Where each try is in the batch.
            offers: Batches of points, each with a mask of the tries whose point is to be judged.
        """
        best = np.full(len(places), -np.inf)
        if not len(tries := np.concatenate([np.flatnonzero(mask) for _, mask in offers])):
            return best
        results, ledger, model = self._results, self._ledger, self._model
        on_host = model.traced.devices.platform.on_host
        points = np.concatenate([batches.fetch(batch, rows[mask], on_host) for batch, mask in offers])
        ids = results.ids[places[tries]]
        clean, goal, masks = (
            self._images[ids],
            ledger.goal[ids],
            ledger.conditions.masks(ids, points.shape[1:]),
        )
        points, admissible, verdict = admit(
            model.traced, ledger.threat, points, clean, goal, masks, self.meter, from_search=True
        )
        margins = np.where(admissible, verdict.margins(goal, model.probabilities), -np.inf)
        np.maximum.at(best, tries, margins)
        # A witness that is thinner than this is kept, and its try goes on to look for a better one.
        clear = (verdict.correct == 0) & is_clear(
            margins - verdict.doubt, verdict.logits(model.probabilities)
        )

        for point in np.flatnonzero(admissible & (verdict.correct < 1)).tolist():
            own, place, prediction = tries[point], int(places[tries[point]]), verdict.predictions[point]
            if not results.clear[place] and (verdict.correct[point] < results.correct[place] or clear[point]):
                self._witnesses[place] = points[point].copy()
                results.has_witness[place], results.clear[place] = True, clear[point]
                results.correct[place], results.predictions[place] = verdict.correct[point], prediction
                results.found_at[place] = record.found_at[own]
                results.direction[place] = record.direction[own, [goal.label[point], prediction]]
        return best
