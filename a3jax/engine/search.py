"""Takes a cohort through a round. A cohort is the tries that one thread runs.

The tries queue for the slots of a pool. Each launch takes a whole batch of those that want the same kind of
pass, so a row whose try has ended goes to another at once. The host hears of claims and verdicts a fixed
number of launches late. It therefore never leaves an accelerator idle, and makes the same choices every time.
"""

import collections
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from a3jax.engine import slots
from a3jax.engine.archive import Arrays
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.devices import Devices
from a3jax.engine.judge import Judge, Ruling
from a3jax.engine.ledger import Ledger
from a3jax.engine.outcome import Outcome
from a3jax.engine.pool import BATCHES, Pool, Standing
from a3jax.engine.resident import ResidentImages
from a3jax.engine.schedule import Schedule
from a3jax.engine.search_model import SearchModel
from a3jax.engine.slots import Slots, Status
from a3jax.kernels import Task
from a3jax.kernels.runner import Position

# On an accelerator, the launches after which the host reads a step's results, and then a verdict's.
_NEWS_DELAY, _VERDICT_DELAY = 2, 8
# After a claim is rejected, the try takes a third as many steps again before it may claim, or this many.
_LONGEST_PAUSE = 32
_NEVER = np.iinfo(np.int32).max


class News(NamedTuple):
    """A step whose results the host has not read yet."""

    launch: Any
    slots: Any
    steps: Any  # that each try had taken after it
    gradient: Any
    standing: Any  # as one array


class Review(NamedTuple):
    """Tries that are with the judge."""

    launch: Any
    slots: Any
    ruling: Any  # a future, or the ruling itself


class Search:
    """`numbers` says which of the round's tries are this cohort's, the longest first."""

    def __init__(
        self,
        model: SearchModel,
        images: ResidentImages,
        judge: Judge,
        ledger: Ledger,
        schedule: Schedule,
        numbers: np.ndarray,
    ) -> None:
        round_, platform, sizes = schedule.round, model.traced.devices.platform, model.sizes
        self.numbers, self.judge, self.finished = numbers, judge, False
        self._meter = Meter((ledger.problem.radii_done, round_.attack, round_.restart, int(numbers[0])))
        self._model, self._images, self._ledger, self._schedule = model, images, ledger, schedule
        self._groups, self._smooths = round_.groups[numbers], any(k.smooths for k in round_.kernels)
        self._lengths, self._devices = schedule.lengths[self._groups], len(model.traced.devices)

        # A large batch is one more program to compile, which forward passes and the endgame rarely repay.
        forward_passes = self._lengths.sum() - schedule.wants_gradient.sum(axis=1)[self._groups].sum()
        self._largest = {
            True: sizes.small if round_.precise and not platform.on_host else sizes.large,
            False: sizes.large if forward_passes >= platform.passes_per_program else sizes.small,
        }
        # A user's callback may not be safe to call from two threads.
        runs_ahead = not (
            platform.on_host or model.traced.program.callbacks or model.leader.program.callbacks
        )
        self._news_delay, self._verdict_delay = (_NEWS_DELAY, _VERDICT_DELAY) if runs_ahead else (0, 0)

        self._slots, self._admitted, self._launches = Slots.empty(BATCHES * sizes.large), 0, 0
        self._news: collections.deque[News] = collections.deque()
        self._reviews: collections.deque[Review] = collections.deque()
        self._saved: Arrays = {}

    @property
    def passes(self) -> Passes:
        return self._meter.passes.plus(self.judge.meter.passes)

    def steps(self, on: Devices) -> Iterator[None]:
        """Runs the tries to their end, and yields between launches, where it can be saved or dropped."""
        schedule, self._on = self._schedule, on
        self._pool = Pool(self._model, on, self._ledger.threat, schedule.layout, schedule.kinds)
        if self._saved:
            self._resume()
        with ThreadPoolExecutor(1, "a3jax-judge") as self._court:
            while self._waiting or (self._slots.status != Status.FREE).any():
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

    def _admit(self) -> None:
        """Gives slots to the next tries of the queue, a large batch at a time."""
        table, ledger, round_, large = (
            self._slots,
            self._ledger,
            self._schedule.round,
            self._model.sizes.large,
        )
        if not 0 < min(self._waiting, large) <= np.count_nonzero(table.status == Status.FREE):
            return
        chosen = table.vacancies(self._waiting, large, self._devices)
        # The devices take turns, so that each gets its share of the long tries.
        new = chosen.reshape(self._devices, -1).T.ravel()
        new = new[new >= 0]
        table.status[new], table.step[new] = Status.RUNNING, 0
        table.place[new] = self._admitted + np.arange(len(new))
        table.halts_from[new] = 0 if self.judge.trusts_claims else _NEVER
        self._admitted += len(new)

        numbers = self.numbers[table.place[np.where(chosen >= 0, chosen, new[0])]]
        ids = round_.ids[numbers]
        clean, goal = self._images.batch(ids), ledger.goal[ids]
        masks, start = ledger.conditions.masks(ids, clean.shape[1:]), clean
        if round_.from_witnesses:
            pairs = zip(ids, np.asarray(clean), strict=True)
            start = np.stack([ledger.witnesses.get(number, image) for number, image in pairs])
        task = Task.of(clean, goal, ledger.rivals(round_, numbers), masks)
        self._pool.admit(chosen, task, start)

    def _next_launch(self) -> tuple[np.ndarray, bool] | None:
        """The slots that step next and whether they want gradients, or None if the host had better wait."""
        table = self._slots
        left = np.where(table.status == Status.RUNNING, self._lengths[table.place] - table.step, 0)
        wants_gradient = self._schedule.wants_gradient[self._groups[table.place], table.step]
        ready = {gradient: (left > 0) & (wants_gradient == gradient) for gradient in (False, True)}
        counts = {gradient: int(mask.sum()) for gradient, mask in ready.items()}
        if full := [gradient for gradient in ready if counts[gradient] >= self._largest[gradient]]:
            gradient = full[0]
        elif self._waiting or not left.any():
            return None
        else:
            gradient = bool(ready[True][left == left.max()].any())
        size = min(self._model.sizes.for_rows(counts[gradient]), self._largest[gradient])
        # While tries queue, the oldest are finished to make room. After that the longest remainders go first,
        # so that all end together and the batch stays full.
        priority = -table.place if self._waiting else left
        return slots.choose(ready[gradient], size, self._devices, priority), gradient

    def _take_step(self, chosen: np.ndarray, gradient: bool) -> None:
        """Launches the kernels that start now, one pass of the model, and the kernels' next step."""
        table, schedule, model, pool = self._slots, self._schedule, self._model, self._pool
        steps, groups = table.step[chosen], self._groups[table.place[chosen]]
        if schedule.starts_kernel[groups, steps].any():
            self._begin_kernels(slots.padded(chosen, model.sizes.large, self._devices))

        rows = pool.take(chosen)
        self._meter.charge(Passes(1, int(gradient)).times(len(chosen) * model.draws), needed=Passes())
        key = model.traced.key(self._meter)
        seen = model.observe(rows.query, rows.task.goal, key, gradient, self._smooths, self._on)
        # The kernels ignore a gradient that they didn't ask for, so any array of its shape will do.
        seen = seen if gradient else seen._replace(gradient=rows.query.point)

        kinds = np.where(chosen >= 0, schedule.kind_at[groups, steps], -1)
        position = Position(steps, schedule.kernel_step[groups, steps], gradient)
        self._launches += 1
        for kind in sorted(set(kinds.tolist()) - {-1}):
            own = np.where(kinds == kind, chosen, -1)
            standing = pool.advance(kind, own, steps >= table.halts_from[chosen], rows, seen, position)
            self._news.append(News(self._launches, own, steps + 1, gradient, standing))
        table.step[chosen[chosen >= 0]] += 1

    def _begin_kernels(self, chosen: np.ndarray) -> None:
        table = self._slots
        steps = np.where(chosen >= 0, table.step[chosen], -1)
        for kind, mask, kernel, keys in self._schedule.starting(self.numbers[table.place[chosen]], steps):
            self._pool.begin(
                kind, np.where(mask, chosen, -1), steps >= table.halts_from[chosen], kernel, keys
            )

    def _catch_up(self) -> None:
        """Reads the results that are old enough, and hands whole batches to the judge."""
        while self._news and self._news[0].launch + self._news_delay <= self._launches:
            self._read(self._news.popleft())
        self._hand_in(whole_batches=True)
        while self._reviews and self._reviews[0].launch + self._verdict_delay <= self._launches:
            self._obey(self._reviews.popleft())

    def _wait(self) -> None:
        """With nothing to launch, it takes the next results however recent they are."""
        if self._news:
            while self._news:
                self._read(self._news.popleft())
        elif self._reviews:
            self._obey(self._reviews.popleft())
        else:
            self._hand_in(whole_batches=False)

    def _read(self, news: News) -> None:
        table = self._slots
        # A try that had already claimed a witness stood still in this step.
        moved = (news.slots >= 0) & (table.status[news.slots] == Status.RUNNING)
        chosen, steps = news.slots[moved], news.steps[moved]
        standing = Standing(*np.asarray(news.standing)[moved].T)
        self._meter.credit(Passes(1, int(news.gradient)).times(len(chosen) * self._model.draws))

        halted = (standing.claims > 0) & (steps >= table.halts_from[chosen])
        if (stopped := halted | (steps == self._lengths[table.place[chosen]])).any():
            needs_verdict = self.judge.needs_verdict(standing, table.halts_from[chosen] > 0)
            table.status[chosen[stopped]] = np.where(needs_verdict, Status.CANDIDATE, Status.ENDED)[stopped]
            table.step[chosen[stopped]] = steps[stopped]

    def _hand_in(self, whole_batches: bool) -> None:
        """Candidates go apart from the other tries, so that they fill the verdict's batches."""
        table, sizes = self._slots, self._model.sizes
        for status, largest in ((Status.CANDIDATE, sizes.small), (Status.ENDED, sizes.large)):
            while (count := np.count_nonzero(table.status == status)) >= (largest if whole_batches else 1):
                size = largest if count > sizes.small else sizes.small
                chosen = slots.choose(table.status == status, size, self._devices)
                table.status[chosen[chosen >= 0]] = Status.WITH_JUDGE
                places = np.where(chosen >= 0, table.place[chosen], -1)
                ending = table.step[chosen] == self._lengths[places]
                arguments = places, self._pool.take(chosen), ending, table.step[chosen]
                self._reviews.append(
                    Review(self._launches, chosen, self._court.submit(self.judge.review, *arguments))
                )

    def _obey(self, review: Review) -> None:
        """Frees the slots of the tries that are over, and lets the others go on."""
        table, ruling, live = self._slots, _resolved(review).ruling, review.slots >= 0
        table.status[review.slots[live & ruling.over]] = Status.FREE
        if (rejected := live & ~ruling.over).any():
            chosen = review.slots[rejected]
            table.status[chosen] = Status.RUNNING
            pause = np.minimum(1 + table.step[chosen] // 3, _LONGEST_PAUSE)
            table.halts_from[chosen] = table.step[chosen] + pause
            self._pool.withdraw_claims(np.where(rejected, review.slots, -1), ruling.margins)

    def save(self, host: int) -> Arrays:
        """Its outcome so far and its bill. Unless it has finished, all that it needs to go on exactly."""
        reviews = [_resolved(review) for review in self._reviews]  # the judge is idle after this
        bills = [meter.bill(host, self._devices) for meter in (self._meter, self.judge.meter)]
        saved = self.judge.outcome()._asdict() | {"bill": Meter.joined(*bills)}
        if self.finished:
            return saved
        leaves = jax.tree.leaves((self._pool.state, self._slots, list(self._news), reviews))
        counts = self._admitted, self._launches, len(self._news), len(reviews)
        saved |= {f"leaf{place}": np.array(leaf) for place, leaf in enumerate(leaves)}
        return saved | {"counts": np.array(counts), "bills": np.array(bills)}

    def restore(self, saved: Arrays) -> None:
        self.judge.restore(Outcome(*(saved[name] for name in Outcome._fields)))
        self.finished = "counts" not in saved
        bills = [saved["bill"]] if self.finished else saved["bills"]
        for meter, bill in zip((self._meter, self.judge.meter), bills, strict=False):
            meter.add(bill)
        self._saved = {} if self.finished else saved

    def _resume(self) -> None:
        saved, self._saved = self._saved, {}
        self._admitted, self._launches, unread, unresolved = saved["counts"].tolist()
        news, review = News(0, 0, 0, 0, 0), Review(0, 0, Ruling(0, 0))
        structure: Any = jax.tree.structure(
            (self._pool.state, self._slots, [news] * unread, [review] * unresolved)
        )
        leaves = [saved[f"leaf{place}"] for place in range(structure.num_leaves)]
        state, self._slots, unread, unresolved = jax.tree.unflatten(structure, leaves)
        self._pool.state = self._on.scatter(state)
        self._news.extend(unread)
        self._reviews.extend(unresolved)


def _resolved(review: Review) -> Review:
    return review._replace(ruling=review.ruling.result()) if isinstance(review.ruling, Future) else review
