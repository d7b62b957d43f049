"""Chooses layouts. Every op is right in any layout, so this pass decides only speed."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.layout import Piece, Tiling
from transroad.support.target import best_width
from transroad.transforms.driver import builder_before, functions, retype, users
from transroad.transforms.variables.analysis import from_variables

FEW_COLUMNS = 4
"""A weight this narrow would be mostly padding."""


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
    lanes: int = 16
    """Narrow weights get narrower panels, in steps of this."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            weights = from_variables(function.body.block, ge.declared_variables(op))
            for inner in list(function.body.block.ops):
                if isinstance(inner, ge.MatmulOp | ge.AttentionOp):
                    _follow_transpose(inner.result)
                # Only a weight is worth packing, since that conversion can be made just once.
                if isinstance(inner, ge.MatmulOp) and self.panel_width and inner.rhs in weights:
                    _pack(inner, self.lanes, self.panel_width)


def _follow_transpose(result: SSAValue) -> None:
    """Store heads side by side at once, if the only user puts them so. Rows stay contiguous."""
    spec = spec_of(result)
    match users(result):
        case [ge.TransposeOp(order=order)] if spec.layout is None and order[-1] == spec.rank - 1:
            retype(result, spec.laid_out(Tiling.of_order(order)))


def _pack(op: ge.MatmulOp, lanes: int, widest: int) -> None:
    weight = operand = builder_before(op).wrap(op.rhs)
    if isinstance(view := op.rhs.owner, ge.BroadcastOp):  # one matrix serves a whole batch
        weight = weight.builder.wrap(view.source)
    columns = weight.shape[-1] if weight.shape[-2:] == operand.shape[-2:] else None
    if isinstance(columns, int) and columns > FEW_COLUMNS and not weight.spec.is_tiled:
        layout = panels(weight.rank, best_width(columns, lanes, widest))
        op.operands[1] = weight.transdata(layout).broadcast(operand.shape).ssa
