"""Takes a run's steps, such as the clean pass or a round, and shares each among the hosts and threads.

A step that the journal holds is read from there. Any other is worked out, gathered from the hosts and
saved. Its result comes in *parts*, each with a *bill*, which counts the passes that the part took.
"""

import dataclasses
import functools
import gc
import math
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from a3jax.core.errors import InputError, first_line, out_of_memory
from a3jax.core.images import Images
from a3jax.engine import archive, batches, judge
from a3jax.engine.archive import Arrays
from a3jax.engine.calibration import Trial
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.hosts import Hosts
from a3jax.engine.interrupts import Interrupts
from a3jax.engine.journal import Journal, Step
from a3jax.engine.ledger import Ledger
from a3jax.engine.pool import BATCHES
from a3jax.engine.rounds import Outcome, Round
from a3jax.engine.search import Search
from a3jax.engine.search_model import SearchModel
from a3jax.engine.threads import Threads
from a3jax.engine.timetable import Timetable
from a3jax.transforms.speed.precision import Precision

T = TypeVar("T")
# A progress callback. It gets the run's passes so far, and about how many images this round has broken.
OnTick = Callable[[Passes, int], None]

_PULSE = 10.0  # seconds between meetings of the hosts within a round


class Driver:
    """Takes the steps of one run. Once `settle` has set up the model, only a lack of memory changes it."""

    def __init__(
        self, model: SearchModel, images: Images, hosts: Hosts, journal: Journal, interrupts: Interrupts
    ) -> None:
        self.model, self.hosts, self.journal, self.interrupts = model, hosts, journal, interrupts
        self.meter = Meter()  # the whole run's
        self._images, self._devices = images, len(model.traced.devices)
        self._resident = batches.ResidentImages(images, model.traced.devices)
        self._threads = Threads(model.traced)

    def for_every_image(
        self, title: str, work: Callable[[np.ndarray, Meter], Arrays], owed: Meter | None = None
    ) -> Arrays:
        """Shares all the images among the hosts, and returns the rows of `work(ids, meter)` in order.

        `owed` has passes that were made before this step, and are to be counted with it.
        """
        everything, hosts = np.arange(len(self._images)), self.hosts
        unit = self.model.traced.verdict_size * self._devices
        share = batches.deal(everything, np.ones_like(everything), hosts.count, unit)[hosts.index]

        def here() -> list[Arrays]:
            meter = dataclasses.replace(owed or Meter(), names=(title, hosts.index))
            chunks = (share[chunk] for chunk in self._images.chunks())
            rows = [work(ids, meter) | {"ids": ids} for ids in chunks if len(ids)]
            return [batches.join(rows) | {"bill": meter.bill(hosts.index, self._devices)}] if rows else []

        rows = batches.join(self._step(Step(title, everything), here)[0])
        return batches.take(rows, np.argsort(rows.pop("ids")))

    def take_trial(self, calibrate: Callable[[SearchModel, Meter], Trial]) -> Trial:
        """Runs the trial on every host, so that all compile at once, and returns the leading host's result.

        A resumed run repeats the trial too, as the journal holds only its cost.
        """
        meter = Meter(("gradient check", 0))
        trial = Trial(*self.hosts.gather_json(self._within_memory(lambda: calibrate(self.model, meter)))[0])
        bills = [{"bill": meter.bill(0, self._devices)}] if self.hosts.leads else []
        self._step(Step("gradient check", np.arange(0)), lambda: bills)
        return trial

    def settle(self, trial: Trial, will_search: bool) -> None:
        """Gives the model the trial's precision, and the largest batch size that fits on every host."""

        def fitted() -> SearchModel:
            model = self.model.replace(precision=Precision(trial.precision), gap_error=trial.gap_error)
            return model.within_free_memory() if will_search else model

        model = self._within_memory(fitted)
        large, small = zip(*self.hosts.gather_json([model.sizes.large, model.sizes.small]), strict=True)
        self.model = model.replace(sizes=model.sizes.at_most(min(large)))
        self._unit = max(small)  # hosts get their tries in blocks of this size, even if batches shrink later

    def run(self, step: Step, round_: Round, ledger: Ledger, on_tick: OnTick) -> None:
        """Searches a round, or reads its outcomes from the journal, and enters them in the ledger."""
        search = functools.partial(self._search, round_, ledger, on_tick)
        parts, totals = self._step(step, search) if len(round_.ids) else ([], [])
        ledger.enter(round_, [Outcome(**part) for part in parts], totals, self._images)

    def keep_earlier_witnesses(self, step: Step, attack: str, ledger: Ledger) -> int:
        """Enters the witnesses that still hold from saved steps which no longer fit the attack's plan.

        Args:
            step: The step that is about to be taken.
            attack: Gets the credit where a file doesn't name its attack.

        Returns:
            How many images gained a witness.
        """

        def judge_all() -> Arrays:
            review = functools.partial(judge.review_earlier, self.model, self._images, ledger)
            found = self.journal.earlier_witnesses()
            return archive.nest(review(*saved) | {"attack": name or attack} for name, *saved in found)

        if not self.journal.may_hold_earlier_witnesses(step):
            return 0
        parts = archive.unnest(self.hosts.from_leader(judge_all))
        return len({image for part in parts for image in ledger.adopt(part)})

    def _step(self, step: Step, work: Callable[[], list[Arrays]]) -> tuple[list[Arrays], list[Passes]]:
        """Returns the parts that `work` gives on all hosts, and the run's passes so far after each part."""

        def everywhere() -> Arrays:
            gathered = self.hosts.gather(archive.nest(self._within_memory(work)))
            return archive.nest(part for host in gathered for part in archive.unnest(host))

        parts, totals = archive.unnest(self.journal.entry(step, everywhere)), []
        for part in parts:
            self.meter.add(part.pop("bill"))
            totals.append(self.meter.passes)
        return parts, totals

    def _within_memory(self, work: Callable[[], T]) -> T:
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
            self.model = self.model.replace(sizes=sizes)
            self._resident.release()
            gc.collect()  # the failed searches still hold their batches

    def _search(self, round_: Round, ledger: Ledger, on_tick: OnTick) -> list[Arrays]:
        """Searches this host's share of the round, and returns one outcome for each `Search`."""
        hosts, journal, met_at = self.hosts, self.journal, time.monotonic()
        timetable = Timetable(round_, ledger.problem, self.model.traced.seed)
        model = self.model.for_round(timetable.own_losses, round_.precise)
        shares = self._deal(timetable, ledger)
        searches = [Search(model, self._resident, ledger, timetable, numbers) for numbers in shares]
        for search in searches:
            if saved := journal.read_search(search.numbers, model.sizes):
                search.restore(saved)

        def save(search: Search) -> None:
            if journal.keeps:
                journal.write_search(search.numbers, model.sizes, search.save(hosts.index))

        def watch() -> None:
            nonlocal met_at
            here = Passes.total(search.meter.passes for search in searches)
            broken = sum(search.judge.broken for search in searches)
            on_tick(self.meter.passes.plus(here.times(hosts.count)), broken * hosts.count)
            self.interrupts.raise_pending()
            if time.monotonic() - met_at >= _PULSE:
                hosts.pulse()
                met_at = time.monotonic()

        self._threads.run(searches, save, watch)
        # One at a time, so that the witnesses, which can be gigabytes, are not all held twice.
        return [searches.pop(0).save(hosts.index) for _ in range(len(searches))]

    def _deal(self, timetable: Timetable, ledger: Ledger) -> list[np.ndarray]:
        """Splits this host's tries into searches, equally many for each thread, with the longest first."""
        hosts, traced, sizes, lengths = self.hosts, self.model.traced, self.model.sizes, timetable.lengths
        numbers = np.argsort(-lengths, kind="stable")
        numbers = numbers[(ledger.to_beat[timetable.round.ids[numbers]] > 0) & (lengths[numbers] > 0)]
        # When batches don't divide evenly, the extra ones go to the least-loaded hosts.
        done, devices = self.meter.by_device, self._devices
        order = sorted(range(hosts.count), key=lambda host: sum(done[host * devices :][:devices]))
        own = batches.deal(numbers, lengths[numbers], hosts.count, self._unit)[order.index(hosts.index)]

        fitting = traced.devices.platform.search_pixels // math.prod(traced.image_shape)
        threads = self._threads.count
        count = threads * math.ceil(len(own) / max(fitting, BATCHES * sizes.large) / threads)
        return [share for share in batches.deal(own, lengths[own], count, sizes.small) if len(share)]
