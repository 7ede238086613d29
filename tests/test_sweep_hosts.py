"""Sweeps on two hosts, which threads act out."""

import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from a3jax.engine.hosts import Hosts
from a3jax.subjects import Subject
from a3jax.sweep import cells, sharing
from tests.test_sweep import RADII, exact_counts, read_table, run, subject

pytestmark = pytest.mark.usefixtures("wide_batches")

PATIENCE = 120  # seconds, after which a wait counts as a hang


def test_each_host_gets_an_equal_share_of_each_attack():
    planned = cells.plan([Subject(name, pytest.fail, radii=RADII) for name in "abc"], "pgd,a3", None, [0])
    shares = [sharing.deal(planned, host, 2) for host in range(2)]
    assert [sum(cell.attack.name == "a3" for cell in share) for share in shares] == [3, 3]
    assert sorted(map(planned.index, shares[0] + shares[1])) == list(range(12))


@pytest.fixture
def on_two_hosts(monkeypatch):
    """Runs two calls in two threads, whose hosts meet at a barrier in place of JAX's all-gather."""
    sent, barrier, here = [None, None], threading.Barrier(2, timeout=PATIENCE), threading.local()

    class Threaded(Hosts):
        def __init__(self):
            super().__init__()
            self.index, self.count, self._parted = here.index, 2, False

        def _all_gather(self, array):
            sent[self.index] = array
            barrier.wait()
            gathered = np.stack(sent)
            barrier.wait()
            return gathered

    def as_host(index, call):
        here.index = index
        try:
            return call()
        except (Exception, KeyboardInterrupt) as error:
            return error

    def run_both(first, second):
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(contextvars.copy_context().run, as_host, 1, second)
            return as_host(0, first), other.result()

    monkeypatch.setattr("a3jax.sweep.running.Hosts", Threaded)
    monkeypatch.setattr("a3jax.sweep.sharing.SECONDS_BETWEEN_MEETINGS", 0.01)
    return run_both


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_hosts_take_whole_cells_and_keep_meeting_while_one_is_busy(linear, tmp_path, on_two_hosts):
    def load_slowly():
        # Only a meeting in the midst of this host's cell can bring in the other host's rows.
        wait_until(lambda: [row["status"] for row in read_table(tmp_path)] == ["pending", "done"])
        return linear.model, linear.images, linear.labels

    first, second = on_two_hosts(
        lambda: run([Subject("m", load_slowly, radii=RADII)], tmp_path),
        lambda: run([subject("m", linear)], tmp_path),
    )
    assert first == second
    assert [int(row["robust_count"]) for row in read_table(tmp_path)] == exact_counts(linear)


def test_a_host_that_is_stopped_interrupts_the_others(tmp_path, on_two_hosts, ctrl_c_is_heard):
    interrupted = []

    def busy():
        try:
            wait_until(lambda: False)
        except KeyboardInterrupt:
            interrupted.append(True)
            raise

    def stopped():
        raise KeyboardInterrupt

    first, second = on_two_hosts(
        lambda: run([Subject("m", busy, radii=RADII)], tmp_path),
        lambda: run([Subject("m", stopped, radii=RADII)], tmp_path),
    )
    assert interrupted and (str(first), type(second)) == ("Host 1 was stopped.", KeyboardInterrupt)
    assert [row["status"] for row in read_table(tmp_path)] == ["pending"] * 2


def test_hosts_with_different_cells_are_refused(tmp_path, on_two_hosts):
    errors = on_two_hosts(
        lambda: run([Subject("m", pytest.fail, radii=RADII)], tmp_path),
        lambda: run([Subject("m", pytest.fail, radii=RADII[:1])], tmp_path),
    )
    assert all("different lists of cells" in str(error) for error in errors)
