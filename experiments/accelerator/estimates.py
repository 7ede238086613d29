"""Estimates, with no GPU, how fast the program that takes most of a default run's steps is on an H100."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

import a3jax
from a3jax import hub
from a3jax.engine.devices import Devices
from a3jax.engine.driver import Driver
from a3jax.engine.executable import Executable
from a3jax.engine.model import TracedModel
from a3jax.engine.platform import platform_of
from a3jax.engine.search_model import SearchModel
from a3jax.transforms.accelerator import attention
from a3jax.transforms.precision import offered_by
from experiments.accelerator import absent_gpu, our_timings
from experiments.accelerator.measures import Row
from experiments.accelerator.sizes import EPS, Network

# Each with its name in timm, if it has one there.
NETWORKS = {
    "WRN-28-10": (Network("wrn-28-10", 32, 10, images=10_000, torch_batch=256), None),
    "ResNet-50": (Network("resnet50", 224, 1000, images=512, torch_batch=128), "resnet50"),
    "ViT-B": (Network("vit-b", 224, 1000, images=512, torch_batch=128), "vit_base_patch16_224"),
    "ConvNeXt-T": (Network("convnext-t", 224, 1000, images=512, torch_batch=128), "convnext_tiny"),
}


class _Planned(BaseException):
    """Ends an evaluation once it has chosen its programs."""


def rows(cards: Sequence[str], in_torch: bool) -> Iterator[Row]:
    """The estimate is for an H100. For the other `cards` the program is only compiled."""
    devices = {card: absent_gpu.device(card) for card in ("H100", *cards)}
    for name, (network, timm_name) in NETWORKS.items():
        model = _torch_module(network, timm_name) if in_torch else our_timings.build(network)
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


def planned_search(model: Any, network: Network, device: Any) -> SearchModel:
    """The search that `evaluate` sets up on this device, if the model tolerates its fastest precision."""
    platform = dataclasses.replace(platform_of(device), precisions=offered_by(device))
    planned: list[SearchModel] = []

    def stop(_: Driver, search: SearchModel, *others: Any) -> None:
        planned.append(search)
        raise _Planned

    def made_up_outputs(traced: TracedModel, images: np.ndarray, *others: Any, **options: Any) -> np.ndarray:
        return np.tile(-np.arange(traced.classes, dtype=np.float32), (1, len(images), 1))

    # Nothing can be put on this device, or run there.
    with (
        mock.patch.object(Devices, "local", return_value=Devices((device,), platform)),
        mock.patch.object(Devices, "replicate", lambda _, tree: tree),
        mock.patch.object(Executable, "start_compiling"),
        mock.patch.object(TracedModel, "outputs", made_up_outputs),
        mock.patch.object(Driver, "__init__", stop),
        contextlib.suppress(_Planned),
    ):
        a3jax.evaluate(model, *network.data(network.images), eps=EPS, progress=False)
    return planned[0]


def _torch_module(network: Network, timm_name: str | None) -> a3jax.Classifier:
    import timm

    from experiments.accelerator import torch_timings

    module = (
        hub.normalised(timm.create_model(timm_name)).eval() if timm_name else torch_timings.build(network)
    )
    return a3jax.from_torch(module, (network.side, network.side, 3))
