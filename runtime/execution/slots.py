"""Where a function's buffers are. Each has a slot in a table of addresses, the inputs first."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import spec_of
from transroad.dialects.syntax import where
from transroad.support.errors import DivisionByZero, Error, IndexOutOfRange, unknown
from transroad.support.index import Size
from transroad.support.layout import TensorSpec


@dataclass(frozen=True)
class Check:
    """Something that a kernel may find wrong."""

    fault: str
    where: str | None

    def error(self) -> Error:
        if self.fault == "division":
            return DivisionByZero("an integer was divided by zero", where=self.where)
        hint = "check the ids or indices against the size of what they pick from"
        return IndexOutOfRange("index out of range", where=self.where, hint=hint)


class Slots:
    def __init__(
        self,
        function: func.FuncOp,
        kernels: Mapping[str, kernel.FuncOp],
        variables: Mapping[str, Tensor],
    ):
        block = function.body.block
        values = [*block.args, *(result for op in block.ops for result in op.results)]
        self._numbers = {value: slot for slot, value in enumerate(values)}
        self.specs: list[TensorSpec] = [spec_of(value) for value in values]
        first: dict[TensorSpec, int] = {}
        self.first_alike = [first.setdefault(spec, slot) for slot, spec in enumerate(self.specs)]
        """For each slot, the first with the same spec."""
        self.symbolic = [slot for spec, slot in first.items() if not spec.is_static]
        self.arena_bytes: Size = 0
        self.offsets: dict[int, Size] = {}
        """The slots in the arena."""
        self.variables: dict[int, Tensor] = {}
        self.fresh: list[int] = []
        """The slots that kernels write and that are allocated on each call."""
        self.checks: dict[int, list[Check]] = {}
        """For each status word, what its values mean. Their slots follow the buffers'."""
        self.event_count = 0
        for op in block.walk():
            self._read(op, kernels, variables)
        self.transient = set(range(len(values))) - self.offsets.keys() - self.variables.keys()
        """The slots whose tensors are others on each call."""

    def of(self, *values: SSAValue) -> list[int]:
        return [self._numbers[value] for value in values]

    def of_status(self, word: int) -> int:
        return len(self.specs) + word

    def _read(
        self, op: Operation, kernels: Mapping[str, kernel.FuncOp], variables: Mapping[str, Tensor]
    ) -> None:
        match op:
            case task.ArenaOp():
                (self.arena_bytes,) = op.size.data
            case task.AllocOp() if op.offset is not None:
                (self.offsets[self._numbers[op.result]],) = op.offset.data
            case task.AllocOp() if not _is_given_by_a_call(op.result):
                self.fresh.append(self._numbers[op.result])
            case ge.RefOp():
                if op.variable_name not in variables:
                    raise unknown("variable", op.variable_name, variables)
                self.variables[self._numbers[op.result]] = variables[op.variable_name]
            case task.LaunchOp() if op.status is not None:
                checks = kernels[op.callee.root_reference.data].find(kernel.CheckOp)
                self.checks[op.status.value.data] = [Check(x.fault.data, where(x)) for x in checks]
            case task.EventOp():
                self.event_count = max(self.event_count, op.number + 1)


def _is_given_by_a_call(buffer: SSAValue) -> bool:
    users = (use.operation for use in buffer.uses)
    return any(isinstance(op, task.PythonCallOp) and buffer in op.writes for op in users)
