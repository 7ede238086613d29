"""A run's ledger, set out as the fields of a report."""

import contextlib
import platform
import tempfile
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np

from a3jax.core.bounds import limits
from a3jax.core.images import Images
from a3jax.evaluation.running.run import Run
from a3jax.version import __version__

_MOST_BYTES_IN_MEMORY = 256 << 20


def per_image(run: Run) -> dict[str, Any]:
    ledger = run.ledger
    clean_correct = ledger.clean_correct > 0.5
    robust = clean_correct & (ledger.correct > 0.5)
    broken = clean_correct & ~robust
    perturbed = np.isin(np.arange(len(ledger)), list(ledger.witnesses))
    return {
        "labels": run.request.labels,
        "robust": robust,
        "status": np.select([robust, broken], ["robust", "broken"], "misclassified"),
        "clean_predictions": ledger.clean_predictions,
        "adversarial_predictions": ledger.predictions,
        "best_margin": ledger.best_margin.astype(np.float32),
        "broken_by": np.where(broken, ledger.fell_to, "").astype(str),
        "broken_at_forward": np.where(broken, ledger.fell_at_passes[:, 0], -1),
        "broken_at_backward": np.where(broken, ledger.fell_at_passes[:, 1], -1),
        "witness_distance": run.witness_distances(),
        "adversarial": _gathered(run.worst_points, np.arange(len(ledger)), run.images),
        "perturbed": perturbed,
        "originals": _gathered(run.images.compact, np.flatnonzero(perturbed), run.images),
        "bounds": limits(ledger.conditions.bounds),
        "mask": ledger.conditions.mask,
        "targets": ledger.conditions.targets,
        "goal_labels": ledger.conditions.goal_labels,
    }


def totals(run: Run) -> dict[str, Any]:
    model, meter = run.request.model, run.driver.meter
    libraries = {name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    return {
        "stochastic": bool(model.classifier.stochastic),
        "search_draws": run.ledger.problem.draws,
        "cut_short": run.ledger.cut_short,
        "classes": model.classes,
        "batch_size": run.driver.model.sizes.large // len(model.devices),
        "precision": run.driver.model.precision.value,
        "rejected_points": run.ledger.rejected_points,
        "clean_accuracy": float(run.ledger.clean_correct.mean()),
        "robust_accuracy": float(run.ledger.correct.mean()),
        "findings": list(run.findings.values()),
        "notes": run.notes,
        "shares": run.shares,
        "forward_passes": meter.passes.forward,
        "backward_passes": meter.passes.backward,
        "padding_passes": meter.padding.forward,
        "padding_gradients": meter.padding.backward,
        "passes_by_device": meter.by_device,
        "versions": {"a3jax": __version__, "python": platform.python_version(), **libraries},
        "device": model.devices.members[0].device_kind,
    }


def _gathered(read: Callable[[np.ndarray], np.ndarray], ids: np.ndarray, images: Images) -> np.ndarray:
    """`read(ids)`. A large set is mapped from a temporary file, if the disk has room for one."""
    if len(ids) and len(ids) * (first := read(ids[:1])).nbytes > _MOST_BYTES_IN_MEMORY:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            for chunk in images.chunks():
                if len(ids[chunk]):
                    file.write(read(ids[chunk]).tobytes())
            file.flush()
            return np.memmap(file, first.dtype, "c", shape=(len(ids), *first.shape[1:]))
    return read(ids)
