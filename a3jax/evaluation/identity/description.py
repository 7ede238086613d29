"""What a run ran, as data. Two runs are the same one if their descriptions have no differences."""

import dataclasses
from typing import Any, Self

from a3jax import attacks, kernels
from a3jax.attacks.minimal import Minimal
from a3jax.core import losses
from a3jax.core.settings import BY_USER, CLASS, as_data, as_text, digest_of, is_users
from a3jax.evaluation.identity.code_digest import code_digest
from a3jax.evaluation.identity.model_identity import ModelIdentity, Predictions
from a3jax.evaluation.inputs.request import Request

_CODE_DIGITS = 16
_OWN_CLASSES = {
    cls.__name__: cls
    for cls in (Minimal, *vars(attacks).values(), *vars(kernels).values())
    if isinstance(cls, type) and dataclasses.is_dataclass(cls)
}


@dataclasses.dataclass(frozen=True)
class ThreatDescription:
    """The threat of a run. `code`, `bounds` and `mask` are hashes, and are empty in a standard run.

    Attributes:
        radii: The radii, from the smallest.
        code: A hash of a user's own norm, whose name says nothing of what it computes.
    """

    norm: str
    radii: tuple[float, ...]
    code: str = ""
    bounds: str = ""
    mask: str = ""


@dataclasses.dataclass(frozen=True)
class AttackDescription:
    """One attack of a run.

    Attributes:
        version: The attack's `revision`, which rises whenever the same settings come to search differently.
        settings: The attack's fields, and those of its kernels, with each one's name under "class".
        code: A hash of the user's own attack classes, kernels and losses in it, or empty if it has none.
    """

    name: str
    version: int
    settings: dict[str, Any]
    code: str = ""

    @classmethod
    def of(cls, attack: attacks.Attack, request: Request | None = None) -> Self:
        """Describes an attack. Given the `request`, a loss function is hashed by its trace, not its code."""
        users_losses, hashes = losses.numbered(request.kernels)[1] if request else (), []

        def hash_code(value: Any) -> None:
            # A trace holds exactly what a loss computes, whatever else its code reads.
            if request and any(value is loss for loss in users_losses):
                hashes.append(request.problem.traced_loss(value).signature)
            else:
                hashes.append(code_digest(value))

        settings = as_data(attack, hash_code)
        return cls(attack.name, attack.revision, settings, digest_of(hashes)[:_CODE_DIGITS] if hashes else "")

    @property
    def earlier_version(self) -> str:
        """Text such as " version 2" to follow the name, or "" unless a3jax's attack has since changed."""
        today = None if BY_USER in self.settings else _OWN_CLASSES.get(self.settings.get(CLASS, ""))
        return "" if getattr(today, "revision", self.version) == self.version else f" version {self.version}"


@dataclasses.dataclass(frozen=True)
class Description:
    """All that decides a run's result. The hardware, the batch size and the images' layout do not.

    Attributes:
        model: The hashes and predictions by which the model is known.
        data: A SHA-256 of the labels, and of the images with their channels last.
        threat: The `norm` and `radii`, and hashes of any `bounds` and `mask`.
        goal: What counts as a break. It is empty for any wrong class. It may have the `reject_class`, the
            `top_k`, or hashes of the `targets`, of a `goal` function and of its `goal_labels`.
        attacks: For each in turn, its `name`, `version` and `settings`.
        surrogate: The model whose gradients led the search, or None.
        seed: The seed of the random draws.
        precision: The precision that was asked for.
        image_shape: How each image was laid out. It is not compared.
        goal_name: The name of a goal function. It is not compared either.
    """

    model: ModelIdentity
    data: str
    threat: ThreatDescription
    goal: dict[str, Any]
    attacks: tuple[AttackDescription, ...]
    surrogate: ModelIdentity | None
    seed: int
    precision: str
    image_shape: tuple[int, ...]
    goal_name: str = ""

    @classmethod
    def of(cls, request: Request) -> Self:
        """The run that a request asks for. The model's predictions are left for the clean pass to add."""
        images, threat, rule = request.images, request.threats[-1], request.conditions.rule
        digests = request.conditions.digests(images.shape[1:])
        radii = tuple(threat.eps for threat in request.threats)
        code = code_digest(threat)[:_CODE_DIGITS] if is_users(threat) else ""
        bounds, mask = digests.pop("bounds", ""), digests.pop("mask", "")
        function = {"goal": rule.function.signature} if rule.function else {}
        return cls(
            model=ModelIdentity.of(request.model, images),
            data=images.fingerprint(request.labels),
            threat=ThreatDescription(threat.name, radii, code, bounds, mask),
            goal=digests | rule.settings | function,
            attacks=tuple(AttackDescription.of(attack, request) for attack in request.attacks),
            surrogate=ModelIdentity.of(request.surrogate, images) if request.surrogate else None,
            seed=request.seed,
            precision=request.precision,
            image_shape=images.shape[1:],
            goal_name=rule.function.name if rule.function and rule.function.name.isidentifier() else "",
        )

    def with_predictions(self, predictions: Predictions | None) -> Self:
        return dataclasses.replace(self, model=dataclasses.replace(self.model, predictions=predictions))

    @property
    def attack_name(self) -> str:
        return ",".join(attack.name for attack in self.attacks)

    @property
    def attack_label(self) -> str:
        """The attacks' names, each with its version if that is not today's."""
        return ",".join(attack.name + attack.earlier_version for attack in self.attacks)

    @property
    def attack_key(self) -> str:
        """A hash that is equal for runs whose attacks have the same names, versions, settings and code."""
        return digest_of([dataclasses.asdict(attack) for attack in self.attacks])

    @property
    def settings_key(self) -> str:
        """A hash that is equal for runs that differ only in their models, or in their attacks' versions."""
        attacks = [(attack.settings, attack.code) for attack in self.attacks]
        return digest_of([self.data, dataclasses.asdict(self.threat), self.goal, attacks, self.seed])

    @property
    def conditions(self) -> dict[str, str]:
        """How the run departs from a standard one, as text for each way in which it does."""
        surrogate = self.surrogate.fingerprint if self.surrogate else ""
        given = {"bounds": self.threat.bounds, "mask": self.threat.mask, **self.goal, "surrogate": surrogate}
        return {name: str(value) for name, value in given.items() if value != ""}

    def has_model_of(self, other: Self) -> bool:
        if self.data != other.data:  # so nothing that the models output can be compared
            return self.model.fingerprint == other.model.fingerprint
        # The saved predictions are scored by the goal, though targets and a reject class leave them alone.
        scoring = {*self.goal, *other.goal} - {"targets", "reject_class"}
        if any(self.goal.get(name) != other.goal.get(name) for name in scoring):
            return self.with_predictions(None).model.matches(other.model)
        return self.model.matches(other.model)

    def differences(self, other: Self, where: str = "now") -> dict[str, str]:
        """A phrase for each aspect in which the runs differ, such as "seed (0 there, 1 now)".

        In it "there" marks this run's value, and `where` the other's.
        """
        found: dict[str, str] = {}

        def contrast(aspect: str, ours: Any, theirs: Any, name: str = "") -> bool:
            if ours != theirs:
                found[aspect] = f"{name or aspect} ({ours} there, {theirs} {where})"
            return bool(ours != theirs)

        ours, theirs = self.threat, other.threat
        if not contrast("norm", ours.norm, theirs.norm) and ours.code != theirs.code:
            found["norm code"] = f"the code of the norm {ours.norm}"
        if not contrast("eps", ours.radii[-1], theirs.radii[-1]):
            contrast("radii", list(ours.radii), list(theirs.radii))
        for name in self.conditions | other.conditions:
            if self.conditions.get(name) != other.conditions.get(name):
                found[name] = f"the {name}"
        if self.surrogate and other.surrogate and self.surrogate.matches(other.surrogate):
            found.pop("surrogate", None)
        if not contrast("attack", self.attack_name, other.attack_name):
            for a, b in zip(self.attacks, other.attacks, strict=False):
                contrast("version", a.version, b.version, f"the version of {a.name}")
                if digest_of(a.settings) != digest_of(b.settings):
                    contrast("attack_settings", as_text(a.settings), as_text(b.settings))
                elif a.code != b.code:
                    what = f"your own code in {a.name}, or a value that it reads"
                    found["attack code"] = f"attack_settings ({what})"
        contrast("seed", self.seed, other.seed)
        contrast("precision", self.precision, other.precision)
        if not self.has_model_of(other):
            found["model"] = "the model or its weights"
        if self.data != other.data:
            found["data"] = "the data"
        return found

    def as_json(self) -> dict[str, Any]:
        """The description as data for JSON, without the model's predictions, which are arrays."""
        data = dataclasses.asdict(self.with_predictions(None))
        for model in filter(None, (data["model"], data["surrogate"])):
            del model["predictions"]
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        read: dict[str, Any] = {
            "model": ModelIdentity(**data["model"]),
            "threat": ThreatDescription(**data["threat"] | {"radii": tuple(data["threat"]["radii"])}),
            "attacks": tuple(
                AttackDescription(**attack | {"settings": with_defaults(attack["settings"])})
                for attack in data["attacks"]
            ),
            "surrogate": data["surrogate"] and ModelIdentity(**data["surrogate"]),
            "image_shape": tuple(data["image_shape"]),
        }
        return cls(**data | read)


def with_defaults(settings: Any) -> Any:
    """Saved settings, with the default of each field that a3jax's own classes have gained since."""
    if isinstance(settings, list):
        return list(map(with_defaults, settings))
    if not isinstance(settings, dict):
        return settings
    completed = {name: with_defaults(value) for name, value in settings.items()}
    if BY_USER not in settings and (cls := _OWN_CLASSES.get(settings.get(CLASS, ""))):
        for field in dataclasses.fields(cls):
            if field.default is not dataclasses.MISSING:
                completed.setdefault(field.name, as_data(field.default))
    return completed
