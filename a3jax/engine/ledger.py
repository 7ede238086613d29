"""What is known about each image. It lives on the host, and attacks plan from it alone."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from a3jax.core.conditions import Conditions
from a3jax.core.goal import ANY_WRONG_CLASS, Rule, finite
from a3jax.core.images import Images, chunks
from a3jax.core.losses import LossFunction
from a3jax.core.threat import Threat
from a3jax.engine import batches
from a3jax.engine.archive import Arrays
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.rounds import CLEAN, Outcome, Round, cost_of
from a3jax.engine.verdict import Verdict
from a3jax.kernels.observation import Health
from a3jax.transforms import user_functions
from a3jax.transforms.gradients import routes

# One or two restarts can miss the best class of a sound model, so they are no evidence against gradients.
_FAIR_TRIES = 4
# With thousands of classes, only so many are sorted, or as many as a kernel's `target_rank` needs.
_SORTED_RANKS = 500


@dataclasses.dataclass(frozen=True)
class Problem:
    """What an attack may know before it starts.

    Attributes:
        threat: The threat model.
        images: The number of images.
        classes: The number of classes.
    """

    threat: Threat
    images: int
    classes: int
    differentiable: bool = True
    gradients_trusted: bool = True
    surrogates: frozenset[str] = frozenset()  # the operations that can get a surrogate gradient
    choices: routes.Survey = routes.Survey()  # noqa: RUF009 (it is a tuple)
    draws: int = 1  # the passes behind each gradient of a randomised model
    # An evaluation attacks its radii from the largest down. So many are done, out of `radii`.
    radii_done: int = 0
    radii: int = 1
    masked: bool = False  # whether a mask limits the pixels that may change
    rule: Rule = ANY_WRONG_CLASS  # what counts as a break
    one_hot: bool = False  # whether the user's labels were one-hot rows
    minimises: bool = False  # whether the nearest witness is wanted, and not just any

    @property
    def rivals(self) -> int:
        """How many classes can break an image."""
        return self.rule.rivals(self.classes)

    @property
    def targeted(self) -> bool:
        """Whether the user gave targets."""
        return self.rule.targeted

    def traced_loss(self, function: LossFunction) -> user_functions.TracedFunction:
        return user_functions.traced_loss(function, self.classes, self.targeted, self.one_hot)

    def has_gradient(self, surrogate: bool) -> bool:
        return self.differentiable or (surrogate and bool(self.surrogates))


class Ledger:
    """What is known about each image. An attack reads it to choose its next round.

    Attributes:
        survivors: The numbers of the images that are still unbroken. In a search for minimal distances,
            where a nearer witness replaces a further one, the broken ones stay among them.
        labels: Each image's true class. Under a goal function it is 0, and class 1 is a break.
        best_margin: For each image, the nearest that any pass has come to breaking it. It is 0 or more once
            the image is broken.
        best_gaps: The same for each image and class.
        distances: The distance from each image to its witness. It is 0 for a misclassified image, and
            infinite with no witness.
        problem: What was known before the attack started.
    """

    def __init__(
        self,
        problem: Problem,
        labels: np.ndarray,
        clean: Verdict,
        logits: np.ndarray,
        meter: Meter | None = None,
        conditions: Conditions | None = None,
    ) -> None:
        count = len(labels)
        self.problem, self.threat, self.classes = problem, problem.threat, problem.classes
        self.conditions = conditions or Conditions()
        self.goal = self.conditions.goal(labels)
        self.labels, self.meter = self.goal.label, meter or Meter()
        self.clean_correct, self.clean_predictions = clean.correct.copy(), clean.predictions.copy()
        # Logits that order each image's wrong classes, by the name of the pass that saw them.
        self.logits = {CLEAN: logits}

        # The worst verified point of each image that has one, and the verdict on it. `correct` is 1 for an
        # unbroken image and 0 for a broken one. For a randomised model it is a share of the draws.
        self.witnesses: dict[int, np.ndarray] = {}
        self.correct, self.predictions = clean.correct.copy(), clean.predictions.copy()
        self.distances = np.where(clean.correct > 0.5, np.inf, 0)
        # The search's best gap f_c - f_y for each class. It is -inf for classes that can't win, such as y.
        self.best_gaps = self.goal.gaps(finite(logits))
        self.best_margin = np.where(clean.predictions < 0, np.inf, self.best_gaps.max(axis=1))
        # For each try of the last round: its gap to its target or its margin, and its witness's distance.
        self.try_margins, self.try_distances = np.zeros((2, 0))

        # How each broken image fell, which is to say by which attack and when it was broken.
        self.fell_to = np.full(count, "", object)
        self.fell_in_restart = np.full(count, -1)
        self.fell_at_passes = np.full((count, 2), -1, np.int64)  # the run's forward and backward totals
        self.fell_to_odi_steps = np.zeros(count, bool)
        self.fell_to_black_box = np.zeros(count, bool)  # after it had withstood gradients
        self.fell_with_direction = np.zeros((count, 2))  # ODI's weights on the true and the reached class

        self.searched = np.zeros(count, bool)
        # An image that withstood a larger radius gets one search here, in case large steps misled.
        self._withstood_more, self._skipped = np.zeros((2, count), bool)
        self._smallest_threat = self.threat  # the smallest whose results this ledger holds
        self.gradient_tries = np.zeros(count, np.int32)
        self.health = np.zeros(len(Health), np.int64)
        self.rejected_points = 0
        self.took_detours = False  # whether some tries have changed each of the model's hard choices
        # Set by an attack with a stopping rule: whether it ran out of gradients while images still fell.
        self.cut_short: bool | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def to_beat(self) -> np.ndarray:
        """For each image, the `correct` that a new witness must get below. At 0, nothing is left to gain."""
        return self.clean_correct if self.problem.minimises else self.correct

    @property
    def survivors(self) -> np.ndarray:
        """The images that an attack could still make worse."""
        return np.flatnonzero((self.to_beat > 0) & ~self._skipped)

    @property
    def useful_gradients(self) -> int:
        """The gradients taken so far, without padding, so the count is the same on any hardware."""
        return (self.meter.passes.backward - self.meter.padding.backward) // self.problem.draws

    def rivals(self, round_: Round, numbers: np.ndarray) -> np.ndarray:
        """The wrong classes of the round's tries `numbers`: any target first, and then the likeliest."""
        ids, targets = round_.ids[numbers], round_.targets[numbers]
        logits = self.logits[round_.ranking][ids]
        logits[np.flatnonzero(targets >= 0), targets[targets >= 0]] = np.inf
        depth = 1 + max(_SORTED_RANKS, *(getattr(kernel, "target_rank", 0) for kernel in round_.kernels))
        return self.goal[ids].rivals(logits, depth)

    def worst_points(self, ids: np.ndarray, clean: Any) -> np.ndarray:
        """Each image's witness if it has one, and else its row of `clean`."""
        points = np.array(clean)
        for row, image in enumerate(ids.tolist()):
            points[row] = self.witnesses.get(image, points[row])
        return points

    def enter(
        self, round_: Round, outcomes: Sequence[Outcome], totals: Sequence[Passes], images: Images
    ) -> None:
        """Records a round's outcomes. `totals` has the run's passes so far at the end of each outcome."""
        if round_.saves_ranking:
            self.logits[round_.saves_ranking] = self.logits[CLEAN].copy()
        # A try is not run on a broken image, so it may have no outcome.
        self.try_margins, self.try_distances = np.full((2, len(round_.ids)), np.inf)
        if outcomes:
            tried = batches.join([outcome._replace(witnesses=None) for outcome in outcomes])
            witnesses = [witness for outcome in outcomes for witness in outcome.witnesses]
            passes = np.repeat(totals, [len(outcome.witnesses) for outcome in outcomes], axis=0)
            self._enter_witnesses(round_, batches.take(tried, tried.has_witness), witnesses, passes, images)
            self._enter_margins(round_, tried)
        self.searched[round_.ids] = True
        for group in round_.tries:
            cost = cost_of(group.kernels, self.classes)
            np.add.at(self.gradient_tries, group.ids, cost.backward > 0)
            if cost.forward > 1:
                self._skipped = self._withstood_more & self.searched

    @contextlib.contextmanager
    def on_routes(self, count: int) -> Iterator[None]:
        """Encloses rounds that force `count` routes through the model's hard choices.

        A margin on a forced route is not the model's own, so unbroken images get their old ones back.
        """
        self.took_detours = count >= len(self.problem.choices.ranks)
        margins, gaps = self.best_margin.copy(), self.best_gaps.copy()
        yield
        unbroken = self.correct > 0
        self.best_margin[unbroken], self.best_gaps[unbroken] = margins[unbroken], gaps[unbroken]

    def adopt(self, found: Arrays) -> Iterator[int]:
        """Keeps the witnesses from `judge.review_earlier` that beat the ledger's. Yields their images."""
        wants_nearer = self.problem.radii > 1 or self.problem.minimises
        for row, image in enumerate(found["ids"].tolist()):
            correct, distance = found["correct"][row], found["distances"][row]
            is_nearer = correct == 0 and distance < self.distances[image]
            if correct < self.correct[image] or (wants_nearer and is_nearer):
                self.witnesses[image], self.distances[image] = found["witnesses"][row], distance
                self.correct[image], self.predictions[image] = correct, found["predictions"][row]
                self.best_margin[image] = max(self.best_margin[image], found["margins"][row])
                self.fell_to[image], self.fell_at_passes[image] = str(found["attack"]), self.meter.passes
                self.searched[image] = True
                yield image

    def inherit(self, larger: "Ledger") -> None:
        """Counts an image as broken if its witness from a larger radius holds at this one too."""
        self.correct[self.threat.reaches(larger.distances)] = 0
        self._withstood_more = larger.searched & ~larger._smallest_threat.reaches(larger.distances)

    def absorb(self, smaller: "Ledger") -> None:
        """Takes over the witnesses found at a smaller radius, which hold at this one too."""
        ids, self._smallest_threat = list(smaller.witnesses), smaller.threat
        self.witnesses |= smaller.witnesses
        self.health += smaller.health
        self.rejected_points += smaller.rejected_points
        self.cut_short = smaller.cut_short or self.cut_short
        self.best_margin[ids] = np.maximum(self.best_margin[ids], smaller.best_margin[ids])
        for name in ("correct", "predictions", "distances", "fell_to", "fell_at_passes", "fell_to_black_box"):
            getattr(self, name)[ids] = getattr(smaller, name)[ids]

    def rescore(self, fresh: Verdict) -> None:
        """Replaces a randomised model's scores, whose lowest were kept, with unbiased ones on new keys."""
        self.predictions, self.correct = fresh.predictions, fresh.correct
        unmoved = np.setdiff1d(np.arange(len(self)), list(self.witnesses))
        self.clean_correct[unmoved] = self.correct[unmoved]
        self.clean_predictions[unmoved] = self.predictions[unmoved]

    def _enter_witnesses(
        self, round_: Round, found: Outcome, witnesses: list[np.ndarray], passes: np.ndarray, images: Images
    ) -> None:
        """Keeps each image's best witness, and how it fell. `found` and `passes` have a row for each."""
        problem, distances = self.problem, np.zeros(len(witnesses))
        for chunk in chunks((len(witnesses), *images.shape[1:])):
            distances[chunk] = self.threat.distances(np.stack(witnesses[chunk]), images[found.ids[chunk]])
        self.try_distances[found.numbers] = distances
        # Each image's best witness, however the tries were batched.
        scores, known = (distances, self.distances) if problem.minimises else (found.correct, self.correct)
        best_first = np.lexsort((found.numbers, ~found.clear, scores))
        won = best_first[np.unique(found.ids[best_first], return_index=True)[1]]
        won = won[scores[won] < known[found.ids[won]]]

        falls = won[(self.correct[found.ids[won]] > 0.5) & (found.correct[won] <= 0.5)]
        groups = round_.groups[found.numbers[falls]]
        for group in np.unique(groups):
            rows, kernels = falls[groups == group], round_.tries[group].kernels
            ids = found.ids[rows]
            odi_steps = cost_of([kernel for kernel in kernels if kernel.diversifies], self.classes).forward
            had_fair_tries = self.gradient_tries[ids] >= min(_FAIR_TRIES, problem.rivals)
            self.fell_to[ids], self.fell_in_restart[ids] = round_.attack, round_.restart
            self.fell_at_passes[ids], self.fell_with_direction[ids] = passes[rows], found.direction[rows]
            self.fell_to_odi_steps[ids] = (odi_steps > 0) & (found.found_at[rows] <= odi_steps)
            self.fell_to_black_box[ids] = any(kernel.black_box for kernel in kernels) & had_fair_tries

        # A view keeps its whole array alive, so a witness that a better one may replace is copied.
        may_improve = problem.draws > 1 or problem.minimises or problem.radii_done + 1 < problem.radii
        ids = found.ids[won]
        for image, row in zip(ids.tolist(), won, strict=True):
            self.witnesses[image] = witnesses[row].copy() if may_improve else witnesses[row]
        self.correct[ids], self.predictions[ids] = found.correct[won], found.predictions[won]
        self.distances[ids] = distances[won]

    def _enter_margins(self, round_: Round, tried: Outcome) -> None:
        targets, repeats = round_.targets[tried.numbers], round_.repeats[tried.numbers]
        gaps = tried.best_gaps[np.arange(len(targets)), targets]
        self.try_margins[tried.numbers] = np.where(targets < 0, tried.margin, gaps)
        self.health += tried.health.sum(axis=0)
        self.rejected_points += int(tried.rejected.sum())
        # A margin above 0 is kept only where the verdict agrees with it.
        ceilings = np.where(self.correct[tried.ids] > 0.5, 0, np.inf)
        np.maximum.at(self.best_margin, tried.ids, np.minimum(tried.margin, ceilings))
        # One repeat at a time, so that no image is written twice at once, and always in the same order.
        for repeat in np.unique(repeats):
            rows = repeats == repeat
            ids = tried.ids[rows]
            self.best_gaps[ids] = np.maximum(self.best_gaps[ids], tried.best_gaps[rows])
            if round_.saves_ranking:
                self.logits[round_.saves_ranking][ids] = tried.logits[rows]
