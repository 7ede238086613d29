"""The host's account of a pool: which try is in each slot, and how far it has come."""

from typing import NamedTuple

import numpy as np


class Status:
    """Not an enumeration, since NumPy is slow to compare arrays with one."""

    FREE = 0
    RUNNING = 1
    ENDED = 2  # far from a break, so it only has its results to hand in
    CANDIDATE = 3  # it waits for the verdict on its point
    WITH_JUDGE = 4


class Slots(NamedTuple):
    """Arrays with an entry for each slot. Each device has an equal run of them."""

    status: np.ndarray
    place: np.ndarray  # of its try, among those of the cohort
    step: np.ndarray  # the next one to launch
    halts_from: np.ndarray  # the step from which a claim stops the try

    @classmethod
    def empty(cls, count: int) -> "Slots":
        return cls(*np.zeros((len(cls._fields), count), np.int32))

    def vacancies(self, wanted: int, size: int, devices: int) -> np.ndarray:
        """A batch of at most `wanted` free slots, on the devices that hold the fewest tries."""
        free = self.status == Status.FREE
        slots = choose(free, size, devices)
        loads = np.count_nonzero(~free.reshape(devices, -1), axis=1)[:, None] + np.arange(size // devices)
        slots[np.argsort(np.where(slots >= 0, loads.ravel(), np.inf), kind="stable")[wanted:]] = -1
        return slots


def choose(eligible: np.ndarray, size: int, devices: int, priority: np.ndarray | int = 0) -> np.ndarray:
    """A batch in which each device has its own eligible slots of the highest priority. Padding is -1."""
    keys = np.where(eligible, -priority, np.inf).reshape(devices, -1)
    slots = np.argsort(keys, axis=1, kind="stable")[:, : size // devices]
    slots += np.arange(devices)[:, None] * keys.shape[1]
    return np.where(eligible[slots], slots, -1).ravel()


def padded(slots: np.ndarray, size: int, devices: int) -> np.ndarray:
    """A batch as a larger one, in which each row stays with its device."""
    larger = np.full((devices, size // devices), -1)
    larger[:, : len(slots) // devices] = slots.reshape(devices, -1)
    return larger.ravel()
