"""A GPU, as a thin layer over `torch.cuda`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from threading import Lock

import torch

from transroad.runtime.devices.base import Distribute, Event, Kernel, Launch, Stream, StreamDevice
from transroad.runtime.roofline import Limits

_CAPTURING = Lock()
"""All devices and threads draw their streams from the same small pools."""

LIMIT_SIZE = 8192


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


class CudaDevice(StreamDevice):
    def __init__(self, place: torch.device):
        self.place = place

    def context(self) -> Hashable:
        """A call returns before its kernels end, so its memory is reused only on its stream."""
        return torch.cuda.current_stream(self.place).cuda_stream

    def bind(self, kernel: Kernel, sizes: Mapping[str, int]) -> Launch:
        with torch.cuda.device(self.place):
            return kernel.bind(sizes)

    def current_stream(self) -> Stream:
        return CudaStream(torch.cuda.current_stream(self.place))

    def stream(self) -> Stream:
        return CudaStream(torch.cuda.Stream(self.place))

    def event(self) -> Event:
        return torch.cuda.Event()

    def record(self, distribute: Distribute, streams: int) -> Callable[[], None]:
        # A capture swallows what any thread queues on its streams, so they come from the pool of
        # another priority than those that do the work.
        own = [torch.cuda.Stream(self.place, priority=-1) for _ in range(streams)]
        graph = torch.cuda.CUDAGraph()
        # A capture allocates state for the random generator, which later ones write in any mode.
        with _CAPTURING, torch.inference_mode(False), torch.cuda.stream(own[0]):
            # In a stricter mode, a garbage collection that frees another graph would spoil it.
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                distribute([*map(CudaStream, own)])
            finally:
                graph.capture_end()
        return graph.replay

    def is_recording(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def seconds(self, work: Callable[[], object]) -> float:
        stream = torch.cuda.current_stream(self.place)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        work()
        end.record(stream)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def limits(self) -> Limits:
        """The vendor's bfloat16 matmul, and a copy."""
        x = torch.ones(LIMIT_SIZE, LIMIT_SIZE, dtype=torch.bfloat16, device=self.place)
        y = torch.empty_like(x)
        works = partial(torch.mm, x, x, out=y), partial(y.copy_, x)
        product, copy = (min(self.seconds(work) for _ in range(5)) for work in works)
        return Limits(2 * LIMIT_SIZE**3 / product, 2 * x.nbytes / copy)
