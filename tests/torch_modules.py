"""Small PyTorch classifiers and images for them."""

import dataclasses

import numpy as np
import torch
from torch import nn

from a3jax.engine import calibration, platform
from a3jax.pytorch.runner import Runner
from tests.linear import Linear
from tests.torch_layers import Call

SHAPE = (4, 5, 3)
# Evaluations of one shape share their kernels' programs.
LINEAR = Linear.make(n=16, shape=(3, 4, 5))


def images(count, shape=SHAPE):
    """With pixels of exactly 0 and 1."""
    return np.random.default_rng(1).uniform(-0.1, 1.1, (count, *shape)).clip(0, 1).astype(np.float32)


def nchw(batch):
    return torch.from_numpy(batch).permute(0, 3, 1, 2).contiguous()


def head(*layers):
    """Layers, then a classifier that is the same at every call."""
    torch.manual_seed(0)
    layers = [layer if isinstance(layer, nn.Module) else Call(layer) for layer in layers]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(60, 3))


def module_of(linear, *before):
    """The linear model, which first checks that it was given its own layout."""
    dense = nn.Linear(*linear.params["w"].shape)
    dense.load_state_dict(
        {"weight": torch.tensor(linear.params["w"].T), "bias": torch.tensor(linear.params["b"])}
    )
    ones = torch.ones(linear.images.shape[1:])
    return nn.Sequential(*before, Call(lambda x: x * ones), nn.Dropout(), nn.Flatten(), dense)


def guarded(x):
    """A branch on the pixels, which no export can follow."""
    return x / 255 if x.max() > 2 else x


def unconvertible():
    return Call(guarded)


def autocasting(monkeypatch):
    """A CPU on which a module that runs in PyTorch is searched in bfloat16."""
    monkeypatch.setattr(Runner, "precisions", {"bfloat16", "tf32", "float32"})
    monkeypatch.setattr(calibration._Sample, "tolerates", lambda *_: True)
    precisions = platform.ACCELERATOR.precisions
    return platform.acting_as(dataclasses.replace(platform.CPU, batch_range=(32, 32), precisions=precisions))
