"""One evaluation in progress: the clean pass, the checks and the attacks."""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from a3jax.attacks import Attack
from a3jax.attacks.base import check_round, refuse_unfit
from a3jax.core.solvers import TINY
from a3jax.engine import calibration, executable, pool
from a3jax.engine.archive import Arrays
from a3jax.engine.batches import BatchSizes, preferred_size
from a3jax.engine.cost import Meter, Passes
from a3jax.engine.driver import Driver
from a3jax.engine.hosts import Hosts
from a3jax.engine.interrupts import Interrupts
from a3jax.engine.journal import CLEAN_PASS, Journal, Step
from a3jax.engine.ledger import Ledger
from a3jax.engine.model import TracedModel
from a3jax.engine.rounds import Round
from a3jax.engine.search_model import SearchModel
from a3jax.engine.verdict import Verdict, are_probabilities
from a3jax.evaluation.checks import findings, mismatch
from a3jax.evaluation.identity.model_identity import Predictions
from a3jax.evaluation.inputs.request import Request
from a3jax.evaluation.reports.printing import format_eps
from a3jax.evaluation.reports.report import AttackShare, Finding
from a3jax.evaluation.running import forecast
from a3jax.evaluation.running.progress import Progress
from a3jax.transforms.speed.precision import Precision


class Run:
    """An evaluation's state. Constructing it makes the clean pass and the checks, and `attack` the rest."""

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
        self._earlier_witnesses = 0
        self._costs: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        self._progress.announce("compiling")
        hosts, journal = hosts or Hosts(together=False), journal or Journal()
        self.driver = Driver(self._search_model(), self.images, hosts, journal, interrupts or Interrupts())
        self._add(mismatch.check_images(request.model, self.images, request.labels))

        self._progress.announce("clean pass")
        self._clean = self._judge_all(CLEAN_PASS, self.images.__getitem__, owed=request.model.meter)
        self._add(findings.check_clean_pass(request, self._clean))
        self._notes = list(findings.notes_on_outputs(request.model, self._clean.outputs))
        self.predictions = Predictions.of(self._clean, request.model.classifier.stochastic)

        self._progress.announce("compiling")
        self._logits, trial = self._clean_logits(), calibration.Trial()
        if request.problem.differentiable:
            trial = self.driver.take_trial(self._calibrate)
            self._add(findings.check_gradients(trial))
        self.driver.settle(trial, will_search=request.threats[-1].eps > 0)
        self.ledger = self._new_ledger(0)

    @property
    def notes(self) -> list[str]:
        model, notes = self.driver.model, list(dict.fromkeys(self._notes))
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
    def shares(self) -> list[AttackShare]:
        ledger = self.ledger
        fell_to = ledger.fell_to[(ledger.clean_correct > 0.5) & (ledger.correct <= 0.5)]
        return [
            AttackShare(name, int(np.sum(fell_to == name)), int(forward), int(backward), float(seconds))
            for name, (forward, backward, seconds) in self._costs.items()
        ]

    def attack(self, parts: Sequence[Attack]) -> None:
        """Attacks at each radius, from the largest down. The ledger keeps the smallest witnesses."""
        self._attack_at_radius(self.ledger, parts)
        for done in range(1, len(self.request.threats)):
            smaller = self._new_ledger(done)
            smaller.inherit(self.ledger)
            try:
                self._attack_at_radius(smaller, parts)
            finally:
                self.ledger.absorb(smaller)
        last_step = Step("fresh keys", np.arange(len(self.images)))
        self._keep_earlier_witnesses(last_step, parts[-1].name, self.ledger)
        if self.request.model.classifier.stochastic:
            self.ledger.rescore(self._judge_all(last_step.title, self.worst_points))
        self._add(findings.check_search(self.ledger))

    def worst_points(self, ids: np.ndarray) -> np.ndarray:
        return self.ledger.worst_points(ids, self.images[ids])

    def _search_model(self) -> SearchModel:
        """Builds the model that the search runs. Its first programs compile while the clean pass runs."""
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
            guide_probabilities=self._gives_probabilities(request.surrogate),
            precision=Precision.FLOAT32 if traced.classifier.stochastic else request.precisions[0],
        )
        if problem.differentiable and self._trial_size:
            model.start_compiling(model.sizes.small, gradient=True)
        if problem.threat.eps:
            pool.start_compiling(model, kernels[0], problem)
        return model

    def _gives_probabilities(self, model: TracedModel | None) -> bool:
        if model is None or model.whole_output:
            return False
        return are_probabilities(model.outputs(self.images[:8]).mean(axis=0))

    @property
    def _trial_size(self) -> int:
        """How many images the gradient check may use, after one step for every image at every radius."""
        request = self.request
        each = request.budget / request.problem.draws / len(request.threats) - 1
        return calibration.sample_size(each * len(self.images) - request.model.meter.passes.backward)

    def _calibrate(self, model: SearchModel, meter: Meter) -> calibration.Trial:
        request, size = self.request, self._trial_size
        return calibration.calibrate(
            model, request.precisions, self.images, request.goal, request.threats[0], size, meter
        )

    def _clean_logits(self) -> np.ndarray:
        """The clean logits as the search sees them, which is before any final softmax or the like."""
        model, goal = self.driver.model, self.request.goal
        # Behind a softmax the logarithms serve, unless it has underflowed.
        if model.traced.cut is None or (model.has_verdicts_margins and self._clean.outputs.min() >= TINY):
            return self._clean.logits(model.probabilities)

        def observe(ids: np.ndarray, meter: Meter) -> Arrays:
            exact = self.driver.model.replace(precision=Precision.FLOAT32)
            return {"logits": exact.observe_margins(self.images[ids], goal[ids], False, meter).logits}

        return self.driver.for_every_image("clean logits", observe)["logits"]

    def _judge_all(self, title: str, points: Callable[..., np.ndarray], owed: Meter | None = None) -> Verdict:
        """The verdict on `points(ids)` for every image. The passes on the meter `owed` are counted too."""
        goal = self.request.goal.when_clean

        def judge(ids: np.ndarray, meter: Meter) -> Arrays:
            return self.request.model.verdict(points(ids), goal[ids], meter)._asdict()

        return Verdict(**self.driver.for_every_image(title, judge, owed))

    def _new_ledger(self, done: int) -> Ledger:
        """A new ledger for the next radius, after `done` larger ones."""
        request, trusted = self.request, findings.MASKING_CODES.isdisjoint(self.findings)
        threat, meter = request.threats[-1 - done], self.driver.meter
        problem = replace(request.problem, threat=threat, gradients_trusted=trusted, radii_done=done)
        return Ledger(problem, request.labels, self._clean, self._logits, meter, request.conditions)

    def _attack_at_radius(self, ledger: Ledger, parts: Sequence[Attack]) -> None:
        """Runs each attack on the survivors of those before."""
        if not ledger.threat.eps:
            return
        at_later_radii = list(parts) * (ledger.problem.radii - ledger.problem.radii_done - 1)
        for position, part in enumerate(parts):
            cost, part_began = self._costs[part.name], self.driver.meter.passes
            for round_ in part.rounds(ledger):
                cost += self._run_round(round_, ledger, [*parts[position:], *at_later_radii], part_began)

    def _run_round(
        self, round_: Round, ledger: Ledger, parts: list[Attack], part_began: Passes
    ) -> tuple[float, ...]:
        """Runs a round of the attack `parts[0]`, and returns the round's passes and seconds."""
        driver, problem, attack = self.driver, ledger.problem, parts[0].name
        driver.interrupts.raise_pending()
        check_round(round_, attack, ledger)
        refuse_unfit(attack, round_.kernels, problem, self.request.leader.gradient_error)
        if round_.note:
            self._notes.append(round_.note)
        step, began, seconds = Step.of(round_, ledger.threat.eps), driver.meter.passes, driver.journal.seconds
        if len(round_.ids):
            self._keep_earlier_witnesses(step, attack, ledger)

        def show(done: Passes, falling: int, is_over: bool = False) -> None:
            """Updates the progress line. `falling` counts the breaks that the ledger doesn't have yet."""
            if not self._progress.wants_updates:
                return
            survivors, eps = max(len(ledger.survivors) - falling, 0), ledger.threat.eps
            spent = done.minus(part_began), done.minus(began)
            left = forecast.passes_left(parts, round_, problem, survivors, *spent)
            stage = f"{attack} {round_.stage}"
            if problem.radii > 1:
                stage = f"eps {format_eps(eps, ledger.threat.name)}, {stage}"
            steady = not (driver.journal.replaying or executable.being_compiled)
            robust = max(ledger.correct.sum() - falling, 0) / len(ledger)
            self._progress.update(stage, robust, done, left, steady, eps, is_over)

        driver.run(step, round_, ledger, show)
        show(driver.meter.passes, 0, is_over=True)
        return *driver.meter.passes.minus(began), driver.journal.seconds - seconds

    def _keep_earlier_witnesses(self, step: Step, attack: str, current: Ledger) -> None:
        """Enters the witnesses that still hold from saved steps which could not be replayed."""
        kept = self.driver.keep_earlier_witnesses(step, attack, self.ledger)
        self._earlier_witnesses += kept
        if kept and current is not self.ledger:
            current.inherit(self.ledger)

    def _add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.setdefault(finding.code, finding)
