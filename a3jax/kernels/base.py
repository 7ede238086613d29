"""What a kernel is, and the messages that it trades with the engine."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from a3jax.core import losses
from a3jax.core.errors import InputError
from a3jax.core.goal import ANY_WRONG_CLASS, Goal, Rule
from a3jax.core.losses import Loss, Objective
from a3jax.core.sparse import Sparse
from a3jax.core.threat import Threat

T = TypeVar("T")


class Task(NamedTuple):
    """The image under attack.

    Attributes:
        clean: The image as it was given.
        label: Its true class.
        rivals: The wrong classes, likeliest first. With a target, every entry is the target. A
            reject class is left out, and the likeliest is repeated at the end.
        mask: The pixels that may change, or None. The threat and the gradient already allow for it.
        target: The only class that counts as a break, or None. `aim` already allows for it.
        given: What a goal function gets as its label. There are then two classes, and class 1 is a break.
        rule: The rest of the goal, which `aim` allows for too.
    """

    clean: jax.Array
    label: jax.Array
    rivals: jax.Array
    mask: jax.Array | None = None
    target: jax.Array | None = None
    given: Any = None
    rule: Rule = ANY_WRONG_CLASS

    @classmethod
    def of(cls, clean: Any, goal: Goal, rivals: Any, mask: Any) -> "Task":
        """Makes the task of one image, or those of a batch, from its goal."""
        return cls(clean, goal.label, rivals, mask, goal.target, goal.given, goal.rule)

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self.rivals.shape[-1] + 1

    @property
    def goal(self) -> Goal:
        return Goal(self.label, self.target, self.given, self.rule)

    def aim(self, loss: Any = Loss.MARGIN, target_rank: ArrayLike = 0) -> Objective:
        """The objective of a query.

        Args:
            loss: A built-in loss or its name, or a field of the kernel that holds any loss.
            target_rank: From 1, the margin and targeted DLR aim at the wrong class of this rank.
        """
        if callable(loss):
            raise InputError("Keep a loss function in a field of the kernel, and pass that field to aim.")
        loss = losses.read_loss(loss) if isinstance(loss, str) else loss
        rank = jnp.asarray(target_rank)
        replacements = {Loss.WEIGHTED: Loss.GAP}
        if self.rule.needs_margin:
            replacements |= dict.fromkeys((Loss.CROSS_ENTROPY, Loss.DLR), Loss.MARGIN)
            replacements[Loss.TARGETED_DLR] = Loss.GAP
        elif self.target is not None:  # the goal has chosen the class already
            replacements[Loss.TARGETED_DLR] = Loss.DLR
        for asked, used in replacements.items():
            loss = jnp.where(loss == asked, used, loss)
        loss = jnp.where((loss == Loss.MARGIN) & (rank > 0), Loss.GAP, loss)
        # Under top-k, k classes must overtake the label: the likeliest k - 1, and the one of that rank.
        top = self.rule.top_k
        rivals = jnp.append(self.rivals[: top - 1], self.rivals[jnp.maximum(rank, top) - 1])
        return losses.objective(loss, losses.gap_weights(self.label, rivals, self.classes))


class Query(NamedTuple):
    """Where the kernel wants the model run next, and which loss it wants there.

    Attributes:
        point: An input for the model, shaped like the clean image.
        objective: From `Task.aim`.
        smoothing: For a kernel that `smooths`, the width of the surrogate gradient of ReLUs.
        widening: Likewise, for the operations that can hide a gradient.
        route: The hard choices that the try forces. a3jax keeps it from one query to the next.
    """

    point: jax.Array
    objective: Objective
    smoothing: ArrayLike = np.float32(0)
    widening: ArrayLike = np.float32(0)
    route: Any = None


class Reply(NamedTuple):
    """The model's answer to a query.

    Attributes:
        loss: The value of the query's objective.
        misclassified: Whether the point breaks the image.
        gradient: The objective's gradient. It is finite, and zero outside the mask or if none was asked for.
        gap_error: How far rounding may have moved a gap between logits, if the search runs below float32.
        margin: It is positive where the point breaks the image by more than rounding.
    """

    loss: jax.Array
    misclassified: jax.Array
    gradient: jax.Array
    gap_error: ArrayLike = np.float32(0)
    margin: Any = np.float32(0)


class Kernel(abc.ABC):
    """One search of one image, as a state machine that never calls the model itself.

    a3jax calls `init`, and then alternates a pass of the model with `step`. It keeps the best point that
    any pass saw. The next kernel of the same try starts from the point of the last query, which is not
    evaluated. Decorate a subclass with `traced_fields`. Its fields are numbers or losses, and are traced,
    so new settings compile nothing and each row of a batch can have its own.

    Attributes:
        norms: The names of the norms that it is defined for, or None for any but L0 and patches.
        projects: Whether it keeps its queries within the threat. If not, each one is projected for it.
        black_box: Whether it uses no gradients, so that its successes suggest that they are masked.
        smooths: Whether it asks for surrogate gradients, through `Query.smoothing` and `Query.widening`.
        leaves_ball: Whether it queries outside the ball on purpose. Those points don't count.
        minimises: Whether it goes on after a break, so that the nearest misclassified point is kept.
        diversifies: Whether it follows a direction among the logits, which ADI observes.
    """

    norms: ClassVar[tuple[str, ...] | None] = None
    projects: ClassVar[bool] = False
    black_box: ClassVar[bool] = False
    smooths: ClassVar[bool] = False
    leaves_ball: ClassVar[bool] = False
    minimises: ClassVar[bool] = False
    diversifies: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if {"init", "step"} & vars(cls).keys() and "projects" not in vars(cls):
            cls.projects = False  # a new `init` or `step` may not project as the parent's did

    @classmethod
    def suits(cls, threat: Threat) -> bool:
        """Whether it is defined for a threat. Plain steps fail under L0 and patches, so those are opt-in."""
        return not isinstance(threat, Sparse) if cls.norms is None else threat.name in cls.norms

    def phases(self, threat: Threat) -> tuple["Kernel", ...]:
        """The kernels that run in this one's place under a threat. Usually that is just this one."""
        return (self,)

    def passes(self, classes: int) -> Sequence[bool]:
        """One entry for each pass of the model: whether it needs the gradient. Called on the host."""
        return ()

    @abc.abstractmethod
    def init(self, threat: Threat, task: Task, start: jax.Array, key: jax.Array) -> tuple[Query, Any]:
        """The first query and state. The state is None, or any tree of arrays and random keys."""

    def step(
        self, threat: Threat, task: Task, query: Query, state: Any, reply: Reply, index: jax.Array
    ) -> tuple[Query, Any]:
        """The next query and state, given the reply to pass number `index`, counted from 0."""
        return query, state


def select(condition: ArrayLike, chosen: T, other: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def when(condition: ArrayLike, compute: Callable[[], jax.Array], otherwise: jax.Array) -> jax.Array:
    """Gives `compute()` if the condition holds. Unlike in `lax.cond`, `vmap` skips it if no row needs it."""

    def once(state: Any) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros_like(state[0]), compute().astype(otherwise.dtype)  # they can differ in 64-bit mode

    return jax.lax.while_loop(lambda state: state[0], once, (condition, otherwise))[1]
