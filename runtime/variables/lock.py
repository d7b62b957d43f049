"""A reader-writer lock that serves in order of arrival, so that neither side starves."""

from threading import RLock, get_ident
from typing import Any


class FairLock:
    """Use `with lock.shared:` or `with lock.exclusive:`. A thread that holds it does not wait."""

    def __init__(self) -> None:
        self.mutex = RLock()  # a finalizer may want a turn while its thread is joining the queue
        self.turns: dict[int, _Turn] = {}
        """The latest of each thread, which may have ended."""

    @property
    def shared(self) -> Any:
        return _Turn(self, False)

    @property
    def exclusive(self) -> Any:
        return _Turn(self, True)


class _Turn:
    """It starts when the earlier ones that conflict have ended, and ends when its gate opens.

    Its `__exit__` is the gate's own. That runs no Python, so no interrupt can leave it shut.
    """

    __slots__ = ("__exit__", "_lock", "gate", "is_exclusive")

    def __init__(self, lock: FairLock, is_exclusive: bool):
        self._lock, self.is_exclusive = lock, is_exclusive
        self.gate: Any = RLock()
        self.gate.acquire()
        self.__exit__ = self.gate.__exit__

    def __enter__(self) -> None:
        lock, thread = self._lock, get_ident()
        if thread in lock.turns and lock.turns[thread].gate._is_owned():
            return
        try:
            with lock.mutex:
                ahead = lock.turns
                lock.turns = {**ahead, thread: self}
            for other, turn in ahead.items():
                if other != thread and (turn.is_exclusive or self.is_exclusive):
                    with turn.gate, lock.mutex:
                        lock.turns = {x: y for x, y in lock.turns.items() if y is not turn}
        except BaseException:
            self.gate.release()
            raise
