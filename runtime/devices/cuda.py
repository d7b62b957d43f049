"""A GPU, as a thin layer over `torch.cuda`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import torch

from transroad.runtime.devices.base import Kernel, LaunchGraph, Nodes
from transroad.runtime.devices.replay import Replay, ReplayDevice
from transroad.runtime.devices.streams import CommandBuffer, Event, Launch, Stream
from transroad.runtime.roofline import Limits

LIMIT_SIZE = 8192
HEAD_START_TERMS = 1 << 29
"""While a GPU adds one number so often, which spoils no cache, the host queues what is timed."""
SHORT_SECONDS, SHORT_LAUNCHES = 100e-6, 20
"""A pair of events adds a few microseconds, which matters to a kernel that is shorter than this."""


class CudaStream(Stream):
    def __init__(self, stream: torch.cuda.Stream):
        self._stream, self._handle = stream, stream.cuda_stream

    def launch(self, launch: Launch, table: Sequence[int], slots: Sequence[int]) -> None:
        launch(self._handle, [table[slot] for slot in slots])

    def submit(self, work: Callable[[], object]) -> None:
        with torch.cuda.stream(self._stream):
            work()

    def record(self, event: Event) -> None:
        self._stream.record_event(event)

    def wait(self, event: Event) -> None:
        self._stream.wait_event(event)

    def synchronize(self) -> None:
        self._stream.synchronize()


class CudaDevice(ReplayDevice):
    def __init__(self, place: torch.device, new_graph: Callable[[Nodes], LaunchGraph]):
        self.place, self._new_graph = place, new_graph

    def context(self) -> Hashable:
        """A call returns before its kernels end, so its memory is reused only on its stream."""
        return torch.cuda.current_stream(self.place.index).cuda_stream, super().context()

    def bind(self, kernel: Kernel, sizes: Mapping[str, int]) -> Launch:
        with torch.cuda.device(self.place):
            return super().bind(kernel, sizes)

    def current_stream(self) -> Stream:
        return CudaStream(torch.cuda.current_stream(self.place))

    def stream(self) -> Stream:
        return CudaStream(torch.cuda.Stream(self.place))

    def event(self) -> Event:
        return torch.cuda.Event()

    def graph(self, nodes: Nodes) -> LaunchGraph:
        return self._new_graph(nodes)

    def capture(self, commands: CommandBuffer, scratch: int) -> Callable[[], None]:
        return Replay(self, commands)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def download(self, vector: torch.Tensor) -> Callable[[], list[int]]:
        pinned = vector.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(self.place.index).record_event()

        def wait() -> list[int]:
            copied.synchronize()
            return pinned.tolist()

        return wait

    def seconds(self, work: Callable[[], object]) -> float:
        """The GPU is kept busy meanwhile. An idle one would count the time that Python takes."""
        stream = torch.cuda.current_stream(self.place)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.ones(1, device=self.place).expand(HEAD_START_TERMS).sum()
        start.record(stream)
        work()
        end.record(stream)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def launches_to_time(self, seconds: float) -> int:
        return SHORT_LAUNCHES if seconds < SHORT_SECONDS else 1

    def limits(self) -> Limits:
        """The vendor's bfloat16 matmul, and a copy."""
        x = torch.ones(LIMIT_SIZE, LIMIT_SIZE, dtype=torch.bfloat16, device=self.place)
        y = torch.empty_like(x)
        works = partial(torch.mm, x, x, out=y), partial(y.copy_, x)
        product, copy = (min(self.seconds(work) for _ in range(5)) for work in works)
        return Limits(2 * LIMIT_SIZE**3 / product, 2 * x.nbytes / copy)
