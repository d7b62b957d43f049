"""Chooses layouts. Every op is right in any layout, so this pass decides only speed."""

from dataclasses import dataclass, replace

from xdsl import builder as xdsl_builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of, tensor_type
from transroad.dialects.ge.builder import Builder
from transroad.support.layout import Layout, Piece, Tiling
from transroad.transforms.driver import functions, users


def panels(rank: int, width: int) -> Tiling:
    """`[..., K, N]` as `[..., N / width, K, width]`: a matmul then reads it front to back."""
    *batch, rows, columns = range(rank)
    column_tile = Piece(columns, width)
    return Tiling(
        (*map(Piece, batch), column_tile, Piece(rows), replace(column_tile, is_inner=True))
    )


@dataclass(frozen=True)
class AssignLayouts(ModulePass):
    """Asks, with `ge.transdata`, for the layouts that kernels read and write fastest."""

    name = "assign-layouts"
    panel_width: int | None = None
    """The target's. Without one, weights stay as they lie."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            for inner in list(function.body.block.ops):
                if isinstance(inner, ge.MatmulOp | ge.AttentionOp):
                    _follow_transpose(inner.result)
                if isinstance(inner, ge.MatmulOp) and self.panel_width:
                    _pack_weight(inner, self.panel_width)
                if isinstance(inner, ge.AssignOp):
                    _convert_operand(inner, 1, spec_of(inner.ref).layout)


def _follow_transpose(result: SSAValue) -> None:
    """Store heads side by side at once, if the only user puts them so. Rows stay contiguous."""
    spec = spec_of(result)
    match users(result):
        case [ge.TransposeOp(order=order)] if spec.layout is None and order[-1] == spec.rank - 1:
            new = tensor_type(spec.laid_out(Tiling.of_order(order)))
            Rewriter.replace_value_with_new_type(result, new)


def _pack_weight(op: ge.MatmulOp, width: int) -> None:
    """Only what comes from variables is worth packing: that conversion can be made once."""
    spec = spec_of(op.rhs)
    is_wide = isinstance(columns := spec.shape[-1], int) and columns >= width
    if is_wide and not spec.is_tiled and _is_weight(op.rhs):
        _convert_operand(op, 1, panels(spec.rank, width))


def _is_weight(value: SSAValue) -> bool:
    while isinstance(value.owner, ge.BijectiveViewOp | ge.CastOp):
        value = value.owner.source
    return isinstance(value.owner, ge.ReadOp) and isinstance(value.owner.ref.owner, ge.RefOp)


def _convert_operand(op: ge.MatmulOp | ge.AssignOp, position: int, layout: Layout) -> None:
    build = Builder(xdsl_builder.Builder(InsertPoint.before(op)), op.location)
    op.operands[position] = build.wrap(op.operands[position]).transdata(layout).ssa
