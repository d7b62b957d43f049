"""Lets the ranks of a step decide together whether a call goes through."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from torch import Tensor

from transroad.runtime.collectives import Communicator
from transroad.support.errors import CollectiveFailed, InputError, StateError


class OtherLayouts(InputError):
    """The ranks store their gradients in different layouts."""


class Vote:
    """Each rank casts one on each call: when its checks have passed, or when it has failed."""

    def __init__(self, group: Communicator):
        self.group, self._is_cast = group, False
        self.work = self.forms = ""
        """What this rank is about to exchange, and in which layouts."""

    def begin(self) -> None:
        self._is_cast = False

    def __call__(self, buffers: Sequence[Tensor], sizes: Mapping[str, int]) -> list[Tensor]:
        """The host function that comes before any write. It gives the first rank's `buffers`."""
        is_same_work, is_same_form = self._cast(None)
        if not is_same_work:
            hint = "train the same parameters on every rank, and use each in every loss"
            raise StateError("the ranks have gradients for different parameters", hint=hint)
        if not is_same_form:
            raise OtherLayouts("the ranks cannot agree on the layouts of their gradients")
        return self.group.of_first(buffers)

    def fail(self, error: BaseException) -> None:
        """So that the others do not wait for this rank."""
        if not self._is_cast:
            with suppress(CollectiveFailed):
                self._cast(f"{type(error).__name__}: {getattr(error, 'message', error)}")

    def _cast(self, failure: str | None) -> list[bool]:
        self._is_cast = True
        is_unanimous, *rest = self.group.agree(str(failure is None), self.work, self.forms)
        for rank, text in self.group.gather(failure).items() if not is_unanimous else ():
            if text is not None:
                hint = "no rank has written a variable, and all can go on"
                raise CollectiveFailed(f"the step failed on rank {rank}: {text}", hint=hint)
        return rest
