"""A function of the task dialect, read into tasks. It holds for every shape."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from transroad.dialects import ge, kernel, task
from transroad.dialects.ordering import stream_of
from transroad.dialects.safety import check_launch
from transroad.dialects.syntax import source_ops, where
from transroad.runtime.devices.base import Kernel
from transroad.runtime.execution import control, tasks
from transroad.runtime.execution.inputs import Comparer
from transroad.runtime.execution.library import library_function
from transroad.runtime.execution.signature import Signature
from transroad.runtime.execution.slots import Slots
from transroad.runtime.execution.tasks import HostFunction, Task
from transroad.runtime.roofline import Cost
from transroad.support.errors import Error

_DECLARATIONS = task.ArenaOp | task.StatusOp | task.AllocOp | ge.RefOp | ge.RequireOp
"""`Slots` and `Signature` read these."""


@dataclass
class Segment:
    """Some tasks, by their positions in the program."""

    positions: list[int] = field(default_factory=list)
    overlapping: set[int] = field(default_factory=set)
    """The launches that have no barrier between them and the launch before."""
    has_checks: bool = False
    repeats_checks: bool = False
    """Whether it follows a final fence."""


class Program:
    def __init__(
        self,
        function: func.FuncOp,
        module: ModuleOp,
        kernels: Mapping[str, Kernel],
        variables: Mapping[str, Tensor],
        host: Mapping[str, HostFunction],
        place: torch.device,
        callees: Mapping[str, control.Callee] = MappingProxyType({}),
        comparer: Comparer | None = None,
    ):
        self.comparer = comparer
        self._kernels, self._definitions = kernels, kernel.kernels(module)
        self._host, self._place, self._callees = host, place, callees
        self._symbols = ge.symbols(module)
        self.signature = Signature(function, module)
        self.slots = Slots(function, self._definitions, variables)
        self.tasks: list[Task] = []
        self.steps: list[Segment | int] = []
        """In order, each segment, and the position of each task that needs Python."""
        self.results: list[int] = []
        self._is_past_final_fence = False
        for op in function.body.block.ops:
            self._read(op)

    def kernels_alone(self) -> "Program":
        """For timing them. It cannot be run."""
        program = copy(self)
        program.tasks = [x for x in self.tasks if isinstance(x, tasks.KernelTask)]
        program.steps = []
        return program

    def _read(self, op: Operation) -> None:
        if isinstance(op, task.SegmentOp):
            self.steps.append(self._segment(op))
        elif isinstance(op, task.TaskOp) and not isinstance(op, task.LaunchOp):
            self.steps.append(self._add(op, self._python_task(op)))
            self._is_past_final_fence |= isinstance(op, task.FenceTaskOp) and bool(op.final)
        elif isinstance(op, task.DeallocOp):
            call = self.tasks[-1]
            assert isinstance(call, tasks.CallTask)
            call.frees = self.slots.of(*op.buffers)
        elif isinstance(op, func.ReturnOp):
            self.results = self.slots.of(*op.operands)
        elif not isinstance(op, _DECLARATIONS):
            hint = "run the compile pass first"
            raise Error(f"the runtime cannot run {op.name} here", where=where(op), hint=hint)

    def _segment(self, op: task.SegmentOp) -> Segment:
        segment, may_overlap = Segment(repeats_checks=self._is_past_final_fence), False
        for inner in op.body.ops:
            if isinstance(inner, task.BarrierOp):
                may_overlap = False
            elif isinstance(inner, task.EventOp):
                kind = tasks.RecordTask if isinstance(inner, task.RecordOp) else tasks.WaitTask
                event = kind(name=f"event {inner.number}", event=inner.number)
                segment.positions.append(self._add(inner, event))
            elif isinstance(inner, task.LaunchOp):
                segment.positions.append(position := self._add(inner, self._launch(inner)))
                segment.has_checks |= inner.status is not None
                if may_overlap:
                    segment.overlapping.add(position)
                may_overlap = op.overlapped is not None
        return segment

    def _add(self, op: Operation, new: Task) -> int:
        """Gives its position."""
        new.number, new.stream, new.where = len(self.tasks) + 1, stream_of(op), where(op)
        new.ops = new.ops or source_ops(op)
        self.tasks.append(new)
        return len(self.tasks) - 1

    def _launch(self, op: task.LaunchOp) -> Task:
        definition = self._definitions[name := op.callee.root_reference.data]
        status = [] if op.status is None else [self.slots.of_status(op.status.value.data)]
        return tasks.KernelTask(
            name=name,
            reads=self.slots.of(*op.reads),
            writes=[*self.slots.of(*op.writes), *status],
            sizes=op.sizes.data if op.sizes else (),
            kernel=self._kernels[name],
            arity=len(definition.buffers) + bool(definition.find(kernel.CheckOp)),
            cost=Cost(definition),
            check=partial(check_launch, op, definition) if definition.checked else None,
        )

    def _python_task(self, op: task.TaskOp) -> Task:
        made: Task
        if isinstance(op, task.CopyOp):
            made = tasks.CopyTask(name="copy")
        elif isinstance(op, task.BindTaskOp):
            made = control.BindTask(
                name=op.symbol.data, limits=self._symbols[op.symbol.data].limits
            )
        else:
            made = self._control(op) if isinstance(op, task.ControlTaskOp) else self._call(op)
        return replace(made, reads=self.slots.of(*op.reads), writes=self.slots.of(*op.writes))

    def _control(self, op: task.ControlTaskOp) -> Task:
        name = op.callee.root_reference.data
        if isinstance(op, task.IfTaskOp):
            otherwise = self._callees[op.otherwise.root_reference.data]
            return control.IfTask(name=name, callees=[self._callees[name], otherwise])
        if isinstance(op, task.WhileTaskOp):
            return control.WhileTask(name=name, body=self._callees[name])
        results = self.slots.of(*op.results)
        return control.StageTask(name=name, callee=self._callees[name], results=results)

    def _call(self, op: task.TaskOp) -> tasks.CallTask:
        if isinstance(op, task.HostCallOp):
            return tasks.HostTask(name=op.function.data, function=self._host.get(op.function.data))
        if isinstance(op, task.CollectiveOp):
            return tasks.CollectiveTask(
                name="all_reduce",
                function=self._host.get(op.group.data),
                is_overlapped=bool(op.overlapped),
                takes_any_values=bool(op.overlapped),
            )
        if isinstance(op, task.FenceTaskOp):
            return tasks.FenceTask(name="fence")
        assert isinstance(op, task.LibraryCallOp)
        name, sizes = op.operator.data, op.sizes.data if op.sizes else ()
        kind = tasks.VendorTask if op.vendor else tasks.LibraryTask
        kind = tasks.CustomTask if op.is_custom else kind
        function = library_function(name, op.arguments.data, self._place)
        return kind(
            name=name,
            ops=[name],
            sizes=sizes,
            function=function,
            takes_any_values=op.takes_any_values,
        )
