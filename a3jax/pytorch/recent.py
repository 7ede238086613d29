"""A cache whose keys are made by the caller, and whose values by a function that is not part of the key."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
_MOST_KEPT = 8


class Recent(Generic[T]):
    """Keeps the values that were asked for last."""

    def __init__(self) -> None:
        self._values: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self._values.pop(key, None)
        self._values[key] = value = make() if value is None else value
        if len(self._values) > _MOST_KEPT:
            del self._values[next(iter(self._values))]
        return value
