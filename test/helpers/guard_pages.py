"""Memory beside a page that cannot be touched, so that a stray access ends the process."""

import ctypes
import mmap

import torch

PAGE = mmap.PAGESIZE
_PROT_NONE = 0


def guarded(tensor, at_end=True):
    """A copy of a flat tensor that ends, or else begins, right at a guard page."""
    room = max(-(-tensor.nbytes // PAGE), 1) * PAGE
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * PAGE), dtype=torch.uint8)
    for guard in (memory, memory[-PAGE:]):
        address = ctypes.c_void_p(guard.data_ptr())
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(PAGE), _PROT_NONE) == 0
    start = PAGE + (room - tensor.nbytes) * at_end
    return memory[start : start + tensor.nbytes].view(tensor.dtype).copy_(tensor)
