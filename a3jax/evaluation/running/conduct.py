"""Conducts a run: makes the hosts agree, resumes or returns what a folder holds, attacks, and saves."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from a3jax.core.errors import InputError
from a3jax.engine import journal
from a3jax.engine.hosts import Hosts
from a3jax.engine.interrupts import Interrupts
from a3jax.evaluation.checks import fit
from a3jax.evaluation.inputs.request import Request
from a3jax.evaluation.reports import identity, storage
from a3jax.evaluation.reports.distances import Distances
from a3jax.evaluation.reports.report import Report
from a3jax.evaluation.running import results
from a3jax.evaluation.running.progress import Progress
from a3jax.evaluation.running.run import Run
from a3jax.output.folders import Folder, StrPath, as_folder


def conduct(
    make_request: Callable[[], Request],
    out_dir: StrPath | None,
    progress: bool,
    source: Mapping[str, Any] | None,
    all_hosts: bool,
) -> Report:
    started, hosts = time.perf_counter(), Hosts(together=all_hosts)
    with contextlib.ExitStack() as stack:
        stack.enter_context(hosts.in_step())
        display = stack.enter_context(Progress(progress and hosts.leads))
        hosts.gather({})  # the first meeting has a short time limit, so it comes before any compilation
        source = storage.as_json(dict(source or {}))
        folder = None if out_dir is None else as_folder(out_dir)
        request = make_request()
        settings = identity.settings_of(request)
        identity.agree(hosts, settings, request, saves=folder is not None)

        keeper = folder if hosts.leads else None
        if keeper is not None:
            stack.enter_context(storage.claim(keeper))
        if folder is not None and (finished := _finished(hosts, folder, settings, request)):
            display.say(f"{folder} already holds this evaluation, so it was not run again.")
            return finished

        saved, interrupts = journal.Journal(folder, settings, hosts), Interrupts()
        if resumes := bool(saved.upcoming()):
            display.say(f"Resuming the run that is saved in {folder}.")
        try:
            run = Run(request, display, hosts, saved, interrupts)
        except fit.Misfit:
            if keeper is not None and not resumes:  # its clean pass would bar the mended data from the folder
                journal.discard(keeper)
            raise

        def conclude(partial: bool) -> Report:
            fields = {**settings, **results.per_image(run), **results.totals(run)}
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
            except KeyboardInterrupt as stop:
                # Until the replay ends, the folder knows more than the ledger.
                if keeper is not None and not saved.replaying:
                    conclude(partial=True)
                    stop.add_note(f"{keeper} has a partial report, and the same command resumes the run.")
                raise
            display.announce("making the report")
            report = conclude(partial=False)
            hosts.gather({})  # so that no host goes on until the report is saved
    return report


def _finished(hosts: Hosts, folder: Folder, settings: identity.Settings, request: Request) -> Report | None:
    report = identity.finished_report(folder, settings, request) if hosts.leads else None
    if not hosts.from_leader(lambda: {"finished": np.asarray(report is not None)})["finished"]:
        return None
    report = report or storage.load_report(folder)
    hosts.gather({})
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
