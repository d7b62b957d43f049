"""Exchanges between processes, on `torch.distributed`."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor
from torch import distributed as dist

from transroad.support.errors import CollectiveFailed, Error

T = TypeVar("T")


def group_or_default(group: object) -> dist.ProcessGroup:
    if not (dist.is_available() and dist.is_initialized()):
        hint = "call torch.distributed.init_process_group() first"
        raise Error("this process is in no group", hint=hint)
    if not isinstance(found := dist.group.WORLD if group is None else group, dist.ProcessGroup):
        hint = "pass one that this process is in, such as torch.distributed.group.WORLD"
        raise Error(f"{group!r} is not a process group", hint=hint)
    return found


class Group:
    """A process group, for tensors at `place`."""

    def __init__(self, group: dist.ProcessGroup, place: torch.device):
        self._group, self._place = group, place
        self.rank, self.ranks = dist.get_rank(), dist.get_process_group_ranks(self._group)
        """As the default group numbers them."""
        if place.type == "cuda" and "nccl" in dist.get_backend(self._group):
            self._group = _blocking_twin(self._group, place)

    def gather(self, item: T) -> dict[int, T]:
        """What each rank gives."""
        items: list[Any] = [None] * len(self.ranks)
        # NCCL sends objects through the current GPU, whichever the tensors are on.
        with _exchanging(), torch.cuda.device(self._place if self._place.type == "cuda" else -1):
            dist.all_gather_object(items, item, self._group)
        return dict(zip(self.ranks, items, strict=True))

    def agree(self, *texts: str) -> list[bool]:
        """For each text, whether all ranks give the same."""
        hashes = [int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]) for text in texts]
        ends = torch.tensor([hashes, [-x for x in hashes]], device=self._place)
        with _exchanging():
            dist.all_reduce(ends, dist.ReduceOp.MAX, self._group)
        return list((ends.sum(0) == 0).tolist())

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Its bytes as they lie, in place."""
        if tensor.numel():
            with _exchanging():
                dist.broadcast(_memory(tensor).view(torch.uint8), source, self._group)

    def of_first(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The values that the first rank has for these contiguous tensors, in one exchange."""
        if not tensors:
            return []
        bucket = torch.cat([_memory(tensor).view(torch.uint8) for tensor in tensors])
        self.broadcast(bucket, self.ranks[0])
        parts = zip(bucket.split([tensor.nbytes for tensor in tensors]), tensors, strict=True)
        return [x.clone().view(like.dtype).view(like.shape) for x, like in parts]

    def sum(self, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> list[Tensor]:
        """A host function. Each tensor is summed as it lies, and all in one exchange."""
        bucket = torch.cat([_memory(tensor) for tensor in tensors])
        with _exchanging():
            dist.all_reduce(bucket, group=self._group)
        parts = bucket.split([tensor.numel() for tensor in tensors])
        return [
            x.as_strided(like.shape, like.stride()) for x, like in zip(parts, tensors, strict=True)
        ]


def _blocking_twin(group: dist.ProcessGroup, place: torch.device) -> Any:
    """A group of the same ranks whose exchanges finish or raise before they return.

    NCCL's otherwise only queue, and a failure ends the process. It reads this setting just once,
    when a group is made.
    """
    backend: Any = group._get_backend(place)
    with _exchanging(), patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="1"):
        return dist.new_group(
            dist.get_process_group_ranks(group),
            backend.options._timeout,
            backend="nccl",
            use_local_synchronization=group is not dist.group.WORLD,
        )


def _memory(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1])


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        hint = "a rank may have ended or fallen behind; no variable was written"
        raise CollectiveFailed(f"an exchange between ranks failed: {error}", hint=hint) from error
