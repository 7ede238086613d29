"""Takes a run's steps. Each is replayed or worked out, gathered from the hosts, saved, and then entered."""

import dataclasses
import gc
import math
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.images import Images
from a3jax.engine import archive, batches
from a3jax.engine.archive import Arrays
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.devices import out_of_memory
from a3jax.engine.hosts import Hosts
from a3jax.engine.interrupts import Interrupts
from a3jax.engine.journal import Journal, Step
from a3jax.engine.judge import Judge
from a3jax.engine.ledger import Ledger
from a3jax.engine.outcome import Outcome
from a3jax.engine.pool import BATCHES
from a3jax.engine.resident import ResidentImages
from a3jax.engine.rounds import Round
from a3jax.engine.schedule import Schedule
from a3jax.engine.search import Search
from a3jax.engine.search_model import SearchModel
from a3jax.engine.threads import Threads
from a3jax.transforms.precision import Precision
from a3jax.transforms.tracing import first_line

T = TypeVar("T")
# Told the run's passes so far, and about how many images the round in progress has broken.
OnTick = Callable[[Passes, int], None]

# Seconds between meetings of the hosts, and between saves within a round.
_PULSE, SAVE_EVERY = 10.0, 120.0


@dataclasses.dataclass
class Driver:
    model: SearchModel
    images: Images
    hosts: Hosts
    journal: Journal
    interrupts: Interrupts
    meter: Meter = dataclasses.field(default_factory=Meter)  # the whole run's

    def __post_init__(self) -> None:
        self._threads = Threads(self.model)
        self._resident = ResidentImages(self.images, self.model.traced.devices)
        self.unit = self.model.sizes.small  # in which tries are dealt to the hosts

    def agree_on_sizes(self) -> None:
        """Later, one host's batches may shrink for lack of memory, and the unit stays as it is now."""
        gathered = self.hosts.gather({"large": self.model.sizes.large, "small": self.model.sizes.small})
        self.unit = max(int(host["small"]) for host in gathered)
        sizes = self.model.sizes.at_most(min(int(host["large"]) for host in gathered))
        self.model = dataclasses.replace(self.model, sizes=sizes)

    def run(self, round_: Round, ledger: Ledger, on_tick: OnTick) -> None:
        """A round that the journal holds is entered from there, so a resumed run plans as it did before."""

        def work() -> list[Arrays]:
            return self.within_memory(lambda: self._search(round_, ledger, on_tick))

        parts, totals = self.step(Step.of(round_, ledger.threat.eps), work) if len(round_.ids) else ([], [])
        ledger.enter(round_, [Outcome(**part) for part in parts], totals)
        on_tick(self.meter.passes, 0)

    def step(self, step: Step, work: Callable[[], list[Arrays]]) -> tuple[list[Arrays], list[Passes]]:
        """The parts that `work` gives on every host, and the run's passes after the bill of each."""

        def everywhere() -> Arrays:
            gathered = self.hosts.gather(archive.nest(work()))
            return archive.nest([part for host in gathered for part in archive.unnest(host)])

        parts, totals = archive.unnest(self.journal.entry(step, everywhere)), []
        for part in parts:
            self.meter.add(part.pop("bill"))
            totals.append(self.meter.passes)
        return parts, totals

    def for_every_image(
        self, title: str, work: Callable[[np.ndarray, Meter], Arrays], owed: Meter | None = None
    ) -> Arrays:
        """The rows that `work` gives for some ids, for all the images in order. `owed` joins the bill."""
        everything, traced = np.arange(len(self.images)), self.model.traced

        def here() -> list[Arrays]:
            unit, meter = (
                traced.verdict_size * len(traced.devices),
                dataclasses.replace(owed or Meter(), names=(title, self.hosts.index)),
            )
            share = batches.deal(everything, np.ones_like(everything), self.hosts.count, unit)[
                self.hosts.index
            ]
            chunks = [ids for chunk in self.images.chunks() if len(ids := share[chunk])]
            rows = [work(ids, meter) | {"ids": ids} for ids in chunks]
            return (
                [batches.join(rows) | {"bill": meter.bill(self.hosts.index, len(traced.devices))}]
                if rows
                else []
            )

        rows = batches.join(self.step(Step(title, everything), lambda: self.within_memory(here))[0])
        return batches.take(rows, np.argsort(rows.pop("ids")))

    def within_memory(self, work: Callable[[], T]) -> T:
        """Does `work` again with half the batch size for as long as the device runs out of memory."""
        while True:
            try:
                return work()
            except Exception as error:
                if not out_of_memory(error):
                    raise
                if (sizes := self.model.sizes.halved()) is None:
                    raise InputError(
                        "The device is out of memory with a batch of one image in the search, and "
                        f"{self.model.traced.verdict_size} in the verdict: {first_line(error)}"
                    ) from error
            self.model = dataclasses.replace(self.model, sizes=sizes)
            self._resident.release()
            gc.collect()  # the failed searches still hold their batches

    def _search(self, round_: Round, ledger: Ledger, on_tick: OnTick) -> list[Arrays]:
        """The outcomes of this host's share of the round."""
        schedule = Schedule(round_, ledger.problem, self.model.traced.image_shape, self.model.traced.seed)
        model = dataclasses.replace(self.model, own_losses=schedule.own_losses)
        if round_.precise and model.precision is Precision.BFLOAT16:
            model = dataclasses.replace(model, precision=Precision.TF32, gap_error=model.gap_error / 8)
        searches = [
            Search(
                model,
                self._resident,
                Judge(model, self.images, ledger, round_, numbers),
                ledger,
                schedule,
                numbers,
            )
            for numbers in self._cohorts(self._share(schedule, ledger), schedule)
        ]
        for search in searches:
            if saved := self.journal.read_cohort(search.numbers, self.model.sizes):
                search.restore(saved)
        self._watch(searches, on_tick)
        # One at a time, so that the witnesses, which can be gigabytes, are not all held twice.
        return [searches.pop(0).save(self.hosts.index) for _ in range(len(searches))]

    def _share(self, schedule: Schedule, ledger: Ledger) -> np.ndarray:
        """This host's tries, the longest first."""
        round_, hosts, devices = schedule.round, self.hosts, len(self.model.traced.devices)
        lengths = schedule.lengths[round_.groups]
        numbers = np.argsort(-lengths, kind="stable")
        numbers = numbers[(ledger.to_beat[round_.ids[numbers]] > 0) & (lengths[numbers] > 0)]
        # When batches don't divide evenly, the extra ones go to the least-loaded hosts.
        done = self.meter.by_device
        order = sorted(range(hosts.count), key=lambda host: sum(done[host * devices :][:devices]))
        shares = batches.deal(numbers, lengths[numbers], hosts.count, self.unit)
        return shares[order.index(hosts.index)]

    def _cohorts(self, numbers: np.ndarray, schedule: Schedule) -> list[np.ndarray]:
        """An equal number for each thread."""
        traced, sizes, threads = self.model.traced, self.model.sizes, self._threads.count
        fitting = traced.devices.platform.cohort_pixels // math.prod(traced.image_shape)
        count = threads * math.ceil(len(numbers) / max(fitting, BATCHES * sizes.large) / threads)
        cohorts = batches.deal(numbers, schedule.lengths[schedule.round.groups[numbers]], count, sizes.small)
        return [cohort for cohort in cohorts if len(cohort)]

    def _watch(self, searches: list[Search], on_tick: OnTick) -> None:
        """Runs the searches. Meanwhile it shows progress, meets the other hosts, and saves now and then."""
        met_at = time.monotonic()
        saved_at, interrupted = dict.fromkeys(searches, met_at), False

        def save(search: Search, now: bool) -> None:
            if self.journal.keeps and (now or time.monotonic() - saved_at[search] >= SAVE_EVERY):
                self.journal.write_cohort(search.numbers, self.model.sizes, search.save(self.hosts.index))
                saved_at[search] = math.inf if search.finished else time.monotonic()

        def watch() -> None:
            nonlocal met_at, interrupted
            here = Passes(*map(sum, zip(*(search.passes for search in searches), strict=True)))
            broken = sum(search.judge.broken for search in searches)
            on_tick(self.meter.passes.plus(here.times(self.hosts.count)), broken * self.hosts.count)
            try:
                self.interrupts.raise_pending()
                if time.monotonic() - met_at >= _PULSE:
                    self.hosts.pulse()
                    met_at = time.monotonic()
            except KeyboardInterrupt:
                interrupted = True
                raise
            for search in filter(lambda search: search.finished, searches):
                save(search, False)

        try:
            self._threads.run(searches, lambda search, stops: save(search, stops and interrupted), watch)
        finally:
            for search in searches:
                if interrupted and search.finished and saved_at[search] < math.inf:
                    save(search, True)
