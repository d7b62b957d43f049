"""A function of the task dialect, read into what a call needs. It holds for every shape."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import spec_of
from transroad.dialects.ordering import conflict, stream_of
from transroad.dialects.syntax import source_ops, where
from transroad.runtime.devices.base import Kernel
from transroad.runtime.execution import tasks
from transroad.runtime.execution.library import library_function
from transroad.runtime.execution.signature import Signature
from transroad.runtime.execution.tasks import HostFunction, Task
from transroad.runtime.roofline import Cost
from transroad.support.errors import DivisionByZero, Error, IndexOutOfRange, unknown
from transroad.support.index import Size
from transroad.support.layout import TensorSpec

MOST_SIBLINGS = 8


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
        host: Mapping[str, HostFunction],
        place: torch.device,
    ):
        block = function.body.block
        values = [*block.args, *(result for op in block.ops for result in op.results)]
        self._slots = {value: slot for slot, value in enumerate(values)}
        self._kernels, self._host, self._definitions = kernels, host, kernel.kernels(module)
        self._place = place
        self.signature = Signature(function, module)
        self.specs: list[TensorSpec] = [spec_of(value) for value in values]
        first: dict[TensorSpec, int] = {}
        self.twins = [first.setdefault(spec, slot) for slot, spec in enumerate(self.specs)]
        """For each slot, the first with the same spec."""
        self.symbolic = [slot for spec, slot in first.items() if not spec.is_static]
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
        self.event_count = 0
        self._siblings: list[task.LaunchOp] = []
        """The latest launches, as far back as none depends on another."""
        for op in block.ops:
            self._read(op, variables)
        self.passing = set(range(len(values))) - self.offsets.keys() - self.variables.keys()
        """The slots whose tensors are others on each call."""
        self._expire_adopted_tensors()
        del self._slots, self._definitions, self._siblings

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
            case task.TaskOp() | task.EventOp():
                self.tasks.append(self._task(op))
            case func.ReturnOp():
                self.results = self._slots_of(*op.operands)
            case ge.RequireOp():
                pass
            case _:
                hint = "run the compile pass first"
                raise Error(f"the runtime cannot run {op.name}", where=where(op), hint=hint)

    def _slots_of(self, *values: SSAValue) -> list[int]:
        return [self._slots[value] for value in values]

    def _task(self, op: task.TaskOp | task.EventOp) -> Task:
        made = self._event(op) if isinstance(op, task.EventOp) else self._work(op)
        made.number, made.stream, made.where = len(self.tasks) + 1, stream_of(op), where(op)
        made.ops = made.ops or source_ops(op)
        return made

    def _event(self, op: task.EventOp) -> Task:
        self.event_count = max(self.event_count, op.number + 1)
        kind = tasks.RecordTask if isinstance(op, task.RecordOp) else tasks.WaitTask
        return kind(name=f"event {op.number}", event=op.number)

    def _work(self, op: task.TaskOp) -> Task:
        reads, writes = self._slots_of(*op.reads), self._slots_of(*op.writes)
        if isinstance(op, task.LaunchOp):
            return self._launch(op, reads, writes)
        if isinstance(op, task.CopyOp):
            return tasks.CopyTask(name="copy", reads=reads, writes=writes)
        self.fresh = [slot for slot in self.fresh if slot not in writes]  # a call brings its own
        return replace(self._call(op), reads=reads, writes=writes)

    def _call(self, op: task.TaskOp) -> tasks.CallTask:
        if isinstance(op, task.HostCallOp):
            return tasks.HostTask(name=op.function.data, function=self._host.get(op.function.data))
        if isinstance(op, task.CollectiveOp):
            return tasks.CollectiveTask(name="all_reduce", function=self._host.get(op.group.data))
        if isinstance(op, task.FaultCheckOp):
            return tasks.FenceTask(name="fence")
        assert isinstance(op, task.LibraryCallOp)
        name, sizes = op.operator.data, op.sizes.data if op.sizes else ()
        kind = tasks.CustomTask if op.is_custom else tasks.LibraryTask
        function = library_function(name, op.arguments.data, self._place)
        return kind(name=name, ops=[name], sizes=sizes, function=function)

    def _launch(self, op: task.LaunchOp, reads: list[int], writes: list[int]) -> Task:
        definition = self._definitions[name := op.callee.root_reference.data]
        if checks := definition.find(kernel.CheckOp):
            writes = [*writes, len(self.specs) + len(self.checks)]
            self.checks.append([Check(check.fault.data, where(check)) for check in checks])
        is_free = 0 < len(self._siblings) < MOST_SIBLINGS
        is_sibling = is_free and not any(conflict(op, x) for x in self._siblings)
        earlier = self._siblings if is_sibling else []
        self._siblings = [] if checks else [*earlier, op]
        return tasks.KernelTask(
            name=name,
            reads=reads,
            writes=writes,
            sizes=op.sizes.data if op.sizes else (),
            is_partial=op.partial is not None,
            kernel=self._kernels[name],
            arity=len(definition.buffers) + bool(checks),
            is_sibling=is_sibling,
            cost=Cost(definition),
        )

    def _expire_adopted_tensors(self) -> None:
        """Each is dropped by the first call into Python after which nothing uses it."""
        calls = [each for each in self.tasks if isinstance(each, tasks.CallTask)]
        adopted = {slot for call in calls for slot in call.writes} - set(self.results)
        expired: list[int] = []
        for each in reversed(self.tasks):
            expired = each.expired if isinstance(each, tasks.CallTask) else expired
            used = {*each.reads, *each.writes}
            expired += adopted & used
            adopted -= used
