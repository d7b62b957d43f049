"""The status words in which kernels report a fault. To read them on a GPU is to wait for it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from transroad.runtime.devices.base import Device
from transroad.runtime.execution.library import assert_on_device
from transroad.runtime.execution.slots import Check

Checks = Mapping[int, Sequence[Check]]

_ASSERTION = "an index is out of range, or an integer was divided by zero"


class Faults:
    """Reads the words only if a kernel that has checks was queued since it last did."""

    def __init__(self, checks: Checks, device: Device):
        self._checks, self._device = checks, device
        self._words = torch.zeros(len(checks), dtype=torch.int32, device=device.place)
        self._is_unread = self._are_repeats = False

    @property
    def addresses(self) -> list[int]:
        return [self._words.data_ptr() + 4 * word for word in range(len(self._checks))]

    def expect(self, are_repeats: bool = False) -> None:
        """Kernels with checks follow. With `are_repeats`, the same checks have passed before."""
        self._is_unread, self._are_repeats = True, are_repeats

    def raise_first(self) -> None:
        if not self._is_unread:
            return
        device = self._device
        try:
            if device.is_capturing() or (self._are_repeats and device.is_asynchronous):
                assert_on_device(~self._words.any(), _ASSERTION)  # as eager's kernels would
            else:
                _raise_first(self._words.tolist(), self._checks)
        except Exception:
            self._words.zero_()
            raise
        self._is_unread = False

    def hand_over(self, reader: "LateReader") -> None:
        """It gets a copy, since another call may use these words before it looks."""
        if self._is_unread:
            reader.unread.append((self._words.clone(), self._checks))
            self._words.zero_()
            self._is_unread = False


class LateReader:
    """Reads a call's faults together with a flag that the host has to wait for anyway."""

    def __init__(self, device: Device):
        self._device = device
        self.unread: list[tuple[Tensor, Checks]] = []
        self._first_input: Tensor | None = None

    @contextmanager
    def taking(self, first_input: Tensor) -> Iterator[None]:
        """The call that has this first input returns at once, with results that may be garbage."""
        self._first_input, token = first_input, LATE_READER.set(self)
        try:
            yield
        finally:
            self._first_input = None
            LATE_READER.reset(token)

    def claims(self, inputs: Sequence[Tensor]) -> bool:
        """At most once, so that the functions which that call runs still raise at once."""
        if not inputs or inputs[0] is not self._first_input:
            return False
        self._first_input = None
        return True

    def ask(self, flag: Tensor) -> Callable[[], bool]:
        """A function that waits for the flag, and raises the faults of the calls so far."""
        unread, self.unread = self.unread, []
        wait = self._device.download(torch.cat([flag.reshape(1), *(x for x, _ in unread)]))

        def answer() -> bool:
            value, *words = wait()
            for _, checks in unread:
                _raise_first(words[: len(checks)], checks)
                del words[: len(checks)]
            return bool(value)

        return answer


LATE_READER: ContextVar[LateReader | None] = ContextVar("transroad.late_reader", default=None)


def _raise_first(words: Sequence[int], checks: Checks) -> None:
    for word, ordinal in enumerate(words):
        if ordinal:
            raise checks[word][ordinal - 1].error()
