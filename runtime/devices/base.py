"""All that the runtime knows of hardware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import torch

from transroad.runtime.roofline import Limits
from transroad.runtime.tensors.forms import Form

if TYPE_CHECKING:
    from transroad.runtime.execution.binding import Binding
    from transroad.runtime.execution.tasks import SegmentTask

Kernel = Any
"""What an engine compiled for its device. Only that device looks inside."""

Launch = Any
"""A kernel, prepared for one set of sizes."""

Event = Any


class Stream(ABC):
    """A queue of work that runs in order, and in no order with other streams but by events."""

    @abstractmethod
    def launch(self, launch: Launch, table: Sequence[int], slots: Sequence[int]) -> None:
        """The kernel's buffers are at `table[slot]`."""

    @abstractmethod
    def submit(self, work: Callable[[], object]) -> None:
        """Queues what `work` asks of PyTorch."""

    @abstractmethod
    def record(self, event: Event) -> None: ...

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Holds later work back until the work before the latest `record` of `event` is done."""

    @abstractmethod
    def synchronize(self) -> None: ...


Nodes: TypeAlias = Sequence[tuple[Launch, Sequence[int], Collection[int]]]
"""Each is a launch, its addresses, and the earlier nodes that it follows."""


class LaunchGraph(Protocol):
    """Launches that a stream takes as one, with no addresses."""

    def patch(self, changes: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Gives some nodes other addresses."""


class Device(ABC):
    place: torch.device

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
    def capture(self, tasks: Sequence[SegmentTask], binding: Binding) -> Callable[[], None]:
        """A function that runs `tasks` as one unit, on the addresses then in `binding`."""

    def limits(self) -> Limits | None:
        """Measures them now, if it can."""
        return None

    def seconds(self, work: Callable[[], object]) -> float:
        """How long `work`, and all that it queues, takes."""
        start = perf_counter()
        work()
        return perf_counter() - start


class StreamDevice(Device):
    """A device whose streams run side by side."""

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def graph(self, nodes: Nodes) -> LaunchGraph: ...
