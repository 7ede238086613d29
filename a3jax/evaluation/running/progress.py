"""The progress line: a bar on a terminal or in a notebook, and plain lines anywhere else.

A thread of its own draws it, so it also moves while the model is being traced and compiled.
"""

import dataclasses
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, Self

from tqdm import TqdmWarning, tqdm

from a3jax.engine.cost import Passes
from a3jax.evaluation.reports.printing import duration

# In seconds: before the first line, between two lines of one stage, between any two lines, and for a bar.
FIRST_LINE, _PLAIN_INTERVAL, _QUIET_INTERVAL, _BAR_INTERVAL = 1.0, 30.0, 3.0, 0.2
_CALLBACK_INTERVAL = 1.0


@dataclasses.dataclass(frozen=True)
class Update:
    """What a function given as `progress` is told, at the end of each round and about once a second.

    Attributes:
        stage: The attack and its round, in words.
        eps: The radius that is being attacked.
        robust_accuracy: At that radius, so far.
        forward_passes: Those of the run so far.
        backward_passes: The same for gradients.
        seconds: Since the call began.
        seconds_left: An estimate, or None while there is none.
    """

    stage: str
    eps: float
    robust_accuracy: float
    forward_passes: int
    backward_passes: int
    seconds: float
    seconds_left: float | None


ProgressChoice = bool | Callable[[Update], Any]


class Progress:
    """Shows the line, or calls the user's function. Work is counted as forward plus backward passes."""

    def __init__(self, choice: ProgressChoice) -> None:
        self.wants_updates = bool(choice)
        self._callback = choice if callable(choice) else None
        self._shows = self.wants_updates and not self._callback
        self._started, self._called_at = time.monotonic(), -math.inf
        self._stage, self._robust = "checking the model", ""
        self._done, self._left = 0, -1  # where -1 is unknown
        self._paced_work, self._paced_seconds, self._updated_at = 0, 0.0, -1.0
        self._bar: Any = None
        self._shown_at, self._shown_stage = -math.inf, ""
        self._drawing, self._closed = threading.Lock(), threading.Event()
        self._drawer = threading.Thread(target=self._keep_drawing, daemon=True)

    def __enter__(self) -> Self:
        if self._shows:
            if _in_notebook():  # from the cell's own thread, so that the bar appears under that cell
                self._draw()
            self._drawer.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if self._shows:
            self._closed.set()
            self._drawer.join()
        if self._bar is not None:
            self._bar.n = self._bar.total  # a notebook would keep an unfinished bar, coloured as a failure
            self._bar.close()

    def say(self, text: str) -> None:
        if self._shows:
            tqdm.write(text, file=sys.stderr)

    def announce(self, stage: str) -> None:
        """Names what is going on outside the search, where the time left is unknown."""
        self._stage, self._left, self._updated_at = stage, -1, -1.0

    def update(
        self,
        stage: str,
        robust: float,
        done: Passes,
        left: Passes | None,
        steady: bool,
        eps: float = math.nan,
        round_is_over: bool = False,
    ) -> None:
        """Records the search's progress. The pace comes only from `steady` stretches, with no compilation or
        replay in them."""
        now, is_first = time.monotonic(), not self._robust
        if steady and self._updated_at >= 0:
            self._paced_work += sum(done) - self._done
            self._paced_seconds += now - self._updated_at
        self._stage, self._robust, self._updated_at = stage, f", robust {robust:.2%}", now
        self._done, self._left = sum(done), -1 if left is None else sum(left)
        if self._shows:
            self._draw(now=is_first)
        elif self._callback and (round_is_over or now - self._called_at >= _CALLBACK_INTERVAL):
            self._called_at = now
            self._callback(Update(stage, eps, float(robust), *done, now - self._started, self._seconds_left))

    def line(self) -> str:
        line = f"{self._stage}{self._robust}, {duration(time.monotonic() - self._started)} so far"
        if (left := self._seconds_left) is not None:
            line += f", about {duration(left)} left"
        return line

    @property
    def _seconds_left(self) -> float | None:
        if self._left < 0 or self._paced_work <= 0:
            return None
        return self._left * self._paced_seconds / self._paced_work

    def _keep_drawing(self) -> None:
        wait = FIRST_LINE
        while not self._closed.wait(wait):
            self._draw()
            wait = _BAR_INTERVAL

    def _draw(self, now: bool = False) -> None:
        with self._drawing:
            waited = time.monotonic() - self._shown_at
            if sys.stderr.isatty() or _in_notebook():
                if self._bar is None:
                    self._bar = bar(total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}")
                if self._left >= 0:
                    self._bar.n = self._done / max(self._done + self._left, 1)
                if waited >= _BAR_INTERVAL:
                    self._shown_at = time.monotonic()
                    self._bar.set_description_str(self.line())
            elif now or waited >= (_PLAIN_INTERVAL if self._stage == self._shown_stage else _QUIET_INTERVAL):
                self._shown_at, self._shown_stage = time.monotonic(), self._stage
                print(self.line(), file=sys.stderr, flush=True)


def bar(**options: Any) -> Any:
    """A tqdm bar that goes when it closes. In a notebook it is a widget, or text if ipywidgets is missing."""
    with warnings.catch_warnings(action="ignore", category=TqdmWarning):
        from tqdm import auto  # only here, since it looks for a notebook as it is imported

    return auto.tqdm(leave=False, **options)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")  # a notebook has imported it already
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
