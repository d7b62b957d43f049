"""Exchanges between processes, on `torch.distributed`."""

from __future__ import annotations

import hashlib
import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch import distributed as dist

from transroad.support.errors import CollectiveFailed, Error
from transroad.support.utils.lazy import cached_property

T = TypeVar("T")
PART_ELEMENTS = 32
"""Each part of a bucket starts at a multiple of this, so that kernels find it aligned."""
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
_ENVIRONMENT_LOCK = Lock()


def group_or_default(group: object) -> dist.ProcessGroup:
    if not (dist.is_available() and dist.is_initialized()):
        hint = "call torch.distributed.init_process_group() first"
        raise Error("this process is in no group", hint=hint)
    found = dist.group.WORLD if group is None else group
    if not isinstance(found, dist.ProcessGroup):
        hint = "pass one that this process is in, such as torch.distributed.group.WORLD"
        raise Error(f"{group!r} is not a process group", hint=hint)
    return found


class Communicator:
    """A process group, for tensors at `place`."""

    def __init__(self, group: dist.ProcessGroup, place: torch.device):
        self._group = group
        self._place = place
        # Ranks are numbered as in the default group.
        self.rank = dist.get_rank()
        self.ranks = dist.get_process_group_ranks(group)

    @cached_property
    def _backend(self) -> Any:
        """A process group whose `wait` returns when the exchange is done, and raises if that fails.

        NCCL's otherwise only orders two streams, and a failure ends the process. It reads the
        setting just once, so this makes another communicator for the same ranks.
        """
        group = self._group
        if self._place.type != "cuda" or "nccl" not in dist.get_backend(group):
            return group
        store = group.get_group_store()
        existing = cast(Any, group._get_backend(self._place))
        prefix = f"transroad{store.add(f'transroad/{self.rank}', 1)}"
        store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = existing.options._timeout
        with _blocking_waits():
            backend = dist.ProcessGroupNCCL(store, group.rank(), group.size(), options)
        weakref.finalize(self, backend.abort)
        return backend

    def _exchange(self, collective: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        self._start(collective, *arguments, **options)()

    def _start(
        self, collective: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Callable[[], None]:
        """Gives what waits for it."""
        with _reporting_failure():
            work = collective(*arguments, group=self._backend, async_op=True, **options)

        def wait() -> None:
            with _reporting_failure():
                work.wait()

        return wait

    def gather(self, item: T) -> dict[int, T]:
        """What each rank gives. `all_gather_object` has no `wait`, and uses the current GPU."""
        data = torch.frombuffer(bytearray(pickle.dumps(item)), dtype=torch.uint8).to(self._place)
        longest = torch.tensor([len(data)], device=self._place)
        self._exchange(dist.all_reduce, longest, dist.ReduceOp.MAX)
        padded = torch.cat([data, data.new_zeros(int(longest) - len(data))])
        parts = [torch.empty_like(padded) for _ in self.ranks]
        self._exchange(dist.all_gather, parts, padded)
        items = (pickle.loads(part.cpu().numpy().tobytes()) for part in parts)
        return dict(zip(self.ranks, items, strict=True))

    def agree(self, *texts: str) -> list[bool]:
        """For each text, whether all ranks give the same."""
        hashes = [int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]) for text in texts]
        # One reduction gives the greatest hash and minus the least. They cancel if all are equal.
        extremes = torch.tensor([hashes, [-x for x in hashes]], device=self._place)
        self._exchange(dist.all_reduce, extremes, dist.ReduceOp.MAX)
        return list((extremes.sum(0) == 0).tolist())

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Sends its bytes in their stored layout, in place."""
        if tensor.numel():
            data = _memory(tensor).view(torch.uint8)
            self._exchange(dist.broadcast, data, group_src=self.ranks.index(source))

    def of_first(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The values that the first rank has for these contiguous tensors, in one exchange."""
        if not tensors:
            return []
        bucket = torch.cat([_memory(tensor).view(torch.uint8) for tensor in tensors])
        self.broadcast(bucket, self.ranks[0])
        parts = zip(bucket.split([tensor.nbytes for tensor in tensors]), tensors, strict=True)
        return [x.clone().view(like.dtype).view(like.shape) for x, like in parts]

    def start_sum(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Sums tensors in their stored layouts, in one exchange. Gives the sums and their wait."""
        zeros = tensors[0].new_zeros(PART_ELEMENTS)
        bucket = torch.cat([y for x in tensors for y in (_memory(x), zeros[: _gap(x.numel())])])
        parts = bucket.split([x.numel() + _gap(x.numel()) for x in tensors])
        sums = [x.as_strided(y.shape, y.stride()) for x, y in zip(parts, tensors, strict=True)]
        return sums, self._start(dist.all_reduce, bucket)

    def add_nothing(self, dtype: torch.dtype, counts: Sequence[int]) -> None:
        """Takes part in the other ranks' `start_sum` of tensors with so many elements."""
        length = sum(count + _gap(count) for count in counts)
        self._exchange(dist.all_reduce, torch.zeros(length, dtype=dtype, device=self._place))


def _gap(count: int) -> int:
    return -count % PART_ELEMENTS


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        hint = "a rank may have ended or fallen behind; no variable was written"
        raise CollectiveFailed(f"an exchange between ranks failed: {error}", hint=hint) from error


@contextmanager
def _blocking_waits() -> Iterator[None]:
    """NCCL's process group has no option for this. Its constructor reads the environment."""
    with _ENVIRONMENT_LOCK:
        before = os.environ.get(_BLOCKING_WAIT)
        try:
            os.environ[_BLOCKING_WAIT] = "1"
            yield
        finally:
            if before is None:
                os.environ.pop(_BLOCKING_WAIT, None)
            else:
                os.environ[_BLOCKING_WAIT] = before


def _memory(tensor: Tensor) -> Tensor:
    """Its elements as a vector, in the order in which they are stored."""
    return tensor.as_strided([tensor.numel()], [1])
