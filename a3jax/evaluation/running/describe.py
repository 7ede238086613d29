"""The description of the run that a request asks for."""

from typing import Any

from a3jax.attacks import Attack
from a3jax.core import losses
from a3jax.core.goal import Rule
from a3jax.core.settings import as_data, digest_of, is_users
from a3jax.evaluation.inputs.request import Request
from a3jax.evaluation.reports.description import AttackDescription, Description, ThreatDescription
from a3jax.evaluation.reports.model_identity import ModelIdentity
from a3jax.evaluation.running.code_digest import code_digest

_CODE_DIGITS = 16


def describe(request: Request) -> Description:
    """The model's predictions are left for the clean pass to add."""
    images, threat, rule = request.images, request.threats[-1], request.conditions.rule
    digests = request.conditions.digests(images.shape[1:])
    return Description(
        model=ModelIdentity.of(request.model, images),
        data=images.fingerprint(request.labels),
        threat=ThreatDescription(
            threat.name,
            tuple(threat.eps for threat in request.threats),
            code_digest(threat)[:_CODE_DIGITS] if is_users(threat) else "",
            bounds=digests.pop("bounds", ""),
            mask=digests.pop("mask", ""),
        ),
        goal=digests | _rule(rule),
        attacks=tuple(_attack(attack, request) for attack in request.attacks),
        surrogate=ModelIdentity.of(request.surrogate, images) if request.surrogate else None,
        seed=request.seed,
        precision=request.precision,
        image_shape=images.shape[1:],
        goal_name=rule.function.name if rule.function and rule.function.name.isidentifier() else "",
    )


def _rule(rule: Rule) -> dict[str, Any]:
    parts = {
        "reject_class": rule.reject_class,
        "top_k": rule.top if rule.top > 1 else None,
        "goal": rule.function and rule.function.signature,
    }
    return {name: part for name, part in parts.items() if part is not None}


def _attack(attack: Attack, request: Request) -> AttackDescription:
    own_losses, code = losses.numbered(request.kernels)[1], []

    def hash_code(value: Any) -> None:
        # A trace holds exactly what a loss computes, whatever else its code reads.
        is_loss = any(value is loss for loss in own_losses)
        code.append(request.problem.traced_loss(value).signature if is_loss else code_digest(value))

    settings = as_data(attack, hash_code)
    return AttackDescription.of(attack, settings, digest_of(code)[:_CODE_DIGITS] if code else "")
