"""`evaluate` and `minimal_distances`: a model and a test set in, a report out."""

import contextlib
from collections.abc import Mapping
from typing import Any, cast

from a3jax.attacks.minimal import Minimal
from a3jax.attacks.registry import AttackChoice
from a3jax.core.classifier import Model
from a3jax.core.errors import InputError
from a3jax.core.goal import GoalChoice
from a3jax.core.threat import NormChoice
from a3jax.engine import journal
from a3jax.engine.hosts import Hosts
from a3jax.engine.interrupts import Interrupts
from a3jax.evaluation.checks import mismatch
from a3jax.evaluation.inputs.request import Budget, Radii, Request
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.report import Distances, Report
from a3jax.evaluation.running.progress import Progress, ProgressChoice
from a3jax.evaluation.running.results import report_of
from a3jax.evaluation.running.resuming import WantedRun
from a3jax.evaluation.running.run import Run
from a3jax.output.folders import Folder, StrPath, as_folder


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    norm: NormChoice = "Linf",
    eps: Radii = None,
    attack: AttackChoice | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    out_dir: StrPath | None = None,
    progress: ProgressChoice = True,
    *,
    budget: Budget = None,
    precision: str = "auto",
    bounds: Any = (0, 1),
    mask: Any = None,
    targets: Any = None,
    goal: GoalChoice = None,
    reject_class: int | None = None,
    surrogate: Model | None = None,
    trust_labels: bool = False,
    source: Mapping[str, Any] | None = None,
    all_hosts: bool = True,
) -> Report:
    """Measures a classifier's robust accuracy.

    Args:
        model: A function from a batch of images to logits, a Flax NNX module, a PyTorch module or a
            `Classifier`. Any normalisation belongs inside it.
        images: NHWC floats in [0, 1], or uint8 meaning value/255. Any shape after the first axis works.
            A PyTorch module gets them as they are, so for one they have channels first. With no
            `labels`, this is a `Dataset` or an iterable of (images, labels) batches.
        labels: One class number for each image, or one-hot rows. With a goal function, any array with a row
            for each image, a tuple or dictionary of such arrays, or None.
        norm: "Linf", "L2", "L1", "L0", "L0-entries", "patch", or your own subclass of `Threat`.
        eps: The radius, in the units of the images. It has no default. With a list of radii, the report
            is for the largest, and `report.curve` has the robust accuracy at each. Under "L0" it is
            the number of pixels that may change, and under "patch" the side of the square.
        attack: A name in `a3jax.attacks.ATTACKS`, an attack object, or a list of them, each of which
            gets the survivors of those before. The default is "a3-plus".
        seed: Picks every random draw.
        batch_size: The most images in one pass of the search on one device. By default it follows
            from the model and the memory. It is halved if the device runs out of memory.
        out_dir: A folder or an object-store URL for the progress and the report. If it holds this
            same evaluation, that is resumed or returned; if it holds another, the call is refused.
        progress: Whether to show progress on standard error, or a function to call with each `Update`
            instead. With several hosts, only the first calls it.
        budget: The most gradients that "a3-plus" may take for each image given, or "quick" for 20 at
            each radius. By default it stops when images stop falling.
        precision: With "auto", an accelerator searches in the fastest precision that the model tolerates.
            "float32" turns that off, and the faster pass that gives the verdicts which are not close. The
            last word is always that of the PyTorch module itself, or else of the model in float32.
        bounds: The range of the inputs, as two numbers or two arrays that broadcast to one image. Either
            may be infinite. With (0, 255), uint8 images are taken as they are.
        mask: Booleans that broadcast to `images`. Only the pixels that are True may change.
        targets: One wrong class for each image. An image is then broken only if it is given that class.
        goal: A function `goal(output, label)` of one image, in `jax.numpy`, which is positive when the
            attack has won. It decides the verdict, and the search maximises it. The model may then return
            any arrays with a row for each image. "top-5" measures top-5 accuracy.
        reject_class: The class that means "rejected". An image is then broken only if it is given another
            wrong class, and a clean image that is rejected counts as misclassified.
        surrogate: Another model with the same classes, whose gradients lead the search. The logits and
            the verdict are still those of `model`.
        trust_labels: True says that the labels are right, even if another numbering of the classes fits
            the model far better, as it may after unlearning or with a backdoor.
        source: Anything JSON can hold about where the model and data came from, kept in the report.
        all_hosts: Under `jax.distributed`, every host makes the same call and gets the same report.
            With False, this host evaluates by itself.

    Raises:
        InputError: An argument can't be used, or the model is one whose figure would mean nothing.
    """
    return _evaluate(**locals())


def minimal_distances(
    model: Model,
    images: Any,
    labels: Any = None,
    norm: str = "L2",
    *,
    budget: float = Minimal.budget,
    seed: int = 0,
    batch_size: int | None = None,
    out_dir: StrPath | None = None,
    progress: ProgressChoice = True,
    bounds: Any = (0, 1),
    mask: Any = None,
    targets: Any = None,
    goal: GoalChoice = None,
    reject_class: int | None = None,
    surrogate: Model | None = None,
    trust_labels: bool = False,
    source: Mapping[str, Any] | None = None,
    all_hosts: bool = True,
) -> Distances:
    """Finds each image's nearest misclassified point, and so the robust accuracy at every radius.

    It takes models and data, resumes and uses devices and hosts as `evaluate` does, and the arguments
    that are not listed here mean the same. The search runs in float32.

    Args:
        norm: "Linf", "L2", "L1", "L0", "L0-entries" or "patch".
        budget: The most gradients for each image.

    Raises:
        InputError: An argument can't be used, or the model is randomised or has no gradient.
    """
    arguments: dict[str, Any] = locals() | {"attack": Minimal(budget), "budget": None, "precision": "float32"}
    return cast(Distances, _evaluate(**arguments))


def _evaluate(out_dir: StrPath | None, progress: ProgressChoice, all_hosts: bool, **arguments: Any) -> Report:
    hosts = Hosts(together=all_hosts)
    with hosts.in_step(), Progress(hosts.leads and progress) as display:
        hosts.meet()  # the first meeting has a short time limit, so it comes before any compilation
        folder = None if out_dir is None else as_folder(out_dir)
        return run_or_resume(WantedRun(Request(**arguments), hosts), folder, display)


def run_or_resume(wanted: WantedRun, folder: Folder | None, display: Progress) -> Report:
    """The run's report: as the folder holds it, or else made now from any progress there, and saved."""
    wanted.agree(saves=folder is not None)
    writable = folder if wanted.hosts.leads else None  # only the leading host changes the folder
    with storage.claim(writable) if writable else contextlib.nullcontext():
        if folder and (finished := wanted.finished_in(folder)):
            display.say(f"{folder} already holds this evaluation, so it was not run again.")
            return finished
        if writable and journal.holds_progress(writable):
            display.say(f"Resuming the run that is saved in {folder}.")
        report = None
        while report is None:
            report = _attack(wanted, folder, writable, display)
        return report


def _attack(
    wanted: WantedRun, folder: Folder | None, writable: Folder | None, display: Progress
) -> Report | None:
    """Runs the attacks, and returns the saved report.

    On an accelerator a fast TF32 pass, the *stand-in*, gives the verdicts that are not close. If it is caught
    in an error on any host, this returns None, and must be called again to judge everything without it.
    """
    request, hosts, interrupts = wanted.request, wanted.hosts, Interrupts()
    is_new = writable and not journal.holds_progress(writable)
    saved = journal.Journal(folder, wanted.description.as_json(), hosts)
    try:
        run = Run(request, display, hosts, saved, interrupts)
    except mismatch.Mismatch:
        if writable and is_new:  # or else the folder would refuse the corrected data as another run
            journal.discard(writable)
        raise

    with interrupts.deferred() if folder else contextlib.nullcontext():
        try:
            run.attack(request.parts)
            is_void = any(hosts.gather_json(request.model.has_unsafe_verdicts))
        except KeyboardInterrupt as stop:
            if writable and request.model.has_unsafe_verdicts:
                journal.set_aside(writable, 0)
            elif writable and not saved.replaying:  # during a replay, the folder knows more than the run
                _save(report_of(run, wanted.description, partial=True), writable)
                stop.add_note(f"{writable} has a partial report, and the same command resumes the run.")
            raise
        report = None
        if is_void:
            request.model.dismiss_stand_in()
            if writable:
                journal.set_aside(writable, 0)
        else:
            display.announce("making the report")
            report = report_of(run, wanted.description, partial=False)
            if writable:
                _save(report, writable)
        hosts.meet()  # so that no host goes on until the folder is in order
    return report


def _save(report: Report, folder: Folder) -> None:
    try:
        storage.save_report(report, folder)
    except OSError as error:
        refusal = InputError(
            f"The report could not be saved in {folder}: {error}. Mend that, and the same command saves it "
            f"from the progress there.\n{report}"
        )
        refusal.report = report  # type: ignore[attr-defined]
        raise refusal from error
    if not report.partial:
        with contextlib.suppress(OSError, InputError):  # the report is safe, and is read first
            journal.discard(folder)
