"""Turns values into storage and calls into tasks.

The result is plainly right and wasteful: each value gets storage of its own, and each read or
assign is a copy. `resolve-aliases` and `plan-memory` remove the waste.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import RefType, spec_of, tensor_type
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.transforms.driver import functions
from transroad.transforms.fusion.roots import is_computed

_TASKS: dict[type[Operation], type[task.TaskOp]] = {
    kernel.CallOp: task.LaunchOp,
    ge.LibraryOp: task.LibraryCallOp,
    ge.HostOp: task.HostCallOp,
    ge.AllReduceOp: task.CollectiveOp,
    ge.FenceOp: task.FaultCheckOp,
    ge.ReadOp: task.CopyOp,
    ge.AssignOp: task.CopyOp,
}


@dataclass(frozen=True)
class LowerToTasks(ModulePass):
    """Gives each value storage, and makes each call a task, and each read and assign a copy."""

    name = "lower-to-tasks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            for inner in list(function.body.block.ops):
                if is_computed(inner):
                    message = f"{inner.name} is not in a kernel"
                    raise Error(message, where=where(inner), hint="run the fuse pass first")
                if isinstance(inner, func.ReturnOp):
                    _own_results(inner)
                elif inner.dialect_name() not in ("ge", "kernel", "task"):
                    hint = "write it with the ops of the ge dialect, which docs/reference.md lists"
                    raise Error(f"{inner.name} is no op of a graph", where=where(inner), hint=hint)
                elif type(inner) in _TASKS:
                    _lower(inner)
            function.update_function_type()


def _insert(new: Operation, before: Operation) -> None:
    new.location = before.location
    Rewriter.insert_op(new, InsertPoint.before(before))


def _allocate(like: SSAValue, before: Operation) -> SSAValue:
    alloc = task.AllocOp.of([], [RefType(tensor_type(spec_of(like)))])
    alloc.result.name_hint = like.name_hint
    _insert(alloc, before)
    return alloc.result


def _lower(op: Operation) -> None:
    storage = [_allocate(result, op) for result in op.results]
    reads, writes = list(op.operands), storage
    if isinstance(op, ge.AssignOp):
        reads, writes = [op.value], [op.ref]
    elif isinstance(op, kernel.CallOp) and op.partial:
        _insert(task.CopyOp.between([reads.pop()], writes), op)
    lowered = _TASKS[type(op)].between(reads, writes, **op.properties)
    lowered.attributes = dict(op.attributes)
    _insert(lowered, op)
    Rewriter.replace_op(op, [], storage)


def _own_results(op: func.ReturnOp) -> None:
    """Each result is memory of its own, also when an argument or one value twice is returned."""
    for position, value in enumerate(list(op.operands)):
        if not isinstance(value.owner, task.AllocOp) or value in op.operands[:position]:
            op.operands[position] = copy = _allocate(value, op)
            _insert(task.CopyOp.between([value], [copy]), op)
