"""What is known about each image. It lives on the host, and attacks plan from it alone."""

import numpy as np

from a3jax.runtime.model import Verdict
from a3jax.runtime.passes import Health
from a3jax.threat import Threat

CLEAN = "clean"


class Ledger:
    def __init__(self, threat: Threat, labels: np.ndarray, clean: Verdict, logits: np.ndarray) -> None:
        count, self.classes = logits.shape
        self.threat, self.labels = threat, labels
        self.clean_correct, self.clean_predictions = clean.correct.copy(), clean.predictions.copy()
        # Logits that order each image's wrong classes, by the name of the pass that saw them.
        self.logits = {CLEAN: logits}

        # The worst verified point of each image that has one, and the verdict on it.
        self.witnesses: dict[int, np.ndarray] = {}
        self.correct, self.predictions = clean.correct.copy(), clean.predictions.copy()
        # The search's best gap f_c - f_y for each class. The label's own column is -inf.
        self.best_gaps = gaps(logits, labels)
        self.best_margin = np.where(clean.predictions < 0, np.inf, self.best_gaps.max(axis=1))

        # How each broken image fell.
        self.fell_to = np.full(count, "", object)
        self.fell_in_restart = np.full(count, -1)
        self.fell_at_passes = np.full((count, 2), -1, np.int64)  # the run's forward and backward totals
        self.fell_to_odi_steps = np.zeros(count, bool)
        self.fell_to_black_box = np.zeros(count, bool)  # after it had withstood gradients
        self.fell_with_direction = np.zeros((count, 2))  # ODI's weights on the true and the reached class

        self.met_gradients = np.zeros(count, bool)
        self.differentiable = self.gradients_trusted = True
        self.health = np.zeros(len(Health), np.int64)
        self.backward_passes = 0

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def survivors(self) -> np.ndarray:
        """The images that an attack could still make worse."""
        return np.flatnonzero(self.correct > 0)

    def rivals(self, ids: np.ndarray, ranking: str) -> np.ndarray:
        """Each image's wrong classes, likeliest first."""
        order = np.argsort(-gaps(self.logits[ranking][ids], self.labels[ids]), axis=1, kind="stable")
        return order[:, :-1].astype(np.int32)


def gaps(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    rows = np.arange(len(labels))
    result = logits - logits[rows, labels][:, None]
    result[rows, labels] = -np.inf
    return result
