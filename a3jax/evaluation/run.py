"""One evaluation in progress: the clean pass, the checks and the attacks."""

import collections
import functools
import math
import time
from collections.abc import Iterable, Sequence

import numpy as np

from a3jax import losses
from a3jax.attacks import Attack
from a3jax.errors import InputError
from a3jax.evaluation import checks
from a3jax.evaluation.checks import Finding
from a3jax.evaluation.progress import Progress
from a3jax.evaluation.report import AttackShare, format_eps
from a3jax.evaluation.request import Request
from a3jax.runtime import packing
from a3jax.runtime.driver import Driver
from a3jax.runtime.ledger import Ledger
from a3jax.runtime.model import Passes


class Run:
    """Constructing it makes the clean pass and the checks that come before any attack."""

    def __init__(self, request: Request) -> None:
        self.request = request
        model, images, labels = request.model, request.images, request.labels
        self.model, self.images = model, images
        self.findings: dict[str, Finding] = {}
        self.notes: list[str] = []
        self.padding_passes = 0
        self._costs: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))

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
        self._clean, self._logits = clean, logits

        self._add(checks.check_outputs(model, clean.outputs, float(clean.correct.mean())))
        self._add(checks.check_threat(request.threats[-1], images))
        self._add(checks.check_structure(model))
        if model.gradient_error is None:
            budget = min(getattr(attack, "budget", None) or math.inf for attack in request.attacks)
            # One step for every image comes first.
            spare = budget * len(images) / model.search_draws / len(request.threats) - len(images)
            self._add(checks.check_gradients(model, images, labels, spare))
        self.ledger = self._new_ledger(0)

    @property
    def shares(self) -> list[AttackShare]:
        ledger = self.ledger
        fell_to = ledger.fell_to[(ledger.clean_correct > 0.5) & (ledger.correct <= 0.5)]
        return [
            AttackShare(name, int(np.sum(fell_to == name)), int(forward), int(backward), float(seconds))
            for name, (forward, backward, seconds) in self._costs.items()
        ]

    def attack(self, attacks: Sequence[Attack], progress: Progress) -> None:
        """Attacks at each radius, from the largest down. The ledger keeps the smallest witnesses."""
        self._attack_at_radius(self.ledger, attacks, progress, np.zeros(len(self.ledger), bool))
        if self.model.classifier.stochastic:
            self._score_on_fresh_keys()
        for done in range(1, len(self.request.threats)):
            smaller = self._new_ledger(done)
            distances = self.witness_distances()
            smaller.correct[smaller.threat.reaches(distances)] = 0
            withstood = ~self.request.threats[-done].reaches(distances) & self.ledger.searched
            self._attack_at_radius(smaller, attacks, progress, withstood)
            self.ledger.absorb(smaller)
        self._add(checks.check_search(self.ledger))

    def witness_distances(self) -> np.ndarray:
        """How far each witness lies: 0 if the clean image is misclassified, infinite if there is none."""
        ledger = self.ledger
        distances = np.where(ledger.clean_correct > 0.5, np.inf, 0)
        for image, witness in ledger.witnesses.items():
            if ledger.correct[image] <= 0.5 < ledger.clean_correct[image]:
                (distances[image],) = ledger.threat.distances(witness[None], self.images[image : image + 1])
        return distances

    def _new_ledger(self, radii_done: int) -> Ledger:
        model, threats = self.model, self.request.threats
        ledger = Ledger(threats[-1 - radii_done], self.request.labels, self._clean, self._logits)
        ledger.radii_done, ledger.radii = radii_done, len(threats)
        ledger.differentiable = model.gradient_error is None
        ledger.gradients_trusted = checks.MASKING_CODES.isdisjoint(self.findings)
        ledger.has_kinks, ledger.draws = ledger.differentiable and model.has_kinks, model.search_draws
        ledger.backward_passes = model.backward_passes // ledger.draws
        return ledger

    def _attack_at_radius(
        self, ledger: Ledger, attacks: Sequence[Attack], progress: Progress, withstood_more: np.ndarray
    ) -> None:
        """Runs each attack on the survivors of those before."""
        model = self.model

        def on_step() -> None:
            if progress.due():
                progress.show(model.passes, float(ledger.correct.mean()))

        driver = Driver(model, self.images, ledger, self.request.seed, on_step)
        parts = [part for attack in attacks for part in attack.parts(ledger)] if ledger.threat.eps else []
        prefix = f"eps {format_eps(ledger.threat.eps)}, " if ledger.radii > 1 else ""
        for part in parts:
            progress.announce(f"compiling {part.name}")
            driver.compile(part.kernels(ledger))

        for position, part in enumerate(parts):
            started, before, stage = time.perf_counter(), model.passes, None
            for done, round_ in enumerate(part.rounds(ledger)):
                if progress.enabled and round_.stage != stage:
                    stage = round_.stage
                    later = (other.forecast(ledger) for other in parts[position + 1 :])
                    left = functools.reduce(Passes.plus, later, part.forecast(ledger, done))
                    progress.expect(
                        f"{prefix}{part.name} {stage}", model.passes.plus(left.times(ledger.draws))
                    )
                if round_.note and round_.note not in self.notes:
                    self.notes.append(round_.note)
                driver.run(round_)
                # An image that withstood a larger radius gets one search here, in case large steps misled.
                if round_.passes_per_image(ledger.classes).forward > 1:
                    ledger.shelved = withstood_more
            self._costs[part.name] += (*model.passes.minus(before), time.perf_counter() - started)
        self.padding_passes += driver.padding_passes

    def _score_on_fresh_keys(self) -> None:
        """The ledger kept each image's lowest score, which flatters the attack. New keys don't."""
        ledger = self.ledger
        for chunk in self.images.chunks():
            ids = np.arange(len(ledger))[chunk]
            points = np.stack(
                [ledger.witnesses.get(i, x) for i, x in zip(ids, self.images[chunk], strict=True)]
            )
            _, ledger.predictions[ids], ledger.correct[ids] = self.model.verdict(points, ledger.labels[ids])
        unmoved = np.setdiff1d(np.arange(len(ledger)), list(ledger.witnesses))
        ledger.clean_correct[unmoved] = ledger.correct[unmoved]
        ledger.clean_predictions[unmoved] = ledger.predictions[unmoved]

    def _add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.setdefault(finding.code, finding)
