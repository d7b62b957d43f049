"""Tasks that the host decides: branches, loops, and calls for sizes that data has given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from transroad.runtime.devices.streams import Stream
from transroad.runtime.execution.buffers import Buffers
from transroad.runtime.execution.tasks import Task
from transroad.support.errors import InputError


class Callee(Protocol):
    def __call__(self, inputs: Sequence[Tensor], sizes: Mapping[str, int]) -> list[Tensor]: ...

    def repeat(self, inputs: Sequence[Tensor], sizes: Mapping[str, int], flag: int) -> object: ...


class ControlTask(Task):
    def _operands(self, buffers: Buffers) -> list[Tensor]:
        if buffers.device.is_capturing():
            hint = "call this graph outside torch.cuda.graph"
            raise self._error("reads a value back, which a CUDA graph cannot record", hint)
        buffers.faults.raise_first()
        return [buffers.tensor(slot) for slot in (*self.reads, *self.writes)]


@dataclass(eq=False, kw_only=True)
class BindTask(ControlTask):
    """Its name is the symbol's."""

    KIND = "bind"
    limits: tuple[int, int | None]

    def _queue(self, buffers: Buffers, stream: Stream) -> None:
        (value,) = self._operands(buffers)
        buffers.bound[self.name] = size_from_data(value, self.limits, self.where)


def size_from_data(value: Tensor, limits: tuple[int, int | None], where: str | None) -> int:
    size, (least, most) = int(value), limits
    if size < least or (most is not None and size > most):
        span = f"at least {least}" if most is None else f"from {least} to {most}"
        message = f"the data gives a size of {size}, which must be {span}"
        raise InputError(message, where=where, hint="check the inputs that it comes from")
    return size


@dataclass(eq=False, kw_only=True)
class IfTask(ControlTask):
    KIND = "if"
    callees: Sequence[Callee]

    def _queue(self, buffers: Buffers, stream: Stream) -> None:
        condition, *operands = self._operands(buffers)
        self.callees[0 if condition else 1](operands, buffers.sizes)


@dataclass(eq=False, kw_only=True)
class WhileTask(ControlTask):
    KIND = "while"
    body: Callee

    def _queue(self, buffers: Buffers, stream: Stream) -> None:
        operands = self._operands(buffers)
        if operands[len(self.reads)]:
            self.body.repeat(operands, buffers.sizes, len(self.reads))


@dataclass(eq=False, kw_only=True)
class StageTask(ControlTask):
    KIND = "call"
    callee: Callee
    results: Sequence[int]

    def _queue(self, buffers: Buffers, stream: Stream) -> None:
        results = self.callee(self._operands(buffers), buffers.sizes | buffers.bound)
        for slot, result in zip(self.results, results, strict=True):
            buffers.adopt(slot, result)
