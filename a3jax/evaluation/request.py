"""The arguments of an evaluation, checked from the cheapest to the dearest."""

from typing import Any, NamedTuple

import numpy as np

from a3jax.attacks import Attack
from a3jax.attacks.registry import AttackChoice, resolve
from a3jax.classifier import Model
from a3jax.evaluation.admission import admit
from a3jax.evaluation.run import refuse_unfit
from a3jax.images import Images, read_labels
from a3jax.kernels.base import checked_count
from a3jax.runtime.model import CompiledModel
from a3jax.threat import L1, Threat, make_threat


class Request(NamedTuple):
    model: CompiledModel
    images: Images
    labels: np.ndarray
    threat: Threat
    attacks: tuple[Attack, ...]
    seed: int

    @property
    def attack_name(self) -> str:
        return ",".join(attack.name for attack in self.attacks)


def make_request(
    model: Model,
    images: Any,
    labels: Any,
    norm: str,
    eps: float | None,
    attack: AttackChoice | None,
    seed: int,
    batch_size: int | None,
) -> Request:
    threat = make_threat(norm, eps)
    if attack is None:
        attack = "autoattack" if isinstance(threat, L1) else "a3"
    attacks = resolve(attack)
    seed = checked_count(seed, "The seed", least=0)
    if batch_size is not None:
        batch_size = checked_count(batch_size, "The batch size")
    images = Images(images)
    labels = read_labels(labels, len(images))
    compiled = admit(model, images, labels, batch_size, seed)
    refuse_unfit(attacks, threat, compiled)
    return Request(compiled, images, labels, threat, attacks, seed)
