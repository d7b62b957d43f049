"""The one check that a tensor has memory behind it, before its address is taken."""

import torch
from torch import Tensor

from transroad.support.errors import InputError

_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def has_memory(tensor: Tensor, nbytes: int) -> bool:
    """Whether it is an ordinary tensor with so many bytes of storage from its first element on."""
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        return False
    try:
        room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
        return not nbytes or (room >= nbytes and tensor.data_ptr() != 0)
    except RuntimeError:  # it is sparse, or belongs to a transform such as vmap
        return False


def with_memory(tensor: Tensor, what: str) -> Tensor:
    """`tensor` if it has memory. Autograd's zeros have none, and are given some."""
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise InputError(f"{what} is sparse or nested", hint="give a dense tensor")
    if has_memory(tensor, _span(tensor)):
        return tensor
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        reason = f"it is a {type(tensor).__name__}, whose elements only PyTorch's operators reach"
    elif tensor.is_meta:
        reason = "it is on the meta device"
    else:
        reason = "its storage has been freed, or it is inside a transform such as vmap"
    raise InputError(f"{what} has no memory: {reason}", hint="give an ordinary dense tensor")


def _span(tensor: Tensor) -> int:
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel() * tensor.itemsize
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (sum((size - 1) * step for size, step in steps) + 1) * tensor.itemsize
