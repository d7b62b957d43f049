"""Tasks: each is prepared once by `init`, queued by `distribute`, and let go by `release`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from transroad.runtime.devices.base import Kernel, Launch, Stream
from transroad.runtime.library import LibraryFunction
from transroad.support.errors import Error
from transroad.support.index import Size

if TYPE_CHECKING:
    from transroad.runtime.frame import Binding


@dataclass(eq=False)
class Task(ABC):
    """A model holds tasks that are not initialised, and each binding initialises copies of them."""

    name: str
    where: str | None
    _binding: Binding | None = field(default=None, init=False, repr=False)

    def init(self, binding: Binding) -> None:
        self._binding = binding

    def release(self) -> None:
        """Safe to repeat, and after a failed `init`."""
        self._binding = None

    @property
    def binding(self) -> Binding:
        if self._binding is None:
            raise Error(f"the task {self.name} is not initialised", hint="call init first")
        return self._binding


@dataclass(eq=False)
class StreamTask(Task):
    """A task that needs no Python once it is captured, and so can be part of a segment."""

    @abstractmethod
    def distribute(self, stream: Stream) -> None: ...


@dataclass(eq=False)
class KernelTask(StreamTask):
    """Launches a generated kernel."""

    kernel: Kernel
    slots: Sequence[int]
    """Where the table holds the address of each buffer, and of the status word if there is one."""
    sizes: Sequence[Size]
    launch: Launch = field(default=None, init=False, repr=False)

    def init(self, binding: Binding) -> None:
        self.launch = binding.bind(self.kernel, self.sizes)
        super().init(binding)

    def distribute(self, stream: Stream) -> None:
        table = self.binding.table
        stream.launch(self.launch, [table[slot] for slot in self.slots])

    def release(self) -> None:
        self.launch = None
        super().release()


@dataclass(eq=False)
class LibraryTask(Task):
    """Calls PyTorch, on the caller's stream, and adopts the tensors that it returns."""

    function: LibraryFunction
    reads: Sequence[int]
    writes: Sequence[int]
    sizes: Sequence[Size]
    expired: list[int] = field(default_factory=list)
    """Adopted tensors that no later task needs."""
    _numbers: list[int] = field(default_factory=list, init=False, repr=False)

    def init(self, binding: Binding) -> None:
        self._numbers = [binding.number(size) for size in self.sizes]
        super().init(binding)

    def distribute(self) -> None:
        binding = self.binding
        operands = [binding.tensor(slot) for slot in self.reads]
        results = self.function(operands, self._numbers)
        if len(results) != len(self.writes):
            message = f"{self.name} gave {len(results)} tensors, not {len(self.writes)}"
            raise Error(message, where=self.where)
        taken = {_memory(operand) for operand in operands}
        for slot, result in zip(self.writes, results, strict=True):
            form = binding.form(slot)
            if (result.dtype, result.shape, result.device) != form[:3]:
                message = f"{self.name} gave {result.dtype}{list(result.shape)} on {result.device}"
                hint = f"its fake implementation promised {form.dtype}{list(form.shape)}"
                raise Error(message, where=self.where, hint=hint)
            # An operator may hand back its operand, whose memory will be used again.
            binding.adopt(
                slot, form.copy_of(result) if _memory(result) in taken else form.of(result)
            )
            taken.add(_memory(result))
        for slot in self.expired:
            binding.drop(slot)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
