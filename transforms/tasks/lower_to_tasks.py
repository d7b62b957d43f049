"""Turns values into storage and calls into tasks.

The result is plainly right and wasteful: each value gets storage of its own, and each read or
assign is a copy. `resolve-aliases` and `plan-memory` remove the waste.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import RefType, spec_of, tensor_type
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.library_call import SORT_OPERATOR, LibraryCall, Reference
from transroad.transforms.analysis.effects import functions, is_computed
from transroad.transforms.driver import (
    apply_patterns_once,
)
from transroad.transforms.tasks.blocks import flat_blocks

_TASKS: dict[type[Operation], type[task.TaskOp]] = {
    kernel.CallOp: task.LaunchOp,
    ge.LibraryOp: task.LibraryCallOp,
    ge.ArgsortOp: task.LibraryCallOp,
    ge.HostOp: task.HostCallOp,
    ge.AllReduceOp: task.CollectiveOp,
    ge.BindOp: task.BindTaskOp,
    ge.FenceOp: task.FenceTaskOp,
    ge.OptimizationBarrierOp: task.CopyOp,
    ge.ReadOp: task.CopyOp,
    ge.AssignOp: task.CopyOp,
}


@dataclass(frozen=True)
class LowerToTasks(ModulePass):
    """Gives each value storage, and makes each call a task, and each read and assign a copy."""

    name = "lower-to-tasks"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for inner in (x for block in flat_blocks(op, self.name) for x in block.ops):
            _check(inner)
        apply_patterns_once(op, [LowerCall(), CopyResults()])
        for function in functions(op):
            function.update_function_type()


def _check(op: Operation) -> None:
    if is_computed(op):
        hint = "run the fuse pass first"
        raise Error(f"{op.name} is not in a kernel", where=where(op), hint=hint)
    if isinstance(op, ge.ArgsortOp) and spec_of(op.source).shape != spec_of(op.result).shape:
        raise Error("a partial sort is left", where=where(op), hint="run expand-sorts first")
    if isinstance(op, ge.LayerCallOp):
        raise Error("a call is left", where=where(op), hint="run inline-calls first")
    if not isinstance(op, func.ReturnOp) and op.dialect_name() not in ("ge", "kernel", "task"):
        hint = "write it with the ops of the ge dialect, which docs/reference.md lists"
        raise Error(f"{op.name} is no op of a graph", where=where(op), hint=hint)


class LowerCall(RewritePattern):
    """%y = call(%x) -> %y = alloc; task(%x -> %y). A read or an assign becomes a copy."""

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if type(op) not in _TASKS:
            return
        storage = [_allocate(result, rewriter) for result in op.results]
        reads, writes = list(op.operands), storage
        if isinstance(op, ge.AssignOp):
            reads, writes = [op.value], [op.ref]
        elif isinstance(op, kernel.CallOp) and op.partial:  # its output starts as its last operand
            rewriter.insert(task.CopyOp.between([reads.pop()], writes))
        lowered = _TASKS[type(op)].between(reads, writes, **_properties(op))
        lowered.attributes = dict(op.attributes)
        rewriter.replace(op, lowered, storage)


def _properties(op: Operation) -> Mapping[str, Attribute]:
    if not isinstance(op, ge.ArgsortOp):
        return op.properties
    options = {"stable": True, "dim": -1, "descending": op.descending is not None}
    call = LibraryCall([Reference("tensor", 0)], options)
    return {"operator": StringAttr(SORT_OPERATOR), "arguments": StringAttr(call.to_json())}


class CopyResults(RewritePattern):
    """Each result is memory of its own, also when an argument or one value twice is returned."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: func.ReturnOp, rewriter: PatternRewriter, /) -> None:
        for position, value in enumerate(list(op.operands)):
            is_new = isinstance(value.owner, task.AllocOp | task.CallTaskOp)
            if not is_new or value in op.operands[:position]:
                op.operands[position] = copy = _allocate(value, rewriter)
                rewriter.insert(task.CopyOp.between([value], [copy]))


def _allocate(like: SSAValue, rewriter: PatternRewriter) -> SSAValue:
    alloc = rewriter.insert(task.AllocOp.of([], [RefType(tensor_type(spec_of(like)))]))
    alloc.result.name_hint = like.name_hint
    return alloc.result
