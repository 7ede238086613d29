"""Reads the description of a run out of formats 1 and 2, which kept the attacks' settings as text."""

import ast
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from a3jax.core.conditions import Conditions
from a3jax.core.images import chunks, data_fingerprint, has_channels_first, with_channels_last
from a3jax.core.settings import BY_USER, CLASS, as_data
from a3jax.core.threat import BUILT_IN_NORMS
from a3jax.evaluation.identity.description import (
    AttackDescription,
    Description,
    ThreatDescription,
    with_defaults,
)
from a3jax.evaluation.identity.model_identity import PROBED_IMAGES, ModelIdentity


def missing_fields(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a report that an old summary lacks."""
    missing: dict[str, Any] = {"padding_gradients": None}
    if summary["format_version"] == 1:
        missing |= {"precision": "float32", "rejected_points": None, "cut_short": None, "conditions": {}}
        missing |= {"kind": "evaluation", "search_draws": 20 if summary["stochastic"] else 1}
    return missing


def description(saved: Mapping[str, Any], format_version: int, image_shape: tuple[int, ...]) -> Description:
    """The description in an old report's summary, or in the settings in the header of old progress."""
    conditions, probe = saved.get("conditions", {}), saved.get("model_probe")
    text, _, code = saved["attack_settings"].partition(", code=")
    norm_code = "" if saved["norm"] in BUILT_IN_NORMS else code
    names = saved["attack"].split(",")
    if len(settings := _parsed(text)) != len(names):
        names, settings = [saved["attack"]], [{CLASS: "unknown", BY_USER: True, "text": text}]
    attack_code = code if "<function" in text or not norm_code else ""
    bounds, mask, surrogate = (conditions.get(name, "") for name in ("bounds", "mask", "surrogate"))
    model = _model(saved["model_fingerprint"], probe, image_shape)
    return Description(
        model=dataclasses.replace(model, randomised=saved.get("stochastic", model.randomised)),
        data=saved["data_fingerprint"],
        threat=ThreatDescription(saved["norm"], tuple(saved["radii"]), norm_code, bounds, mask),
        goal={"targets": conditions["targets"]} if "targets" in conditions else {},
        # Each format came with a new a3-plus, and with no other change to an attack.
        attacks=tuple(
            AttackDescription(name, format_version if own[CLASS] == "A3Plus" else 1, own, attack_code)
            for name, own in zip(names, settings, strict=True)
        ),
        surrogate=_model(surrogate, (probe or {}).get("surrogate"), image_shape) if surrogate else None,
        seed=saved["seed"],
        # Progress kept the precision that was asked for. A report, which has `n`, kept the one that was used.
        precision="float32" if saved.get("precision") == "float32" and "n" not in saved else "auto",
        image_shape=image_shape,
    )


def without_layout(
    old: Description, read: Callable[[slice], np.ndarray], labels: np.ndarray, conditions: Conditions
) -> Description:
    """Replaces the hashes of channels-first data by today's, which don't depend on the layout.

    A hash is replaced only if it is that of the given images or conditions.
    """
    shape = (len(labels), *old.image_shape)
    if not has_channels_first(old.image_shape):
        return old
    if old.data == data_fingerprint(labels, map(read, chunks(shape))):
        data = data_fingerprint(labels, (with_channels_last(read(chunk)) for chunk in chunks(shape)))
        old = dataclasses.replace(old, data=data)
    then, now = conditions.digests(), conditions.digests(old.image_shape)
    renewed = {name: now[name] for name in ("bounds", "mask") if getattr(old.threat, name) == then.get(name)}
    return dataclasses.replace(old, threat=dataclasses.replace(old.threat, **renewed))  # type: ignore[arg-type]


def _model(fingerprint: str, probe: Any, image_shape: tuple[int, ...]) -> ModelIdentity:
    if not probe:
        return ModelIdentity(fingerprint)
    release, *environment = probe["environment"]
    scope = f"a3jax {release}, images {image_shape}"
    hashes = {f"weights: {scope}": probe["weights"]}
    if not probe["has_callbacks"]:
        hashes[f"program: {scope}, {environment}"] = fingerprint
    model = ModelIdentity(fingerprint, hashes, probe["has_callbacks"], probe["stochastic"])
    if model.randomised:
        return model
    if has_channels_first(image_shape):  # the noise on the other images followed the layout
        return dataclasses.replace(model, outputs=probe["outputs"][:PROBED_IMAGES])
    return dataclasses.replace(model, outputs=probe["outputs"], gradient=probe["gradient"] or None)


def _parsed(text: str) -> list[dict[str, Any]]:
    """The settings of each attack, or none if the text is more than calls and constants. Nothing is run."""
    text = re.sub(r"<Loss\.(\w+): \d+>", lambda loss: repr(loss[1].lower().replace("_", "-")), text)
    text = re.sub(r"<function [^,)]*>", "function()", text)
    text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and not node.args:
            return {CLASS: ast.unparse(node.func)} | {given.arg: read(given.value) for given in node.keywords}
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(read, node.elts))
        return as_data(ast.literal_eval(node))

    try:
        attacks = with_defaults(read(ast.parse(f"[{text}]", mode="eval").body))
    except (SyntaxError, ValueError):
        return []
    return attacks if all(isinstance(attack, dict) and CLASS in attack for attack in attacks) else []
