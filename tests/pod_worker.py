"""One process of a test's pod: python -m tests.pod_worker FOLDER JOB... [pod flags].

It prints each job's exit status, and goes on with the next.
"""

import functools
import itertools
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import a3jax
from a3jax import attacks
from a3jax.cli import options, process
from a3jax.engine.journal import Journal
from a3jax.engine.search_model import SearchModel
from tests.linear import Linear

# Neither 2 nor 4 divides these.
LINEAR_IMAGES, REFERENCE = 203, "mnist_madry_tiny:Linf:0.1:123"
SEARCH = [
    attacks.pgd(steps=6, restarts=2).with_osd(attacks.Osd((1, 0.3), floor=1)),
    attacks.mt_pgd(steps=5, restarts=9, targets=9),
]


def linear(**options):
    return Linear.make(n=LINEAR_IMAGES).evaluate(**{"attack": SEARCH, "batch_size": 4, **options})


@functools.cache
def reference(**options):
    from experiments.reference import Setting

    return Setting.parse(REFERENCE).evaluate(attack=SEARCH, batch_size=16, **options)


def sharded(**options):
    """Weights as training leaves them, spread over every device of every host."""
    made = Linear.make(n=LINEAR_IMAGES)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
    weights = jax.make_array_from_callback(made.params["w"].shape, rows, made.params["w"].__getitem__)
    return linear(model=a3jax.Classifier(made.model.apply, made.params | {"w": weights}), **options)


def cramped(**options):
    """The last host runs out of memory in its first round, and goes on with smaller batches."""
    observe, calls = SearchModel.observe, itertools.count()
    is_last = jax.process_index() == jax.process_count() - 1

    def observe_or_run_out(model, query, labels, *others):
        if is_last and next(calls) > 8 and len(labels) > 2 * jax.local_device_count():
            raise ValueError("RESOURCE_EXHAUSTED")
        return observe(model, query, labels, *others)

    with mock.patch.object(SearchModel, "observe", observe_or_run_out):
        return linear(**options)


def disagree(**options):
    return linear(seed=jax.process_index(), **options)


def before_steps(act):
    write = Journal._write_step

    def write_step(journal, entry):
        act(journal._position)
        write(journal, entry)

    return mock.patch.object(Journal, "_write_step", write_step)


def signalled(number, host):
    def act(step):
        if (step, jax.process_index()) == (4, host):
            os.kill(os.getpid(), number)

    def job(**options):
        with before_steps(act):
            return linear(**options)

    return job


def announced(**options):
    """Says which steps it does, so that it can be killed among them."""
    with before_steps(lambda step: (print(step, flush=True), time.sleep(0.01))):
        return linear(**options)


JOBS = {job.__name__: job for job in (reference, sharded, cramped, disagree, announced)} | {
    "killed": signalled(signal.SIGKILL, 1),
    "leader_killed": signalled(signal.SIGKILL, 0),
    "stopped": signalled(signal.SIGTERM, 1),
}


def run(job, folder):
    report = JOBS[job](out_dir=Path(folder, job), progress=True)
    np.save(Path(folder, f"{job}-{jax.process_index()}.npy"), report.robust)


if __name__ == "__main__":
    values = options.define(process.POD_FLAGS)
    folder, *jobs = options.parse(values, sys.argv[1:])
    process.join_pod(values)
    for job in jobs:
        print(f"{job}={process.exit_status(functools.partial(run, job, folder))}", flush=True)
