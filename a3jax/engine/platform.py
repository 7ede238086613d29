"""The numbers that differ between a CPU and an accelerator. The code that uses them is the same."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from a3jax.core.errors import InputError
from a3jax.transforms.speed.precision import Precision, offered_by

PRECISIONS = ("auto", Precision.FLOAT32.value)


@dataclasses.dataclass(frozen=True)
class Platform:
    """The batch sizes and precisions that suit one kind of hardware. All sizes are for one device."""

    # The verdict has one batch size whatever the search uses, so that `verify` repeats it.
    verdict_batch: int
    # The search's small batch, and the most rows and pixels of its large one.
    batch_range: tuple[int, int]
    batch_pixels: float
    # A layer's output should fit in this many bytes, so that it stays in the cache.
    layer_bytes: float
    # What an image costs in the small batch, as a multiple of its cost in the large one.
    small_batch_cost: float
    # So many forward passes in a round repay compiling one for the large batch.
    passes_per_program: int
    # How many pixels the tries of one search may have in all, since their witnesses are saved together.
    search_pixels: int
    # Whether the device is the host's own cores and memory. Each thread then computes on cores of its own.
    on_host: bool
    precisions: tuple[Precision, ...]  # from the fastest

    def allowed(self, precision: str, allows_bfloat16: bool) -> list[Precision]:
        """The precisions that a search may use, from the fastest, given the user's argument."""
        if precision not in PRECISIONS:
            raise InputError(f"precision must be {' or '.join(map(repr, PRECISIONS))}, and is {precision!r}.")
        if precision != "auto":
            return [Precision.FLOAT32]
        return [each for each in self.precisions if allows_bfloat16 or each is not Precision.BFLOAT16]


CPU = Platform(
    verdict_batch=4,
    batch_range=(4, 64),
    batch_pixels=math.inf,
    layer_bytes=768 << 10,
    small_batch_cost=1.15,
    passes_per_program=1000,
    search_pixels=4 << 20,
    on_host=True,
    precisions=(Precision.FLOAT32,),
)
ACCELERATOR = Platform(
    verdict_batch=64,
    batch_range=(64, 256),
    batch_pixels=24 << 20,
    layer_bytes=math.inf,
    small_batch_cost=1.25,
    passes_per_program=50_000,
    search_pixels=256 << 20,
    on_host=False,
    precisions=tuple(Precision),
)

_acted: contextvars.ContextVar[Platform | None] = contextvars.ContextVar("a3jax_platform", default=None)


def platform_of(device: Any) -> Platform:
    if device.platform == "cpu":
        return _acted.get() or CPU
    return _acted.get() or dataclasses.replace(ACCELERATOR, precisions=offered_by(device))


@contextlib.contextmanager
def acting_as(platform: Platform) -> Iterator[None]:
    """Makes the evaluations inside use this platform's numbers, so that a CPU can mimic an accelerator."""
    token = _acted.set(platform)
    try:
        yield
    finally:
        _acted.reset(token)
