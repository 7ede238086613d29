"""Keeps the witnesses of a stopped run whose remaining steps no longer fit the attack's plan."""

from collections.abc import Callable

import numpy as np

from a3jax.core.images import laid_out
from a3jax.engine import archive
from a3jax.engine.archive import Arrays
from a3jax.engine.cost import Meter
from a3jax.engine.driver import Driver
from a3jax.engine.journal import Step
from a3jax.engine.judge import admit
from a3jax.engine.ledger import Ledger
from a3jax.engine.nearest import NearestLedger


def keep_witnesses(
    driver: Driver, step: Step, attack: str, ledger: Ledger, witness_distances: Callable[[], np.ndarray]
) -> int:
    """Judges them again, and enters those that beat the ledger's. Returns how many images gained one.

    Args:
        step: The step that is about to be taken.
        attack: Gets the credit where a file doesn't name its attack.
    """
    model = driver.model

    def judge(name: str, ids: np.ndarray, witnesses: np.ndarray) -> Arrays:
        goal, clean = ledger.goal[ids], driver.images[ids]
        witnesses = laid_out(witnesses, clean.shape[1:])
        masks = ledger.conditions.masks(ids, clean.shape[1:])
        meter = Meter(("earlier witnesses", int(ids[0])))
        witnesses, admissible, verdict = admit(
            model.traced, ledger.threat, witnesses, clean, goal, masks, meter
        )
        return {
            "attack": np.asarray(name or attack),
            "ids": ids,
            "witnesses": witnesses,
            "correct": np.where(admissible, verdict.correct, 1),
            "predictions": verdict.predictions,
            "margins": verdict.margins(goal, model.probabilities),
            "distances": ledger.threat.distances(witnesses, clean),
        }

    parts, gained = archive.unnest(driver.journal.earlier_witnesses(step, judge)), set()
    distances = witness_distances() if parts else np.zeros(0)
    for part in parts:
        for row, image in enumerate(part["ids"].tolist()):
            correct, distance = part["correct"][row], part["distances"][row]
            closer = (
                (ledger.problem.radii > 1 or ledger.problem.minimises)
                and correct == 0
                and distance < distances[image]
            )
            if correct < ledger.correct[image] or closer:
                gained.add(image)
                ledger.witnesses[image], distances[image] = part["witnesses"][row], distance
                ledger.correct[image], ledger.predictions[image] = correct, part["predictions"][row]
                ledger.best_margin[image] = max(ledger.best_margin[image], part["margins"][row])
                ledger.fell_to[image], ledger.fell_at_passes[image] = str(part["attack"]), driver.meter.passes
                ledger.searched[image] = True
    if parts and isinstance(ledger, NearestLedger):
        ledger.distances = distances
    return len(gained)
