"""Memory in huge pages. With small pages, streaming the weights takes a tenth longer."""

import mmap
import weakref

import torch
from torch import Tensor

SMALLEST_BYTES = 1 << 16
"""Less is not worth whole pages."""
SLAB_BYTES = 64 << 20


class Pages:
    """Cuts tensors from slabs. A tensor's pages go back to the system when it dies."""

    def __init__(self) -> None:
        self._slab: mmap.mmap | None = None
        self._used = 0
        self._places: dict[int, tuple[mmap.mmap, int]] = {}
        """For the address of each live tensor, its slab and its start there."""

    def zeros(self, size: int) -> Tensor | None:
        """`size` bytes of zeros, or None if huge pages are unavailable or not worth it."""
        if size < SMALLEST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
            return None
        length = size + -size % mmap.PAGESIZE
        if self._slab is None or self._used + length > len(self._slab):
            try:
                slab = mmap.mmap(-1, max(length, SLAB_BYTES), flags=mmap.MAP_PRIVATE)
                slab.madvise(mmap.MADV_HUGEPAGE)
            except (OSError, OverflowError):
                return None
            self._slab, self._used = slab, 0
        start = self._used
        self._used += length
        piece = memoryview(self._slab)[start : start + size]
        tensor = torch.frombuffer(piece, dtype=torch.uint8)
        self._places[tensor.data_ptr()] = self._slab, start
        weakref.finalize(piece, self._give_back, tensor.data_ptr(), length).atexit = False
        return tensor

    def discard(self, tensor: Tensor) -> None:
        """Frees the pages of one of its tensors, or of its first rows, which are not read again."""
        if place := self._places.get(tensor.data_ptr()):
            slab, start = place
            slab.madvise(mmap.MADV_DONTNEED, start, tensor.nbytes // mmap.PAGESIZE * mmap.PAGESIZE)

    def _give_back(self, address: int, length: int) -> None:
        slab, start = self._places.pop(address)
        slab.madvise(mmap.MADV_DONTNEED, start, length)
