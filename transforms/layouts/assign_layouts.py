"""Chooses layouts. Every op is right in any layout, so this pass decides only speed."""

from collections.abc import Container
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.dtypes import DType
from transroad.support.index import axes, is_at_least, variables
from transroad.support.layout import Piece, Strides, TensorSpec, Tiling
from transroad.support.target import ALIGNMENT, WORD_BYTES, best_width
from transroad.transforms.analysis.effects import functions, users
from transroad.transforms.analysis.variables import from_variables
from transroad.transforms.analysis.weights import is_decoded, under_views
from transroad.transforms.driver import builder_before, has_fixed_layout, retype
from transroad.transforms.scheduling.gemm import DEEPEST_SWAPPED

Order = tuple[int, ...]
"""Axes, from the outermost in memory to the innermost."""
Orders = dict[SSAValue, Order | None]

FEW_COLUMNS = 4
"""A weight this narrow would be mostly padding."""

LARGE_WEIGHT_BYTES = 1 << 19
"""A model with such weights has to stream them, where packing gains least."""


def panels(rank: int, width: int) -> Tiling:
    """`[..., K, N]` as `[..., N / width, K, width]`: a matmul then reads it front to back."""
    *batch, rows, columns = range(rank)
    column_tile = Piece(columns, width)
    return Tiling(
        (*map(Piece, batch), column_tile, Piece(rows), replace(column_tile, is_inner=True))
    )


def interleaved(layout: Tiling, count: int) -> Tiling:
    """Panels in which `count` rows share each word, as a CPU's dot products take them."""
    *outer, rows, columns = layout.pieces
    words = Piece(rows.axis, count)
    return Tiling((*outer, words, columns, replace(words, is_inner=True)))


def paired(spec: TensorSpec) -> TensorSpec:
    """Panels of bfloat16 with each two rows interleaved, as a CPU's dot products take them."""
    *_, rows, columns = spec.tiling.pieces if spec.rank > 1 else (Piece(0), Piece(0))
    is_panel = columns.is_inner and rows.tile == 1 and rows.axis != columns.axis
    if spec.dtype is not DType.bfloat16 or not is_panel or spec.shape[rows.axis] % 2 != 0:
        return spec
    return spec.laid_out(interleaved(spec.tiling, 2))


@dataclass(frozen=True)
class AssignLayouts(ModulePass):
    """Asks, with `ge.transdata`, for the layouts that kernels read and write fastest.

    Weights are asked for as panels, and each result is laid out as its operands are.
    """

    name = "assign-layouts"
    panel_width: int | None = None
    """The most columns in a panel. Without it, weights keep their layouts."""
    lanes: int = 16
    """Narrow weights get narrower panels, in steps of this."""
    pairs: bool = False
    """Whether the target has dot products of bfloat16."""
    swapped_rows: int | None = None
    """A linear layer's large weight stays as it is for a known multiple of so many rows, up to 32.

    With 16 registers, those fill `swapped_gemm`'s tiles, which then beats panels.
    """

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        is_trained = any(x.trained for x in ge.declared_variables(op).values())
        is_plain = not is_trained and not any(
            x.precision for x in ge.declared_variables(op).values()
        )
        for function in functions(op):
            # Their ops, since a result that is given a layout is another value.
            weights = {x.owner for x in from_variables(function, ge.declared_variables(op))}
            orders: Orders = {}
            for inner in list(function.walk()):
                _propagate(inner, orders)
                if isinstance(inner, ge.ContractionOp) and is_decoded(inner.rhs):
                    _pack_codes(inner, weights, self.lanes, self.panel_width)
                # Packing pays if it is done just once, or by a kernel that runs anyway.
                elif isinstance(inner, ge.ContractionOp) and (
                    inner.rhs.owner in weights or _is_mix(inner.rhs)
                ):
                    if self.panel_width and is_plain and self._is_swapped(inner):
                        continue
                    if self.panel_width:
                        _pack(inner, self.lanes, self.panel_width, self.pairs and not is_trained)
                    else:
                        _straighten(inner)

    def _is_swapped(self, op: ge.ContractionOp) -> bool:
        rows, weight = spec_of(op.lhs).shape[-2], spec_of(op.rhs)
        if not self.swapped_rows or rows not in range(self.swapped_rows, 33, self.swapped_rows):
            return False
        view = op.rhs.owner
        is_linear = isinstance(view, ge.TransposeOp) and isinstance(view.source.owner, ge.ReadOp)
        is_large = is_at_least(weight.nbytes, LARGE_WEIGHT_BYTES) and weight.dtype is DType.float32
        return is_linear and is_large and is_at_least(DEEPEST_SWAPPED, weight.shape[-2])


def _propagate(op: Operation, orders: Orders) -> None:
    """Gives a result the order of axes that its operands, or its one user, have in memory."""
    if isinstance(op, ge.MatrixOp):
        _follow_transpose(op.result)
    elif isinstance(op, ge.ElementwiseOp | ge.ReduceOp | ge.ConcatOp):
        _follow_operands(op, orders)
    elif isinstance(op, ge.PureOp):
        orders[op.result] = _seen_through(op, orders)


def _order_of(value: SSAValue, orders: Orders) -> Order | None:
    if value in orders:
        return orders[value]
    spec = spec_of(value)
    if spec.is_tiled or isinstance(spec.layout, Strides):
        return None
    return tuple(piece.axis for piece in spec.tiling.pieces)


def _seen_through(op: ge.PureOp, orders: Orders) -> Order | None:
    """The order in which the elements that `op` moves lie in memory, if that is plain to see."""
    if isinstance(op, ge.TransdataOp | ge.ScatterOp):
        return _order_of(op.result, {})
    order = _order_of(op.operands[0], orders) if op.operands else None
    if order is None or isinstance(op, ge.BroadcastOp | ge.DecodeOp):
        return None
    if isinstance(op, ge.TransposeOp):
        return tuple(op.order.index(axis) for axis in order)
    if isinstance(op, ge.SliceOp | ge.MixOp):
        return order
    rank, source = spec_of(op.result).rank, spec_of(op.operands[0])
    is_plain = source.laid_out(Tiling.of_order(order)).layout is None
    if isinstance(op, ge.ReshapeOp) and is_plain:
        return tuple(range(rank))
    # Otherwise only the innermost axis is followed: if a window, gather or reshape keeps it.
    at = op.at.data if isinstance(op, ge.WindowOp | ge.GatherOp) else ()
    if isinstance(op, ge.ReshapeOp):
        at = op.source_index(axes(rank))
    inner = [axis for axis, name in enumerate(axes(rank)) if at and at[order[-1]] == name]
    return (*(axis for axis in range(rank) if axis not in inner), *inner) if inner else None


def _follow_operands(op: ge.PureOp, orders: Orders) -> None:
    """A result takes its operands' layout, so channels stay last between convolutions."""
    spec = spec_of(op.result)
    known = filter(None, (_order_of(operand, orders) for operand in op.operands))
    specs = [spec.laid_out(Tiling.of_order(order)) for order in known]
    if not specs and not isinstance(op, ge.ReduceOp):  # a reduction's result is stored, as it is
        orders[op.result] = None
    elif spec.layout is None and not has_fixed_layout(op.result):
        retype(op.result, next((x for x in specs if x.layout), spec))


def _follow_transpose(result: SSAValue) -> None:
    """Store heads side by side at once, if the only user puts them so. Rows stay contiguous."""
    spec = spec_of(result)
    match users(result):
        case [ge.TransposeOp(order=order)] if spec.layout is None and order[-1] == spec.rank - 1:
            retype(result, spec.laid_out(Tiling.of_order(order)))


def _is_mix(value: SSAValue) -> bool:
    """Whether it is a filter as Winograd's method transforms it."""
    while isinstance(op := value.owner, ge.ReshapeOp):
        value = op.source
    return isinstance(op, ge.MixOp)


def _pack(op: ge.ContractionOp, lanes: int, widest: int, pairs: bool) -> None:
    """Asks for the right operand as panels. `fuse-variables` makes that the weight's road."""
    weight = operand = builder_before(op).wrap(op.rhs)
    if isinstance(view := op.rhs.owner, ge.BroadcastOp):  # one matrix serves a whole batch
        weight = weight.builder.wrap(view.source)
    columns = weight.shape[-1] if weight.shape[-2:] == operand.shape[-2:] else None
    if isinstance(columns, int) and columns > FEW_COLUMNS and not weight.spec.is_tiled:
        layout = panels(weight.rank, _even_width(columns, lanes, widest))
        layout = paired(weight.spec.laid_out(layout)).tiling if pairs else layout
        layout = interleaved(layout, WORD_BYTES) if weight.dtype is DType.int8 else layout
        op.operands[1] = weight.transdata(layout).broadcast(operand.shape).ssa


def _even_width(columns: int, lanes: int, widest: int) -> int:
    """With one row, threads share out whole panels. So nine become twelve that are narrower."""
    width, narrower = best_width(columns, lanes, widest), widest - lanes
    is_odd = columns % (2 * width) == width == widest
    return narrower if is_odd and narrower > widest // 2 and not columns % (2 * narrower) else width


def _pack_codes(
    op: ge.ContractionOp, weights: Container[object], lanes: int, widest: int | None
) -> None:
    """Asks for a quantized right operand as panels of codes, of scales and of zero points.

    Tensor cores take codes row by row, and a group's scales for many columns at once.
    """
    source, _, index = under_views(op.rhs)
    rhs = spec_of(op.rhs)
    columns, (*_, k, n) = rhs.shape[-1], axes(rhs.rank)
    if not isinstance(decode := source.owner, ge.DecodeOp) or not isinstance(columns, int):
        return
    if len(index) < 2 or index[-1] != k or str(n) not in variables(index[-2]):
        return
    *batch, rows, along = range(len(index))
    swapped = [*batch, along, rows]
    layout = Tiling.of_order(swapped)
    if widest:
        layout = panels(len(index), best_width(columns, lanes, widest)).renumbered(swapped)
    for position, operand in enumerate(map(builder_before(decode).wrap, list(decode.operands))):
        if operand.ssa.owner not in weights or operand.spec.is_tiled:
            continue
        if position == 0 and widest:
            decode.operands[0] = operand.transdata(interleaved(layout, WORD_BYTES)).ssa
        elif position > 0 and operand.shape[-1] != 1:
            decode.operands[position] = operand.transdata(layout).ssa


def _straighten(op: ge.ContractionOp) -> None:
    """Asks for an OIHW filter as OHWI, which a GPU can load as a matrix.

    An int8 weight is asked for with `k` innermost, the only order in which tensor cores take bytes.
    One whose rows are misaligned, as with an odd vocabulary, is transposed if that aligns them.
    """
    match op.rhs.owner:
        case ge.TransposeOp(source=SSAValue(owner=ge.ReshapeOp(source=merged))):
            if isinstance(swap := merged.owner, ge.TransposeOp):
                weight = builder_before(swap).wrap(swap.source)
                swap.operands[0] = weight.transdata(Tiling.of_order(swap.order)).ssa
                return
    weight = operand = builder_before(op).wrap(op.rhs)
    if isinstance(view := op.rhs.owner, ge.BroadcastOp):  # one matrix serves a whole batch
        weight = weight.builder.wrap(view.source)
    if weight.shape[-2:] != operand.shape[-2:]:
        return
    *batch, rows, columns = range(weight.rank)
    if weight.dtype is DType.int8 or _is_better_inside(weight.ssa, rows, columns):
        layout = Tiling.of_order([*batch, columns, rows])
        op.operands[1] = weight.transdata(layout).broadcast(operand.shape).ssa
        return
    # Tensor cores take only 16-bit types with `k` outermost.
    is_odd_sum = weight.dtype.itemsize == 2 and _is_better_inside(weight.ssa, columns, rows)
    if is_odd_sum and isinstance(swap := weight.ssa.owner, ge.TransposeOp):
        stored = builder_before(swap).wrap(swap.source)
        swap.operands[0] = stored.transdata(Tiling.of_order(swap.order)).ssa


def _is_better_inside(weight: SSAValue, axis: int, inner: int) -> bool:
    """Whether `inner` is innermost in memory and misaligned, where `axis` would be aligned."""
    spec, place = spec_of(weight), under_views(weight).place
    count = ALIGNMENT // spec.dtype.itemsize
    is_innermost = place[-1:] == (axes(spec.rank)[inner],)
    return is_innermost and spec.shape[inner] % count != 0 and spec.shape[axis] % count == 0
