"""Elementwise functions in terms of the primitives, written once for all front ends."""

import math
from collections.abc import Callable
from typing import TypeAlias

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.support.dtypes import DType

Formula: TypeAlias = Callable[..., Value]

_FAR = 2.0**28
"""From here on, `sqrt(x * x + 1)` is `x` even in float64."""


def primitive(kind: type[ge.ElementwiseOp]) -> Formula:
    return lambda x, *others: x.map(kind, *others)


def sign(x: Value) -> Value:
    return x if x.dtype is DType.bool else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def clamp(x: Value, least: Value | None, most: Value | None) -> Value:
    x = x if least is None else least.map(ge.MaximumOp, x)
    return x if most is None else most.map(ge.MinimumOp, x)


def whole_power(x: Value, exponent: int) -> Value:
    """For an exponent from 1 up."""
    if exponent == 1:
        return x
    root = whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def tan(x: Value) -> Value:
    return x.map(ge.SinOp) / x.map(ge.CosOp)


def _other_leg(x: Value) -> Value:
    """`sqrt(1 - x * x)`, without cancellation. Near 0, the product would not be monotonic."""
    return (abs(x) < 0.5).select(1 - x * x, (1 - x) * (1 + x)).map(ge.SqrtOp)


def asin(x: Value) -> Value:
    return x.map(ge.Atan2Op, _other_leg(x))


def acos(x: Value) -> Value:
    return _other_leg(x).map(ge.Atan2Op, x)


def atan(x: Value) -> Value:
    return x.map(ge.Atan2Op, 1)


def cosh(x: Value) -> Value:
    root = (0.5 * abs(x)).map(ge.ExpOp)  # exp(x) would overflow before the result does
    return 0.5 * root * root + 0.5 / root / root


def sinh(x: Value) -> Value:
    root = (0.5 * abs(x)).map(ge.ExpOp)
    near = 0.5 * (x.map(ge.Expm1Op) - (-x).map(ge.Expm1Op))
    return (abs(x) < 32).select(near, (x < 0).select(-root, root) * 0.5 * root)


def asinh(x: Value) -> Value:
    size, inverse = abs(x), 1 / abs(x)
    excess = size / (inverse + (inverse * inverse + 1).map(ge.SqrtOp))  # sqrt(x * x + 1) - 1
    result = (size < _FAR).select((size + excess).map(ge.Log1pOp), size.map(ge.LogOp) + math.log(2))
    return (x < 0).select(-result, (x > 0).select(result, x))


def acosh(x: Value) -> Value:
    near = (x - 1 + (x - 1).map(ge.SqrtOp) * (x + 1).map(ge.SqrtOp)).map(ge.Log1pOp)
    return (x < _FAR).select(near, x.map(ge.LogOp) + math.log(2))


def atanh(x: Value) -> Value:
    return 0.5 * (x.map(ge.Log1pOp) - (-x).map(ge.Log1pOp))


def shift_left(x: Value, count: Value) -> Value:
    wide, count = x.cast(DType.int64), count.cast(DType.int64)
    is_inside = (count >= 0) & (count < x.dtype.bits)
    return is_inside.select(wide.map(ge.ShlOp, count), 0).cast(x.dtype)


def shift_right(x: Value, count: Value) -> Value:
    wide, count = x.cast(DType.int64), count.cast(DType.int64)
    is_inside = (count >= 0) & (count < x.dtype.bits)
    return wide.map(ge.ShrOp, is_inside.select(count, 63)).cast(x.dtype)
