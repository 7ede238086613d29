"""One evaluation in progress: the clean pass, the checks and the attacks."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from a3jax.attacks import Attack
from a3jax.attacks.base import check_round, refuse_unfit
from a3jax.core.errors import InputError
from a3jax.core.solvers import TINY
from a3jax.engine import archive, calibration, executable
from a3jax.engine.archive import Arrays
from a3jax.engine.batches import BatchSizes, preferred_size
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.driver import Driver
from a3jax.engine.hosts import Hosts
from a3jax.engine.interrupts import Interrupts
from a3jax.engine.journal import CLEAN_PASS, Journal, Step
from a3jax.engine.ledger import Ledger
from a3jax.engine.model import TracedModel, Verdict
from a3jax.engine.nearest import NearestLedger
from a3jax.engine.rounds import cost_of
from a3jax.engine.schedule import start_compiling
from a3jax.engine.search_model import SearchModel
from a3jax.evaluation.checks import findings, fit
from a3jax.evaluation.checks.findings import Finding
from a3jax.evaluation.inputs.request import Request
from a3jax.evaluation.reports.model_identity import Predictions
from a3jax.evaluation.reports.report import AttackShare, format_eps
from a3jax.evaluation.running import earlier, forecast
from a3jax.evaluation.running.progress import Progress
from a3jax.transforms.precision import Precision


class Run:
    """Constructing it makes the clean pass and the checks that come before any attack."""

    def __init__(
        self,
        request: Request,
        progress: Progress | None = None,
        hosts: Hosts | None = None,
        journal: Journal | None = None,
        interrupts: Interrupts | None = None,
    ) -> None:
        self.request, self.images, self._progress = request, request.images, progress or Progress(False)
        self.findings: dict[str, Finding] = {}
        self._notes: dict[str, None] = {}
        self._earlier_witnesses = 0
        self._costs: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        self._progress.announce("compiling")
        hosts, journal = hosts or Hosts(together=False), journal or Journal()
        self.driver = Driver(self._search_model(), self.images, hosts, journal, interrupts or Interrupts())
        if not request.model.whole_output:
            self._add(fit.check_images(request.model, self.images, request.labels))

        self._progress.announce("clean pass")
        self._clean = self._judge_all(CLEAN_PASS, self.images.__getitem__, owed=request.model.meter)
        self._check_clean_pass()
        self._progress.announce("compiling")
        self._logits = self._clean_logits()
        self._calibrate()
        self.ledger = self._new_ledger(0)

    @property
    def notes(self) -> list[str]:
        model, notes = self.driver.model, list(self._notes)
        if model.traced.cut is not None and not model.probabilities:
            notes.append(
                "The model's last operations flatten its margins, so the search used the logits before them."
            )
        if model.precision is not Precision.FLOAT32:
            notes.append(f"The search ran in {model.precision}.")
        if model.guide:
            notes.append("The gradients came from a surrogate model. Its own forward passes are not counted.")
        if rejected := self.ledger.rejected_points:
            notes.append(
                f"The verdict rejected {rejected:,} points that the search took for witnesses. "
                "Those tries went on."
            )
        if self._earlier_witnesses:
            notes.append(
                f"{self._earlier_witnesses:,} witnesses were saved under another plan of attack, and were "
                "judged again. The passes that found them are not counted."
            )
        return [*model.traced.notes, *notes, *model.notes, *self.driver.hosts.notes]

    @property
    def predictions(self) -> Predictions:
        return Predictions.of(self._clean, self.request.model.classifier.stochastic)

    @property
    def shares(self) -> list[AttackShare]:
        ledger = self.ledger
        fell_to = ledger.fell_to[(ledger.clean_correct > 0.5) & (ledger.correct <= 0.5)]
        return [
            AttackShare(name, int(np.sum(fell_to == name)), int(forward), int(backward), float(seconds))
            for name, (forward, backward, seconds) in self._costs.items()
        ]

    def attack(self, parts: Sequence[Attack]) -> None:
        """Attacks at each radius, from the largest down. The ledger keeps the smallest witnesses."""
        self._attack_at_radius(self.ledger, parts, np.zeros(len(self.ledger), bool))
        for done in range(1, len(self.request.threats)):
            smaller, distances = self._new_ledger(done), self.witness_distances()
            smaller.correct[smaller.threat.reaches(distances)] = 0
            withstood = ~self.request.threats[-done].reaches(distances) & self.ledger.searched
            try:
                self._attack_at_radius(smaller, parts, withstood)
            finally:
                self.ledger.absorb(smaller)
        last_step = Step("fresh keys", np.arange(len(self.images)))
        self._keep_earlier_witnesses(last_step, parts[-1].name, self.ledger)
        if self.request.model.classifier.stochastic:
            self._score_on_fresh_keys(last_step.title)
        self._add(findings.check_search(self.ledger))

    def witness_distances(self) -> np.ndarray:
        """How far each witness lies: 0 if the clean image is misclassified, infinite if there is none."""
        ledger = self.ledger
        distances = np.where(ledger.clean_correct > 0.5, np.inf, 0)
        for image, witness in ledger.witnesses.items():
            if ledger.correct[image] <= 0.5 < ledger.clean_correct[image]:
                (distances[image],) = ledger.threat.distances(witness[None], self.images[image : image + 1])
        return distances

    def worst_points(self, ids: np.ndarray) -> np.ndarray:
        """Each image's witness if it has one, and else the clean image."""
        points, witnesses = self.images[ids], self.ledger.witnesses
        for row, image in enumerate(ids.tolist()):
            points[row] = witnesses.get(image, points[row])
        return points

    def _search_model(self) -> SearchModel:
        """Its first programs start to compile, while the clean pass runs."""
        request, traced, problem = self.request, self.request.model, self.request.problem
        most = request.batch_size or preferred_size(traced.program, traced.devices.platform)
        kernels = [list(part.kernels(problem)) for part in request.parts]
        model = SearchModel(
            traced,
            BatchSizes.choose(traced.devices, most, problem.images),
            probabilities=self._gives_probabilities(traced),
            always_smooth=all(any(kernel.smooths for kernel in own) for own in kernels),
            draws=problem.draws,
            rule=problem.rule,
            guide=request.surrogate,
            guide_probabilities=request.surrogate is not None
            and self._gives_probabilities(request.surrogate),
            precision=Precision.FLOAT32 if traced.classifier.stochastic else request.precisions[0],
        )
        if problem.differentiable and calibration.sample_size(self._spare_gradients):
            model.executable(model.sizes.small, gradient=True).start_compiling()
        if problem.threat.eps:
            start_compiling(model, kernels[0], problem)
        return model

    def _gives_probabilities(self, model: TracedModel) -> bool:
        return not model.whole_output and findings.are_probabilities(
            model.outputs(self.images[:8]).mean(axis=0)
        )

    @property
    def _spare_gradients(self) -> float:
        """What a budget leaves for the checks, once every image has had one step at every radius."""
        request = self.request
        each = request.budget / request.problem.draws / len(request.threats) - 1
        return each * len(self.images) - request.model.meter.passes.backward

    def _check_logits(self) -> None:
        request, clean = self.request, self._clean
        if (clean.predictions < 0).all():
            raise InputError(
                "The model returns NaN for every clean image. Check its weights and normalisation."
            )
        self._add(fit.check_labels(request.model, clean, request.goal, request.trust_labels))
        self._notes |= dict.fromkeys(findings.notes_on_outputs(request.model, clean.outputs))
        self._add(findings.check_outputs(request.model, clean.outputs))
        self._add(findings.check_predictions(clean, request.goal))
        is_top_1 = request.conditions.rule.top == 1
        accuracy = float(np.mean(clean.correct if is_top_1 else clean.predictions == request.labels))
        self._add(findings.check_published(accuracy, len(self.images), request.published_accuracy))

    def _check_clean_pass(self) -> None:
        request, clean = self.request, self._clean
        if not request.model.whole_output:
            self._check_logits()
        elif (undefined := clean.predictions < 0).any():
            raise fit.Misfit(
                f"The goal is NaN on {undefined.sum():,} clean images, from index {undefined.argmax()}, "
                "so they are neither right nor wrong. Look for NaN in the outputs or the labels, a division "
                "by 0, or a square root or arccos that rounding has pushed out of its range."
            )
        else:
            self._add(findings.check_goal_values(clean))
        self._add(findings.check_repeats(request.model, clean.outputs, self.images))
        if not request.problem.minimises:
            self._add(findings.check_threat(request.threats[-1], self.images, request.conditions.mask))
        self._add(findings.check_structure(request.model, request.surrogate is not None))

    def _calibrate(self) -> None:
        """Settles the precision and the batch size for this hardware. A resumed run does so again."""
        request, driver, trial = self.request, self.driver, calibration.Trial()
        if request.problem.differentiable:
            meter = Meter(("gradient check", 0))
            arguments = (
                request.precisions,
                self.images,
                request.goal,
                request.threats[0],
                self._spare_gradients,
            )
            # Every host takes the trial, so that all compile at once. The leader's result counts.
            trial = driver.within_memory(lambda: calibration.calibrate(driver.model, *arguments, meter))
            trial = calibration.Trial(
                *archive.to_json(driver.hosts.gather({"trial": archive.from_json(trial)})[0]["trial"])
            )
            bill = meter.bill(driver.hosts.index, len(request.model.devices))
            driver.step(Step("gradient check", np.arange(0)), lambda: [{"bill": bill}] * driver.hosts.leads)
            self._add(findings.check_gradients(trial))
        driver.model = dataclasses.replace(
            driver.model, precision=Precision(trial.precision), gap_error=trial.gap_error
        )
        if request.threats[-1].eps:
            driver.model = driver.within_memory(lambda: driver.model.within_free_memory())
        driver.agree_on_sizes()

    def _clean_logits(self) -> np.ndarray:
        model, goal = self.driver.model, self.request.goal
        # Behind a softmax the logarithms serve, unless it has underflowed.
        if model.traced.cut is None or (model.has_verdicts_margins and self._clean.outputs.min() >= TINY):
            return self._clean.logits(model.probabilities)

        def observe(ids: np.ndarray, meter: Meter) -> Arrays:
            exact = dataclasses.replace(self.driver.model, precision=Precision.FLOAT32)
            return {"logits": exact.observe_margins(self.images[ids], goal[ids], False, meter).logits}

        return self.driver.for_every_image("clean logits", observe)["logits"]

    def _judge_all(
        self, title: str, points: Callable[[np.ndarray], np.ndarray], owed: Meter | None = None
    ) -> Verdict:
        goal = self.request.goal.when_clean

        def judge(ids: np.ndarray, meter: Meter) -> Arrays:
            return self.request.model.verdict(points(ids), goal[ids], meter)._asdict()

        return Verdict(**self.driver.for_every_image(title, judge, owed))

    def _new_ledger(self, radii_done: int) -> Ledger:
        problem = dataclasses.replace(
            self.request.problem,
            threat=self.request.threats[-1 - radii_done],
            gradients_trusted=findings.MASKING_CODES.isdisjoint(self.findings),
            radii_done=radii_done,
        )
        request = self.request
        arguments = problem, request.labels, self._clean, self._logits, self.driver.meter, request.conditions
        return NearestLedger(self.images, *arguments) if problem.minimises else Ledger(*arguments)

    def _attack_at_radius(self, ledger: Ledger, parts: Sequence[Attack], withstood_more: np.ndarray) -> None:
        """Runs each attack on the survivors of those before."""
        driver = self.driver
        for position, part in enumerate(parts if ledger.threat.eps else ()):
            cost, part_began = self._costs[part.name], driver.meter.passes
            for round_ in part.rounds(ledger):
                driver.interrupts.raise_pending()
                check_round(round_, part.name, ledger)
                refuse_unfit(part.name, round_.kernels, ledger.problem, self.request.leader.gradient_error)
                if round_.note:
                    self._notes[round_.note] = None
                if len(round_.ids):
                    self._keep_earlier_witnesses(Step.of(round_, ledger.threat.eps), part.name, ledger)
                passes, seconds = driver.meter.passes, driver.journal.seconds
                place = forecast.Place(parts, position, round_, part_began, passes)
                driver.run(round_, ledger, functools.partial(self._show, ledger, place))
                self._show(ledger, place, driver.meter.passes, 0, over=True)
                cost += (*driver.meter.passes.minus(passes), driver.journal.seconds - seconds)
                # An image that withstood a larger radius gets one search here, in case large steps misled.
                if any(cost_of(group.kernels, ledger.classes).forward > 1 for group in round_.tries):
                    ledger.skipped = withstood_more & ledger.searched

    def _show(
        self, ledger: Ledger, place: forecast.Place, done: Passes, falling: int, over: bool = False
    ) -> None:
        """Updates the progress line. `falling` counts the breaks of the round in progress."""
        if not self._progress.wants_updates:
            return
        left = forecast.passes_left(place, ledger.problem, max(len(ledger.survivors) - falling, 0), done)
        prefix = (
            f"eps {format_eps(ledger.threat.eps, ledger.threat.name)}, " if ledger.problem.radii > 1 else ""
        )
        stage = f"{prefix}{place.parts[place.position].name} {place.round.stage}"
        steady = not (self.driver.journal.replaying or executable.is_compiling())
        robust = max(ledger.correct.sum() - falling, 0) / len(ledger)
        self._progress.update(stage, robust, done, left, steady)
        self._progress.call_back(ledger.threat.eps, robust, done, over)

    def _keep_earlier_witnesses(self, step: Step, attack: str, current: Ledger) -> None:
        kept = earlier.keep_witnesses(self.driver, step, attack, self.ledger, self.witness_distances)
        self._earlier_witnesses += kept
        if kept and current is not self.ledger:
            current.correct[current.threat.reaches(self.witness_distances())] = 0

    def _score_on_fresh_keys(self, title: str) -> None:
        """The ledger kept each image's lowest score, which flatters the attack. New keys don't."""
        ledger = self.ledger
        fresh = self._judge_all(title, self.worst_points)
        ledger.predictions, ledger.correct = fresh.predictions, fresh.correct
        unmoved = np.setdiff1d(np.arange(len(ledger)), list(ledger.witnesses))
        ledger.clean_correct[unmoved] = ledger.correct[unmoved]
        ledger.clean_predictions[unmoved] = ledger.predictions[unmoved]

    def _add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.setdefault(finding.code, finding)
