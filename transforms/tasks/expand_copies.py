"""Makes copies generated kernels, where they change a layout or would end a segment."""

from dataclasses import dataclass
from typing import Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from transroad.dialects import ge, task
from transroad.dialects.attributes import spec_of, tensor_type
from transroad.support.layout import Strides
from transroad.transforms.driver import (
    apply_patterns_once,
)
from transroad.transforms.fusion.groups import FusionGroup
from transroad.transforms.fusion.kernels import KernelTable
from transroad.transforms.tasks.blocks import flat_blocks


@dataclass(frozen=True)
class ExpandCopies(ModulePass):
    """Makes each `task.copy` a kernel, unless it keeps its layout and stands in no segment."""

    name = "expand-copies"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        flat_blocks(op, self.name)
        apply_patterns_once(op, [CopyToLaunch(KernelTable(op))])


@dataclass
class CopyToLaunch(RewritePattern):
    """copy(%x -> %y) -> launch @transdata(%x -> %y)"""

    kernels: KernelTable

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: task.CopyOp, rewriter: PatternRewriter, /) -> None:
        if _is_plain(op) or ge.storage_of(op.reads[0]) == ge.storage_of(op.writes[0]):
            return
        old, new = (tensor_type(spec_of(buffer)) for buffer in op.operands)
        conversion = ge.TransdataOp.of(Block(arg_types=[old]).args, [new])
        conversion.location = op.location
        call = self.kernels.define(FusionGroup.around(conversion), conversion.results, set())
        launch = task.LaunchOp.between(op.reads, op.writes, **call.properties)
        launch.location, launch.attributes = call.location, dict(op.attributes)
        rewriter.replace(op, launch)


def _is_plain(copy: task.CopyOp) -> bool:
    """Whether the runtime can make it as it is, and it would split no segment."""
    old, new = map(spec_of, copy.operands)
    has_gaps = isinstance(old.layout, Strides) or old.is_padded  # they may hold anything
    neighbours = _nearest_task(copy, "prev_op"), _nearest_task(copy, "next_op")
    is_alone = all(x is None or isinstance(x, task.PythonCallOp) for x in neighbours)
    return old == new and not has_gaps and is_alone


def _nearest_task(op: Operation, direction: Literal["prev_op", "next_op"]) -> task.TaskOp | None:
    other: Operation | None = getattr(op, direction)
    while other is not None and not isinstance(other, task.TaskOp):
        other = getattr(other, direction)
    return other
