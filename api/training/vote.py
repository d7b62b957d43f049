"""Lets the ranks of a step decide together whether a call goes through."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from transroad.runtime.collectives import Communicator
from transroad.support.errors import CollectiveFailed, InputError, StateError


class OtherLayouts(InputError):
    """The ranks store their gradients in different layouts, or have them ready in another order."""


Bucket = tuple[torch.dtype, Sequence[int]]
"""The dtype of some gradients that travel together, and how many elements each has."""


class Sums:
    """The host function that sums a call's buckets over the ranks."""

    def __init__(self, group: Communicator):
        self._group = group
        self.buckets: Sequence[Bucket] = ()
        """Those that every rank is going to send, in order."""
        self.waits: list[Callable[[], None]] = []
        """One for each that this rank has sent."""

    def __call__(self, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> list[Tensor]:
        sums, wait = self.start(tensors)
        wait()
        return sums

    def start(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        sums, wait = self._group.start_sum(tensors)
        self.waits.append(wait := cache(wait))
        return sums, wait

    def finish(self) -> None:
        """Sends zeros for the rest, since the other ranks hear of a failure only after that."""
        for wait in self.waits:
            wait()
        for bucket in self.buckets[len(self.waits) :]:
            self._group.add_nothing(*bucket)


class Vote:
    """Each rank casts one on each call: when its checks have passed, or when it has failed.

    A call that exchanges gradients does so while it may still fail. So it opens with another vote,
    which makes sure that all ranks will send the same buckets.
    """

    def __init__(self, group: Communicator):
        self.group, self.sums = group, Sums(group)
        self._is_cast = self._is_open = False
        self.work = self.forms = ""
        """What this rank is about to exchange, and in which layouts and order."""

    def begin(self) -> None:
        self._is_cast = self._is_open = False

    def end(self) -> None:
        self.sums.waits.clear()  # they hold the buckets

    def open(self, _: Sequence[Tensor], sizes: Mapping[str, int]) -> list[Tensor]:
        """The host function that comes before any exchange."""
        self._agree()
        self._is_cast, self._is_open = False, True
        return []

    def __call__(self, buffers: Sequence[Tensor], sizes: Mapping[str, int]) -> list[Tensor]:
        """The host function that comes before any write. It gives the first rank's `buffers`."""
        self._agree()
        return self.group.of_first(buffers)

    def fail(self, error: BaseException) -> None:
        """So that the others do not wait for this rank."""
        if not self._is_cast and not isinstance(error, CollectiveFailed):
            with suppress(CollectiveFailed):
                if self._is_open:
                    self.sums.finish()
                self._cast(f"{type(error).__name__}: {getattr(error, 'message', error)}")

    def _agree(self) -> None:
        is_same_work, is_same_form = self._cast(None)
        if not is_same_work:
            hint = "train the same parameters on every rank, and use each in every loss"
            raise StateError("the ranks have gradients for different parameters", hint=hint)
        if not is_same_form:
            raise OtherLayouts("the ranks cannot agree on the layouts of their gradients")

    def _cast(self, failure: str | None) -> list[bool]:
        self._is_cast = True
        is_unanimous, *rest = self.group.agree(str(failure is None), self.work, self.forms)
        for rank, text in self.group.gather(failure).items() if not is_unanimous else ():
            if text is not None:
                hint = "no rank has written a variable, and all can go on"
                raise CollectiveFailed(f"the step failed on rank {rank}: {text}", hint=hint)
        return rest
