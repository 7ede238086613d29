"""What counts as a break.

Every goal has *blockers*, the classes that the attack must overtake: the label, the label and a reject
class, or all but a target. A goal function g gives the scores [0, g], of which class 0 is the blocker.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.foreign import without_torch
from a3jax.core.pytrees import traced_fields

# Stands in for infinite logits. Differences of it still fit in float32.
HUGE = 1e30

# `Goal.tempered` shrinks the excess e of a reject logit to T · log(1 + e / T), where T is this.
_TEMPERING = 0.02

GoalChoice = Callable[[Any, Any], Any] | str | None


@dataclasses.dataclass(frozen=True)
class TopK:
    k: int

    def __call__(self, logits: jax.Array, label: jax.Array) -> jax.Array:
        return Goal(jnp.asarray(label), rule=Rule(top_k=self.k)).margin(logits)


def top_k(k: int) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """The goal of top-k accuracy, which is to push the label out of the k highest logits.

    As `goal`, it is searched class by class, and "top-5" means the same as `top_k(5)`. Your own goal may
    call it too. It returns the k-th highest wrong logit less the true one.
    """
    if not _is_whole(k) or k < 1:
        raise InputError(f"The k of top-k accuracy must be a whole number, at least 1, and is {k!r}.")
    return TopK(int(k))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Rule:
    """The kind of goal, which all the images share and which is static under jit. By default any wrong class.

    Attributes:
        targeted: Whether each image has a target.
        reject_class: The class that means "rejected", which is no break.
        top_k: How many classes must overtake the label.
        function: The user's goal function. Once the model is known, it is a `GoalFunction`.
    """

    targeted: bool = False
    reject_class: int | None = None
    top_k: int = 1
    function: Any = None

    @classmethod
    def read(cls, goal: GoalChoice, reject_class: Any, targeted: bool) -> "Rule":
        if isinstance(goal, str) and (match := re.fullmatch(r"top-([0-9]{1,9})", goal)):
            goal = top_k(int(match[1]))
        if goal is not None and not callable(goal):
            raise InputError(
                f"The goal {goal!r} is unknown. Pass a function goal(output, label), or 'top-5'."
            )
        if goal is not None and (targeted or reject_class is not None):
            other = "targets" if targeted else "reject_class"
            raise InputError(
                f"goal and {other} both say what counts as a break. Give one, or a goal function that asks "
                "for both with jnp.minimum."
            )
        if reject_class is not None:
            if not _is_whole(reject_class) or reject_class < 0:
                raise InputError(f"reject_class must be a class number, from 0, and is {reject_class!r}.")
            reject_class = int(reject_class)
        return cls(top_k=goal.k) if isinstance(goal, TopK) else cls(targeted, reject_class, function=goal)

    @classmethod
    def from_saved(cls, targeted: bool, saved: dict[str, Any]) -> "Rule":
        """Rebuilds a rule from a saved run's goal, which holds its `settings` among other entries."""
        return cls(targeted, **{name: saved[name] for name in _SETTINGS if name in saved})

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that a saved run records, unless at their default. Targets and functions are hashed."""
        values = {name: getattr(self, name) for name in _SETTINGS}
        return {name: value for name, value in values.items() if value != getattr(ANY_WRONG_CLASS, name)}

    @property
    def phrases(self) -> dict[str, str]:
        """A phrase for each of its `settings`, which can follow "with" in a report."""
        words = {
            "reject_class": f"class {self.reject_class} as rejection",
            "top_k": f"top-{self.top_k} accuracy",
        }
        return {name: words[name] for name in self.settings}

    @property
    def balances(self) -> bool:
        """Whether a break needs several gaps between logits to close at once."""
        return self.targeted or self.reject_class is not None or self.top_k > 1

    @property
    def needs_margin(self) -> bool:
        """Whether cross-entropy and DLR would lead elsewhere, so that the margin takes their place."""
        return not self.targeted and (self.balances or self.function is not None)

    @property
    def is_met_by_nan(self) -> bool:
        """Whether NaN logits break an image. They are wrong, but meet no target, acceptance or function."""
        return not self.targeted and self.reject_class is None and self.function is None

    def classes(self, outputs: int) -> int:
        """How many scores the search sees of a model with so many outputs."""
        return outputs if self.function is None else 2

    def rivals(self, classes: int) -> int:
        """How many classes can break an image."""
        blockers = 1 if self.reject_class is None else 2
        return 1 if self.targeted else classes - blockers

    def example(self, count: int) -> "Goal":
        """A dummy goal for `count` images, with the shapes and types of a real one."""
        labels = np.zeros(count, np.int32)
        row = None if self.function is None else self.function.label_type
        given = jax.tree.map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), row)
        return Goal(labels, labels if self.targeted else None, given, self)


ANY_WRONG_CLASS = Rule()
_SETTINGS = [field.name for field in dataclasses.fields(Rule) if field.name not in ("targeted", "function")]


@traced_fields
class Goal:
    """The goal for one image, or for each image of a batch. Its methods take NumPy or JAX logits.

    Attributes:
        target: The only class that counts, or None.
        given: What a user's goal or loss function gets in place of the label.
    """

    label: Any
    target: Any = None
    given: Any = None
    rule: Rule = ANY_WRONG_CLASS

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: Any) -> "Goal":
        return jax.tree.map(lambda array: array[rows], self)

    @property
    def when_clean(self) -> "Goal":
        """The goal by which a clean image counts as misclassified. It ignores targets and a reject class."""
        return self if self.rule.top_k > 1 or self.rule.function is not None else Goal(self.label)

    def blocks(self, classes: Any) -> Any:
        """Whether each of these classes, which lie along the last axis, is a blocker."""
        if self.target is not None:
            return classes != self.target[..., None]
        is_label = classes == self.label[..., None]
        return is_label if self.rule.reject_class is None else is_label | (classes == self.rule.reject_class)

    def is_met(self, logits: Any) -> Any:
        """Whether these logits meet the goal. A tie goes to the first class, as in `argmax`."""
        library, classes = logits.__array_namespace__(), np.arange(logits.shape[-1], dtype=np.int32)
        if self.rule.top_k == 1:
            met = ~self.blocks(logits.argmax(axis=-1, keepdims=True))[..., 0]
        else:
            own = logits.max(axis=-1, where=self.blocks(classes), initial=-np.inf, keepdims=True)
            ahead = (logits > own) | ((logits == own) & (classes < self.label[..., None]))
            met = ahead.sum(axis=-1) >= self.rule.top_k
        return library.where(library.isnan(logits).any(axis=-1), self.rule.is_met_by_nan, met)

    def tempered(self, logits: Any) -> Any:
        """The logits, with a reject logit that outweighs all the others brought down to just above them.

        A defence may reject by a logit of 10,000. The points on the way to a confident mistake would then
        seem further from a break than the clean image.
        """
        if (reject := self.rule.reject_class) is None:
            return logits
        library, is_reject = logits.__array_namespace__(), np.arange(logits.shape[-1]) == reject
        others = library.where(is_reject, -np.inf, logits)
        best = others.max(axis=-1, keepdims=True)
        total = best + library.log(library.exp(others - best).sum(axis=-1, keepdims=True))
        excess = library.maximum(logits[..., reject, None] - total, 0)
        lowered = total + _TEMPERING * library.log1p(excess / _TEMPERING)
        return library.where(is_reject & (excess > 0), lowered, logits)

    def gaps(self, logits: Any) -> Any:
        """How near each class is to meeting the goal: its logit less the best blocker's. Blockers get -inf.

        Under top-k, k classes must pass the label together, so every gap is capped at the k-th largest.
        """
        library, top, logits = logits.__array_namespace__(), self.rule.top_k, self.tempered(logits)
        blockers = self.blocks(np.arange(logits.shape[-1], dtype=np.int32))
        best = logits.max(axis=-1, where=blockers, initial=-np.inf, keepdims=True)
        gaps = library.where(blockers, -np.inf, logits) - best
        if top == 1:
            return gaps
        last = np.partition(gaps, -top)[..., -top] if library is np else jax.lax.top_k(gaps, top)[0][..., -1]
        return library.where(gaps > last[..., None], last[..., None], gaps)

    def margin(self, logits: jax.Array) -> jax.Array:
        """For one image: the best gap, which is positive where the goal is met."""
        gaps = self.gaps(jnp.asarray(logits))
        return gaps[jnp.argmax(gaps)]  # unlike a maximum's, its gradient follows one class in a tie

    def judge(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For one image's logits, which need not be finite: the margin, and whether the goal is met."""
        undefined = jnp.inf if self.rule.is_met_by_nan else -jnp.inf
        return jnp.where(jnp.isnan(logits).any(), undefined, self.margin(finite(logits))), self.is_met(logits)

    def rivals(self, logits: Any, depth: int | None = None) -> Any:
        """For a batch: the classes that can break each image, the likeliest first.

        There is a column for each wrong class, and any spare column repeats the likeliest. With a `depth`,
        which needs NumPy logits, only the first `depth` columns are sure to be in order.
        """
        library, classes = logits.__array_namespace__(), logits.shape[1]
        if self.target is not None:
            return library.repeat(self.target[:, None], classes - 1, axis=1)
        keys = library.where(self.blocks(np.arange(classes, dtype=np.int32)), np.inf, -logits)
        count = self.rule.rivals(classes)
        if depth is None or classes <= 2 * depth:
            order = library.argsort(keys, axis=1, stable=True)
        else:
            order = np.argpartition(keys, (depth, count), axis=1)
            top = np.sort(order[:, :depth])
            ranking = np.take_along_axis(keys, top, 1).argsort(stable=True)
            order[:, :depth] = np.take_along_axis(top, ranking, 1)
        return library.concat([order[:, :count], order[:, : classes - 1 - count]], axis=1).astype(np.int32)


def finite(logits: Any) -> Any:
    return logits.__array_namespace__().nan_to_num(logits, posinf=HUGE, neginf=-HUGE)


def _is_whole(number: Any) -> bool:
    array = np.asarray(without_torch(number))
    return array.ndim == 0 and array.dtype.kind in "iu"
