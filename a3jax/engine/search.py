"""One thread's search, which takes some of a round's tries to their end.

The tries queue for the slots of a pool. A *launch* starts one step on the devices, without waiting for it.
It takes a whole batch of tries that want the same kind of pass, so a row whose try has ended goes to another
at once. A try whose point is clearly misclassified *claims* a witness, and stands still until it is judged.

The host reads claims and verdicts a fixed number of launches late. It therefore never leaves an accelerator
idle, and makes the same choices every time.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from a3jax.engine.archive import Arrays
from a3jax.engine.batches import ResidentImages
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.devices import Devices
from a3jax.engine.judge import Judge
from a3jax.engine.ledger import Ledger
from a3jax.engine.pool import Pool, RowStatus
from a3jax.engine.search_model import SearchModel
from a3jax.engine.timetable import Timetable
from a3jax.kernels import Task
from a3jax.kernels.batch import Position

# On an accelerator, the launches after which the host reads a step's results, and then a verdict's.
_STEP_DELAY, _VERDICT_DELAY = 2, 8
# After a rejected claim, a try can't claim again for a third of its steps so far, or at most this many.
_LONGEST_PAUSE = 32
_NEVER = np.iinfo(np.int32).max
# A slot's status. A try that has ENDED is far from a break, and only has its results to hand in, while a
# CANDIDATE's point needs a verdict. These are plain integers, since NumPy is slow to compare with an enum.
FREE, RUNNING, ENDED, CANDIDATE, WITH_JUDGE = range(5)


class Slots(NamedTuple):
    """What the host knows of each slot of the pool. The devices hold equal, consecutive shares of them."""

    status: np.ndarray
    place: np.ndarray  # the index of its try in `Search.numbers`
    step: np.ndarray  # the try's next step
    halts_from: np.ndarray  # the step from which a claim stops the try


class UnreadStep(NamedTuple):
    """A step whose results the host has not read yet."""

    launch: Any  # the launch's number
    slots: Any
    steps: Any  # how many each try had taken, with this one
    gradient: Any  # whether the pass took gradients
    row_status: Any  # the columns of `RowStatus`, as one array


class Review(NamedTuple):
    """A batch of stopped tries that has been handed to the judge."""

    launch: Any
    slots: Any
    ruling: Any  # what `Judge.review` gives, or a future of that

    def resolved(self) -> "Review":
        return self._replace(ruling=self.ruling.result()) if isinstance(self.ruling, Future) else self


class Search:
    """Runs some of a round's tries to their end. `numbers` has their places in the round, longest first."""

    def __init__(
        self,
        model: SearchModel,
        images: ResidentImages,
        ledger: Ledger,
        timetable: Timetable,
        numbers: np.ndarray,
    ) -> None:
        round_, on_host, sizes = timetable.round, model.traced.devices.platform.on_host, model.sizes
        names = ledger.problem.radii_done, round_.attack, round_.restart, int(numbers[0])
        self.numbers, self.finished, self._meter = numbers, False, Meter(names)
        self.judge = Judge(model, images.images, ledger, round_, numbers, Meter((*names, "judge")))
        self._model, self._images, self._ledger, self._timetable = model, images, ledger, timetable
        self._groups, self._lengths = round_.groups[numbers], timetable.lengths[numbers]
        self._smooths, self._devices = any(k.smooths for k in round_.kernels), len(model.traced.devices)

        # The largest batch with a gradient and without. A large batch is one more program to compile, which
        # forward passes and precise rounds rarely repay.
        forward_passes = self._lengths.sum() - timetable.wants_gradient.sum(axis=1)[self._groups].sum()
        repays = forward_passes >= model.traced.devices.platform.passes_per_program
        self._largest = {
            True: sizes.small if round_.precise and not on_host else sizes.large,
            False: sizes.large if repays else sizes.small,
        }
        runs_ahead = not (on_host or model.has_callbacks)  # a callback may not be safe on two threads
        self._step_delay, self._verdict_delay = (_STEP_DELAY, _VERDICT_DELAY) if runs_ahead else (0, 0)

        self._pool = Pool(model, ledger.problem, timetable.kinds)
        self._slots = Slots(*np.zeros((len(Slots._fields), self._pool.capacity), np.int32))
        self._admitted = self._launches = 0
        self._unread: list[UnreadStep] = []
        self._reviews: list[Review] = []

    @property
    def meter(self) -> Meter:
        """The passes of this search so far, with those of its judge."""
        return self._meter.plus(self.judge.meter)

    def steps(self, on: Devices) -> Iterator[None]:
        """Runs the tries to their end, and yields between launches, where it can be saved or dropped."""
        self._on = on
        self._pool.open(on)
        with ThreadPoolExecutor(1, "a3jax-judge") as self._judges_thread:
            while self._waiting or (self._slots.status != FREE).any():
                self._admit()
                if launch := self._next_launch():
                    self._take_step(*launch)
                else:
                    self._wait()
                self._catch_up()
                yield
        self.finished = True
        del self._pool

    @property
    def _waiting(self) -> int:
        return len(self.numbers) - self._admitted

    def _choose(self, eligible: np.ndarray, size: int, priority: np.ndarray | int = 0) -> np.ndarray:
        """Picks a batch of `size` eligible slots, by priority within each device's share. Padding is -1."""
        keys = np.where(eligible, -priority, np.inf).reshape(self._devices, -1)
        slots = np.argsort(keys, axis=1, kind="stable")[:, : size // self._devices]
        slots += np.arange(self._devices)[:, None] * keys.shape[1]
        return np.where(eligible[slots], slots, -1).ravel()

    def _admit(self) -> None:
        """Gives slots to the next tries of the queue, a large batch at a time."""
        table, ledger, large = self._slots, self._ledger, self._model.sizes.large
        if not 0 < min(self._waiting, large) <= np.count_nonzero(table.status == FREE):
            return
        # The last tries go to the devices that hold the fewest.
        chosen = self._choose(table.status == FREE, large)
        held = np.count_nonzero(table.status.reshape(self._devices, -1) != FREE, axis=1)
        loads = (held[:, None] + np.arange(large // self._devices)).ravel()
        chosen[np.argsort(np.where(chosen >= 0, loads, np.inf), kind="stable")[self._waiting :]] = -1
        # The devices take turns, so that each gets its share of the long tries.
        new = chosen.reshape(self._devices, -1).T.ravel()
        new = new[new >= 0]
        table.status[new], table.step[new] = RUNNING, 0
        table.place[new] = self._admitted + np.arange(len(new))
        table.halts_from[new] = 0 if self.judge.trusts_claims else _NEVER
        self._admitted += len(new)

        numbers = self.numbers[table.place[np.where(chosen >= 0, chosen, new[0])]]
        round_ = self._timetable.round
        ids = round_.ids[numbers]
        clean = self._images.batch(ids)
        masks = ledger.conditions.masks(ids, clean.shape[1:])
        task = Task.of(clean, ledger.goal[ids], ledger.rivals(round_, numbers), masks)
        self._pool.admit(chosen, task, ledger.worst_points(ids, clean) if round_.from_witnesses else clean)

    def _next_launch(self) -> tuple[np.ndarray, bool] | None:
        """The slots that step next and whether they want gradients, or None if the host had better wait."""
        table = self._slots
        left = np.where(table.status == RUNNING, self._lengths[table.place] - table.step, 0)
        wants_gradient = self._timetable.wants_gradient[self._groups[table.place], table.step]
        ready = {gradient: (left > 0) & (wants_gradient == gradient) for gradient in (False, True)}
        counts = {gradient: int(np.count_nonzero(mask)) for gradient, mask in ready.items()}
        if full := [gradient for gradient in ready if counts[gradient] >= self._largest[gradient]]:
            gradient = full[0]
        elif self._waiting or not left.any():
            return None
        else:
            gradient = bool(ready[True][left == left.max()].any())
        size = min(self._model.sizes.for_rows(counts[gradient]), self._largest[gradient])
        # While tries queue, the oldest are finished to make room. After that the longest remainders go first,
        # so that all end together and the batch stays full.
        return self._choose(ready[gradient], size, -table.place if self._waiting else left), gradient

    def _take_step(self, chosen: np.ndarray, gradient: bool) -> None:
        """Launches the kernels that start now, one pass of the model, and the kernels' next step."""
        table, timetable, model, pool = self._slots, self._timetable, self._model, self._pool
        steps, groups = table.step[chosen], self._groups[table.place[chosen]]
        position = Position(steps, timetable.kernel_step[groups, steps], gradient)
        if (position.kernel_step == 0).any():
            self._begin_kernels(chosen)

        rows = pool.take(chosen)
        self._meter.charge(Passes(1, int(gradient)).times(len(chosen) * model.draws), needed=Passes())
        key = model.traced.key(self._meter)
        seen = model.observe(rows.query, rows.task.goal, key, gradient, self._smooths, self._on)
        # The kernels ignore a gradient that they didn't ask for, so any array of its shape will do.
        seen = seen if gradient else seen._replace(gradient=rows.query.point)

        kinds = np.where(chosen >= 0, timetable.kind_at[groups, steps], -1)
        self._launches += 1
        for kind in sorted(set(kinds.tolist()) - {-1}):
            own = np.where(kinds == kind, chosen, -1)
            row_status = pool.advance(kind, own, steps >= table.halts_from[chosen], rows, seen, position)
            self._unread.append(UnreadStep(self._launches, own, steps + 1, gradient, row_status))
        table.step[chosen[chosen >= 0]] += 1

    def _begin_kernels(self, chosen: np.ndarray) -> None:
        """Starts the kernels that are due in these slots, always as a large batch, which saves a program."""
        table, by_device = self._slots, np.full(self._model.sizes.large, -1).reshape(self._devices, -1)
        by_device[:, : len(chosen) // self._devices] = chosen.reshape(self._devices, -1)
        padded = by_device.ravel()
        steps = np.where(padded >= 0, table.step[padded], -1)
        halts = steps >= table.halts_from[padded]
        for kind, mask, kernel, keys in self._timetable.starting(self.numbers[table.place[padded]], steps):
            self._pool.begin(kind, np.where(mask, padded, -1), halts, kernel, keys)

    def _catch_up(self) -> None:
        """Reads the results that are old enough, and hands whole batches to the judge."""
        while self._unread and self._unread[0].launch + self._step_delay <= self._launches:
            self._read(self._unread.pop(0))
        self._send_to_judge(whole_batches=True)
        while self._reviews and self._reviews[0].launch + self._verdict_delay <= self._launches:
            self._apply_ruling(self._reviews.pop(0))

    def _wait(self) -> None:
        """Takes the next results however recent they are, for when there is nothing to launch."""
        if self._unread:
            while self._unread:
                self._read(self._unread.pop(0))
        elif self._reviews:
            self._apply_ruling(self._reviews.pop(0))
        else:
            self._send_to_judge(whole_batches=False)

    def _read(self, unread: UnreadStep) -> None:
        """Stops the tries that claimed a witness in this step, or that took their last one."""
        table = self._slots
        # A try that had already claimed a witness stood still in this step.
        moved = (unread.slots >= 0) & (table.status[unread.slots] == RUNNING)
        chosen, steps = unread.slots[moved], unread.steps[moved]
        row_status = RowStatus(*np.asarray(unread.row_status)[moved].T)
        self._meter.credit(Passes(1, int(unread.gradient)).times(len(chosen) * self._model.draws))

        halted = (row_status.claims > 0) & (steps >= table.halts_from[chosen])
        stopped = halted | (steps == self._lengths[table.place[chosen]])
        if stopped.any():
            needs_verdict = self.judge.needs_verdict(row_status, table.halts_from[chosen] > 0)
            table.status[chosen[stopped]] = np.where(needs_verdict, CANDIDATE, ENDED)[stopped]
            table.step[chosen[stopped]] = steps[stopped]

    def _send_to_judge(self, whole_batches: bool) -> None:
        """Sends stopped tries to the judge. Candidates go by themselves, to fill the verdict's batches."""
        table, sizes = self._slots, self._model.sizes
        for status, largest in ((CANDIDATE, sizes.small), (ENDED, sizes.large)):
            while (count := np.count_nonzero(table.status == status)) >= (largest if whole_batches else 1):
                chosen = self._choose(table.status == status, largest if count > sizes.small else sizes.small)
                table.status[chosen[chosen >= 0]] = WITH_JUDGE
                places, steps = np.where(chosen >= 0, table.place[chosen], -1), table.step[chosen]
                rows, ending = self._pool.take(chosen), steps == self._lengths[places]
                ruling = self._judges_thread.submit(self.judge.review, places, rows, ending, steps)
                self._reviews.append(Review(self._launches, chosen, ruling))

    def _apply_ruling(self, review: Review) -> None:
        """Frees the slots of the tries that are over, and lets the others go on."""
        table, live = self._slots, review.slots >= 0
        over, margins = review.resolved().ruling
        table.status[review.slots[live & over]] = FREE
        if (rejected := live & ~over).any():
            chosen = review.slots[rejected]
            pause = np.minimum(1 + table.step[chosen] // 3, _LONGEST_PAUSE)
            table.status[chosen], table.halts_from[chosen] = RUNNING, table.step[chosen] + pause
            self._pool.withdraw_claims(np.where(rejected, review.slots, -1), margins)

    def save(self, host: int) -> Arrays:
        """Returns the outcome and passes so far and, if unfinished, all that `restore` needs to go on."""
        reviews = [review.resolved() for review in self._reviews]  # the judge is idle after this
        saved = self.judge.save() | {"bill": self.meter.bill(host, self._devices)}
        if not self.finished:
            leaves = jax.tree.leaves((self._pool.state, self._slots, self._unread, reviews))
            saved |= {f"leaf{place}": np.array(leaf) for place, leaf in enumerate(leaves)}
            saved["counts"] = np.array([self._admitted, self._launches, len(self._unread), len(reviews)])
            saved["bills"] = np.array([m.bill(host, self._devices) for m in (self._meter, self.judge.meter)])
        return saved

    def restore(self, saved: Arrays) -> None:
        self.judge.restore(saved)
        self.finished = "counts" not in saved
        self._meter.add(saved["bill"] if self.finished else saved["bills"][0])
        if not self.finished:
            self.judge.meter.add(saved["bills"][1])
            self._admitted, self._launches, steps, batches = saved["counts"].tolist()
            unread, reviews = [UnreadStep(0, 0, 0, 0, 0)] * steps, [Review(0, 0, (0, 0))] * batches
            structure: Any = jax.tree.structure((self._pool.state, self._slots, unread, reviews))
            leaves = [saved[f"leaf{place}"] for place in range(structure.num_leaves)]
            self._pool.state, self._slots, self._unread, self._reviews = jax.tree.unflatten(structure, leaves)
