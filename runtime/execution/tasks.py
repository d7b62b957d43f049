"""Tasks: each is prepared once by `init`, queued by `distribute`, and let go by `release`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from transroad.runtime.devices.base import Kernel
from transroad.runtime.devices.streams import Event, Launch, Stream
from transroad.runtime.execution.buffers import Buffers
from transroad.runtime.execution.library import LibraryFunction
from transroad.runtime.roofline import Cost
from transroad.runtime.tensors.copying import copy
from transroad.runtime.tensors.memory import with_memory
from transroad.support.errors import Error
from transroad.support.index import Size

HostFunction = Callable[[Sequence[Tensor], Mapping[str, int]], Sequence[Tensor]]


@runtime_checkable
class Exchange(Protocol):
    """A host function that sums over ranks, and can do so while kernels run."""

    def start(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Callable[[], None]]:
        """New tensors of the same forms, and what waits until they hold the sums."""


@dataclass(eq=False, kw_only=True)
class Task(ABC):
    """A program holds tasks that are not initialised, and each binding initialises copies."""

    KIND: ClassVar[str]
    name: str
    number: int = 1
    """Its place in the program, from 1."""
    stream: int = 0
    reads: Sequence[int] = ()
    writes: Sequence[int] = ()
    """Slots in the table of addresses."""
    sizes: Sequence[Size] = ()
    """Those that it is prepared for."""
    ops: Sequence[str] = ()
    where: str | None = None
    id: int = field(default=0, init=False)
    """Its number once it has been distributed, and 0 until then. A profile names it by that."""
    _buffers: Buffers | None = field(default=None, init=False, repr=False)

    def __copy__(self) -> Self:
        """Several times as fast as the general way, and each new shape copies every task."""
        clone = object.__new__(type(self))
        clone.__dict__ = self.__dict__.copy()
        return clone

    def init(self, buffers: Buffers | None) -> None:
        if buffers is None:
            raise self._error("has no model to belong to")
        slots = (*self.reads, *self.writes)
        if slots and not 0 <= min(slots) <= max(slots) < len(buffers.table):
            raise self._error("has an argument that is none of the model's buffers")
        self._prepare(buffers)
        self._buffers = buffers

    def distribute(self, stream: Stream) -> None:
        if self._buffers is None:
            raise self._error("is not initialised")
        self._queue(self._buffers, stream)
        self.id = self.number

    def release(self) -> None:
        """Safe to repeat, and after a failed `init`."""
        self._buffers = None

    def _prepare(self, buffers: Buffers) -> None:  # noqa: B027
        """Lays out and checks the arguments."""

    @abstractmethod
    def _queue(self, buffers: Buffers, stream: Stream) -> None: ...

    def _error(self, problem: str, hint: str | None = None) -> Error:
        return Error(f"the {self.KIND} task {self.name} {problem}", where=self.where, hint=hint)


@dataclass(eq=False, kw_only=True)
class KernelTask(Task):
    """Launches a generated kernel. If that has checks, the last slot is its status word's."""

    KIND = "kernel"
    kernel: Kernel
    arity: int
    """How many addresses the kernel takes."""
    cost: Cost | None = None
    check: Callable[[Mapping[str, int]], None] | None = None
    """For a kernel that no pass of ours vouches for. It takes the symbols' values."""
    _launch: Launch = field(default=None, init=False, repr=False)

    def _prepare(self, buffers: Buffers) -> None:
        if self.kernel is None:
            raise self._error("has no kernel")
        if not (count := len(self.reads) + len(self.writes)) or count != self.arity:
            raise self._error(f"has {count} arguments, but its kernel takes {self.arity}")
        if self.check:
            self.check(buffers.sizes)
        self._launch = buffers.bind(self.kernel, self.sizes)

    def _queue(self, buffers: Buffers, stream: Stream) -> None:
        stream.launch(self._launch, buffers.table, [*self.reads, *self.writes])

    def release(self) -> None:
        self._launch = None
        super().release()


@dataclass(eq=False, kw_only=True)
class EventTask(Task):
    event: int
    _event: Event = field(default=None, init=False, repr=False)

    def _prepare(self, buffers: Buffers) -> None:
        if not 0 <= self.event < len(buffers.events):
            raise self._error(f"names event {self.event}, of {len(buffers.events)}")
        self._event = buffers.events[self.event]

    def release(self) -> None:
        self._event = None
        super().release()


class RecordTask(EventTask):
    KIND = "record"

    def _queue(self, buffers: Buffers, stream: Stream) -> None:
        stream.record(self._event)


class WaitTask(EventTask):
    KIND = "wait"

    def _queue(self, buffers: Buffers, stream: Stream) -> None:
        stream.wait(self._event)


class CopyTask(Task):
    """Copies between two buffers of one layout."""

    KIND = "copy"

    def _prepare(self, buffers: Buffers) -> None:
        forms = [buffers.form(slot) for slot in (*self.reads, *self.writes)]
        if len(self.reads) != 1 or len(forms) != 2 or forms[0] != forms[1]:
            raise self._error("needs a source and a destination that are alike")

    def _queue(self, buffers: Buffers, stream: Stream) -> None:
        source, destination = (buffers.tensor(*slots) for slots in (self.reads, self.writes))
        copy(source, destination, blocking=source.is_cpu, stream=stream)


@dataclass(eq=False, kw_only=True)
class CallTask(Task):
    """Calls Python between segments, on the caller's stream, and adopts what that returns."""

    frees: list[int] = field(default_factory=list)
    """Adopted tensors that no later task needs."""
    takes_any_values: bool = False
    """Whether what a failed kernel left can do it no harm, so that it need not wait for a GPU."""

    @abstractmethod
    def _call(self, buffers: Buffers, operands: Sequence[Tensor]) -> Sequence[Tensor]: ...

    def _queue(self, buffers: Buffers, stream: Stream) -> None:
        if not (self.takes_any_values and buffers.device.is_asynchronous):
            buffers.faults.raise_first()  # what a failed kernel left is not for anybody to see
        self._adopt_results(buffers, [buffers.tensor(slot) for slot in self.reads])
        for slot in self.frees:
            buffers.drop(slot)

    def _adopt_results(self, buffers: Buffers, operands: Sequence[Tensor]) -> None:
        results = self._call(buffers, operands)
        if len(results) != len(self.writes):
            raise self._error(f"gave {len(results)} tensors, not {len(self.writes)}")
        taken = [*map(_memory, operands)]
        for slot, result in zip(self.writes, results, strict=True):
            form = buffers.form(slot)
            if not isinstance(result, Tensor):
                raise self._error(f"gave a {type(result).__name__}", "return torch tensors")
            if (result.dtype, result.shape, result.device) != form[:3]:
                problem = f"gave {result.dtype}{list(result.shape)} on {result.device}"
                raise self._error(problem, f"it promised {form.dtype}{list(form.shape)}")
            result = with_memory(result, f"a result of {self.name}")
            # An operator may hand back its operand, whose memory will be used again.
            start, end = _memory(result)
            is_shared = any(start < last and first < end for first, last in taken)
            buffers.adopt(slot, form.copy_of(result) if is_shared else form.of(result))
            taken.append((start, end))


@dataclass(eq=False, kw_only=True)
class LibraryTask(CallTask):
    """One of PyTorch's operators."""

    KIND = "library"
    function: LibraryFunction
    _numbers: Sequence[int] = field(default=(), init=False, repr=False)

    def _prepare(self, buffers: Buffers) -> None:
        self._numbers = [buffers.number(size) for size in self.sizes]

    def _call(self, buffers: Buffers, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.function(operands, self._numbers)


class VendorTask(LibraryTask):
    """A product that a pass has given to the vendor's library. The IR has decided its dtypes."""

    def _call(self, buffers: Buffers, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        if not torch.is_autocast_enabled(kind := buffers.device.place.type):
            return super()._call(buffers, operands)
        with torch.autocast(kind, enabled=False):
            return super()._call(buffers, operands)


class CustomTask(LibraryTask):
    """A user's `torch.library` operator. It may keep its operands, so none lies in the arena."""

    KIND = "custom"

    def _call(self, buffers: Buffers, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        own = [
            buffers.form(slot).copy_of(tensor) if slot in buffers.slots.variables else tensor
            for slot, tensor in zip(self.reads, operands, strict=True)
        ]
        return super()._call(buffers, own)


@dataclass(eq=False, kw_only=True)
class HostTask(CallTask):
    """A function of our own: a dump, or the part of a graph that another engine built."""

    KIND = "host"
    function: HostFunction | None

    def _prepare(self, buffers: Buffers) -> None:
        if self.function is None:
            raise self._error("has no function")

    def _call(self, buffers: Buffers, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        assert self.function is not None
        return self.function(operands, buffers.sizes)


@dataclass(eq=False, kw_only=True)
class CollectiveTask(HostTask):
    """An exchange between all ranks of a group, which its function knows."""

    KIND = "collective"
    is_overlapped: bool = False
    """Whether the next fence waits for it."""

    def _adopt_results(self, buffers: Buffers, operands: Sequence[Tensor]) -> None:
        if not isinstance(self.function, Exchange):
            return super()._adopt_results(buffers, operands)
        sums, wait = self.function.start(operands)
        for slot, tensor in zip(self.writes, sums, strict=True):
            buffers.adopt(slot, tensor)
        return buffers.under_way.append(wait) if self.is_overlapped else wait()


class FenceTask(CallTask):
    """Ends a call in which a kernel has found a fault, and waits for the exchanges under way."""

    KIND = "fence"

    def _call(self, buffers: Buffers, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        while buffers.under_way:
            buffers.under_way.pop(0)()
        return ()


def _memory(tensor: Tensor) -> tuple[int, int]:
    """Addresses, since a view that went through NumPy or DLPack has a storage of its own."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
