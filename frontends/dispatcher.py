"""Chooses the trace that serves a call, for every kind of source."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from threading import Lock

from torch import Tensor

from transroad.frontends.source import Trace
from transroad.support.utils.bounded_cache import BoundedCache

TRACES_KEPT = 64
KEYS_KEPT = 4096


class Dispatcher:
    """A call goes to the first trace whose guard accepts it.

    Guards are slow, so the choice is cached under a key that the source makes from the call's
    dtypes and shapes. None is the key of a call that is not to be cached.
    """

    def __init__(self, traces: Sequence[Trace] = ()):
        self.traces = deque(traces, maxlen=max(len(traces), TRACES_KEPT))
        self.lock = Lock()
        """Hold it to add a trace, or to go through `traces` while another thread may add one."""
        self._cache = BoundedCache[Hashable, Trace](KEYS_KEPT)
        self.cached: Callable[[Hashable], Trace | None] = self._cache.get
        """The trace that last served this key. Whether its guard still `holds` is not checked."""

    def dispatch(
        self, key: Hashable, kind: Hashable, tensors: Sequence[Tensor], trace: Callable[[], Trace]
    ) -> Trace:
        """Calls `trace` for a new one if none serves the call."""
        with self.lock:
            found = self.find(kind, tensors) or self.add(trace())
            self.remember(key, found)
        return found

    def find(self, kind: Hashable, tensors: Sequence[Tensor]) -> Trace | None:
        for trace in self.traces:
            guard = trace.guard
            if guard.kind == kind and guard.accepts(tensors) and guard.holds():
                return trace
        return None

    def add(self, trace: Trace) -> Trace:
        if len(self.traces) == self.traces.maxlen:
            self._cache.clear()  # or it would keep the oldest trace, and so its build, alive
        self.traces.append(trace)
        return trace

    def remember(self, key: Hashable, trace: Trace) -> None:
        if key is not None and trace.guard.is_cacheable:
            self._cache[key] = trace
