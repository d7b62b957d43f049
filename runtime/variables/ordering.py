"""Orders the work on a store's tensors when callers use several CUDA streams."""

from weakref import WeakValueDictionary

import torch
from torch import Tensor


class StreamOrder:
    """On a CPU, the store's lock is all the order there is."""

    def is_capturing(self) -> bool:
        """Whether the caller is capturing a CUDA graph, in which queued work does not run yet."""
        return False

    def share(self, tensor: Tensor) -> None:
        """Once `tensor` is freed, its memory is not reused while any stream still needs it."""

    def before_read(self) -> None:
        """The current stream waits for the latest write."""

    def before_write(self) -> None:
        """The current stream waits for all earlier reads and writes."""


class CudaStreamOrder(StreamOrder):
    """With a single stream, it queues nothing."""

    def __init__(self, place: torch.device):
        self._index = place.index  # by which PyTorch finds a stream sooner
        self._tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._writes, self._writer = 0, torch.cuda.current_stream(place)
        self._seen = {self._writer: 0}
        """For each stream, how many of the writes it has waited for."""

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def share(self, tensor: Tensor) -> None:
        self.before_read()
        self._tensors[id(tensor)] = tensor
        for stream in list(self._seen):
            tensor.record_stream(stream)

    def before_read(self) -> None:
        self._join()

    def _join(self) -> torch.cuda.Stream:
        """The current stream, which has then waited for the latest write."""
        stream = torch.cuda.current_stream(self._index)
        if self._seen.get(stream) == self._writes:
            return stream
        if stream not in self._seen:
            self._seen[stream] = -1
            for tensor in list(self._tensors.values()):
                tensor.record_stream(stream)
        stream.wait_stream(self._writer)
        self._seen[stream] = self._writes
        return stream

    def before_write(self) -> None:
        stream = self._join()
        for other in self._seen.keys() - {stream}:
            with torch.cuda.stream(other):
                is_captured = self.is_capturing()
            if not is_captured:  # a wait would join that capture, which began with the GPU idle
                stream.wait_stream(other)
        self._writer, self._writes = stream, self._writes + 1
        self._seen[stream] = self._writes


def order_at(place: torch.device) -> StreamOrder:
    return CudaStreamOrder(place) if place.type == "cuda" else StreamOrder()
