"""Patterns that work out values which are known at compile time.

Masks and positions are usually built from `arange`. Kept as index expressions, they cost no memory,
and comparisons and bounds checks on them can be decided here.
"""

import math
import operator

from xdsl.ir import SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.support.dtypes import DType
from transroad.support.index import (
    Shape,
    Size,
    axes,
    by_axis,
    flatten,
    is_nonnegative,
    is_within,
    simplify,
    substitute,
    terms,
)

_ARITHMETIC = {ge.AddOp: operator.add, ge.SubOp: operator.sub, ge.MulOp: operator.mul}

_LARGEST_COEFFICIENT = 1 << 24
"""Index expressions do not wrap as int64 does, so they take only numbers far from its limits."""


def constant(value: SSAValue) -> float | None:
    return value.owner.number if isinstance(value.owner, ge.ConstantOp) else None


def _expression(value: SSAValue) -> Size | None:
    if isinstance(value.owner, ge.IndexOp):
        return value.owner.expression
    number = constant(value)
    return int(number) if number is not None and spec_of(value).dtype is DType.int64 else None


def _indexed(build: Builder, shape: Shape, expression: Size) -> Value:
    expression = simplify(expression, by_axis(shape))
    if isinstance(expression, int):
        return build.full(shape, expression, DType.int64)
    return build.index(shape, expression)


def fold_empty(op: ge.PureOp, build: Builder) -> Value | None:
    """An empty result needs no work, and a sum of nothing is zero."""
    spec = spec_of(op.result)
    if 0 in spec.shape and not isinstance(op, ge.ConstantOp | ge.TransdataOp):
        return build.full(spec.shape, 0, spec.dtype)
    if isinstance(op, ge.ReduceOp | ge.MatmulOp) and 0 in spec_of(op.operands[0]).shape:
        least, most = spec.dtype.limits
        identity = (
            1
            if isinstance(op, ge.ProductOp)
            else least
            if isinstance(op, ge.MaxOp)
            else most
            if isinstance(op, ge.MinOp)
            else 0
        )
        return build.full(spec.shape, identity, spec.dtype)
    return None


def fold_view(op: ge.ViewOp, build: Builder) -> Value | None:
    spec = spec_of(op.result)
    if isinstance(op, ge.TransdataOp):
        return None
    if (number := constant(op.source)) is not None:
        return build.full(spec.shape, number, spec.dtype)
    if (expression := _expression(op.source)) is not None:
        source_index = by_axis(op.source_index(axes(spec.rank)))
        return _indexed(build, spec.shape, substitute(expression, source_index))
    return None


def fold_plain_window(op: ge.WindowOp, build: Builder) -> Value | None:
    """A window of nothing is its fill, and one that takes each element once is a reshape."""
    old, new = spec_of(op.source), spec_of(op.result)
    if 0 in old.shape:
        return build.full(new.shape, op.number, new.dtype)
    extents = by_axis(new.shape)
    moved = flatten(op.at.data, old.shape) - flatten(axes(new.rank), new.shape)
    is_inside = all(is_within(x, n, extents) for x, n in zip(op.at.data, old.shape, strict=True))
    is_plain = is_inside and old.numel == new.numel and simplify(moved, extents) == 0
    return build.wrap(op.source).reshape(new.shape) if is_plain else None


def fold_cast(op: ge.CastOp, build: Builder) -> Value | None:
    """Only small whole numbers, which every dtype holds exactly."""
    number, spec = constant(op.source), spec_of(op.result)
    if number is not None and number in range(128) and math.copysign(1, number) > 0:
        return build.full(spec.shape, number, spec.dtype)
    return None


def fold_index_arithmetic(op: ge.AddOp | ge.SubOp | ge.MulOp, build: Builder) -> Value | None:
    lhs, rhs = map(_expression, op.operands)
    if lhs is None or rhs is None:
        return None
    result: Size = _ARITHMETIC[type(op)](lhs, rhs)
    is_tame = all(len(m) <= 2 and abs(c) <= _LARGEST_COEFFICIENT for m, c in terms(result).items())
    return _indexed(build, spec_of(op.result).shape, result) if is_tame else None


def fold_comparison(op: ge.LtOp | ge.LeOp, build: Builder) -> Value | None:
    lhs, rhs = map(_expression, op.operands)
    if lhs is None or rhs is None:
        return None
    shape, slack = spec_of(op.result).shape, rhs - lhs - isinstance(op, ge.LtOp)
    for answer, proof in ((True, slack), (False, -1 - slack)):
        if is_nonnegative(proof, by_axis(shape)):
            return build.full(shape, answer, DType.bool)
    return None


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
        known = _expression(indices)
        if known is not None and is_within(known, source.shape[axis], by_axis(shape)):
            at[axis] = known
        else:
            at[axis] = build.wrap(indices)
    is_better = sum(isinstance(entry, Value) for entry in at) < len(op.indices)
    return source.gather(shape, at) if is_better else None


PATTERNS = (
    fold_empty,
    fold_view,
    fold_plain_window,
    fold_cast,
    fold_index_arithmetic,
    fold_comparison,
    fold_select,
    drop_neutral_operand,
    fold_gather_index,
)
