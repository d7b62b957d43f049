"""Patterns that work out values which are known at compile time.

Masks and positions are usually built from `arange`. Kept as index expressions, they cost no memory,
and comparisons and bounds checks on them can be decided here.
"""

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.folding import constant, fold, index_expression
from transroad.support.dtypes import DType
from transroad.support.index import Expr, Size, axes, by_axis, flatten, is_within, simplify

__all__ = ["PATTERNS", "constant"]


def fold_to_constant(op: ge.PureOp, build: Builder) -> Value | None:
    """A result whose elements are known becomes a `ge.constant` or a `ge.index`."""
    if (folded := fold(op)) is None:
        return None
    spec = spec_of(op.result)
    if isinstance(folded, Expr):
        return build.index(spec.shape, folded)
    return build.full(spec.shape, folded, spec.dtype)


def fold_plain_window(op: ge.WindowOp, build: Builder) -> Value | None:
    """A window that takes each element once is a reshape."""
    old, new = spec_of(op.source), spec_of(op.result)
    extents = by_axis(new.shape)
    moved = flatten(op.at.data, old.shape) - flatten(axes(new.rank), new.shape)
    is_inside = all(is_within(x, n, extents) for x, n in zip(op.at.data, old.shape, strict=True))
    is_plain = is_inside and old.numel == new.numel and simplify(moved, extents) == 0
    return build.wrap(op.source).reshape(new.shape) if is_plain else None


def fold_select(op: ge.SelectOp, build: Builder) -> Value | None:
    condition = constant(op.condition)
    return None if condition is None else build.wrap(op.if_true if condition else op.if_false)


def drop_neutral_operand(op: ge.BinaryOp, build: Builder) -> Value | None:
    """`x * 1`, `x & true` and so on. Adding 0.0 stays, since it changes -0.0."""
    neutral: dict[type[ge.BinaryOp], int] = {ge.MulOp: 1, ge.DivOp: 1}
    if not op.dtype.is_float:
        neutral |= {ge.AddOp: 0, ge.SubOp: 0, ge.OrOp: 0, ge.XorOp: 0}
    if op.dtype is DType.bool:
        neutral[ge.AndOp] = 1
    if type(op) not in neutral:
        return None
    if constant(op.rhs) == neutral[type(op)]:
        return build.wrap(op.lhs)
    commutes = not isinstance(op, ge.DivOp | ge.SubOp)
    return build.wrap(op.rhs) if commutes and constant(op.lhs) == neutral[type(op)] else None


def fold_gather_index(op: ge.GatherOp, build: Builder) -> Value | None:
    """An index that is known to be in range is neither loaded nor checked."""
    source, shape = build.wrap(op.source), spec_of(op.result).shape
    at: list[Size | Value] = list(op.at.data)
    for axis, indices in zip(op.indexed_axes, op.indices, strict=True):
        known = index_expression(indices)
        if known is not None and is_within(known, source.shape[axis], by_axis(shape)):
            at[axis] = known
        else:
            at[axis] = build.wrap(indices)
    is_better = sum(isinstance(entry, Value) for entry in at) < len(op.indices)
    return source.gather(shape, at) if is_better else None


PATTERNS = (
    fold_to_constant,
    fold_plain_window,
    fold_select,
    drop_neutral_operand,
    fold_gather_index,
)
