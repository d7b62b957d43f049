"""The keys and values of the rows that a generator has last seen."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

SMALLEST_CAPACITY = 256

Form = tuple[torch.dtype, int, int]
"""Of a layer's keys or values: the dtype, the number of heads, and their width."""


def capacity_for(length: int, limit: int | None) -> int:
    capacity = max(SMALLEST_CAPACITY, 1 << (length - 1).bit_length())
    return min(capacity, limit or capacity)


class KVCache:
    """One call of `generate` uses it at a time. Slots past those in use hold zeros."""

    def __init__(self) -> None:
        self.slots: list[Tensor] = []
        self.context: Hashable = None
        """Stands for all that the slots depend on beside `rows`, such as the weights."""
        self.rows: Tensor | None = None
        """For each row and slot in use, some numbers, such as its token and its position."""
        self._written = 0
        self._shape: object = None

    def match(self, rows: Tensor) -> tuple[Tensor | None, int]:
        """For each of `rows` the held one that starts most like it, and how far all are alike.

        None stands for the same rows in the same order. The last token is never counted.
        """
        if self.rows is None:
            return None, 0
        length = min(self.rows.shape[1], rows.shape[1] - 1)
        held, rows = self.rows[:, :length], rows[:, :length]
        if torch.equal(held, rows):
            return None, length
        index = []
        for row in rows:
            alike, best = (held == row).all(2).cumprod(1).sum(1).max(0)
            if not (length := min(length, int(alike))):
                return None, 0
            index.append(best)
        return torch.stack(index), length

    @torch.inference_mode(False)
    def arrange(
        self, index: Tensor | None, kept: int, forms: Sequence[Form], like: Tensor, capacity: int
    ) -> None:
        """Keeps the first slots of the rows that `match` gave. `like` has the new rows."""
        self.rows, old, written = None, self.slots, self._written
        if self._shape != (shape := (len(like), capacity, forms)):
            self._shape, written = None, 0  # in case there is no memory
            self.slots = [
                like.new_zeros(len(like), heads, capacity, width, dtype=dtype)
                for dtype, heads, width in forms
            ]
            self._shape = shape
        if kept and (index is not None or old is not self.slots):  # the rows have moved
            for new, x in zip(self.slots, old, strict=True):
                new[:, :, :kept] = x[slice(None) if index is None else index, :, :kept]
        if kept < written:  # a hidden slot still counts, if it is NaN
            for x in self.slots:
                x[:, :, kept:written] = 0
        self._written = like.shape[1]
