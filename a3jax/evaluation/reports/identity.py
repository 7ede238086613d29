"""What makes two evaluations the same one, so that a folder can be resumed and hosts can share the work."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from a3jax.core.errors import InputError
from a3jax.core.pytrees import stable_repr
from a3jax.engine import archive, journal
from a3jax.engine.archive import Arrays
from a3jax.engine.hosts import Hosts
from a3jax.evaluation.inputs import own_code
from a3jax.evaluation.inputs.request import Request
from a3jax.evaluation.reports import fingerprint, storage
from a3jax.evaluation.reports.report import Report
from a3jax.output.folders import Folder
from a3jax.version import __version__

Settings = Mapping[str, Any]

_VERSION = "the version of a3jax"
# A finished report is returned in place of a new run only if it is from one of these versions.
_SOUND_VERSIONS = ("0.1.0", __version__)
_COMPARED_IMAGES = 32


def settings_of(request: Request) -> Settings:
    code = own_code.digest(request.kernels, request.problem, request.images.shape[1:])
    conditions, probe = request.conditions.digests(), request.fingerprint.probe
    if request.surrogate:
        conditions["surrogate"], own = fingerprint.Fingerprint.of(request.surrogate, request.images)
        probe = probe | {"surrogate": own}
    return {
        "norm": request.threats[-1].name,
        "eps": request.threats[-1].eps,
        "radii": [threat.eps for threat in request.threats],
        "attack": request.attack_name,
        "attack_settings": ", ".join(map(stable_repr, request.attacks)) + f", code={code}" * bool(code),
        "conditions": conditions,
        "seed": request.seed,
        "precision": request.precision,
        "model_fingerprint": request.fingerprint.digest,
        "model_probe": probe,
        "data_fingerprint": request.images.fingerprint(request.labels),
    }


def agree(hosts: Hosts, settings: Settings, request: Request, saves: bool) -> None:
    """Refuses hosts that were given different things."""
    layout = {
        "batch_size": request.batch_size,
        "the number of devices": len(request.model.devices),
        "having an output folder": saves,
        _VERSION: __version__,
    }
    first, *others = (
        archive.to_json(host["settings"])
        for host in hosts.gather({"settings": archive.from_json({**settings, **layout})})
    )
    for host, other in enumerate(others, 1):
        if differences := _differences(other, first, "on host 0"):
            raise InputError(
                f"Host {host} differs from host 0 in {differences}. Every host must make the same call, with "
                "all the images. For a separate evaluation on each, pass all_hosts=False."
            )


def finished_report(folder: Folder, settings: Settings, request: Request) -> Report | None:
    """The folder's report if this same evaluation has ended there. Another's work is never replaced."""
    report = storage.load_report(folder) if storage.holds_report(folder) else None
    finished = report is not None and not report.partial
    saved, first_step = (None if finished else journal.first_step(folder)) or (None, {})
    if report is not None and saved is None:
        saved = {name: getattr(report, name) for name in settings}
        if settings["precision"] in ("auto", report.precision):
            saved["precision"] = settings["precision"]
        if finished and report.versions.get("a3jax") not in _SOUND_VERSIONS:
            saved[_VERSION], settings = report.versions.get("a3jax"), {**settings, _VERSION: __version__}
    if saved is None:
        return None
    # Format 1 knows the model only by a hash, which changes with the version of JAX and with the device.
    stranded = (
        saved.get("migrated") and not _same_model(saved, settings) and _same_outputs(first_step, request)
    )
    if stranded:
        saved = saved | {name: settings[name] for name in ("model_fingerprint", "model_probe")}
    if differences := _differences(saved, settings, "now"):
        raise InputError(
            f"{folder} holds the {'report' if report else 'saved progress'} of another evaluation, which "
            f"differs in {differences}. Choose another folder, or delete that one."
        )
    if stranded:  # it is probably the same model, so its witnesses are judged again and the rest is redone
        journal.set_aside(folder, 0)
    return report if finished else None


def _same_model(there: Settings, here: Settings) -> bool:
    now = fingerprint.Fingerprint(here["model_fingerprint"], here["model_probe"])
    return now.matches(there.get("model_fingerprint"), there.get("model_probe"))


def _same_surrogate(there: Settings, here: Settings) -> bool:
    saved, now = (
        ((of.get("conditions") or {}).get("surrogate"), (of.get("model_probe") or {}).get("surrogate"))
        for of in (there, here)
    )
    return all(now) and fingerprint.Fingerprint(*now).matches(*saved)  # type: ignore[arg-type]


def _same_outputs(clean_pass: Arrays, request: Request) -> bool:
    """Whether the model gives the outputs that a run saved in its first step."""
    ids = clean_pass.get("0/ids", np.zeros(0, int))[:_COMPARED_IMAGES]
    if not len(ids) or ids.max() >= len(request.images):
        return False
    return fingerprint.are_close(
        clean_pass["0/outputs"][: len(ids)], request.model.outputs(request.images[ids])[0]
    )


def _differences(there: Settings, here: Settings, where: str) -> str:
    def describe(name: str) -> str | None:
        if name == "model_fingerprint":
            return None if _same_model(there, here) else "the model or its weights"
        if name == "conditions":
            saved = there.get(name) or {}
            if _same_surrogate(there, here):
                saved = saved | {"surrogate": here[name]["surrogate"]}
            return ", ".join(
                f"the {key}" for key in saved | here[name] if saved.get(key) != here[name].get(key)
            )
        implied = name == "attack_settings" and there.get("attack") != here["attack"]
        if name == "model_probe" or implied or there.get(name) == here[name]:
            return None
        return (
            "the data"
            if name == "data_fingerprint"
            else f"{name} ({there.get(name)} there, {here[name]} {where})"
        )

    return ", ".join(filter(None, map(describe, here)))
