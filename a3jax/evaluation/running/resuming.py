"""Compares a run with those of the other hosts, and with the one that its folder holds."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from a3jax.core.bounds import limits
from a3jax.core.errors import InputError
from a3jax.core.images import laid_out
from a3jax.engine import batches, journal
from a3jax.engine.cost import Meter
from a3jax.engine.hosts import Hosts
from a3jax.engine.verdict import Verdict
from a3jax.evaluation.identity import old_formats
from a3jax.evaluation.identity.description import Description
from a3jax.evaluation.identity.model_identity import Predictions
from a3jax.evaluation.inputs.request import Request
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.report import Report
from a3jax.output.folders import Folder
from a3jax.version import __version__

_OWN_CODE = ("norm code", "attack code", "attack_settings")
_MAY_STILL_RESUME = {"model", "version", "precision", *_OWN_CODE}


class Saved(NamedTuple):
    """What a folder holds, and how that differs from the run that is wanted.

    Attributes:
        differences: A phrase for each aspect in which the two runs differ.
        report: The saved report, if the run has finished.
        replays: Whether a stopped run's saved steps can be replayed. If not, only its witnesses are kept.
    """

    differences: dict[str, str]
    report: Report | None = None
    replays: bool = False


class WantedRun:
    """The run that the user asks for, with the description by which it is compared with others."""

    def __init__(self, request: Request, hosts: Hosts) -> None:
        self.request, self.hosts, self.description = request, hosts, Description.of(request)

    def agree(self, saves: bool) -> None:
        """Refuses hosts that were given different things."""
        circumstances = {
            "batch_size": self.request.batch_size,
            "the layout of the images": self.description.image_shape,
            "the number of devices": len(self.request.model.devices),
            "having an output folder": saves,
            "the version of a3jax": __version__,
        }
        (first, usual), *others = self.hosts.gather_json([self.description.as_json(), circumstances])
        for host, (other, own) in enumerate(others, 1):
            found = Description.from_json(other).differences(Description.from_json(first), "on host 0")
            found |= {k: f"{k} ({own[k]} there, {usual[k]} on host 0)" for k in own if own[k] != usual[k]}
            if found:
                raise InputError(
                    f"Host {host} differs from host 0 in {', '.join(found.values())}. Every host must make "
                    "the same call, with all the images. For a separate evaluation on each, pass "
                    "all_hosts=False."
                )

    def compare(self, folder: Folder) -> Saved | None:
        """Compares this run with the folder's, and changes nothing. It returns None if there is none."""
        report = storage.load_report(folder) if storage.holds_report(folder) else None
        progress = None if report and not report.partial else journal.saved_run(folder)
        if progress is not None:
            there, is_old = self._of_progress(progress), progress.format_version < journal.FORMAT_VERSION
        elif report is not None:
            there, is_old = report.description, False
        else:
            return None
        differences = self._differences(there)
        if report is not None and progress is None and self.request.precision in ("auto", report.precision):
            differences.pop("precision", None)
        if report is not None and not report.partial:
            return Saved(differences, report)

        # Witnesses are judged again if the steps are not replayed, so whichever search found them will do.
        outdated = differences.pop("version", None)
        if is_old and any([self.description.threat.code, *(a.code for a in self.description.attacks)]):
            for aspect in _OWN_CODE:  # old formats hashed the user's code in another way
                differences.pop(aspect, None)
        # An old run may share no hash with today's, and a randomised model's outputs can't stand in for one.
        is_unsettled = is_old and there.model.randomised and differences.keys() == {"model"}
        saved = there.model.predictions
        if is_unsettled and saved and saved.agree(self._predictions, randomised=True):
            del differences["model"]
        same_layout = there.image_shape == self.description.image_shape
        return Saved(differences, replays=same_layout and not (is_old or outdated))

    def finished_in(self, folder: Folder) -> Report | None:
        """The folder's report if this same evaluation has ended there. Every host must call it."""
        report = self._prepare(folder) if self.hosts.leads else None
        if not self.hosts.gather_json(report is not None)[0]:
            return None
        report = report or storage.load_report(folder)
        self.hosts.meet()
        shape, conditions = self.description.image_shape, self.request.conditions
        if report.adversarial.shape[1:] == shape:
            return report
        return dataclasses.replace(
            report,
            adversarial=laid_out(report.adversarial, shape),
            originals=laid_out(report.originals, shape),
            bounds=limits(conditions.bounds),
            mask=conditions.mask,
        )

    def _prepare(self, folder: Folder) -> Report | None:
        """Refuses another evaluation's folder, and sets aside any steps that no longer stand."""
        if (saved := self.compare(folder)) is None:
            return None
        if saved.differences:
            raise InputError(
                f"{folder} holds the {'report' if storage.holds_report(folder) else 'saved progress'} of "
                f"another evaluation, which differs in {', '.join(saved.differences.values())}. "
                "Choose another folder, or delete that one."
            )
        if saved.report is None and not saved.replays:
            journal.set_aside(folder, 0)
        return saved.report

    def _differences(self, there: Description) -> dict[str, str]:
        """How a saved run differs from this one. The whole set is classified only if nothing else decides."""
        here = self.description
        differences = there.differences(here)
        settled = here.model.is_surely(there.model) or not differences.keys() <= _MAY_STILL_RESUME
        if settled or not there.model.predictions:
            return differences
        return there.differences(here.with_predictions(self._predictions))

    @functools.cached_property
    def _predictions(self) -> Predictions:
        request, goal, parts = self.request, self.request.goal.when_clean, []
        for chunk in request.images.chunks():
            meter = Meter(("identity", chunk.start))
            parts.append(request.model.verdict(request.images[chunk], goal[chunk], meter))
            self.hosts.pulse()
        return Predictions.of(batches.join(parts), self.description.model.randomised)

    def _of_progress(self, progress: journal.SavedRun) -> Description:
        """The description of a stopped run, with the predictions of its clean pass if that was saved."""
        request, randomised = self.request, self.description.model.randomised
        if progress.format_version < journal.FORMAT_VERSION:
            unsaid = {"stochastic": randomised} if progress.format_version == 1 else {}
            shape, read = self.description.image_shape, request.images.__getitem__
            saved = old_formats.description(unsaid | progress.settings, progress.format_version, shape)
            saved = old_formats.without_layout(saved, read, request.labels, request.conditions)
        else:
            saved = Description.from_json(progress.settings)
        if not progress.clean_pass:
            return saved
        # Formats 1 and 2 have no `doubt`.
        names = [name for name in ("ids", *Verdict._fields) if name in progress.clean_pass[0]]
        rows = batches.join([{name: part[name] for name in names} for part in progress.clean_pass])
        clean = Verdict(**batches.take(rows, np.argsort(rows.pop("ids"))))
        return saved.with_predictions(Predictions.of(clean, randomised))
