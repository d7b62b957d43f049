"""Streams, and the command buffer that records what would be queued on some."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from transroad.support.errors import InternalError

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


class LaunchCommand(NamedTuple):
    stream: int
    launch: Launch
    slots: Sequence[int]
    may_overlap: bool
    """Whether there is no barrier between it and the launch before."""


class EventCommand(NamedTuple):
    stream: int
    event: Event
    is_wait: bool
    """Or else a record."""


class CommandBuffer(Stream):
    """A segment as plain data, for a device to make one call of."""

    def __init__(self, table: "array[int]", transient: set[int], may_be_a_graph: bool):
        """The `transient` slots of the table of addresses change from call to call."""
        self.table, self.transient, self.may_be_a_graph = table, transient, may_be_a_graph
        self.commands: list[LaunchCommand | EventCommand] = []
        self._stream, self._may_overlap = 0, False

    @property
    def launches(self) -> list[LaunchCommand]:
        return [command for command in self.commands if isinstance(command, LaunchCommand)]

    def select(self, stream: int, may_overlap: bool) -> None:
        """For the commands that follow."""
        self._stream, self._may_overlap = stream, may_overlap

    def launch(self, launch: Launch, table: Sequence[int], slots: Sequence[int]) -> None:
        self.commands.append(LaunchCommand(self._stream, launch, slots, self._may_overlap))

    def record(self, event: Event) -> None:
        self.commands.append(EventCommand(self._stream, event, is_wait=False))

    def wait(self, event: Event) -> None:
        self.commands.append(EventCommand(self._stream, event, is_wait=True))

    def submit(self, work: Callable[[], object]) -> None:
        raise InternalError("a segment holds only kernels and events")

    def synchronize(self) -> None:
        pass
