"""Compares each part of AutoAttack with pyautoattack's, so that a weak one can't hide in the cascade.

    python -m experiments.compare_oracle

It needs the `oracle` extra.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyautoattack
import torch
from absl import flags

from a3jax.convert import read_checkpoint
from experiments import launch, reference, torch_networks

PARTS = ("apgd-ce", "apgd-dlr", "apgd-t", "fab", "fab-t", "square")
# Radii at which a good share of the images fall and a good share don't.
RADII = {
    "mnist_madry_tiny": {"Linf": "0.3", "L2": "1.5", "L1": "6"},
    "cifar10_cnn_a_adv": {"Linf": "4/255", "L2": "0.5", "L1": "8"},
}


def oracle_robust(
    network: Any,
    images: np.ndarray,
    labels: np.ndarray,
    norm: str,
    eps: float,
    part: str,
    queries: int = 5000,
) -> np.ndarray:
    """Which images withstand one of pyautoattack's attacks, with standard settings and one restart."""
    oracle = pyautoattack.AutoAttack(network, norm=norm, eps=eps, seed=0, version="standard")
    oracle.attacks_to_run, oracle.verbose = [part], False
    oracle.apgd.n_restarts, oracle.apgd_targeted.n_target_classes = 1, 9
    oracle.square.n_queries = queries
    inputs, truth = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels).long()
    adversarial, _ = oracle.run_standard_evaluation(inputs, truth)
    return (network(adversarial).argmax(1) == truth).numpy()


def compare(folder: Path, setting: reference.Setting, parts: tuple[str, ...] = PARTS) -> dict[str, Any]:
    """Robust counts as 'ours / theirs'."""
    network = torch_networks.build(setting.model).requires_grad_(False)
    network.load_state_dict(
        {name: torch.tensor(v) for name, v in read_checkpoint(setting.checkpoint(folder)).items()}
    )
    pixels, labels = setting.data(folder)
    row = dataclasses.asdict(setting)
    for part in parts:
        ours = setting.evaluate(folder, attack=part)
        theirs = oracle_robust(network, pixels / np.float32(255), labels, setting.norm, setting.radius, part)
        row |= {"clean": ours.clean_count, part: f"{ours.robust_count} / {theirs.sum()}"}
    return row


def settings(n: int) -> Iterator[reference.Setting]:
    return (
        reference.Setting(model, norm, eps, n)
        for model, radii in RADII.items()
        for norm, eps in radii.items()
    )


def main(_: list[str]) -> None:
    options = flags.FLAGS
    rows = (compare(Path(options.reference_dir), s) for s in settings(options.n) if reference.wanted(s))
    reference.tabulate(rows, options.out)


if __name__ == "__main__":
    reference.define_flags()
    flags.DEFINE_integer("n", 100, "How many test images, from the first.", lower_bound=1)
    launch.run(main)
