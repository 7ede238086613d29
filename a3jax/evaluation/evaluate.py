"""`evaluate`: a model and a test set in, a report out."""

import contextlib
import platform
import sys
import time
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import jax
import numpy as np

from a3jax.attacks.registry import AttackChoice
from a3jax.classifier import Model
from a3jax.errors import InputError
from a3jax.evaluation import storage
from a3jax.evaluation.progress import Progress
from a3jax.evaluation.report import Report
from a3jax.evaluation.request import Budget, Radii, make_request
from a3jax.evaluation.run import Run
from a3jax.version import __version__


def evaluate(
    model: Model,
    images: Any,
    labels: Any,
    norm: str = "Linf",
    eps: Radii = None,
    attack: AttackChoice | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    out_dir: storage.StrPath | None = None,
    progress: bool = True,
    *,
    budget: Budget = None,
    source: Mapping[str, Any] | None = None,
) -> Report:
    """Measures a classifier's robust accuracy.

    Args:
        model: A function from a batch of images to logits, a Flax NNX module or a `Classifier`.
            Any normalisation belongs inside it.
        images: NHWC floats in [0, 1], or uint8 meaning value/255. Any shape after the first axis works.
        labels: One class number for each image, or one-hot rows.
        norm: "Linf", "L2" or "L1".
        eps: The radius, for pixels in [0, 1]. It has no default. With a list of radii, the report is
            for the largest, and `report.curve` has the robust accuracy at each.
        attack: A name in `a3jax.attacks.ATTACKS`, an attack object, or a list of them, each of which
            gets the survivors of those before. The default is "a3-plus", or "autoattack" under L1.
        seed: Picks every random draw.
        batch_size: The most images in one pass of the search. By default it follows from the model.
        out_dir: A folder to save the report in. If it holds this same evaluation, that is returned
            at once; if it holds another, the call is refused.
        progress: Whether to show progress on standard error.
        budget: The most gradients that "a3-plus" may take for each image given, or "quick" for 20.
            By default it stops when images stop falling.
        source: Anything JSON can hold about where the model and data came from, kept in the report.

    Raises:
        InputError: An argument can't be used, or the model is one whose figure would mean nothing.
    """
    started = time.perf_counter()
    source = storage.as_json(dict(source or {}))
    request = make_request(model, images, labels, norm, eps, attack, seed, batch_size, budget)
    settings = {
        "norm": request.threats[-1].name,
        "eps": request.threats[-1].eps,
        "radii": [threat.eps for threat in request.threats],
        "attack": request.attack_name,
        "attack_settings": ", ".join(map(repr, request.attacks)),
        "seed": request.seed,
        "model_fingerprint": request.model.fingerprint,
        "data_fingerprint": request.images.fingerprint(request.labels),
    }
    with contextlib.nullcontext() if out_dir is None else storage.claim(out_dir) as folder:
        if folder and (finished := storage.finished_report(folder, settings)):
            if progress:
                print(f"{folder} already holds this evaluation, so it was not run again.", file=sys.stderr)
            return finished
        run = Run(request)
        with contextlib.closing(Progress(progress)) as display:
            run.attack(request.attacks, display)
        results = _per_image(run) | _totals(run)
        report = Report(**settings, **results, source=source, seconds=time.perf_counter() - started)
        if folder:
            try:
                storage.save_report(report, folder)
            except OSError as error:
                refusal = InputError(f"The report could not be saved in {folder}: {error}\n{report}")
                refusal.report = report  # type: ignore[attr-defined]
                raise refusal from error
    return report


def _per_image(run: Run) -> dict[str, Any]:
    ledger = run.ledger
    clean_correct = ledger.clean_correct > 0.5
    robust = clean_correct & (ledger.correct > 0.5)
    broken = clean_correct & ~robust
    perturbed = np.isin(np.arange(len(ledger)), list(ledger.witnesses))
    adversarial = run.images[:]
    originals = adversarial[perturbed]
    for image, witness in ledger.witnesses.items():
        adversarial[image] = witness
    return {
        "labels": ledger.labels,
        "robust": robust,
        "status": np.select([robust, broken], ["robust", "broken"], "misclassified"),
        "clean_predictions": ledger.clean_predictions,
        "adversarial_predictions": ledger.predictions,
        "best_margin": ledger.best_margin.astype(np.float32),
        "broken_by": np.where(broken, ledger.fell_to, "").astype(str),
        "broken_at_forward": np.where(broken, ledger.fell_at_passes[:, 0], -1),
        "broken_at_backward": np.where(broken, ledger.fell_at_passes[:, 1], -1),
        "witness_distance": run.witness_distances(),
        "adversarial": adversarial,
        "perturbed": perturbed,
        "originals": originals,
    }


def _totals(run: Run) -> dict[str, Any]:
    model, device = run.model, jax.local_devices()[0]
    libraries = {name: metadata.version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
    return {
        "stochastic": bool(model.classifier.stochastic),
        "classes": model.classes,
        "batch_size": model.batch_size,
        "clean_accuracy": float(run.ledger.clean_correct.mean()),
        "robust_accuracy": float(run.ledger.correct.mean()),
        "findings": list(run.findings.values()),
        "notes": run.notes,
        "shares": run.shares,
        "forward_passes": model.forward_passes,
        "backward_passes": model.backward_passes,
        "padding_passes": run.padding_passes,
        "versions": {"a3jax": __version__, "python": platform.python_version(), **libraries},
        "device": device.device_kind,
    }
