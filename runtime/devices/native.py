"""The CPU, with native kernels on PyTorch's own threads."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import torch

from transroad.runtime.devices.base import Device, Event, Kernel, Launch, Stream
from transroad.runtime.execution.tasks import KernelTask
from transroad.runtime.roofline import Limits

if TYPE_CHECKING:
    from transroad.runtime.execution.binding import Binding
    from transroad.runtime.execution.tasks import SegmentTask

_FIRST_PROCESS = os.getpid()


class Link(Protocol):
    def __call__(
        self,
        launches: Sequence[tuple[Launch, Sequence[int]]],
        table: int,
        scratch: int,
        threads: int,
        siblings: Container[int] = (),
    ) -> Callable[[], None]: ...


def parallel_entry() -> int:
    """The address of `GOMP_parallel` in the OpenMP that PyTorch uses, or 0 if it uses none.

    With a second pool, the two would spin against each other.
    """
    try:
        function = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so").GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _threads() -> int:
    """OpenMP's threads do not survive a fork, and a child that asks for them waits for ever."""
    return torch.get_num_threads() if os.getpid() == _FIRST_PROCESS else 1


class _HostStream(Stream):
    """Collects launches for a segment, and does all else at once."""

    def __init__(self) -> None:
        self.launches: list[tuple[Launch, Sequence[int]]] = []

    def launch(self, launch: Launch, table: Sequence[int], slots: Sequence[int]) -> None:
        self.launches.append((launch, slots))

    def submit(self, work: Callable[[], object]) -> None:
        work()

    def record(self, event: Event) -> None:
        pass

    def wait(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        pass


class NativeDevice(Device):
    """Each kernel has all the threads, so tasks run in program order, which is a legal one."""

    place = torch.device("cpu")

    def __init__(self, link: Link, measure: Callable[[int], tuple[float, float]] | None = None):
        """`measure` gives the FLOP/s and bytes/s that so many threads reach."""
        self._link, self._measure = link, measure

    def context(self) -> Hashable:
        return _threads(), torch.are_deterministic_algorithms_enabled()

    def bind(self, kernel: Kernel, sizes: Mapping[str, int]) -> Launch:
        is_serial = kernel.may_collide and torch.are_deterministic_algorithms_enabled()
        return kernel.bind(sizes, 1 if is_serial else _threads())

    def current_stream(self) -> Stream:
        return _HostStream()

    def event(self) -> Event:
        return None

    def capture(self, tasks: Sequence[SegmentTask], binding: Binding) -> Callable[[], None]:
        stream, threads = _HostStream(), _threads()
        for task in tasks:
            task.distribute(stream)
        if not stream.launches:
            return lambda: None
        scratch = threads * max(launch.scratch_bytes for launch, _ in stream.launches)
        table = binding.table.buffer_info()[0]
        kernels = (task for task in tasks if isinstance(task, KernelTask))
        siblings = {number for number, task in enumerate(kernels) if task.is_sibling}
        return self._link(stream.launches, table, binding.scratch(scratch), threads, siblings)

    def limits(self) -> Limits | None:
        return Limits(*self._measure(_threads())) if self._measure else None
