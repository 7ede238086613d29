"""A sweep on several hosts. Each runs its own cells, and a thread passes their rows round.

That thread meets the other hosts every few seconds, however long a cell takes. So a host that is done
hours before another never waits in one collective for long enough to time out.
"""

import _thread
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures

from a3jax.engine.hosts import Hosts
from a3jax.sweep.cells import Cell
from a3jax.sweep.listing import Row

SECONDS_BETWEEN_MEETINGS = 10.0


def deal(cells: Sequence[Cell], host: int, hosts: int) -> list[Cell]:
    """This host's cells. Each attack's are dealt in turn, so that no host gets all of the dearest attack."""
    by_attack = sorted(range(len(cells)), key=lambda index: cells[index].attack.name)
    return [cells[index] for index in sorted(by_attack[host::hosts])]


def run_and_share(own: Iterator[Row], enter: Callable[[list[Row]], None], hosts: Hosts) -> None:
    """Runs this host's cells, `own`, and passes every host's rows to `enter`. When one host stops, all do."""
    if hosts.count == 1:
        for row in own:
            enter([row])
        return

    outbox: queue.SimpleQueue[Row | BaseException] = queue.SimpleQueue()
    idle = threading.Event()

    def stop_work(meetings: futures.Future[None]) -> None:
        if meetings.exception() and not idle.is_set():
            _thread.interrupt_main()  # as Ctrl-C does, which saves the cell

    with futures.ThreadPoolExecutor(1, "a3jax-sweep") as thread:
        meetings = thread.submit(_keep_meeting, outbox, idle, enter, hosts)
        try:
            if threading.current_thread() is threading.main_thread():
                meetings.add_done_callback(stop_work)
            while not meetings.done() and (finished := next(own, None)):
                outbox.put(finished)
            idle.set()
            futures.wait([meetings])
        except BaseException as error:
            outbox.put(error)
            idle.set()
        meetings.result()


def _keep_meeting(
    outbox: queue.SimpleQueue[Row | BaseException],
    idle: threading.Event,
    enter: Callable[[list[Row]], None],
    hosts: Hosts,
) -> None:
    """Exchanges the rows in `outbox` with the other hosts, until every host is idle or one has failed."""
    with hosts.in_step():
        while True:
            done, mine = idle.wait(SECONDS_BETWEEN_MEETINGS), []
            while not outbox.empty():
                if isinstance(item := outbox.get(), BaseException):
                    raise item
                mine.append(item)
            all_rows, all_done = zip(*hosts.gather_json([mine, done]), strict=True)
            if rows := [row for own in all_rows for row in own]:
                enter(rows)
            if all(all_done):
                break
        hosts.meet()  # so that no host leaves until the table is saved
