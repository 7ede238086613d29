"""One part of pyautoattack."""

from typing import Any

import numpy as np
import pyautoattack
import torch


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
