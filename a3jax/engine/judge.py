"""Takes would-be witnesses to the verdict. Only the verdict can break an image."""

from typing import Any

import numpy as np

from a3jax.core.goal import Goal
from a3jax.core.images import Images, laid_out
from a3jax.core.threat import Threat
from a3jax.engine import batches
from a3jax.engine.archive import Arrays
from a3jax.engine.cost import Meter
from a3jax.engine.ledger import Ledger
from a3jax.engine.model import TracedModel
from a3jax.engine.rounds import Outcome, Round
from a3jax.engine.search_model import SearchModel
from a3jax.engine.verdict import Verdict
from a3jax.kernels.batch import Rows
from a3jax.kernels.observation import Health, is_clear

_TELLING_DRAWS = 10  # with so many draws in each pass, the search's view of a randomised model is trusted


def examine(
    traced: TracedModel,
    threat: Threat,
    points: np.ndarray,
    clean: np.ndarray,
    goal: Goal,
    masks: np.ndarray | None = None,
    meter: Meter | None = None,
    from_search: bool = False,
) -> tuple[np.ndarray, np.ndarray, Verdict]:
    """Checks would-be witnesses against the threat and the user's model. Every witness passes through here.

    Returns:
        The points, pulled in where rounding had left them just outside the threat; whether each then lies
        within the threat, the bounds and the mask; and the verdict on them.
    """
    points = threat.pull_inside(points, clean)
    verdict = traced.verdict(points, goal, meter, from_search=from_search)
    return points, threat.admits(points, clean, masks), verdict


def review_earlier(
    model: SearchModel, images: Images, ledger: Ledger, ids: np.ndarray, saved: np.ndarray
) -> Arrays:
    """Judges the witnesses that a stopped run saved under another plan of attack, for `Ledger.adopt`."""
    clean, goal, masks = images[ids], ledger.goal[ids], ledger.conditions.masks(ids, images.shape[1:])
    points, meter = laid_out(saved, images.shape[1:]), Meter(("earlier witnesses", int(ids[0])))
    points, admissible, verdict = examine(model.traced, ledger.threat, points, clean, goal, masks, meter)
    return {
        "ids": ids,
        "witnesses": points,
        "correct": np.where(admissible, verdict.correct, 1),
        "predictions": verdict.predictions,
        "margins": verdict.margins(goal, model.probabilities),
        "distances": ledger.threat.distances(points, clean),
    }


class Judge:
    """Judges the tries of one search as they stop, and keeps their `Outcome`.

    `numbers` has the search's tries, and a try's *place* is its index there.
    """

    def __init__(
        self,
        model: SearchModel,
        images: Images,
        ledger: Ledger,
        round_: Round,
        numbers: np.ndarray,
        meter: Meter,
    ) -> None:
        self._model, self._images, self._ledger, self.meter = model, images, ledger, meter
        self._witnesses: dict[int, np.ndarray] = {}
        self._stochastic = bool(model.traced.classifier.stochastic)
        # With only a few draws of a randomised model, the search's best point is merely its luckiest.
        self.trusts_claims = not self._stochastic or model.draws >= _TELLING_DRAWS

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
        )

    @property
    def broken(self) -> int:
        return int(self._results.clear.sum())

    def save(self) -> Arrays:
        """The fields of the `Outcome` so far."""
        witnesses = np.array([self._witnesses[place] for place in sorted(self._witnesses)], np.float32)
        return self._results._asdict() | {"witnesses": witnesses.reshape(-1, *self._images.shape[1:])}

    def restore(self, saved: Arrays) -> None:
        self._results = Outcome(*(saved[name] for name in Outcome._fields))
        places = np.flatnonzero(saved["has_witness"]).tolist()
        self._witnesses = dict(zip(places, saved["witnesses"], strict=True))

    def needs_verdict(self, record: Any, was_rejected: np.ndarray) -> np.ndarray:
        """Which tries, if they stopped with these records, would have a point to judge."""
        # A try that ends within the search's error of the boundary may really have crossed it.
        is_close = (self._model.gap_error > 0) & (record.margin > -self._model.gap_error)
        # Any point may lower a randomised model's accuracy, though no draw of the search showed it.
        return (record.misclassified > 0) | is_close | was_rejected | self._stochastic

    def review(
        self, places: np.ndarray, rows: Rows, ending: np.ndarray, steps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Judges a batch of tries that have stopped after so many `steps`. A place of -1 is padding.

        Returns:
            For each row, whether its try is over, and its margin as far as that is known. A try goes on if
            it has no clear witness and is not `ending`, which means that it has taken its last step.
        """
        results, live = self._results, places >= 0
        record = batches.join([rows.record._replace(point=np.zeros(0))])  # the points stay on the device
        was_rejected = results.rejected[places] > 0
        judged = live & self.needs_verdict(record, was_rejected)
        # If the best point is in doubt, the try's last point is judged too, as its pass is more exact.
        doubtful = was_rejected | ((record.misclassified > 0) & ~record.clearly_misclassified)
        doubtful &= live & ending & self.trusts_claims & (record.found_at < steps - 1)
        best = rows.record.point if self.trusts_claims else rows.query.point
        margin = self._keep_witnesses(places, record, [(best, judged), (rows.query.point, doubtful)])
        exact = judged & self._model.has_verdicts_margins & (np.abs(margin) < self._model.largest_margin)
        margin = np.where(exact, margin, record.margin).astype(np.float32)

        own = places[live]
        if not self._stochastic:
            results.rejected[own] += (record.misclassified[live] > 0) & (results.correct[own] > 0)
        results.margin[own] = np.maximum(results.margin[own], margin[live])
        ceiling = np.where(exact[live], results.margin[own], np.inf)
        results.best_gaps[own] = np.minimum(record.best_gaps[live], ceiling[:, None])
        results.logits[own] = record.logits[live, : results.logits.shape[1]]
        results.health[own] = record.health[live]
        return ending | results.clear[places], margin

    def _keep_witnesses(self, places: np.ndarray, record: Any, offers: list[tuple[Any, Any]]) -> np.ndarray:
        """Keeps the points that are better witnesses. Returns each row's best margin, or -inf if it had none.

        `offers` are batches of points, each with a mask of the rows that are to be judged.
        """
        best, rows = np.full(len(places), -np.inf), np.concatenate([np.flatnonzero(m) for _, m in offers])
        if not len(rows):
            return best
        results, ledger, model = self._results, self._ledger, self._model
        on_host, ids = model.traced.devices.platform.on_host, results.ids[places[rows]]
        points = np.concatenate([batches.fetch(batch, np.flatnonzero(m), on_host) for batch, m in offers])
        goal, masks = ledger.goal[ids], ledger.conditions.masks(ids, points.shape[1:])
        points, admissible, verdict = examine(
            model.traced, ledger.threat, points, self._images[ids], goal, masks, self.meter, from_search=True
        )
        margins = np.where(admissible, verdict.margins(goal, model.probabilities), -np.inf)
        np.maximum.at(best, rows, margins)
        # A witness whose margin is within rounding is kept, but its try goes on to look for a clear one.
        clear = is_clear(margins - verdict.doubt, verdict.logits(model.probabilities))
        clear &= verdict.correct == 0

        for point in np.flatnonzero(admissible & (verdict.correct < 1)).tolist():
            row, place, prediction = rows[point], int(places[rows[point]]), verdict.predictions[point]
            if not results.clear[place] and (verdict.correct[point] < results.correct[place] or clear[point]):
                self._witnesses[place] = points[point].copy()
                results.has_witness[place], results.clear[place] = True, clear[point]
                results.correct[place], results.predictions[place] = verdict.correct[point], prediction
                results.found_at[place] = record.found_at[row]
                results.direction[place] = record.direction[row, [goal.label[point], prediction]]
        return best
