"""Memory beside a page that cannot be touched, so that a stray access ends the process."""

import ctypes
import mmap
import os
import random
from contextlib import contextmanager
from unittest import mock

import torch

from transroad.runtime.tensors.forms import Form, OutOfMemory
from transroad.transforms.tasks.plan_memory import PlanMemory

PAGE = mmap.PAGESIZE
_PROT_NONE = 0
MOST_BYTES = 1 << 28


def guarded(tensor, at_end=True):
    """A copy of a flat tensor that ends, or else begins, right at a guard page."""
    room = max(-(-tensor.nbytes // PAGE), 1) * PAGE
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * PAGE), dtype=torch.uint8)
    for guard in (memory, memory[-PAGE:]):
        address = ctypes.c_void_p(guard.data_ptr())
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(PAGE), _PROT_NONE) == 0
    start = PAGE + (room - tensor.nbytes) * at_end
    if not tensor.nbytes:
        return tensor
    inside = torch.frombuffer(memory.numpy()[start : start + tensor.nbytes], dtype=tensor.dtype)
    return inside.copy_(tensor)


@contextmanager
def guard_bands(seed, in_arena=False):
    """Each tensor that the runtime makes lies at a guard page, and is full of NaN at first.

    Unless they stay `in_arena`, that goes for temporaries too. Gives the function that guards.
    """
    ends, stock, plan = random.Random(seed), Form.empty, PlanMemory.apply

    def guard(flat):
        return guarded(flat, ends.random() < 0.6)

    def empty(form):
        reach = sum(n * step for n, step in zip(form.shape, form.strides, strict=True))
        if reach * form.dtype.itemsize > MOST_BYTES:
            raise OutOfMemory("a damaged file asks for too much")
        tensor = stock(form)
        flat = tensor.new_empty(0).set_(tensor.untyped_storage())
        flat.view(torch.uint8).fill_(0 if form.is_padded or form.dtype is torch.bool else 255)
        return guard(flat).as_strided(form.shape, form.strides)

    with (
        mock.patch.object(Form, "empty", empty),
        mock.patch.object(PlanMemory, "apply", plan if in_arena else lambda *_: None),
        mock.patch.dict(os.environ, TRANSROAD_CACHE_MB="0"),
    ):
        yield guard
