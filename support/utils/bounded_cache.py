"""The one cache in memory. A lookup is a plain dict's, since calls make several."""

from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """When it is full, a new key evicts the oldest. Threads may share it."""

    def __init__(self, capacity: int):
        super().__init__()
        self.capacity = capacity

    def __setitem__(self, key: K, value: V) -> None:
        if len(self) >= self.capacity and key not in self:
            with suppress(KeyError, RuntimeError, StopIteration):  # another thread was first
                self.evicted(self.pop(next(iter(self))))
        super().__setitem__(key, value)

    def evicted(self, value: V) -> None:
        """For a subclass whose values hold resources."""
