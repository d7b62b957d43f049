"""A stand-in for `torch.cuda` that logs what is asked of it, and holds a capture to CUDA's rules.

Launches go to the stub driver, which runs nothing, and tensors lie in host memory.
"""

from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace

import torch

from transroad.engine.triton import TritonEngine
from transroad.runtime.variables import store
from transroad.runtime.variables.ordering import CudaStreamOrder

H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    shared_memory_per_block_optin=227 << 10,
    multi_processor_count=132,
)


class HostMemoryEngine(TritonEngine):
    def initialize(self, place, options):
        super().initialize(torch.device("cuda", 0), options)
        self.device.place = place


class FakeCuda:
    """`take()` gives what has been queued, as `(what, stream)`."""

    def __init__(self, monkeypatch, stub=None):
        self.is_capturing, self.recorded = False, set()
        """`recorded` has the address and the stream of each `record_stream`."""
        self._log, self._launches, self._seen = [], stub.launches if stub else [], 0
        cuda, handles, tolist = self, count(1), torch.Tensor.tolist

        class Stream:
            def __init__(self, place=None):
                self.cuda_stream = next(handles)

            def record_event(self, event):
                cuda.note("record", self.cuda_stream)

            def wait_event(self, event):
                cuda.note("wait", self.cuda_stream)

            def wait_stream(self, other):
                cuda.note(f"wait for {other.cuda_stream}", self.cuda_stream)

            def synchronize(self):
                assert not cuda.is_capturing, "a capturing stream is synchronised"
                cuda.note("synchronize", self.cuda_stream)

        def read(tensor):
            assert not self.is_capturing, "the host reads a tensor during a capture"
            return tolist(tensor)

        def record_stream(tensor, stream):
            self.recorded.add((tensor.data_ptr(), stream.cuda_stream))

        self.current = Stream()
        stand_ins = {
            "Stream": Stream,
            "Event": SimpleNamespace,
            "stream": self.using,
            "current_stream": lambda place: self.current,
            "is_current_stream_capturing": lambda: self.is_capturing,
            "device": lambda place: nullcontext(),
            "get_device_properties": lambda place: H100,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(torch.Tensor, "tolist", read)
        monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
        monkeypatch.setattr(store, "order_at", CudaStreamOrder)

    @contextmanager
    def using(self, stream):
        outer, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = outer

    @contextmanager
    def capturing(self):
        """As `torch.cuda.graph`. Gives the launches that the caller's graph then holds."""
        self.is_capturing, first, launches = True, len(self._launches), []
        try:
            with self.using(torch.cuda.Stream()):
                yield launches
                launches += self._launches[first:]
                assert {x.stream for x in launches} <= {self.current.cuda_stream}
                assert not any(x.is_in_a_graph for x in launches)
        finally:
            self.is_capturing = False

    def note(self, what, stream):
        self._collect_launches()
        self._log.append((what, stream))

    def take(self):
        """What has been logged since the last time."""
        self._collect_launches()
        log, self._log = self._log, []
        return log

    def _collect_launches(self):
        launches, self._seen = self._launches[self._seen :], len(self._launches)
        self._log += [(launch.function.name, launch.stream) for launch in launches]
