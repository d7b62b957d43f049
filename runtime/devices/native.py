"""The CPU, with native kernels on PyTorch's own threads."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, cast

import torch

from transroad.runtime.devices.base import Device, Kernel
from transroad.runtime.devices.streams import CommandBuffer, Event, Launch, Stream
from transroad.runtime.roofline import Limits
from transroad.support.errors import InternalError

_FIRST_PROCESS = os.getpid()


class ThreadedKernel(Protocol):
    def bind(self, sizes: Mapping[str, int], is_deterministic: bool, threads: int = 1) -> Launch:
        """Also cuts its work into items for so many threads."""


class SegmentLinker(Protocol):
    def link(
        self,
        launches: Sequence[tuple[Launch, Sequence[int]]],
        table: int,
        scratch: int,
        threads: int,
        overlapping: Container[int] = (),
    ) -> Callable[[], None]:
        """One native call that runs them all."""


def parallel_entry() -> int:
    """The address of `GOMP_parallel` in the OpenMP that PyTorch uses, or 0 if it uses none.

    With a second pool, the two would spin against each other. LLVM's OpenMP, which PyTorch has on
    macOS, has that function too. A lookup in a library goes on into those that it needs.
    """
    libraries = Path(torch.__path__[0], "lib").glob("libtorch_cpu.*")
    try:
        function = ctypes.CDLL(str(next(libraries))).GOMP_parallel
    except (OSError, AttributeError, StopIteration):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _threads() -> int:
    """OpenMP's threads do not survive a fork, and a child that asks for them waits for ever."""
    return torch.get_num_threads() if os.getpid() == _FIRST_PROCESS else 1


class _HostStream(Stream):
    """It does all at once. Kernels run only in segments."""

    def launch(self, launch: Launch, table: Sequence[int], slots: Sequence[int]) -> None:
        raise InternalError("a native kernel needs a segment")

    def submit(self, work: Callable[[], object]) -> None:
        work()

    def record(self, event: Event) -> None:
        pass

    def wait(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        pass


class NativeDevice(Device):
    """Each kernel has all the threads, so a segment's barriers order it, and its events do not."""

    place = torch.device("cpu")

    def __init__(
        self, linker: SegmentLinker, measure: Callable[[int], tuple[float, float]] | None = None
    ):
        """`measure` gives the FLOP/s and bytes/s that so many threads reach."""
        self._linker, self._measure = linker, measure

    def context(self) -> Hashable:
        return _threads(), torch.are_deterministic_algorithms_enabled()

    def bind(self, kernel: Kernel, sizes: Mapping[str, int]) -> Launch:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return cast(ThreadedKernel, kernel).bind(sizes, is_deterministic, _threads())

    def current_stream(self) -> Stream:
        return _HostStream()

    def event(self) -> Event:
        return None

    def scratch_bytes(self, commands: CommandBuffer) -> int:
        return _threads() * max((x.launch.scratch_bytes for x in commands.launches), default=0)

    def capture(self, commands: CommandBuffer, scratch: int) -> Callable[[], None]:
        if not (launches := commands.launches):
            return lambda: None
        overlapping = {number for number, x in enumerate(launches) if x.may_overlap}
        pairs, table = [(x.launch, x.slots) for x in launches], commands.table.buffer_info()[0]
        return self._linker.link(pairs, table, scratch, _threads(), overlapping)

    def limits(self) -> Limits | None:
        return Limits(*self._measure(_threads())) if self._measure else None
