"""One evaluation in progress: the clean pass, the checks and the attacks."""

import functools
import time
from collections.abc import Iterable, Sequence

import numpy as np

from a3jax import losses
from a3jax.attacks import Attack
from a3jax.errors import InputError
from a3jax.evaluation import checks
from a3jax.evaluation.checks import Finding
from a3jax.evaluation.progress import Progress
from a3jax.evaluation.report import AttackShare
from a3jax.images import Images
from a3jax.runtime import packing
from a3jax.runtime.driver import Driver
from a3jax.runtime.ledger import Ledger
from a3jax.runtime.model import CompiledModel, Passes, Verdict
from a3jax.threat import Threat


class Run:
    """Constructing it makes the clean pass and the checks that come before any attack."""

    def __init__(
        self, model: CompiledModel, images: Images, labels: np.ndarray, threat: Threat, seed: int
    ) -> None:
        self.model, self.images, self.seed = model, images, seed
        self.findings: dict[str, Finding] = {}
        self.notes: list[str] = []
        self.shares: list[AttackShare] = []
        self.padding_passes = 0

        clean = packing.join([model.verdict(images[chunk], labels[chunk]) for chunk in images.chunks()])
        if (clean.predictions < 0).all():
            raise InputError(
                "The model returns NaN for every clean image. Check its weights and normalisation."
            )
        logits = np.nan_to_num(clean.outputs, posinf=losses.HUGE, neginf=-losses.HUGE)
        if checks.are_probabilities(clean.outputs):
            model.search_on_logits()
            seen = [checks.observe_margin(model, images[chunk], labels[chunk]) for chunk in images.chunks()]
            logits = np.concatenate([observation.logits for observation in seen])
        self.ledger = ledger = Ledger(threat, labels, clean, logits)

        self._add(checks.check_outputs(model, clean.outputs, float(clean.correct.mean())))
        self._add(checks.check_threat(threat, images))
        self._add(checks.check_structure(model))
        ledger.differentiable = model.gradient_error is None
        if ledger.differentiable:
            self._add(checks.check_gradients(model, images, labels))
        ledger.gradients_trusted = checks.MASKING_CODES.isdisjoint(self.findings)

    def attack(self, attacks: Sequence[Attack], progress: Progress) -> None:
        """Runs each attack on the survivors of those before."""
        ledger, model = self.ledger, self.model

        def on_step() -> None:
            if progress.due():
                progress.show(model.passes, float(ledger.correct.mean()))

        driver = Driver(model, self.images, ledger, self.seed, on_step)
        parts = [part for attack in attacks for part in attack.parts(ledger)]
        for position, part in enumerate(parts):
            started, passes_before, standing = time.perf_counter(), model.passes, np.sum(ledger.correct > 0.5)
            stage = None
            for done, round_ in enumerate(part.rounds(ledger) if ledger.threat.eps else ()):
                if progress.enabled and round_.stage != stage:
                    stage = round_.stage
                    later = (other.forecast(ledger) for other in parts[position + 1 :])
                    left = functools.reduce(Passes.plus, later, part.forecast(ledger, done))
                    progress.expect(f"{part.name} {stage}", model.passes.plus(left.times(model.search_draws)))
                if round_.note and round_.note not in self.notes:
                    self.notes.append(round_.note)
                driver.run(round_)
            broken, spent = int(standing - np.sum(ledger.correct > 0.5)), model.passes.minus(passes_before)
            self.shares.append(AttackShare(part.name, broken, *spent, time.perf_counter() - started))
        self.padding_passes += driver.padding_passes
        if model.classifier.stochastic:
            self._score_on_fresh_keys()
        self._add(checks.check_search(ledger))

    def _score_on_fresh_keys(self) -> None:
        """The ledger kept each image's lowest score, which flatters the attack. New keys don't."""
        ledger = self.ledger
        for chunk in self.images.chunks():
            ids = np.arange(len(ledger))[chunk]
            points = np.stack(
                [ledger.witnesses.get(i, clean) for i, clean in zip(ids, self.images[chunk], strict=True)]
            )
            _, ledger.predictions[ids], ledger.correct[ids] = self.model.verdict(points, ledger.labels[ids])
        unmoved = np.setdiff1d(np.arange(len(ledger)), list(ledger.witnesses))
        ledger.clean_correct[unmoved] = ledger.correct[unmoved]
        ledger.clean_predictions[unmoved] = ledger.predictions[unmoved]

    def _add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.setdefault(finding.code, finding)


def refuse_unfit(attacks: Sequence[Attack], threat: Threat, model: CompiledModel) -> None:
    """Plans each attack for one imaginary image, so that a kernel that can't run stops it now."""
    logits, labels = np.zeros((1, model.classes), np.float32), np.zeros(1, np.int32)
    ledger = Ledger(threat, labels, Verdict(logits, labels, np.ones(1)), logits)
    ledger.differentiable = ledger.gradients_trusted = model.gradient_error is None
    for attack in attacks:
        for kernel in {kernel for round_ in attack.rounds(ledger) for kernel in round_.kernels}:
            if threat.name not in kernel.norms:
                raise InputError(
                    f"The attack {attack.name!r} is not defined for {threat.name}. "
                    "Use 'autoattack', or one of its parts."
                )
            if any(kernel.passes(model.classes)) and not ledger.differentiable:
                raise InputError(
                    f"The attack {attack.name!r} needs gradients, and reverse mode can't differentiate the model "
                    f"({model.gradient_error}). Use the default attack or 'square', which can do without."
                )
