"""Runs parts in another process, so that one that hangs or crashes costs no more than its allowance."""

import contextlib
import multiprocessing
import pkgutil
import sys
import time
import traceback
from typing import Any

from a3jax.engine import platform
from experiments.timing.workers import Worker

# A part may take this many times its share of the time that is left. Later parts then get less.
_OVERDRAFT = 2


class Runner:
    """Runs the checks and timings within a time limit, in one process at a time, which has the whole device.

    Args:
        seconds: The time for all the parts together.
        shares: For each part that is to be run, how long it should take in proportion to the others.

    Attributes:
        acting: Whether the parts are to act as an accelerator, because there is only a CPU.
        failures: What went wrong, by the name of the part.
    """

    def __init__(self, seconds: float, shares: dict[str, float]) -> None:
        self._deadline, self._shares = time.monotonic() + seconds, dict(shares)
        self._worker: Worker | None = None
        self.acting = False
        self.failures: dict[str, str] = {}

    def run(self, part: str, function: str, *arguments: Any) -> Any:
        """The result of a function of `experiments`, or an empty row if the part fails or is not wanted.

        The function is named as "module:name", so that only the process that calls PyTorch imports it.
        """
        if part not in self._shares:
            return {}
        started, total, result = time.monotonic(), sum(self._shares.values()), {}
        allowance = max(self._deadline - started, 0) * min(_OVERDRAFT * self._shares.pop(part) / total, 1)
        self._worker = self._worker or Worker(alone=True)
        try:
            result = self._worker.submit(_call, function, self.acting, *arguments).result(allowance)
        except TimeoutError:
            self.failures[part] = f"It did not end within {allowance:.0f} s. Raise --minutes, or use --parts."
        except Exception as error:  # a part can fail in any way
            traceback.print_exc()
            self.failures[part] = f"{type(error).__name__}: {error}"
        if part in self.failures:
            self.end_process()  # which may have left the device in any state
        outcome = f"FAILED. {self.failures[part]}" if part in self.failures else "done"
        print(f"{part} ({time.monotonic() - started:.0f} s): {outcome}", file=sys.stderr, flush=True)
        return result

    def end_process(self) -> None:
        """Frees the accelerator, even in the middle of a compilation. The next part starts a new process."""
        if self._worker:
            for process in multiprocessing.active_children():
                process.kill()
            self._worker.shutdown()
        self._worker = None


def _call(function: str, acting: bool, *arguments: Any) -> Any:
    with platform.acting_as(platform.ACCELERATOR) if acting else contextlib.nullcontext():
        return pkgutil.resolve_name(f"experiments.{function}")(*arguments)
