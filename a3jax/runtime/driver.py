"""Runs rounds: packs live images into masked batches, and verifies what the search finds."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from a3jax import keys
from a3jax.images import Images
from a3jax.kernels import Kernel, Task
from a3jax.runtime import packing, slots
from a3jax.runtime.ledger import CLEAN, Ledger
from a3jax.runtime.model import CompiledModel
from a3jax.runtime.passes import Health, Observation, margin_query
from a3jax.runtime.rounds import Round
from a3jax.runtime.slots import Batch, Record

# A cohort is the images on the device at once. It takes each step together, so it can be repacked.
_COHORT_BATCHES = 16
_COHORT_PIXELS = 16 << 20
# Repacking goes through the host, so it has to free this share of the cohort.
_WORTH_REPACKING = 0.02
# One or two restarts can miss the best class of a sound model, so they are no evidence against gradients.
_FAIR_TRIES = 4

# The kernels and shapes whose every batch size has been compiled in this process.
_warm: set[Any] = set()


class Driver:
    def __init__(
        self, model: CompiledModel, images: Images, ledger: Ledger, seed: int, on_step: Callable[[], None]
    ) -> None:
        self._model, self._images, self._ledger = model, images, ledger
        self._seed, self._on_step = seed, on_step
        self._threat = _to_device(ledger.threat)
        batch = model.sizes[0]
        fitting = _COHORT_PIXELS // (batch * math.prod(images.shape[1:]))
        self._cohort_size = batch * min(max(fitting, 1), _COHORT_BATCHES)
        self.padding_passes = 0
        ledger.padded = self._padded

    def run(self, round_: Round) -> None:
        ledger = self._ledger
        if round_.saves_ranking:
            ledger.logits[round_.saves_ranking] = ledger.logits[CLEAN].copy()
        chosen, before = round_.selection.choose(ledger), self._model.backward_passes
        for start in range(0, len(chosen), self._cohort_size):
            ids, records = self._search(round_, chosen[start : start + self._cohort_size])
            self._enter(round_, ids, records)
        ledger.searched[chosen] = True
        ledger.gradient_rounds[chosen] += self._model.backward_passes > before
        ledger.backward_passes = self._model.backward_passes // ledger.draws

    def _padded(self, count: int) -> int:
        cohorts, rest = divmod(count, self._cohort_size)
        return cohorts * self._cohort_size + sum(packing.cover(rest, self._model.sizes))

    def _search(self, round_: Round, ids: np.ndarray) -> tuple[np.ndarray, Record]:
        """Takes one cohort through the round's kernels."""
        model, earlier = self._model, 0
        cohort = _Cohort(self._rows(ids, round_.ranking), model.sizes)
        for phase, host_kernel in enumerate(round_.kernels):
            kernel, plan = _to_device(host_kernel), host_kernel.passes(model.classes)
            key = keys.stream(self._seed, round_.attack, round_.restart, phase)
            cohort.batches = [self._begin(kernel, key, batch) for batch in cohort.batches]
            for index, gradient in enumerate(plan):
                if not cohort.batches:
                    break
                self.padding_passes += cohort.idle * model.search_draws
                for place, batch in enumerate(cohort.batches):
                    seen = model.observe(batch.query, batch.task.label, gradient, kernel.smooths)
                    cohort.batches[place] = self._advance(kernel, batch, seen, index, earlier)
                cohort.repack_if_worthwhile()
                self._on_step()
            earlier += len(plan)
        return cohort.finish()

    def _begin(self, kernel: Kernel, key: np.ndarray, batch: Batch) -> Batch:
        query, state = slots.begin(kernel, self._threat, key, batch._replace(state=None))
        return batch._replace(query=query, state=state)

    def _advance(self, kernel: Kernel, batch: Batch, seen: Observation, index: int, earlier: int) -> Batch:
        record, query, state = slots.advance(
            kernel, self._threat, batch, seen, np.int32(index), np.int32(earlier)
        )
        return Batch(batch.ids, batch.task, record, query, state)

    def _rows(self, ids: np.ndarray, ranking: str | np.ndarray) -> Batch:
        """Fresh rows for these images, as host arrays."""
        ledger, clean = self._ledger, self._images[ids]

        def full(value: Any, *shape: int, dtype: Any = np.float32) -> Any:
            return np.full((len(ids), *shape), value, dtype)

        record = Record(
            point=clean,  # type: ignore[arg-type]
            logits=full(0, ledger.classes),
            margin=full(-np.inf),
            misclassified=full(0),
            found_at=full(0, dtype=np.int32),
            best_gaps=full(-np.inf, ledger.classes),
            direction=full(0, ledger.classes),
            health=full(0, len(Health), dtype=np.int32),
            done=full(False, dtype=bool),
        )
        task = Task(clean, ledger.labels[ids], ledger.rivals(ids, ranking))  # type: ignore[arg-type]
        query = margin_query(clean, ledger.classes)
        return Batch(ids.astype(np.int32), task, record, query, None)  # type: ignore[arg-type]

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """Compiles every batch size now, so that a later call compiles nothing, however its images fall."""
        for kernel in kernels:
            self._compile(kernel)

    def _compile(self, kernel: Kernel) -> None:
        model = self._model
        kinds = sorted(set(kernel.passes(model.classes)))
        for size in model.sizes:
            compiled = [model.compiled(size, gradient, kernel.smooths) for gradient in kinds]
            shapes = (size, *model.image_shape, model.classes, jax.dtypes.canonicalize_dtype(float))
            signature = (jax.tree.structure((kernel, self._threat)), *kinds, shapes)
            if signature in _warm:
                continue
            on_device = _to_device(kernel)
            rows = _to_device(self._rows(np.zeros(size, int), CLEAN))
            batch = self._begin(on_device, keys.stream(0), rows)
            for program in compiled:
                blank = jax.tree.map(lambda info: np.zeros(info.shape, info.dtype), program.out_info)
                self._advance(on_device, batch, _to_device(blank), 0, 0)
            _warm.add(signature)

    def _enter(self, round_: Round, ids: np.ndarray, records: Record) -> None:
        """Writes a cohort's results into the ledger. Only the verdict can break an image."""
        ledger, model = self._ledger, self._model
        found: Any = records
        ledger.health += found.health.sum(axis=0)
        if round_.saves_ranking:
            ledger.logits[round_.saves_ranking][ids] = found.logits

        # Any point may lower a randomised model's accuracy, though no draw of the search showed it.
        rows = np.flatnonzero((found.misclassified > 0) | model.classifier.stochastic)
        if len(rows):
            clean = self._images[ids[rows]]
            points = ledger.threat.pull_inside(found.point[rows], clean)
            verdict = model.verdict(points, ledger.labels[ids[rows]])
            worse = ledger.threat.admits(points, clean) & (verdict.correct < ledger.correct[ids[rows]])
            for row, point, correct, prediction in zip(
                rows[worse], points[worse], verdict.correct[worse], verdict.predictions[worse], strict=True
            ):
                image = int(ids[row])
                if ledger.correct[image] > 0.5 >= correct:
                    self._record_fall(round_, image, prediction, packing.take(found, row))
                ledger.witnesses[image] = point
                ledger.correct[image], ledger.predictions[image] = correct, prediction

        # A margin above 0 is kept only where the verdict agrees with it.
        ceiling = np.where(ledger.correct[ids] > 0.5, np.float32(0), np.inf)
        ledger.best_margin[ids] = np.maximum(ledger.best_margin[ids], np.minimum(found.margin, ceiling))
        ledger.latest_margin[ids] = found.margin
        ledger.best_gaps[ids] = np.maximum(ledger.best_gaps[ids], found.best_gaps)
        ledger.best_gaps[ids, ledger.labels[ids]] = -np.inf

    def _record_fall(self, round_: Round, image: int, prediction: int, record: Record) -> None:
        ledger = self._ledger
        odi_steps = sum(len(kernel.passes(ledger.classes)) for kernel in round_.kernels if kernel.diversifies)
        ledger.fell_to[image], ledger.fell_in_restart[image] = round_.attack, round_.restart
        ledger.fell_at_passes[image] = self._model.forward_passes, self._model.backward_passes
        ledger.fell_to_odi_steps[image] = odi_steps > 0 and record.found_at <= odi_steps
        black_box = any(kernel.black_box for kernel in round_.kernels)
        ledger.fell_to_black_box[image] = black_box and ledger.gradient_rounds[image] >= min(
            _FAIR_TRIES, ledger.classes - 1
        )
        ledger.fell_with_direction[image] = (
            record.direction[ledger.labels[image]],
            record.direction[prediction],
        )


class _Cohort:
    """Rows in batches on the device. A mask saves no compute, so finished rows are packed out."""

    def __init__(self, rows: Batch, sizes: tuple[int, ...]) -> None:
        self._sizes = sizes
        self._finished: list[tuple[Any, Record]] = []
        self._pack(rows)

    def _pack(self, rows: Batch) -> None:
        self._count = len(rows.ids)
        sizes = packing.cover(self._count, self._sizes)
        self._slots, self.idle = sum(sizes), sum(sizes) - self._count
        batches = packing.split(rows, sizes) if sizes else []
        if self.idle:
            batches[-1].record.done[-self.idle :] = True
        self.batches: list[Batch] = _to_device(batches)

    def repack_if_worthwhile(self) -> None:
        self.idle = sum(int(np.asarray(batch.record.done).sum()) for batch in self.batches)
        needed = sum(packing.cover(self._slots - self.idle, self._sizes))
        if self._slots - needed >= max(1, _WORTH_REPACKING * self._slots):
            rows = packing.join(self.batches)
            done = np.asarray(rows.record.done[: self._count])
            self._finished.append(packing.take((rows.ids, rows.record), np.flatnonzero(done)))
            self._pack(packing.take(rows, np.flatnonzero(~done)))

    def finish(self) -> tuple[np.ndarray, Record]:
        if self.batches:
            rest = packing.join([(batch.ids, batch.record) for batch in self.batches])
            self._finished.append(packing.take(rest, np.arange(self._count)))
        return packing.join(self._finished)


def _to_device(tree: Any) -> Any:
    """As 32-bit arrays, also in JAX's 64-bit mode."""

    def narrow(value: Any) -> np.ndarray:
        array = np.asarray(value)
        return array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype), copy=False)

    return jax.device_put(jax.tree.map(narrow, tree))
