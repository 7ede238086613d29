"""Whether two runs are of the same model, threat and attack."""

from a3jax.core.threat import BUILT_IN_NORMS
from a3jax.evaluation.reports.fingerprint import Fingerprint
from a3jax.evaluation.reports.report import Report
from a3jax.publish.attack_names import attack_label, code_hash


def same_model(first: Report, second: Report) -> bool:
    """A fingerprint changes with the device and the version of JAX, and the saved probe then decides."""
    if first.model_probe is None:
        return first.model_fingerprint == second.model_fingerprint
    fingerprint = Fingerprint(first.model_fingerprint, first.model_probe)
    return fingerprint.matches(second.model_fingerprint, second.model_probe)


def norm_of(report: Report) -> tuple[str, str]:
    """The name of a user's norm says nothing of what it computes, so the hash of the code counts too."""
    return report.norm, "" if report.norm in BUILT_IN_NORMS else code_hash(report)


def attack_of(report: Report) -> tuple[str, str, bool]:
    """The label, which tells of merged outside attacks too, the settings, and whether the run is a curve."""
    settings = report.attack_settings.removesuffix(f", code={norm_of(report)[1]}")
    return attack_label(report), settings, len(report.radii) > 1


def differing_conditions(first: Report, second: Report) -> list[str]:
    """Which of the bounds, mask, targets and surrogate differ."""
    ours, theirs = first.conditions, second.conditions
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
