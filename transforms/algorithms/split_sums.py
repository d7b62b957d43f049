"""Cuts long sums with few results into parts, so that there is work for every core."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.transforms.common_subexpression_elimination import cse

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Value
from transroad.support.dtypes import DType
from transroad.support.index import Size, evaluate, product, terms, var
from transroad.support.layout import TensorSpec
from transroad.transforms.driver import builder_before, functions, matmul_like, replace_value

LONG_REDUCTION, LONG_PRODUCT = 16384, 4096
"""Terms in a sum that is worth a second kernel."""

LARGE_COLUMNS_BYTES = 1 << 20
"""Sums down columns read with a stride, which is slow from about this size, but parts do not."""

SHORTEST_PART = 1024

THIN_TILE = 16
"""The rows and columns of a piece of a product with few rows, and what its parts are aligned to."""
LARGE_WEIGHT_BYTES = 3 << 19
"""What takes a few dozen programs as long to read as a second kernel takes: an estimate."""


@dataclass(frozen=True)
class SplitSums(ModulePass):
    """Makes a reduction, or a matmul with a long inner axis, in parts that are then combined.

    It does so where results are too few to give every core work. On a GPU, that includes a product
    of few rows and a large weight with few columns.
    """

    name = "split-sums"
    pieces: int = 16
    """How many pieces of work keep the target busy."""
    shortest_part: int | None = None
    """The fewest terms in a part of a product of few rows. Without it, only long sums are cut."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        size_hints, is_changed = ge.size_hints(op), False
        for inner in list(op.walk()):
            if (whole := self._split(inner, size_hints)) is not None:
                replace_value(inner.results[0], whole)
                Rewriter.erase_op(inner)
                is_changed = True
        for function in functions(op) if is_changed else ():
            cse(function)

    def _split(self, op: Operation, size_hints: dict[str, int]) -> Value | None:
        if not isinstance(op, ge.MatmulOp | ge.ReduceOp):
            return None
        if isinstance(op, ge.MatmulOp) and (thin_parts := self._thin_parts(op, size_hints)) != 1:
            return _in_parts(op, thin_parts)
        source, result = spec_of(op.operands[0]), spec_of(op.result)
        is_matmul = isinstance(op, ge.MatmulOp)
        over = op.reduced if isinstance(op, ge.ReduceOp) else (source.rank - 1,)
        length = evaluate(product(source.shape[axis] for axis in over), size_hints)
        # A piece is a tile of a product, or a vector of a reduction's results.
        pieces = -(-evaluate(result.numel, size_hints) // (2048 if is_matmul else 16))
        is_long = length >= (LONG_PRODUCT if is_matmul else LONG_REDUCTION)
        if not pieces or not (
            is_long or (not is_matmul and _sums_large_columns(source, over, size_hints))
        ):
            return None
        axis = next(axis for axis in over if source.shape[axis] != 1)
        parts = _factor(source.shape[axis], min(self.pieces // pieces, length // SHORTEST_PART))
        if parts == 1:
            return None
        return _in_parts(op, parts) if isinstance(op, ge.MatmulOp) else _in_stages(op, axis, parts)

    def _thin_parts(self, op: ge.MatmulOp, size_hints: dict[str, int]) -> Size:
        """With few rows the time goes to reading the weight, which takes every processor."""
        weight, depth = spec_of(op.rhs), spec_of(op.lhs).shape[-1]
        if not self.shortest_part or not isinstance(depth, int):
            return 1
        *batch, rows, columns = spec_of(op.result).shape
        rows, columns = evaluate(rows, size_hints), evaluate(columns, size_hints)
        tiles = evaluate(product(batch), size_hints) * -(-columns // THIN_TILE)
        is_large = depth * columns * weight.dtype.itemsize >= LARGE_WEIGHT_BYTES
        # A quarter of the pieces leaves half of the processors idle.
        if rows > THIN_TILE or not is_large or not 0 < 4 * tiles <= self.pieces:
            return 1
        most = min(self.pieces // tiles, depth // self.shortest_part)
        return _factor(depth // gcd(depth, THIN_TILE), most)


def _sums_large_columns(
    source: TensorSpec, over: Sequence[int], size_hints: dict[str, int]
) -> bool:
    if source.is_tiled or evaluate(source.nbytes, size_hints) < LARGE_COLUMNS_BYTES:
        return False
    return all(source.strides[axis] != 1 for axis in over) and any(
        source.shape[a] != 1 for a in over
    )


def _factor(size: Size, most: int) -> Size:
    """What divides `size` into parts: a number up to `most`, or else one of its symbols."""
    if most < 2:
        return 1
    match list(terms(size).items()):
        case [((str(symbol), *others), scale)] if others or scale >= SHORTEST_PART // 16:
            return var(symbol)
    return next(n for n in range(most, 0, -1) if size % n == 0)


def _in_parts(op: ge.MatmulOp, parts: Size) -> Value:
    a, b = map(builder_before(op).wrap, op.operands)
    (*batch, rows, depth), columns, rank = a.shape, b.shape[-1], a.rank
    a = a.reshape([*batch, rows, parts, depth // parts])
    a = a.transpose([*range(rank - 2), rank - 1, rank - 2, rank])
    b = b.reshape([*batch, parts, depth // parts, columns])
    total = matmul_like(op, a, b, DType.float32).named("partial").sum(-3)
    return total.reshape([*batch, rows, columns]).cast(spec_of(op.result).dtype)


def _in_stages(op: ge.ReduceOp, axis: int, parts: Size) -> Value:
    x, result = builder_before(op).wrap(op.source), spec_of(op.result)
    x = x.cast(x.dtype.arithmetic) if x.dtype.is_float else x
    split = _reshaped(x, [*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :]])
    partial = split.reduce(type(op), [a + (a >= axis) for a in op.reduced]).named("partial")
    return partial.reduce(type(op), axis).reshape(result.shape).cast(result.dtype)


def _reshaped(x: Value, shape: list[Size]) -> Value:
    """Deviations from a mean are taken in the new shape, so that their sums share one kernel."""
    wrap = x.builder.wrap
    match x.ssa.owner:
        case ge.MulOp(lhs=lhs, rhs=rhs) if lhs is rhs:
            root = _reshaped(wrap(lhs), shape)
            return root * root
        case ge.SubOp(lhs=lhs, rhs=SSAValue(owner=ge.BroadcastOp()) as mean):
            return wrap(lhs).reshape(shape) - wrap(mean).reshape(shape)
    return x.reshape(shape)
