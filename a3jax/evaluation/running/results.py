"""Turns a run's ledger into a report."""

import contextlib
import platform
import tempfile
import time
from collections.abc import Callable
from importlib import metadata

import numpy as np

from a3jax.core.bounds import limits
from a3jax.core.images import Images
from a3jax.core.settings import as_text
from a3jax.evaluation.identity.description import Description
from a3jax.evaluation.reports.report import Distances, Report
from a3jax.evaluation.running.run import Run
from a3jax.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")
_MOST_BYTES_IN_MEMORY = 256 << 20


def report_of(run: Run, description: Description, partial: bool) -> Report:
    request, ledger, search, meter = run.request, run.ledger, run.driver.model, run.driver.meter
    clean_correct = ledger.clean_correct > 0.5
    robust = clean_correct & (ledger.correct > 0.5)
    broken = clean_correct & ~robust
    perturbed = np.isin(np.arange(len(ledger)), list(ledger.witnesses))
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    return (Distances if request.problem.minimises else Report)(
        description=description.with_predictions(run.predictions),
        attack_settings=", ".join(as_text(attack.settings) for attack in description.attacks),
        stochastic=bool(request.model.classifier.stochastic),
        search_draws=ledger.problem.draws,
        classes=request.model.classes,
        batch_size=search.sizes.large // len(request.model.devices),
        precision=search.precision.value,
        clean_accuracy=float(ledger.clean_correct.mean()),
        robust_accuracy=float(ledger.correct.mean()),
        findings=list(run.findings.values()),
        notes=[*request.notes, *run.notes],
        shares=run.shares,
        forward_passes=meter.passes.forward,
        backward_passes=meter.passes.backward,
        padding_passes=meter.padding.forward,
        padding_gradients=meter.padding.backward,
        rejected_points=ledger.rejected_points,
        passes_by_device=meter.by_device,
        partial=partial,
        cut_short=ledger.cut_short,
        versions={"a3jax": __version__, "python": platform.python_version(), **versions},
        device=request.model.devices.members[0].device_kind,
        source=request.source,
        labels=request.labels,
        robust=robust,
        status=np.select([robust, broken], ["robust", "broken"], "misclassified"),
        clean_predictions=ledger.clean_predictions,
        adversarial_predictions=ledger.predictions,
        best_margin=ledger.best_margin.astype(np.float32),
        broken_by=np.where(broken, ledger.fell_to, "").astype(str),
        broken_at_forward=np.where(broken, ledger.fell_at_passes[:, 0], -1),
        broken_at_backward=np.where(broken, ledger.fell_at_passes[:, 1], -1),
        witness_distance=np.select([robust, broken], [np.inf, ledger.distances], 0),
        adversarial=_read_all(run.worst_points, np.arange(len(ledger)), run.images),
        perturbed=perturbed,
        originals=_read_all(run.images.compact, np.flatnonzero(perturbed), run.images),
        bounds=limits(request.conditions.bounds),
        mask=request.conditions.mask,
        targets=request.conditions.targets,
        goal_labels=request.conditions.goal_labels,
        seconds=time.perf_counter() - request.started + run.driver.journal.replayed_seconds,
    )


def _read_all(read: Callable[[np.ndarray], np.ndarray], ids: np.ndarray, images: Images) -> np.ndarray:
    """Returns `read(ids)`. A large result is mapped from a temporary file, if the disk has room for one."""
    if len(ids) and len(ids) * (first := read(ids[:1])).nbytes > _MOST_BYTES_IN_MEMORY:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            for chunk in images.chunks():
                if len(ids[chunk]):
                    file.write(read(ids[chunk]).tobytes())
            file.flush()
            return np.memmap(file, first.dtype, "c", shape=(len(ids), *first.shape[1:]))
    return read(ids)
