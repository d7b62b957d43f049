"""Makes copies generated kernels, where they change a layout or would end a segment."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from transroad.dialects import ge, task
from transroad.dialects.attributes import spec_of, tensor_type
from transroad.support.layout import Strides
from transroad.transforms.driver import functions
from transroad.transforms.fusion.groups import FusionGroup
from transroad.transforms.fusion.kernels import KernelTable


@dataclass(frozen=True)
class ExpandCopies(ModulePass):
    """Makes each `task.copy` a kernel, unless it keeps its layout and stands in no segment."""

    name = "expand-copies"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels = KernelTable(op)
        for function in functions(op):
            tasks = [x for x in function.body.block.ops if isinstance(x, task.TaskOp)]
            for position, copy in enumerate(tasks):
                if isinstance(copy, task.CopyOp) and not _is_plain(copy, tasks, position):
                    _expand(copy, kernels)


def _is_plain(copy: task.CopyOp, tasks: list[task.TaskOp], position: int) -> bool:
    """Whether the runtime can make it as it is, and it stands in no segment."""
    old, new = map(spec_of, copy.operands)
    neighbours = (*tasks[max(position - 1, 0) : position], *tasks[position + 1 : position + 2])
    is_alone = all(isinstance(x, task.PythonCallOp) for x in neighbours)
    has_gaps = isinstance(old.layout, Strides) or old.is_padded  # they may hold anything
    return old == new and not has_gaps and is_alone


def _expand(copy: task.CopyOp, kernels: KernelTable) -> None:
    old, new = (tensor_type(spec_of(buffer)) for buffer in copy.operands)
    conversion = ge.TransdataOp.of(Block(arg_types=[old]).args, [new])
    conversion.location = copy.location
    call = kernels.define(FusionGroup.around(conversion), conversion.results, set())
    launch = task.LaunchOp.between(copy.reads, copy.writes, **call.properties)
    launch.location, launch.attributes = call.location, dict(copy.attributes)
    Rewriter.replace_op(copy, launch)
