"""Cuts long sums with few results into parts, so that there is work for every core."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.kernel.cpu_schedules import Gemv
from transroad.dialects.kernel.gpu_schedules import SHORTEST_BYTE_DOT
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes, ceil_div, evaluate, product, terms, var
from transroad.support.layout import TensorSpec
from transroad.transforms.analysis.effects import users
from transroad.transforms.analysis.weights import is_decoded, under_views
from transroad.transforms.driver import apply_patterns_once, matmul_like, merge_equal_ops
from transroad.transforms.scheduling.gpu_matmuls import (
    GEMV_COLUMNS,
    GROUP_TERMS,
    THIN_DECODING_MATMUL,
    THIN_MATMUL,
)

LONG_REDUCTION, LONG_PRODUCT = 16384, 4096
"""Terms in a sum that is worth a second kernel."""

LARGE_COLUMNS_BYTES = 1 << 20
"""Sums down columns read with a stride, which is slow from about this size, but parts do not."""

SHORTEST_PART = 1024

PART_UNIT = 16
"""Where a length has no good divisor, parts are multiples of this, which keeps them aligned."""
MOST_INLINED = 32
"""Bounds recursion."""

SHORTEST_PANEL = 192
"""The fewest terms that a core should take of one."""

RESULTS_IN_A_TILE, RESULTS_IN_A_VECTOR = 2048, 16
"""One piece of work, in a matmul and in a reduction."""
RESULTS_IN_A_GPU_TILE = 8192
"""Once a GPU's product is cut at all, large tiles in many parts load least."""

THIN_TILE = THIN_MATMUL.m
"""The rows and columns of a piece of a product with few rows, and what its parts are aligned to."""
LARGE_WEIGHT_BYTES = 3 << 19
"""What takes a few dozen programs as long to read as a second kernel takes: an estimate."""


@dataclass(frozen=True)
class SplitSums(ModulePass):
    """Makes a reduction, or a matmul with a long inner axis, in parts that are then combined.

    It does so where results are too few to give every core work. On a GPU or many cores, that
    includes a product of few rows and a large weight with few columns.

    A reduction is cut at any length, and on a GPU so is a matmul.
    """

    name = "split-sums"
    pieces: int = 16
    """How many pieces of work keep the target busy."""
    shortest_part: int | None = None
    """The fewest terms in a part of a product of few rows. Without it, only long sums are cut."""
    panel_width: int | None = None
    """For a CPU with many cores. A product of few rows is cut if its weight has few such panels."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        splitter = _Splitter(self.pieces, self.shortest_part, self.panel_width, ge.size_hints(op))
        if apply_patterns_once(op, [splitter.split_matmul, splitter.split_reduction]):
            merge_equal_ops(op)


@dataclass(frozen=True)
class _Splitter:
    pieces: int
    shortest_part: int | None
    panel_width: int | None
    size_hints: Mapping[str, int]

    def split_matmul(self, op: ge.MatmulOp, build: Builder) -> Value | None:
        """Split-K: a @ b -> the sum over parts of a[:, part] @ b[part]."""
        if not spec_of(op.rhs).dtype.is_float or self._is_busy_gemv(op):
            return None
        parts, depth = self._thin_parts(op), spec_of(op.lhs).shape[-1]
        if parts == 1 and self._hint(depth) >= LONG_PRODUCT and not is_decoded(op.rhs):
            most = self._most_parts(depth, self._pieces(op, RESULTS_IN_A_TILE))
            if self.shortest_part and most > 1:
                most = self._most_parts(depth, self._pieces(op, RESULTS_IN_A_GPU_TILE))
            parts = _factor(depth, most)
            # A CPU's matmul would copy a masked operand element by element.
            if self.shortest_part and _is_too_few(parts, most):
                return _in_parts(op, build, *_padded_parts(depth, most))
        return None if parts == 1 else _in_parts(op, build, parts, depth // parts)

    def split_reduction(self, op: ge.ReduceOp, build: Builder) -> Value | None:
        """sum(x) -> sum(the sums of x's parts), and likewise for the other reductions."""
        source = spec_of(op.source)
        count = product(source.shape[axis] for axis in op.reduced)
        is_large = self._hint(source.nbytes) >= LARGE_COLUMNS_BYTES
        if self._hint(count) < LONG_REDUCTION and not (is_large and _sums_columns(op)):
            return None
        axis = next(axis for axis in op.reduced if source.shape[axis] != 1)
        most = self._most_parts(count, self._pieces(op, RESULTS_IN_A_VECTOR))
        parts = _factor(source.shape[axis], most)
        longest = max(op.reduced, key=lambda axis: self._hint(source.shape[axis]))
        if _is_too_few(parts, most):
            others = _factor(source.shape[longest], most)
            if not _is_too_few(others, most):
                axis, parts = longest, others
            elif self._hint(source.shape[longest]) >= most * PART_UNIT:
                length = source.shape[longest] // (most * PART_UNIT) * PART_UNIT
                return _in_stages(op, build, longest, most, length)
        if parts == 1:
            return None
        return _in_stages(op, build, axis, parts, source.shape[axis] // parts)

    def _is_busy_gemv(self, op: ge.MatmulOp) -> bool:
        """A GPU reads one row's weight along the sum, a few columns in each program."""
        source, _, index = under_views(op.rhs)
        is_along_k = index[-1:] == axes(spec_of(op.rhs).rank)[-2:-1] and not spec_of(source).layout
        may_round = is_decoded(op.rhs) and spec_of(op.lhs).dtype.bits > 16
        is_gemv = spec_of(op.lhs).shape[-2] == 1 and is_along_k and not may_round
        is_busy = 4 * self._pieces(op, GEMV_COLUMNS) > self.pieces
        return bool(self.shortest_part) and is_gemv and is_busy

    def _hint(self, size: Size) -> int:
        return evaluate(size, self.size_hints)

    def _pieces(self, op: ge.PureOp, results_in_one: int) -> int:
        return -(-self._hint(spec_of(op.result).numel) // results_in_one)

    def _most_parts(self, terms: Size, pieces: int) -> int:
        """Of a sum that is so many `pieces` of work already."""
        return min(self.pieces // pieces, self._hint(terms) // SHORTEST_PART) if pieces else 1

    def _thin_parts(self, op: ge.MatmulOp) -> Size:
        """With few rows the time goes to reading the weight, which takes every processor."""
        depth = spec_of(op.lhs).shape[-1]
        if not isinstance(depth, int) or not (weight := self._reading(op, depth)):
            return 1
        *batch, rows, columns = spec_of(op.result).shape
        rows, columns = self._hint(rows), self._hint(columns)
        tiles = self._hint(product(batch)) * -(-columns // weight.tile_columns)
        is_large = depth * columns * weight.bits >= 8 * LARGE_WEIGHT_BYTES
        # A quarter of the pieces leaves half of the processors idle.
        if rows > THIN_TILE or not is_large or not 0 < 4 * tiles <= self.pieces:
            return 1
        most = min(self.pieces // tiles, depth // (self.shortest_part or SHORTEST_PANEL))
        return _factor(depth // weight.unit, most)

    def _reading(self, op: ge.MatmulOp, depth: int) -> "_Reading | None":
        if self.shortest_part:
            return _read_as_codes(op, depth) if is_decoded(op.rhs) else _read(op, depth)
        is_gemv = self._hint(spec_of(op.lhs).shape[-2]) <= Gemv.MOST_ROWS
        if self.panel_width and is_gemv and not is_decoded(op.rhs):
            return _read(op, depth)._replace(tile_columns=self.panel_width)
        return None


class _Reading(NamedTuple):
    """How a product of few rows reads its weight."""

    bits: int
    tile_columns: int
    unit: int
    """The terms that must stay in one part."""


def _read(op: ge.MatmulOp, depth: int) -> _Reading:
    return _Reading(spec_of(op.rhs).dtype.bits, THIN_TILE, gcd(depth, THIN_TILE))


def _read_as_codes(op: ge.MatmulOp, depth: int) -> _Reading | None:
    """Parts are whole groups, so that scales stay shared and activations are rounded as before.

    A row that is all one group is cut between the pieces in which a kernel takes it.
    """
    source, _, index = under_views(op.rhs)
    k = axes(spec_of(op.rhs).rank)[-2]
    if not isinstance(decode := source.owner, ge.DecodeOp) or index[-1] != k:
        return None
    group = decode.group.value.data
    unit = group if group < depth else max(gcd(depth, GROUP_TERMS), SHORTEST_BYTE_DOT)
    if depth % unit or unit % THIN_TILE:
        return None
    return _Reading(decode.format.bits, THIN_DECODING_MATMUL.n, unit)


def _sums_columns(op: ge.ReduceOp) -> bool:
    """Whether the innermost axis in memory is kept."""
    source = spec_of(op.source)
    if source.is_tiled or source.shape == spec_of(op.result).shape:
        return False
    return all(source.strides[axis] != 1 for axis in op.reduced)


def _factor(size: Size, most: int) -> Size:
    """What divides `size` into parts: a number up to `most`, or else one of its symbols."""
    if most < 2:
        return 1
    match list(terms(size).items()):
        case [((str(symbol), *others), scale)] if others or scale >= SHORTEST_PART // 16:
            return var(symbol)
    return next(n for n in range(most, 0, -1) if size % n == 0)


def _is_too_few(parts: Size, most: int) -> bool:
    """Whether they leave so many cores idle that parts of unequal length are the lesser cost."""
    return isinstance(parts, int) and 4 * parts <= most


def _padded_parts(extent: Size, most: int) -> tuple[Size, Size]:
    """How many there are, and their length. A symbol may be 0, so it does not count them."""
    length = ceil_div(extent, most * PART_UNIT) * PART_UNIT
    return ceil_div(extent, length) if isinstance(extent, int) else most, length


def _in_parts(op: ge.MatmulOp, build: Builder, parts: Size, length: Size) -> Value:
    a, b = map(build.wrap, op.operands)
    (*batch, rows, depth), columns, rank = a.shape, b.shape[-1], a.rank
    if parts * length != depth:
        a = a.window([*batch, rows, parts * length], axes(rank))
        b = b.window([*batch, parts * length, columns], axes(rank))
    a = a.reshape([*batch, rows, parts, length])
    a = a.transpose([*range(rank - 2), rank - 1, rank - 2, rank])
    b = b.reshape([*batch, parts, length, columns])
    total = matmul_like(op, a, b, DType.float32).named("partial").sum(-3)
    return total.reshape([*batch, rows, columns]).cast(spec_of(op.result).dtype)


def _in_stages(op: ge.ReduceOp, build: Builder, axis: int, parts: Size, length: Size) -> Value:
    """What the parts leave over is reduced by itself, so that their loads need no mask."""
    x, result, rest = build.wrap(op.source), spec_of(op.result), None
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if left := x.shape[axis] - parts * length:
        inlined = _only_for(op)
        rest = _widened(_narrowed(x, axis, parts * length, left, inlined))
        x = _narrowed(x, axis, 0, parts * length, inlined)
    split = _reshaped(_widened(x), [*before, parts, length, *after])
    partial = split.reduce(type(op), [a + (a >= axis) for a in op.reduced]).named("partial")
    if rest is not None:
        last = rest.reduce(type(op), op.reduced).named("rest")
        shape = [*last.shape[:axis], 1, *last.shape[axis:]]
        partial = build.concat([partial, last.reshape(shape)], axis)
    return partial.reduce(type(op), axis).reshape(result.shape).cast(result.dtype)


def _widened(x: Value) -> Value:
    return x.cast(x.dtype.arithmetic) if x.dtype.is_float else x


def _only_for(op: ge.ReduceOp) -> set[Operation]:
    """`op`, and the nearest elementwise ops that nothing else uses."""
    found: set[Operation] = {op}
    todo = [op.source]
    while todo and len(found) < MOST_INLINED:
        inner = (value := todo.pop()).owner
        if isinstance(inner, ge.ElementwiseOp) and len(set(users(value))) == 1:
            todo += () if inner in found else inner.operands
            found.add(inner)
    return found


def _narrowed(x: Value, axis: int, start: Size, length: Size, inlined: set[Operation]) -> Value:
    """The `inlined` ops are done on the slice. Fusion would store a value that has two slices."""
    if not isinstance(op := x.ssa.owner, ge.ElementwiseOp) or op not in inlined:
        return x.narrow(axis, start, length)
    build, operands = Builder.like(op, x.builder.point), dict.fromkeys(op.operands)
    sliced = {v: _narrowed(build.wrap(v), axis, start, length, inlined) for v in operands}
    spec = TensorSpec(x.dtype, sliced[op.operands[0]].shape)
    return build.emit(type(op), [sliced[v] for v in op.operands], spec, **op.properties)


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
