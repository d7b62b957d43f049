"""All that the runtime knows of hardware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from time import perf_counter
from typing import Protocol, TypeAlias

import torch

from transroad.runtime.devices.streams import (
    CommandBuffer,
    Event,
    Launch,
    Stream,
)
from transroad.runtime.roofline import Limits
from transroad.runtime.tensors.forms import Form


class Kernel(Protocol):
    """What a back end has compiled for a device."""

    def bind(self, sizes: Mapping[str, int], is_deterministic: bool) -> Launch:
        """Prepares it for these values of its sizes."""


Nodes: TypeAlias = Sequence[tuple[Launch, Sequence[int], Collection[int]]]
"""Each is a launch, its addresses, and the earlier nodes that it follows."""


class LaunchGraph(Protocol):
    """Launches that a stream takes as one, with no addresses."""

    def patch(self, changes: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Gives some nodes other addresses."""

    def relaunch(self, launches: Sequence[Launch]) -> bool:
        """From its next patch on, each node has its launch among these. False if it cannot."""


class Device(ABC):
    place: torch.device
    is_asynchronous = False
    """Whether kernels are only queued, so that to read a result the host has to wait.

    Such a device goes on past a kernel that has found a fault.
    """

    def allocate(self, size: int) -> torch.Tensor:
        """`size` bytes, aligned to 64."""
        return Form.dense(torch.uint8, [size], self.place).empty()

    def context(self) -> Hashable:
        """What a caller has set, and prepared launches depend on."""
        return torch.are_deterministic_algorithms_enabled()

    def bind(self, kernel: Kernel, sizes: Mapping[str, int]) -> Launch:
        return kernel.bind(sizes, torch.are_deterministic_algorithms_enabled())

    def is_capturing(self) -> bool:
        """Whether the caller is capturing a CUDA graph of its own."""
        return False

    @abstractmethod
    def current_stream(self) -> Stream:
        """The stream on which the caller's own work is queued."""

    @abstractmethod
    def event(self) -> Event: ...

    @abstractmethod
    def capture(self, commands: CommandBuffer, scratch: int) -> Callable[[], None]:
        """A function that runs a segment as one unit, on the addresses then in its table."""

    def recapture(
        self, earlier: Callable[[], None], commands: CommandBuffer, scratch: int
    ) -> Callable[[], None]:
        """As `capture`. It may use up `earlier`, which ran the same segment at other sizes."""
        return self.capture(commands, scratch)

    def scratch_bytes(self, commands: CommandBuffer) -> int:
        """How much memory `capture` needs at the address `scratch`."""
        return 0

    def download(self, vector: torch.Tensor) -> Callable[[], list[int]]:
        """A function that waits for these numbers, but not for what is queued after this call."""
        return vector.tolist

    def limits(self) -> Limits | None:
        """Measures them now, if it can."""
        return None

    def seconds(self, work: Callable[[], object]) -> float:
        """How long `work`, and all that it queues, takes."""
        start = perf_counter()
        work()
        return perf_counter() - start

    def launches_to_time(self, seconds: float) -> int:
        """How many in a row `seconds` needs, to be exact about a kernel that takes so long."""
        return 1


class StreamDevice(Device):
    """A device whose streams run side by side."""

    is_asynchronous = True

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def graph(self, nodes: Nodes) -> LaunchGraph: ...
