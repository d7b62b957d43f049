"""A stand-in for `torch.cuda` that logs what is asked of it, and holds captures to CUDA's rules.

Launches go to the stub driver, which runs nothing, and tensors lie in host memory.
"""

from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

import torch

from transroad.engine.triton import TritonEngine

H100 = SimpleNamespace(
    major=9, minor=0, shared_memory_per_block_optin=227 << 10, multi_processor_count=132
)


class HostMemoryEngine(TritonEngine):
    def initialize(self, place, options):
        super().initialize(torch.device("cuda", 0), options)
        self.device.place = place


class FakeCuda:
    """`log` has what would run, as `(what, stream)`. What is captured goes to its graph instead."""

    def __init__(self, monkeypatch, stub):
        self.log, self.graphs, self.capture = [], [], None
        self._stub, self._seen = stub, 0
        cuda, handles = self, count(1)

        class Stream:
            def __init__(self, place=None, priority=0):
                self.cuda_stream, self.priority = next(handles), priority

            def record_event(self, event):
                cuda.note("record", self.cuda_stream, event)

            def wait_event(self, event):
                cuda.note("wait", self.cuda_stream, event)

            def synchronize(self):
                cuda.note("synchronize", self.cuda_stream)

        self.current = Stream()
        stand_ins = {
            "Stream": Stream,
            "Event": SimpleNamespace,
            "CUDAGraph": lambda: _Graph(self),
            "stream": self.using,
            "current_stream": lambda place: self.current,
            "is_current_stream_capturing": lambda: self.capture is not None,
            "device": lambda place: nullcontext(),
            "get_device_properties": lambda place: H100,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)

    @contextmanager
    def using(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    def note(self, what, stream, event=None):
        self.collect_launches()
        self._add(what, stream, event)

    def collect_launches(self):
        launches, self._seen = self._stub.launches[self._seen :], len(self._stub.launches)
        for launch in launches:
            self._add(launch.function.name, launch.stream, None)

    def take(self):
        """What has been logged since the last time."""
        self.collect_launches()
        log, self.log = self.log, []
        return log

    def _add(self, what, stream, event):
        if self.capture:
            self.capture.add(what, stream, event)
        else:
            self.log.append((what, stream))


class _Graph:
    def __init__(self, cuda):
        self._cuda, self.log = cuda, []

    def capture_begin(self, capture_error_mode="global"):
        assert self._cuda.capture is None and not torch.is_inference_mode_enabled()
        self._cuda.collect_launches()
        self._cuda.capture, self._origin = self, self._cuda.current.cuda_stream
        self._follows = {self._origin: set()}
        """For each stream in the capture, the launches that its next one would follow."""
        self._launches = set()

    def add(self, what, stream, event):
        assert what != "synchronize"
        if what == "wait":
            assert event.graph is self
            self._follows[stream] = self._follows.get(stream, set()) | event.follows
        elif what == "record":
            event.graph, event.follows = self, self._follows[stream]
        else:
            self._follows[stream] = self._follows[stream] | {len(self.log)}
            self._launches.add(len(self.log))
        self.log.append((what, stream))

    def capture_end(self):
        self._cuda.collect_launches()
        assert self._follows[self._origin] == self._launches, "a stream has not joined"
        self._cuda.capture = None
        self._cuda.graphs.append(self)

    def replay(self):
        self._cuda.note("graph", self._cuda.current.cuda_stream)
