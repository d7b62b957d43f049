"""A GPU, as a thin layer over `torch.cuda`."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch

from transroad.runtime.devices.base import Event, Kernel, Launch, Stream, StreamDevice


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
        super().__init__()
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

    def record(self, distribute: Callable[[Stream], None]) -> Callable[[], None]:
        # The default stream cannot be captured. Streams of another priority come from another
        # pool, so this one is none of the segment's own.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.place, priority=-1)
        with torch.cuda.device(self.place), torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                distribute(CudaStream(stream))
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
