"""Removes conversions. Those that are left fold into a kernel's loads when kernels are fused."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.support.index import axes, by_axis, simplify
from transroad.support.layout import Strides, TensorSpec
from transroad.transforms.analysis.effects import users
from transroad.transforms.driver import apply_patterns, apply_patterns_once, merge_equal_ops
from transroad.transforms.simplification.canonicalize import (
    merge_casts,
    merge_reshapes,
    merge_transposes,
)


def collapse_chain(op: ge.TransdataOp, build: Builder) -> Value | None:
    """Only the last conversion of a chain counts. If it leads back, none does."""
    source, new = op.source, spec_of(op.result)
    if isinstance(source.owner, ge.TransdataOp):
        return build.wrap(source.owner.source).transdata(new.layout)
    return build.wrap(source) if spec_of(source) == new else None


def skip_conversion_under_view(op: ge.TransdataOp, build: Builder) -> Value | None:
    """A view between two conversions can as well look at the first one's source."""
    view = op.source.owner
    if not isinstance(view, ge.ReshapeOp | ge.TransposeOp):
        return None
    if not isinstance(inner := view.source.owner, ge.TransdataOp):
        return None
    moved = _rebuilt(build, view, [inner.source], spec_of(view.result))
    return moved.transdata(spec_of(op.result).layout)


def relabel(op: ge.TransdataOp, build: Builder) -> Value | None:
    """A view and a conversion that together move no byte are just the view."""
    view, new = op.source.owner, spec_of(op.result)
    if not isinstance(view, ge.ReshapeOp | ge.TransposeOp):
        return None
    old, index, extents = spec_of(view.source), axes(new.rank), by_axis(new.shape)
    offsets = old.offset(view.source_index(index)), new.offset(index)
    is_same = simplify(offsets[0], extents) == simplify(offsets[1], extents)
    return _rebuilt(build, view, [view.source], new) if is_same else None


def join_transpose(op: ge.TransdataOp, build: Builder) -> Value | None:
    """The conversion does the transposing, and leaves a transpose that moves nothing."""
    view, new = op.source.owner, spec_of(op.result)
    if not isinstance(view, ge.TransposeOp) or not new.is_tiled:
        return None
    converted = build.wrap(view.source).transdata(new.tiling.renumbered(view.order))
    return _rebuilt(build, view, [converted.ssa], new)


def hoist_over_cast(op: ge.TransdataOp, build: Builder) -> Value | None:
    """Casts of one value can then share the conversion, and a variable can take it over."""
    cast = op.source.owner
    if not isinstance(cast, ge.CastOp) or not _is_moved_read(cast.source):
        return None
    new = spec_of(op.result)
    converted = build.wrap(cast.source).transdata(new.layout)
    return _rebuilt(build, cast, [converted.ssa], new)


def fold_into_producer(op: ge.TransdataOp, build: Builder) -> Value | None:
    """Elementwise work that only this conversion uses is done in its layout."""
    new = spec_of(op.result)
    if not _can_move(op.source, build) or isinstance(new.layout, Strides):
        return None
    return _moved(build, op.source, new, depth=8)


def _moved(build: Builder, value: SSAValue, like: TensorSpec, depth: int) -> Value:
    """`value` in the layout of `like`, where that takes no new conversion. Inverse ones go."""
    producer = value.owner
    if isinstance(producer, ge.TransdataOp) and spec_of(producer.source).layout == like.layout:
        return build.wrap(producer.source)
    if not (isinstance(producer, ge.ElementwiseOp) and _can_move(value, build) and depth):
        return build.wrap(value)
    operands = [_moved(build, operand, like, depth - 1).ssa for operand in producer.operands]
    return _rebuilt(build, producer, operands, spec_of(value).laid_out(like.layout))


def _can_move(value: SSAValue, build: Builder) -> bool:
    """Whether it is elementwise work with one user, which would not move into a region."""
    if not isinstance(op := value.owner, ge.ElementwiseOp):
        return False
    return len(users(value)) == 1 and op.parent is build.point.insertion_point.block


def _rebuilt(build: Builder, op: ge.PureOp, operands: list[SSAValue], spec: TensorSpec) -> Value:
    builder = Builder.like(op, build.point)
    value = builder.emit(type(op), [*map(build.wrap, operands)], spec, **op.properties)
    return value.named(op.result.name_hint)


def _is_moved_read(value: SSAValue) -> bool:
    while isinstance(value.owner, ge.BijectiveViewOp | ge.CastOp):
        value = value.owner.source
    return isinstance(value.owner, ge.ReadOp)


class CancelAroundAllReduce(RewritePattern):
    """Sums are right in any layout, so conversions that mirror each other around one can go."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ge.AllReduceOp, rewriter: PatternRewriter, /) -> None:
        for position, result in enumerate(() if op.declared else op.results):
            before = op.operands[position].owner
            if isinstance(before, ge.TransdataOp) and _is_only_converted(result, before.source):
                op.operands[position] = before.source
                rewriter.replace_value_with_new_type(result, before.source.type)


def _is_only_converted(value: SSAValue, like: SSAValue) -> bool:
    """Whether all that uses `value` converts it to the layout of `like`."""
    spec = spec_of(like)
    if not value.uses or isinstance(spec.layout, Strides):
        return False
    return all(isinstance(x, ge.TransdataOp) and spec_of(x.result) == spec for x in users(value))


PATTERNS = (
    collapse_chain,
    skip_conversion_under_view,
    relabel,
    join_transpose,
    hoist_over_cast,
    fold_into_producer,
    merge_casts,
    merge_reshapes,
    merge_transposes,
)


@dataclass(frozen=True)
class FuseTransdata(ModulePass):
    """Merges equal conversions, cancels inverse ones, and collapses chains.

    Inverse conversions also cancel around an all-reduce. A cast that rounds stays.
    """

    name = "fuse-transdata"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_patterns_once(op, [CancelAroundAllReduce()])
        apply_patterns(op, PATTERNS)
        # To merge equal conversions can leave their source with one user.
        while merge_equal_ops(op) and apply_patterns(op, PATTERNS):
            pass
