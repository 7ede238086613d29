"""Puts off Ctrl-C and SIGTERM until a moment at which the run can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from a3jax.core.errors import Interrupted


class Interrupts:
    def __init__(self) -> None:
        self.pending: signal.Signals | None = None

    def raise_pending(self) -> None:
        if self.pending is not None:
            error = Interrupted(f"Stopped by {self.pending.name}.")
            error.exit_status = 128 + self.pending
            raise error

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Holds signals back until `raise_pending`, except for a second Ctrl-C. Ignored ones stay ignored."""
        in_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
        before = {n: signal.getsignal(n) for n in numbers if signal.getsignal(n) is not signal.SIG_IGN}
        for number in before:
            signal.signal(number, self._note)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self.raise_pending()

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT:
            self.raise_pending()
        self.pending = signal.Signals(number)
