"""Conducts a run: makes the hosts agree, resumes or returns what a folder holds, attacks, and saves."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from a3jax.core.errors import InputError
from a3jax.engine import journal
from a3jax.engine.hosts import Hosts
from a3jax.engine.interrupts import Interrupts
from a3jax.evaluation.checks import fit
from a3jax.evaluation.inputs.request import Arguments, Request, read
from a3jax.evaluation.reports import storage
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.report import Report
from a3jax.evaluation.running import results
from a3jax.evaluation.running.progress import Progress, ProgressChoice
from a3jax.evaluation.running.resuming import WantedRun
from a3jax.evaluation.running.run import Run
from a3jax.hub import HubModel
from a3jax.output.folders import Folder, StrPath, as_folder


def conduct(
    arguments: Arguments,
    out_dir: StrPath | Callable[[WantedRun], StrPath] | None,
    progress: ProgressChoice,
    source: Mapping[str, Any] | None,
    all_hosts: bool,
) -> Report:
    """`out_dir` may be a function that picks a folder for the run."""
    started, hosts = time.perf_counter(), Hosts(together=all_hosts)
    with contextlib.ExitStack() as stack:
        stack.enter_context(hosts.in_step())
        display = stack.enter_context(Progress(hosts.leads and progress))
        hosts.gather({})  # the first meeting has a short time limit, so it comes before any compilation
        source = storage.as_json(dict(source or {}))
        if isinstance(arguments.model, HubModel):  # so that `a3jax verify` can load it again
            source = {"model": arguments.model.name} | source
        folder = None if out_dir is None or callable(out_dir) else as_folder(out_dir)
        request = read(arguments)
        wanted = WantedRun(request, hosts)
        if callable(out_dir):
            folder = as_folder(out_dir(wanted))
        wanted.agree(saves=folder is not None)

        keeper = folder if hosts.leads else None
        if keeper is not None:
            stack.enter_context(storage.claim(keeper))
        if folder is not None and (finished := _finished(wanted, folder)):
            display.say(f"{folder} already holds this evaluation, so it was not run again.")
            return finished

        if resumes := keeper is not None and journal.holds_progress(keeper):
            display.say(f"Resuming the run that is saved in {folder}.")
        saved, interrupts = journal.Journal(folder, wanted.description.as_json(), hosts), Interrupts()
        try:
            run = Run(request, display, hosts, saved, interrupts)
        except fit.Misfit:
            if keeper is not None and not resumes:  # its clean pass would bar the mended data from the folder
                journal.discard(keeper)
            raise

        def conclude(partial: bool) -> Report:
            model = wanted.description.model.with_predictions(run.predictions)
            fields = {
                "description": dataclasses.replace(wanted.description, model=model),
                "attack_settings": wanted.description.attack_settings,
                **results.per_image(run),
                **results.totals(run),
            }
            fields["notes"] = [*request.notes, *fields["notes"]]
            seconds = time.perf_counter() - started + saved.replayed_seconds
            kind = Distances if request.problem.minimises else Report
            report = kind(**fields, source=source, seconds=seconds, partial=partial)
            if keeper is not None:
                _save(report, keeper)
            return report

        with contextlib.nullcontext() if folder is None else interrupts.deferred():
            try:
                run.attack(request.parts)
                if _voids_verdicts(request, hosts, keeper):
                    saved = journal.Journal(folder, wanted.description.as_json(), hosts)
                    run = Run(request, display, hosts, saved, interrupts)
                    run.attack(request.parts)
            except KeyboardInterrupt as stop:
                if keeper is not None and request.model.has_unsafe_verdicts:
                    journal.set_aside(keeper, 0)
                # Until the replay ends, the folder knows more than the ledger.
                elif keeper is not None and not saved.replaying:
                    conclude(partial=True)
                    stop.add_note(f"{keeper} has a partial report, and the same command resumes the run.")
                raise
            display.announce("making the report")
            report = conclude(partial=False)
            hosts.gather({})  # so that no host goes on until the report is saved
    return report


def _voids_verdicts(request: Request, hosts: Hosts, keeper: Folder | None) -> bool:
    """Whether a trusted stand-in was caught out on any host. If so, all is to be judged again without it."""
    if not any(host["void"] for host in hosts.gather({"void": request.model.has_unsafe_verdicts})):
        return False
    request.model.dismiss_stand_in()
    if keeper is not None:
        journal.set_aside(keeper, 0)
    hosts.gather({})
    return True


def _finished(wanted: WantedRun, folder: Folder) -> Report | None:
    hosts = wanted.hosts
    report = wanted.resume(folder) if hosts.leads else None
    if not hosts.from_leader(lambda: {"finished": np.asarray(report is not None)})["finished"]:
        return None
    report = report or storage.load_report(folder)
    hosts.gather({})
    return wanted.in_own_layout(report)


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
