"""Keeps Ctrl-C, and any other signal whose handler raises, out of work that must be whole."""

import _signal  # the `signal` module's own functions convert to enums, at ten times the cost
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_NUMBERS = sorted(_signal.valid_signals())


class Deferral:
    """Holds signals back while `run` lasts. Only the main thread ever handles one."""

    def __init__(self, yields_to_a_second: bool = False):
        """With `yields_to_a_second`, a second signal gets through: for work that may never end."""
        self._yields = yields_to_a_second
        self._is_active = False
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        if threading.current_thread() is not threading.main_thread():
            return work(*arguments)
        # Each call that writes pays for this, so the loop over all signals stays in C.
        handlers = [*map(_signal.getsignal, _NUMBERS)]
        self._handlers = dict(compress(zip(_NUMBERS, handlers), map(callable, handlers)))  # noqa: B905
        try:
            self._is_active = True
            for number in self._handlers:
                _signal.signal(number, self._hold)
            return work(*arguments)
        finally:
            self._is_active = False
            try:
                self._restore()
            finally:
                self._restore()  # a signal may have cut the first attempt short
                self.deliver()

    def deliver(self) -> None:
        """Runs the handlers of the signals that have come. The work calls it where that is safe."""
        while self._pending:
            number, frame = self._pending.popitem()
            self._handlers[number](number, frame)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        is_repeated = number in self._pending
        self._pending[number] = frame
        if not self._is_active or (is_repeated and self._yields):
            self.deliver()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._hold:
                _signal.signal(number, handler)


def signal_poll() -> Callable[[], None]:
    """For work that may never end: a function that lets through the signals that are held back."""
    deferrals: list[Deferral] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = [*map(_signal.getsignal, _NUMBERS)] if is_main else []
    while holder := _holder_among(handlers):
        deferrals.append(holder)
        handlers = [*holder._handlers.values()]

    def poll() -> None:
        for deferral in deferrals:
            deferral.deliver()

    return poll


def _holder_among(handlers: list[Any]) -> Deferral | None:
    owners = (getattr(handler, "__self__", None) for handler in filter(callable, handlers))
    return next((owner for owner in owners if isinstance(owner, Deferral)), None)


def uninterrupted(work: Callable[..., T], *arguments: Any) -> T:
    return Deferral().run(work, *arguments)
