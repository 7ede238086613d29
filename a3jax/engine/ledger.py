"""What is known about each image. It lives on the host, and attacks plan from it alone."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from a3jax.core.conditions import Conditions
from a3jax.core.goal import ANY_WRONG_CLASS, Rule, finite
from a3jax.core.losses import LossFunction
from a3jax.core.threat import Threat
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.model import Verdict
from a3jax.engine.outcome import Outcome
from a3jax.engine.rounds import CLEAN, Round, cost_of
from a3jax.kernels.observation import Health
from a3jax.transforms import routes, tracing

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
    # Where this radius stands among those of the evaluation.
    radii_done: int = 0
    radii: int = 1
    masked: bool = False
    rule: Rule = ANY_WRONG_CLASS  # what counts as a break
    one_hot: bool = False  # whether the labels came as such rows
    minimises: bool = False  # whether the nearest witness is wanted, and not just any

    @property
    def rivals(self) -> int:
        """How many classes can break an image."""
        return self.rule.rivals(self.classes)

    @property
    def targeted(self) -> bool:
        """Whether the user gave targets."""
        return self.rule.targeted

    def traced_loss(self, function: LossFunction) -> tracing.TracedLoss:
        return tracing.traced_loss(function, self.classes, self.targeted, self.one_hot)

    def has_gradient(self, surrogate: bool) -> bool:
        return self.differentiable or (surrogate and bool(self.surrogates))


class Ledger:
    """What is known about each image. An attack reads it to choose its next round.

    Attributes:
        survivors: The numbers of the images that are still unbroken.
        labels: Each image's true class. Under a goal function it is 0, and class 1 is a break.
        best_margin: For each image, the nearest that any pass has come to breaking it. It is 0 at a break.
        best_gaps: The same for each image and class.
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

        # The worst verified point of each image that has one, and the verdict on it.
        self.witnesses: dict[int, np.ndarray] = {}
        self.correct, self.predictions = clean.correct.copy(), clean.predictions.copy()
        # The search's best gap f_c - f_y for each class. The columns of blockers, such as y, are -inf.
        self.best_gaps = self.goal.gaps(finite(logits))
        self.best_margin = np.where(clean.predictions < 0, np.inf, self.best_gaps.max(axis=1))
        # For each try of the last round: its best gap to its target, or its margin.
        self.try_margins = np.zeros(0)

        # How each broken image fell.
        self.fell_to = np.full(count, "", object)
        self.fell_in_restart = np.full(count, -1)
        self.fell_at_passes = np.full((count, 2), -1, np.int64)  # the run's forward and backward totals
        self.fell_to_odi_steps = np.zeros(count, bool)
        self.fell_to_black_box = np.zeros(count, bool)  # after it had withstood gradients
        self.fell_with_direction = np.zeros((count, 2))  # ODI's weights on the true and the reached class

        self.skipped = np.zeros(count, bool)  # unbroken, but left out of further rounds
        self.searched = np.zeros(count, bool)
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
        """A new witness must score below this. It is 0 where nothing is left to gain."""
        return self.correct

    @property
    def survivors(self) -> np.ndarray:
        """The images that an attack could still make worse."""
        return np.flatnonzero((self.to_beat > 0) & ~self.skipped)

    @property
    def useful_gradients(self) -> int:
        """Those taken so far, without padding. It is the same for any batch size and any devices."""
        return (self.meter.passes.backward - self.meter.padding.backward) // self.problem.draws

    def rivals(self, round_: Round, numbers: np.ndarray) -> np.ndarray:
        """These tries' wrong classes: the target if there is one, and then the likeliest first."""
        ids, targets = round_.ids[numbers], round_.targets[numbers]
        logits = self.logits[round_.ranking][ids]
        logits[np.flatnonzero(targets >= 0), targets[targets >= 0]] = np.inf
        depth = 1 + max(_SORTED_RANKS, *(getattr(kernel, "target_rank", 0) for kernel in round_.kernels))
        return self.goal[ids].rivals(logits, depth)

    def enter(self, round_: Round, outcomes: Sequence[Outcome], totals: Sequence[Passes]) -> None:
        """Takes in a round's outcomes. `totals` has the run's passes at the end of each."""
        if round_.saves_ranking:
            self.logits[round_.saves_ranking] = self.logits[CLEAN].copy()
        self.try_margins = np.full(len(round_.ids), np.inf)  # a try is not run on a broken image
        winners = self._winners(outcomes, len(round_.ids))
        for outcome, passes in zip(outcomes, totals, strict=True):
            self._enter_witnesses(round_, outcome, winners[outcome.numbers], passes)
            targets = round_.targets[outcome.numbers]
            gaps = outcome.best_gaps[np.arange(len(targets)), targets]
            self.try_margins[outcome.numbers] = np.where(targets < 0, outcome.margin, gaps)
            self.health += outcome.health.sum(axis=0)
            self.rejected_points += int(outcome.rejected.sum())
        # One repeat at a time, so that no image is written twice at once, and always in the same order.
        for repeat in np.unique(round_.repeats):
            for outcome in outcomes:
                self._enter_margins(
                    round_, outcome, np.flatnonzero(round_.repeats[outcome.numbers] == repeat)
                )
        self.searched[round_.ids] = True
        for group in round_.tries:
            np.add.at(self.gradient_tries, group.ids, cost_of(group.kernels, self.classes).backward > 0)

    def absorb(self, smaller: "Ledger") -> None:
        """Takes over the witnesses found at a smaller radius, which hold at this one too."""
        ids = list(smaller.witnesses)
        self.witnesses |= smaller.witnesses
        self.health += smaller.health
        self.rejected_points += smaller.rejected_points
        self.cut_short = smaller.cut_short or self.cut_short
        self.best_margin[ids] = np.maximum(self.best_margin[ids], smaller.best_margin[ids])
        for name in ("correct", "predictions", "fell_to", "fell_at_passes", "fell_to_black_box"):
            getattr(self, name)[ids] = getattr(smaller, name)[ids]

    def _enter_witnesses(self, round_: Round, outcome: Outcome, won: np.ndarray, passes: Passes) -> None:
        won = won & (outcome.correct < self.to_beat[outcome.ids])
        falls = np.flatnonzero(won & (self.correct[outcome.ids] > 0.5) & (outcome.correct <= 0.5))
        for group in np.unique(round_.groups[outcome.numbers[falls]]):
            rows, kernels = falls[round_.groups[outcome.numbers[falls]] == group], round_.tries[group].kernels
            ids = outcome.ids[rows]
            odi_steps = cost_of([kernel for kernel in kernels if kernel.diversifies], self.classes).forward
            self.fell_to[ids], self.fell_in_restart[ids] = round_.attack, round_.restart
            self.fell_at_passes[ids] = passes
            self.fell_to_odi_steps[ids] = (odi_steps > 0) & (outcome.found_at[rows] <= odi_steps)
            had_fair_tries = self.gradient_tries[ids] >= min(_FAIR_TRIES, self.problem.rivals)
            self.fell_to_black_box[ids] = any(kernel.black_box for kernel in kernels) & had_fair_tries
            self.fell_with_direction[ids] = outcome.direction[rows]

        # Copies if a better witness may follow, so that this one's memory can be freed. Else views.
        problem, ids = self.problem, outcome.ids[won]
        may_improve = problem.draws > 1 or problem.minimises or problem.radii_done + 1 < problem.radii
        keep = np.array if may_improve else np.asarray
        places = np.flatnonzero(won[outcome.has_witness])
        self.witnesses |= zip(ids.tolist(), (keep(outcome.witnesses[place]) for place in places), strict=True)
        self.correct[ids], self.predictions[ids] = outcome.correct[won], outcome.predictions[won]

    def _enter_margins(self, round_: Round, outcome: Outcome, rows: np.ndarray) -> None:
        ids = outcome.ids[rows]
        if round_.saves_ranking:
            self.logits[round_.saves_ranking][ids] = outcome.logits[rows]
        # A margin above 0 is kept only where the verdict agrees with it.
        ceiling = np.where(self.correct[ids] > 0.5, np.float32(0), np.inf)
        self.best_margin[ids] = np.maximum(self.best_margin[ids], np.minimum(outcome.margin[rows], ceiling))
        self.best_gaps[ids] = np.maximum(self.best_gaps[ids], outcome.best_gaps[rows])

    def _winners(self, outcomes: Sequence[Outcome], tries: int) -> np.ndarray:
        """For each try, whether its witness is the one to keep, however the tries were batched."""
        winners = np.zeros(tries, bool)
        if outcomes:
            numbers, ids, correct, clear = (
                np.concatenate([getattr(outcome, name)[outcome.has_witness] for outcome in outcomes])
                for name in ("numbers", "ids", "correct", "clear")
            )
            best_first = np.lexsort((numbers, ~clear, correct))
            winners[numbers[best_first[np.unique(ids[best_first], return_index=True)[1]]]] = True
        return winners
