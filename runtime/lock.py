"""A reader-writer lock that serves in order of arrival, so that neither side starves."""

from collections import deque
from threading import Lock


class FairLock:
    """Use `with lock.shared:` or `with lock.exclusive:`. It is not reentrant."""

    def __init__(self) -> None:
        self._mutex = Lock()
        self._holders = 0
        """How many readers hold it, or -1 for a writer."""
        self._waiting: deque[tuple[bool, Lock]] = deque()
        self.shared, self.exclusive = _Side(self, False), _Side(self, True)

    def acquire(self, is_exclusive: bool) -> None:
        with self._mutex:
            if not self._waiting and self._try_to_enter(is_exclusive):
                return
            gate = Lock()
            gate.acquire()
            self._waiting.append(ticket := (is_exclusive, gate))
        try:
            gate.acquire()
        except BaseException:  # an interrupt, before or after this thread's turn came
            with self._mutex:
                if ticket in self._waiting:
                    self._waiting.remove(ticket)
                else:
                    self._holders = max(self._holders - 1, 0)
                self._admit()
            raise

    def release(self) -> None:
        with self._mutex:
            self._holders = self._holders - 1 if self._holders > 0 else 0
            if self._waiting:
                self._admit()

    def _try_to_enter(self, is_exclusive: bool) -> bool:
        if self._holders < 0 or (is_exclusive and self._holders):
            return False
        self._holders += -1 if is_exclusive else 1
        return True

    def _admit(self) -> None:
        while self._waiting and self._try_to_enter(self._waiting[0][0]):
            self._waiting.popleft()[1].release()


class _Side:
    def __init__(self, lock: FairLock, is_exclusive: bool):
        self._lock, self._is_exclusive = lock, is_exclusive

    def __enter__(self) -> None:
        self._lock.acquire(self._is_exclusive)

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
