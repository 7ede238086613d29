"""Notices a timm or transformers network that is given pixels without the normalisation that it declares.

A wrapper's type doesn't show whether it normalises, so this watches what the network's first layer receives.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from a3jax.core.bounds import Bounds, limits
from a3jax.core.errors import InputError

# The probe is dark noise. Normalising moves its mean far, and resizing, noise or denoising hardly at all.
_PROBE_RANGE, _UNMOVED = 0.2, 0.05


def check_normalisation(
    call: Callable[[np.ndarray], Any], image_shape: tuple[int, ...], bounds: Bounds | None
) -> list[str]:
    """Checks the normalisation, and returns notes for the report. `call` runs the module on a batch.

    Raises:
        InputError: A network that declares a normalisation gets the pixels as they are, or normalised twice.
    """
    from a3jax.hub.modules import Normalised

    low, high = map(np.asarray, limits(bounds))
    if not np.isfinite(high - low).all():
        return []
    noise = np.random.default_rng(0).uniform(0, _PROBE_RANGE, (2, *image_shape))
    probe = (low + noise * (high - low)).astype(np.float32)
    notes = []
    for network, mean in _first_inputs(lambda: call(probe)).items():
        if isinstance(network, Normalised):
            if network.changes_pixels and not -_UNMOVED < mean < 1:
                raise InputError(
                    "The model normalises its images itself, and is given ones that are no longer in [0, 1]. "
                    "Leave your own normalisation and bounds out."
                )
        elif (low >= 0).all() and abs(mean - probe.mean()) < _UNMOVED * np.mean(high - low):
            notes += _refuse_raw_pixels(network)
    return notes


def _first_inputs(run: Callable[[], Any]) -> dict[Any, float]:
    """The mean input of each `Normalised`, and of the first weighted layer of each network outside one."""
    from torch import nn

    from a3jax.hub.modules import Normalised, is_from_timm, is_from_transformers

    owners: dict[int, Any] = {}
    means: dict[Any, float] = {}

    # Called on the way in, so each layer's owner is the outermost network or wrapper around it.
    def note_owners(called: Any, _: Any) -> None:
        if id(called) in owners:
            return
        for module in called.modules():
            if isinstance(module, Normalised) or is_from_timm(module) or is_from_transformers(module):
                for layer in module.modules():
                    owners.setdefault(id(layer), module)

    def watch(layer: Any, inputs: Any, _: Any) -> None:
        if (owner := owners.get(id(layer))) is None or owner in means or not inputs:
            return
        watched = Normalised if isinstance(owner, Normalised) else (nn.Conv2d, nn.Linear)
        if isinstance(layer, watched):
            means[owner] = float(inputs[0].detach().float().mean())

    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(note_owners), hooks.register_module_forward_hook(watch):
        run()
    return means


def _refuse_raw_pixels(network: Any) -> list[str]:
    """Refuses a network that got raw pixels, unless it declares no normalisation. Returns any note."""
    from a3jax.hub import libraries
    from a3jax.hub.modules import is_from_timm

    kind = type(network).__name__
    if is_from_timm(network):
        mean, std = network.pretrained_cfg.get("mean", 0), network.pretrained_cfg.get("std", 1)
        if np.all(np.equal(mean, 0)) and np.all(np.equal(std, 1)):
            return []
        declared = f"timm's {kind} declares the means {mean} and the deviations {std}"
    elif not network.name_or_path:
        return [f"The {kind} was given the pixels as they are. It declares no normalisation of its own."]
    else:
        with contextlib.suppress(Exception):  # if its settings aren't at hand: nearly all of them normalise
            if not libraries.declared_pixels(network, offline=True).normalises:
                return []
        declared = f"The {kind} from {network.name_or_path} leaves normalising to its image processor"
    raise InputError(
        f"{declared}, and it is given the pixels as they are, which would make the figure wrong. In its "
        "place, pass `a3jax.hub.normalised(network)`. If these weights were trained without normalisation, "
        "pass `a3jax.hub.normalised(network, mean=0, std=1)`."
    )
