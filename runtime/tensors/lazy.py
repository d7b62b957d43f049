"""Tensors that are read a few rows at a time, so that no second copy of one is in memory."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

PIECE_BYTES = 8 << 20


@dataclass(frozen=True, eq=False)
class LazyTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[Tensor]]
    """Gives its rows in order, in contiguous tensors on the CPU."""
    origin: Hashable = None
    """Equal for two that have the same elements."""

    @staticmethod
    def of(tensor: Tensor) -> "LazyTensor":
        plain = tensor.detach().cpu().contiguous()
        return LazyTensor(plain.dtype, tuple(plain.shape), lambda: iter([plain]))

    def copy_to(self, destination: Tensor) -> Tensor:
        """It is contiguous, and has as many elements."""
        flat, start = destination.view(-1), 0
        for piece in self.pieces():
            flat[start : start + piece.numel()] = piece.view(-1)
            start += piece.numel()
        return destination

    @torch.inference_mode(False)
    def whole(self) -> Tensor:
        return self.copy_to(torch.empty(self.shape, dtype=self.dtype))


def row_ranges(dtype: torch.dtype, shape: Sequence[int]) -> Sequence[range | None]:
    """The pieces of a tensor. None stands for all of a small one."""
    if prod(shape) * dtype.itemsize <= 4 * PIECE_BYTES:
        return [None]
    step = max(PIECE_BYTES // (prod(shape[1:]) * dtype.itemsize), 1)
    return [range(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
