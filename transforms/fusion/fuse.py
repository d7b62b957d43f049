"""Replaces all computation in a graph by calls of fused kernels."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import is_nonnegative
from transroad.transforms.analysis.effects import functions, is_computed
from transroad.transforms.driver import builder_before, has_fixed_layout, retype
from transroad.transforms.fusion.groups import FusionGroup, Grouping
from transroad.transforms.fusion.kernels import KernelTable
from transroad.transforms.fusion.roots import find_roots

_LEFT: dict[type[Operation], tuple[str, str]] = {
    ge.RowsOp: ("rows of a ref are", "run expand-rows"),
    ge.ConvolutionOp: ("a convolution is", "run expand-convolutions"),
    ge.IfOp: ("a branch is", "run outline-regions"),
    ge.WhileOp: ("a loop is", "run outline-regions"),
    ge.GradientOp: ("a gradient is", "run expand-updates"),
    ge.ReplicatedOp: ("a mean over ranks is", "run partition-data"),
}


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Replaces all computation by calls of fused kernels, in the same way for every target."""

    name = "fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels = KernelTable(op)
        for function in functions(op):
            _refuse_leftovers(function.body.block)
            _keep_requirements(function.body.block)
            _store_like_refs(function.body.block)
            _fuse(function.body.block, kernels)


def _refuse_leftovers(block: Block) -> None:
    for op in block.ops:
        if isinstance(op, ge.BindOp) and not _ends_a_stage(op):
            raise Error("ops follow a ge.bind", where=where(op), hint="run outline-regions first")
        if isinstance(op, ge.CompositeOp):
            raise Error(f"{op.name} is left", where=where(op), hint="run decompose first")
        if type(op) in _LEFT:
            what, remedy = _LEFT[type(op)]
            raise Error(f"{what} left", where=where(op), hint=f"{remedy} first")


def _ends_a_stage(bind: ge.BindOp) -> bool:
    return isinstance(bind.next_op, ge.BindOp | task.CallTaskOp | func.ReturnOp)


def _keep_requirements(block: Block) -> None:
    """A slice that fits only for some sizes leaves its condition behind."""
    for op in list(block.ops):
        if isinstance(op, ge.SliceOp | ge.IndexedMoveOp | ge.GatherMatmulOp):
            guards = tuple(dict.fromkeys(x for x in op.guards() if not is_nonnegative(x)))
            if guards:
                requirement = ge.RequireOp.of(guards=SizesAttr(guards))
                requirement.location = op.location
                block.insert_op_before(requirement, op)


def _store_like_refs(block: Block) -> None:
    """A value that is computed in its ref's layout can be computed in place."""
    for op in list(block.ops):
        if isinstance(op, ge.AssignOp) and is_computed(op.value.owner):
            layout = spec_of(op.ref).layout
            if isinstance(op.value.owner, ge.ScatterOp) and not has_fixed_layout(op.value):
                retype(op.value, spec_of(op.value).laid_out(layout))
            op.operands[1] = builder_before(op).wrap(op.value).transdata(layout).ssa


def _fuse(block: Block, kernels: KernelTable) -> None:
    roots = find_roots(block)
    grouping = Grouping(block, roots)
    program: list[Operation] = []
    replacements: dict[SSAValue, SSAValue] = {}
    for step in grouping.schedule():
        if not isinstance(step, FusionGroup):
            program.append(step.op)
        elif outputs := [member for member in step.members if member in grouping.stored]:
            inputs, properties, location = kernels.define(step, outputs, roots)
            if isinstance(step.op, ge.ScatterOp):
                inputs, properties["partial"] = [*inputs, step.op.base], UnitAttr()
            call = kernel.CallOp.of(inputs, [output.type for output in outputs], **properties)
            call.location, call.attributes = location, dict(step.op.attributes)
            replacements.update(zip(outputs, call.results, strict=True))
            program.append(call)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for op in reversed(list(block.ops)):
        block.detach_op(op)
        if is_computed(op):
            op.erase()
    block.add_ops(program)
