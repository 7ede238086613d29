"""A linear classifier, whose robust set is known in closed form."""

import dataclasses
from typing import Any, Self

import numpy as np

import a3jax

# Exact on a linear model of up to ten classes, in a tenth of a second.
QUICK = a3jax.attacks.mt_pgd(steps=12, restarts=9, targets=9)


def apply(params: Any, images: Any) -> Any:
    return images.reshape(len(images), -1) @ params["w"] + params["b"]


@dataclasses.dataclass
class Linear:
    params: dict[str, np.ndarray]
    images: np.ndarray
    labels: np.ndarray

    @classmethod
    def make(cls, seed: int = 0, classes: int = 10, n: int = 60, shape: tuple[int, ...] = (4, 4, 3)) -> Self:
        """Draws a model and images. Pixels are multiples of 1/255, and a tenth of the labels are wrong."""
        rng = np.random.default_rng(seed)
        w = rng.normal(size=(np.prod(shape), classes)).astype(np.float32)
        # Centred on grey, so that every class is predicted somewhere.
        params = {"w": w, "b": (rng.normal(size=classes) - w.sum(0) / 2).astype(np.float32)}
        images = rng.integers(-30, 286, (n, *shape)).clip(0, 255).astype(np.float32) / 255
        labels = apply(params, images).argmax(1)
        labels[9::10] = (labels[9::10] + 1) % classes
        return cls(params, images, labels)

    @property
    def model(self) -> a3jax.Classifier:
        return a3jax.Classifier(apply, self.params)

    def logits(self, images: Any) -> Any:
        return apply(self.params, images)

    def worst_margins(self, norm: str, eps: Any, bounds: Any = (0, 1), mask: Any = True) -> np.ndarray:
        """The largest margin in each image's ball, bounds and mask, in float64."""
        w, b = (self.params[name].astype(np.float64) for name in "wb")
        x = self.images.reshape(len(self.images), 1, -1).astype(np.float64)
        slope = w.T[None] - w.T[self.labels][:, None]
        low, high, free = (np.broadcast_to(a, self.images.shape).reshape(x.shape) for a in (*bounds, mask))
        eps = np.reshape(eps, (-1, 1, 1))
        room = np.minimum(np.where(slope > 0, high - x, x - low), eps) * free
        steep = np.abs(slope)
        if norm == "Linf":
            move = np.minimum(eps, room)
        elif norm == "L2":
            low, high = np.zeros((*steep.shape[:2], 1)), np.full((*steep.shape[:2], 1), 1e7)
            for _ in range(60):
                middle = (low + high) / 2
                short = np.linalg.norm(np.minimum(middle * steep, room), axis=2, keepdims=True) <= eps
                low, high = np.where(short, middle, low), np.where(short, high, middle)
            move = np.minimum(low * steep, room)
        else:
            order = np.argsort(-steep, axis=2)
            steep, room = np.take_along_axis(steep, order, 2), np.take_along_axis(room, order, 2)
            move = np.clip(eps - (np.cumsum(room, axis=2) - room), 0, room)
        gaps = (slope * x).sum(2) + b - b[self.labels][:, None] + (steep * move).sum(2)
        gaps[np.arange(len(gaps)), self.labels] = -np.inf
        return gaps.max(1)

    def minimal_distances(self, norm: str, bounds: Any = (0, 1), mask: Any = True) -> np.ndarray:
        near, far = np.zeros(len(self.images)), np.full(len(self.images), 1e4)
        for _ in range(45):
            middle = (near + far) / 2
            breaks = self.worst_margins(norm, middle, bounds, mask) > 0
            near, far = np.where(breaks, near, middle), np.where(breaks, middle, far)
        return np.where(far == 1e4, np.inf, near)

    def exact(self, norm: str, eps: float) -> np.ndarray:
        return self.worst_margins(norm, eps) < 0

    def half_eps(self, norm: str) -> float:
        """A radius that about half the images survive, and that none survives by a hair."""
        eps = 0.005
        while self.exact(norm, eps).mean() > 0.5 or np.abs(self.worst_margins(norm, eps)).min() < 0.01:
            eps *= 1.06
        return eps

    def evaluate(self, model: Any = None, *, eps: Any = None, **options: Any) -> a3jax.Report:
        """Calls `a3jax.evaluate`, by default with this model and data, at the radius of `half_eps`."""
        eps = self.half_eps(options.get("norm", "Linf")) if eps is None else eps
        defaults: dict[str, Any] = {"images": self.images, "labels": self.labels, "progress": False}
        return a3jax.evaluate(self.model if model is None else model, eps=eps, **defaults | options)
