"""A function of the task dialect, read into what a call needs. It holds for every shape."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import spec_of
from transroad.dialects.syntax import where
from transroad.runtime.devices.base import Kernel
from transroad.runtime.library import library_function
from transroad.runtime.signature import Signature
from transroad.runtime.tasks import KernelTask, LibraryTask, Task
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


class Program:
    """Each buffer has a slot in a table of addresses. The inputs come first."""

    def __init__(
        self,
        function: func.FuncOp,
        module: ModuleOp,
        kernels: Mapping[str, Kernel],
        variables: Mapping[str, Tensor],
    ):
        block = function.body.block
        values = [*block.args, *(result for op in block.ops for result in op.results)]
        self._slots = {value: slot for slot, value in enumerate(values)}
        self._kernels, self._definitions = kernels, kernel.kernels(module)
        self.signature = Signature(function, module)
        self.specs: list[TensorSpec] = [spec_of(value) for value in values]
        self.arena_bytes: Size = 0
        self.offsets: dict[int, Size] = {}
        """The slots that lie in the arena."""
        self.variables: dict[int, Tensor] = {}
        self.fresh: list[int] = []
        """The slots that kernels write and that are allocated on each call."""
        self.results: list[int] = []
        self.checks: list[list[Check]] = []
        """For each status word, what its values mean. Their slots follow the buffers'."""
        self.tasks: list[Task] = []
        for op in block.ops:
            self._read(op, variables)
        self._expire_adopted_tensors()

    def _read(self, op: Operation, variables: Mapping[str, Tensor]) -> None:
        match op:
            case task.ArenaOp():
                (self.arena_bytes,) = op.size.data
            case task.AllocOp(offset=offset) if offset is not None:
                (self.offsets[self._slots[op.result]],) = offset.data
            case task.AllocOp():
                self.fresh.append(self._slots[op.result])
            case ge.RefOp():
                if op.variable_name not in variables:
                    raise unknown("variable", op.variable_name, variables)
                self.variables[self._slots[op.result]] = variables[op.variable_name]
            case task.LaunchOp():
                self.tasks.append(self._launch(op))
            case task.LibraryOp():
                self.tasks.append(self._library(op))
            case func.ReturnOp():
                self.results = self._slots_of(*op.operands)
            case ge.RequireOp():
                pass
            case _:
                hint = "run the compile pass first"
                raise Error(f"the runtime cannot run {op.name}", where=where(op), hint=hint)

    def _slots_of(self, *values: SSAValue) -> list[int]:
        return [self._slots[value] for value in values]

    def _launch(self, op: task.LaunchOp) -> Task:
        name, slots = op.callee.root_reference.data, self._slots_of(*op.operands)
        if checks := self._definitions[name].find(kernel.CheckOp):
            slots.append(len(self.specs) + len(self.checks))
            self.checks.append([Check(check.fault.data, where(check)) for check in checks])
        sizes = op.sizes.data if op.sizes else ()
        return KernelTask(name, where(op), self._kernels[name], slots, sizes)

    def _library(self, op: task.LibraryOp) -> Task:
        reads, writes = self._slots_of(*op.reads), self._slots_of(*op.writes)
        for slot in writes:
            self.fresh.remove(slot)
        function = library_function(op.operator.data, op.arguments.data)
        sizes = op.sizes.data if op.sizes else ()
        return LibraryTask(op.operator.data, where(op), function, reads, writes, sizes)

    def _expire_adopted_tensors(self) -> None:
        """Each is dropped by the first library task after which nothing uses it."""
        adopted = {slot for t in self.tasks if isinstance(t, LibraryTask) for slot in t.writes}
        adopted -= set(self.results)
        expired: list[int] = []
        for each in reversed(self.tasks):
            if isinstance(each, LibraryTask):
                expired, used = each.expired, {*each.reads, *each.writes}
            else:
                used = set(each.slots) if isinstance(each, KernelTask) else set()
            expired += adopted & used
            adopted -= used
