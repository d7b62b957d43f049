"""The CPU, with native kernels on PyTorch's own threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import torch

from transroad.runtime.devices.base import Device, Kernel, Launch
from transroad.runtime.tasks import KernelTask, StreamTask

if TYPE_CHECKING:
    from transroad.runtime.frame import Binding


class Link(Protocol):
    def __call__(
        self,
        launches: Sequence[tuple[Launch, Sequence[int]]],
        table: int,
        scratch: int,
        threads: int,
    ) -> Callable[[], None]: ...


def parallel_entry() -> int:
    """The address of `GOMP_parallel` in the OpenMP that PyTorch uses, or 0 if it uses none.

    With a second pool, the two would spin against each other.
    """
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class NativeDevice(Device):
    """Each kernel has all the threads, so tasks run in program order, which is a legal one."""

    place = torch.device("cpu")

    def __init__(self, link: Link):
        self._link = link

    def context(self) -> Hashable:
        return torch.get_num_threads()

    def bind(self, kernel: Kernel, sizes: Mapping[str, int]) -> Launch:
        return kernel.bind(sizes, torch.get_num_threads())

    def capture(self, tasks: Sequence[StreamTask], binding: Binding) -> Callable[[], None]:
        launches = [(task.launch, task.slots) for task in tasks if isinstance(task, KernelTask)]
        threads = torch.get_num_threads()
        scratch = binding.scratch(threads * max(launch.scratch_bytes for launch, _ in launches))
        return self._link(launches, binding.table.buffer_info()[0], scratch, threads)
