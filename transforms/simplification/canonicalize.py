"""Brings a graph to the one form that later passes expect, without changing any result."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value, broadcast_shape
from transroad.support.dtypes import DType, holds_exactly
from transroad.support.index import Shape, axes, product, variables
from transroad.support.layout import TensorSpec
from transroad.transforms.driver import Pattern, apply_patterns, matmul_like, merge_equal_ops
from transroad.transforms.simplification import folding


def merge_reshapes(op: ge.ReshapeOp | ge.BroadcastOp, build: Builder) -> Value | None:
    """Two reshapes or two broadcasts are one, and a broadcast that repeats nothing is a reshape."""
    source, new = build.wrap(op.source), spec_of(op.result)
    if source.shape == new.shape:
        return source
    if isinstance(inner := op.source.owner, type(op)):
        return build.emit(type(op), [build.wrap(inner.source)], new)
    if isinstance(op, ge.BroadcastOp) and source.spec.numel == new.numel:
        return source.reshape(new.shape)
    return None


def merge_transposes(op: ge.TransposeOp, build: Builder) -> Value | None:
    if isinstance(inner := op.source.owner, ge.TransposeOp):
        return build.wrap(inner.source).transpose([inner.order[axis] for axis in op.order])
    return build.wrap(op.source) if list(op.order) == sorted(op.order) else None


def drop_whole_slice(op: ge.SliceOp, build: Builder) -> Value | None:
    source = build.wrap(op.source)
    index = axes(source.rank)
    is_whole = source.shape == spec_of(op.result).shape and op.source_index(index) == index
    return source if is_whole else None


def drop_empty_parts(op: ge.ConcatOp, build: Builder) -> Value | None:
    parts = [part for part in map(build.wrap, op.parts) if part.shape[op.axis] != 0]
    if len(parts) == 1:
        return parts[0]
    return build.concat(parts, op.axis) if 0 < len(parts) < len(op.parts) else None


def drop_lone_reduction(op: ge.ReduceOp, build: Builder) -> Value | None:
    """Of one element. A sum starts from zero, which makes -0.0 positive."""
    source = build.wrap(op.source)
    if source.shape != spec_of(op.result).shape:
        return None
    return source + 0 if isinstance(op, ge.SumOp) and source.dtype.is_float else source


def merge_casts(op: ge.CastOp, build: Builder) -> Value | None:
    """A cast that loses nothing need not come before another. One that rounds must stay."""
    source, dtype = build.wrap(op.source), spec_of(op.result).dtype
    if source.dtype is dtype:
        return source
    if isinstance(inner := op.source.owner, ge.CastOp):
        first = build.wrap(inner.source)
        # A float outside an integer type's range does not wrap as an integer would.
        is_same_kind = first.dtype.is_float == source.dtype.is_float or dtype.is_float
        if holds_exactly(source.dtype, first.dtype) and is_same_kind:
            return first.cast(dtype)
    return None


def drop_unused_log_sum_exp(op: ge.AttentionOp, build: Builder) -> Value | None:
    if op.log_sum_exp is None or op.log_sum_exp.uses:
        return None
    operands = [build.wrap(operand) for operand in op.operands]
    return build.emit(ge.AttentionOp, operands, spec_of(op.result), **op.properties)


def sink_broadcast(op: ge.ElementwiseOp, build: Builder) -> Value | None:
    """Work on repeated elements is done once, before they are repeated."""
    whole = spec_of(op.result)
    shape = broadcast_shape((1,) * whole.rank, *map(_distinct_shape, op.operands))
    if shape == whole.shape:
        return None
    operands = [_shrunk(build, operand, shape) for operand in op.operands]
    return build.emit(type(op), operands, TensorSpec(whole.dtype, shape)).broadcast(whole.shape)


def sink_broadcast_past_gather(op: ge.GatherOp, build: Builder) -> Value | None:
    whole = spec_of(op.result)
    shape = broadcast_shape(_mentioned(op.at.data, whole.shape), *map(_distinct_shape, op.indices))
    if shape == whole.shape:
        return None
    operands = [build.wrap(op.source), *(_shrunk(build, x, shape) for x in op.indices)]
    small = build.emit(ge.GatherOp, operands, TensorSpec(whole.dtype, shape), at=op.at)
    return small.broadcast(whole.shape)


def fold_batch_into_rows(op: ge.MatmulOp, build: Builder) -> Value | None:
    """A batch of products by one matrix is one product, which reads that matrix once."""
    lhs, result = build.wrap(op.lhs), spec_of(op.result)
    if not isinstance(broadcast := op.rhs.owner, ge.BroadcastOp) or result.rank == 2:
        return None
    source, matrix = build.wrap(broadcast.source), spec_of(op.rhs).shape[-2:]
    if source.shape[-2:] != matrix or any(size != 1 for size in source.shape[:-2]):
        return None
    rows = lhs.reshape([product(lhs.shape[:-1]), lhs.shape[-1]])
    return matmul_like(op, rows, source.reshape(matrix), result.dtype).reshape(result.shape)


def compare_for_one_hot(op: ge.ScatterOp, build: Builder) -> Value | None:
    """One update for each row of zeros needs no memory. A cross-entropy's gradient is such."""
    whole, updates = spec_of(op.result), build.wrap(op.updates)
    if len(op.indices) != 1 or not whole.dtype.is_float or str(folding.constant(op.base)) != "0.0":
        return None
    if op.combiner:
        return None
    (axis,), own = op.indexed_axes, axes(whole.rank)
    rows = tuple(1 if at == axis else size for at, size in enumerate(whole.shape))
    if updates.shape != rows or any(x != own[at] for at, x in enumerate(op.at.data) if at != axis):
        return None
    indices = build.wrap(op.indices[0])
    # The lookup gives zeros, and fails as the scatter would.
    zeros = build.wrap(op.base).gather(rows, [*own[:axis], indices, *own[axis + 1 :]])
    is_picked = build.index(whole.shape, own[axis]).map(ge.EqOp, indices.cast(DType.int64))
    return is_picked.select(updates + zeros if op.accumulate else updates - zeros, 0)


def _mentioned(expressions: Shape, shape: Shape) -> Shape:
    names = variables(*expressions)
    return tuple(size if f"d{axis}" in names else 1 for axis, size in enumerate(shape))


def _distinct_shape(value: SSAValue) -> Shape:
    """The smallest shape that `value` is a broadcast of."""
    match value.owner:
        case ge.BroadcastOp(source=source):
            return spec_of(source).shape
        case ge.ConstantOp():
            return ()
        case ge.IndexOp(expression=expression):
            return _mentioned((expression,), spec_of(value).shape)
    return spec_of(value).shape


def _shrunk(build: Builder, value: SSAValue, shape: Shape) -> Value:
    match value.owner:
        case ge.BroadcastOp(source=source):
            return build.wrap(source).broadcast(shape)
        case ge.ConstantOp(number=number):
            return build.full(shape, number, spec_of(value).dtype)
        case ge.IndexOp(expression=expression):
            return build.index(shape, expression)
    return build.wrap(value)


class InlineKnownBranch(RewritePattern):
    """if(true) {a} else {b} -> a"""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ge.IfOp, rewriter: PatternRewriter, /) -> None:
        if (condition := folding.constant(op.condition)) is None:
            return
        region = op.if_true if condition else op.if_false
        *body, _ = region.ops
        rewriter.insert([region.block.detach_op(inner) for inner in body])
        build = Builder.like(op, rewriter)
        pairs = zip(ge.yielded(region), op.outputs, strict=True)
        results = [build.wrap(new).transdata(spec_of(old).layout).ssa for new, old in pairs]
        rewriter.replace(op, [], results)


PATTERNS: tuple[Pattern, ...] = (
    *folding.PATTERNS,
    merge_reshapes,
    merge_transposes,
    drop_whole_slice,
    drop_empty_parts,
    drop_lone_reduction,
    merge_casts,
    drop_unused_log_sum_exp,
    sink_broadcast,
    sink_broadcast_past_gather,
    fold_batch_into_rows,
    compare_for_one_hot,
    InlineKnownBranch(),
)


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Folds what is known, merges views, shares equal work, and moves work ahead of broadcasts."""

    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_patterns(op, PATTERNS)
        merge_equal_ops(op)
