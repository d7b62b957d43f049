"""A GPU, as a thin layer over `torch.cuda`."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch

from transroad.runtime.devices.base import Event, Kernel, Launch, Stream, StreamDevice


class CudaStream(Stream):
    def __init__(self, stream: torch.cuda.Stream):
        self._stream, self._handle = stream, stream.cuda_stream

    def launch(self, launch: Launch, addresses: Sequence[int]) -> None:
        launch(self._handle, addresses)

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
