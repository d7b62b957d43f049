"""Operators that are written in terms of others, once for all front ends.

They compute in the dtype that they are given, so a caller widens narrow floats first.
"""

import math
from collections.abc import Sequence

from transroad.dialects import ge
from transroad.dialects.ge.builder import Operand, Value
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes, flatten, product


def relu(x: Value) -> Value:
    return x.map(ge.MaximumOp, 0).named("relu")


def sigmoid(x: Value) -> Value:
    return (1 / (1 + (-x).map(ge.ExpOp))).named("sigmoid")


def gelu(x: Value, approximate: bool = False) -> Value:
    if approximate:
        curve = (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).map(ge.TanhOp)
    else:
        curve = (x * math.sqrt(0.5)).map(ge.ErfOp)
    return (0.5 * x * (1 + curve)).named("gelu")


def count(x: Value, over: Sequence[int]) -> Size:
    """How many elements a reduction over these axes combines."""
    return product(x.shape[axis] for axis in {x.axis(axis) for axis in over}) if x.rank else 1


def mean(x: Value, over: Sequence[int]) -> Value:
    return (x.sum(over) / count(x, over)).named("mean")


def softmax(x: Value, axis: int) -> Value:
    weights = (x - x.max(axis)).map(ge.ExpOp)
    return (weights * (1 / weights.sum(axis))).named("softmax")


def log_softmax(x: Value, axis: int) -> Value:
    shifted = x - x.max(axis)
    return (shifted - shifted.map(ge.ExpOp).sum(axis).map(ge.LogOp)).named("log_softmax")


def normalize(x: Value, over: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """`x` with zero mean and unit variance, its mean, and one over its deviation."""
    center = mean(x, over)
    centered = x - center
    scale = (mean(centered * centered, over) + epsilon).map(ge.RsqrtOp)
    return centered * scale, center, scale


def affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * weight.cast(x.dtype) if weight else x
    return x + bias.cast(x.dtype) if bias else x


def arg_extreme(x: Value, best: Value, over: Sequence[int]) -> Value:
    """Where `best`, the max or min of `x`, first occurs. NaN counts as the extreme."""
    over = sorted({x.axis(axis) for axis in over}) if x.rank else []
    index, shape = axes(x.rank), x.shape
    position = flatten(tuple(index[a] for a in over), tuple(shape[a] for a in over))
    is_best = x.eq(best) | x.ne(x) if x.dtype.is_float else x.eq(best)
    return is_best.select(x.builder.index(shape, position), DType.int64.limits[1]).min(over)


def remainder(x: Value, y: Value) -> Value:
    """Python's `%`: the result has the divisor's sign."""
    rest = x.map(ge.RemOp, y)
    return _overshoots(rest, y).select(rest + y, rest)


def floor_divide(x: Value, y: Value) -> Value:
    """Python's `//`."""
    rest = x.map(ge.RemOp, y)
    borrow = _overshoots(rest, y).cast(x.dtype)
    if not x.dtype.is_float:
        return x / y - borrow
    # Flooring `x / y` would be off by one when the division rounds up to an integer.
    return y.eq(0).select(x / y, ((x - rest) / y - borrow).map(ge.RoundOp))


def _overshoots(rest: Value, divisor: Value) -> Value:
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


def wrap_negative(index: Value, size: Size) -> Value:
    """An index that may count from the end."""
    index = index.cast(DType.int64)
    return (index < 0).select(index + size, index)


def take(x: Value, axis: int, index: Value) -> Value:
    """The slices of `x` along `axis` that `index` names. Its axes replace that one."""
    axis = x.axis(axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, *index.shape, *after)
    result = axes(len(shape))
    picked = index.reshape((*index.shape, *[1] * len(after)))
    return x.gather(shape, [*result[:axis], picked, *result[axis + index.rank :]])


def pad(x: Value, axis: int, before: Size, after: Size, value: Operand = 0) -> Value:
    axis = x.axis(axis)

    def border(width: Size) -> list[Value]:
        shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
        if isinstance(value, Value):
            return [value.broadcast(shape)] if width != 0 else []
        return [x.builder.full(shape, value, x.dtype)] if width != 0 else []

    return x.builder.concat([*border(before), x, *border(after)], axis)
