"""Estimates, with no GPU, how fast the program that takes most of a default run's steps is on an H100."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

import a3jax
from a3jax.engine.devices import Devices
from a3jax.engine.driver import Driver
from a3jax.engine.executable import Executable
from a3jax.engine.model import TracedModel
from a3jax.engine.platform import platform_of
from a3jax.engine.search_model import SearchModel
from a3jax.transforms.speed import attention
from experiments.accelerator import absent_gpu
from experiments.launch import Row
from experiments.timing.untrained import Untrained

NETWORKS = {
    "WRN-28-10": Untrained("wrn-28-10", n=10_000),
    "ResNet-50": Untrained("resnet50", n=512),
    "ViT-B": Untrained("vit-b", n=512),
    "ConvNeXt-T": Untrained("convnext-t", n=512),
}


class _Planned(BaseException):
    """Ends an evaluation once it has chosen its programs."""


def rows(cards: Sequence[str], from_torch: bool) -> Iterator[Row]:
    """Yields each network's estimated speed on an H100. For the other `cards` it is only compiled."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # or no compilation would be timed
    devices = {card: absent_gpu.device(card) for card in ("H100", *cards)}
    for name, network in NETWORKS.items():
        model = dataclasses.replace(network, from_torch=from_torch).load()
        row: Row = {"Network": name}
        for card, device in devices.items():
            search = planned_search(model, network, device)
            executable = search.executable(search.sizes.large, gradient=True)
            started = time.process_time()
            hlo = executable.on(search.traced.devices).as_text()
            seconds = time.process_time() - started
            if card == "H100":
                rate = 1e3 * search.sizes.large / sum(absent_gpu.milliseconds(hlo).values())
                row |= {"Estimated gradients/s": round(rate), "Batch": search.sizes.large}
            row[card] = f"{search.precision}, compiled in {seconds:.1f} CPU s"
            if failures := set(search.notes) - {attention.FUSED}:
                row[card] += f". {' '.join(sorted(failures))}"
        yield row


def planned_search(model: Any, network: Untrained, device: Any) -> SearchModel:
    """The search that `evaluate` sets up on this device, if the model tolerates its fastest precision."""
    planned: list[SearchModel] = []

    def stop(_: Driver, search: SearchModel, *others: Any) -> None:
        planned.append(search)
        raise _Planned

    def made_up_outputs(traced: TracedModel, images: np.ndarray, *others: Any, **options: Any) -> np.ndarray:
        return np.tile(-np.arange(traced.classes, dtype=np.float32), (1, len(images), 1))

    # Nothing can be put on this device, or run there.
    with (
        mock.patch.object(Devices, "local", return_value=Devices((device,), platform_of(device))),
        mock.patch.object(Devices, "replicate", lambda _, tree: tree),
        mock.patch.object(Executable, "start_compiling"),
        mock.patch.object(TracedModel, "outputs", made_up_outputs),
        mock.patch.object(Driver, "__init__", stop),
        contextlib.suppress(_Planned),
    ):
        a3jax.evaluate(model, *network.data(), eps=network.radius, progress=False)
    return planned[0]
