"""Makes each remaining copy a generated kernel, so that it need not end a segment."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from transroad.dialects import ge, task
from transroad.dialects.attributes import spec_of, tensor_type
from transroad.transforms.driver import functions
from transroad.transforms.fusion.groups import Group
from transroad.transforms.fusion.library import KernelLibrary


@dataclass(frozen=True)
class ExpandCopies(ModulePass):
    """Replaces `task.copy` by the launch of a pointwise kernel."""

    name = "expand-copies"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        library = KernelLibrary(op)
        for function in functions(op):
            for copy in [x for x in function.body.block.ops if isinstance(x, task.CopyOp)]:
                old, new = (tensor_type(spec_of(buffer)) for buffer in copy.operands)
                conversion = ge.TransdataOp.of(Block(arg_types=[old]).args, [new])
                conversion.location = copy.location
                _, properties = library.define(Group.around(conversion), conversion.results, set())
                launch = task.LaunchOp.between(copy.reads, copy.writes, **properties)
                launch.location = copy.location
                Rewriter.replace_op(copy, launch)
