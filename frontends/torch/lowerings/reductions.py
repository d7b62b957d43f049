"""Reductions, and the softmaxes and norms that are made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import filterfalse
from typing import TypeAlias

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Operand, Value, is_number
from transroad.dialects.ge.compositions import reshaped, widened
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.index import Size

Axes: TypeAlias = Sequence[int] | int | None


def _axes(x: Value, over: Axes) -> Sequence[int]:
    """To PyTorch, an empty list of axes means all of them."""
    return [over] if isinstance(over, int) else over or range(x.rank)


@lowers("sum.dim_IntList")
def sum_(call: Call, x: Value, over: Axes, *_: object) -> list[Value]:
    return call.fitted(x.cast(call.dtype).cast(call.dtype.arithmetic).sum(_axes(x, over)))


@lowers("prod", "prod.dim_int")
def prod(call: Call, x: Value, over: object, *_: object) -> list[Value]:
    x = x.cast(call.dtype).cast(call.dtype.arithmetic)
    return call.fitted(x.reduce(ge.ProductOp, over if isinstance(over, int) else None))


@lowers("mean.dim", "mean")
def mean(call: Call, x: Value, over: object, *_: object) -> list[Value]:
    reduced = _axes(x, over if isinstance(over, list) else None)
    x = x if x.dtype is call.dtype else x.cast(call.dtype.arithmetic)
    return call.fitted(compositions.mean(x, reduced))


@lowers("any", "any.dim", "any.dims")
def any_(call: Call, x: Value, over: Axes = None, *_: object) -> list[Value]:
    return call.fitted(x.cast(DType.bool).max(over))


def _extremes(name: str, kind: type[ge.ReduceOp]) -> list[Lowering]:
    def extreme(call: Call, x: Value, over: Axes) -> Value:
        spares = [x.shape[axis] - 1 for axis in _axes(x, over)] if x.rank else []
        call.sizes.check(*filterfalse(call.sizes.is_nonnegative, spares))  # data may leave none
        return x.reduce(kind, _axes(x, over))

    def value(call: Call, x: Value, over: Axes = None, *_: object) -> list[Value]:
        return call.fitted(extreme(call, x, over))

    def value_and_position(call: Call, x: Value, over: Axes) -> tuple[Value, Value]:
        best = extreme(call, x, over)
        return best, compositions.arg_extreme(x, best, _axes(x, over))

    def both(call: Call, x: Value, over: Axes, *_: object) -> list[Value]:
        return call.fitted(*value_and_position(call, x, over))

    def position(call: Call, x: Value, over: Axes, *_: object) -> list[Value]:
        return call.fitted(value_and_position(call, x, over)[1])

    return [
        lowers(name, f"a{name}")(value),
        lowers(f"{name}.dim")(both),
        lowers(f"arg{name}")(position),
    ]


EXTREMES = [*_extremes("max", ge.MaxOp), *_extremes("min", ge.MinOp)]


def _corrected(variance: Value, count: Size, correction: Operand | None) -> Value:
    """With `count - correction` in place of `count` as its divisor."""
    correction = 1 if correction is None else correction
    if is_number(correction, 0):
        return variance
    if isinstance(correction, Value):
        correction = correction.cast(variance.dtype)
    whole = variance.builder.full(variance.shape, count, variance.dtype)
    freedom = (whole - correction).map(ge.MaximumOp, 0)
    return variance * (whole / freedom)


@lowers("var.correction", "prims.var")
def var(call: Call, x: Value, over: Axes, correction: Operand | None, *_: object) -> list[Value]:
    return call.fitted(_variance_and_mean(x, _axes(x, over), correction)[0])


@lowers("var_mean.correction")
def var_mean(call: Call, x: Value, over: Axes, correction: Operand | None, _: bool) -> list[Value]:
    return call.fitted(*_variance_and_mean(x, _axes(x, over), correction))


def _variance_and_mean(
    x: Value, over: Sequence[int], correction: Operand | None
) -> tuple[Value, Value]:
    _, center, variance = compositions.moments(x, over)
    return _corrected(variance, compositions.count(x, over), correction), center


@lowers("linalg_vector_norm")
def vector_norm(call: Call, x: Value, order: Operand, over: Axes, *_: object) -> list[Value]:
    return call.fitted(_norm(x.cast(call.dtype.arithmetic), order, _axes(x, over)))


@lowers("_cdist_forward")
def distances(call: Call, x: Value, y: Value, order: float, _mode: object) -> list[Value]:
    rows = widened(x).reshape([*x.shape[:-1], 1, x.shape[-1]])
    columns = widened(y).reshape([*y.shape[:-2], 1, *y.shape[-2:]])
    if not call.sizes.is_nonnegative(x.shape[-1] - 1):
        raise Unsupported("its points may have no coordinates")
    return call.fitted(_norm(rows - columns, order, [-1]))


def _norm(x: Value, order: Operand, over: Sequence[int]) -> Value:
    number = None if isinstance(order, Value) else order
    match number:
        case 0:
            norm = x.ne(0).cast(x.dtype).sum(over)
        case 1:
            norm = abs(x).sum(over)
        case 2:
            norm = (x * x).sum(over).map(ge.SqrtOp)
        case int() | float() if math.isinf(number):
            norm = abs(x).max(over) if number > 0 else abs(x).min(over)
        case int() | float():
            norm = abs(x).map(ge.PowOp, number).sum(over).map(ge.PowOp, 1 / number)
        case _:
            raise Unsupported("the order of the norm is not a constant")
    return norm


@lowers("_softmax")
def softmax(call: Call, x: Value, axis: int, _half_to_float: bool) -> list[Value]:
    return call.fitted(compositions.softmax(widened(x), axis))


@lowers("_log_softmax")
def log_softmax(call: Call, x: Value, axis: int, _half_to_float: bool) -> list[Value]:
    return call.fitted(compositions.log_softmax(widened(x), axis))


@lowers("native_layer_norm")
def layer_norm(
    call: Call,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> list[Value]:
    normal, *statistics = compositions.normalize(widened(x), range(-len(shape), 0), eps)
    weight, bias = (None if v is None else call.aligned(v, x.shape) for v in (weight, bias))
    return call.fitted(compositions.affine(normal, weight, bias), *statistics)


def _by_channel(x: Value, vector: Value) -> Value:
    return reshaped(vector.cast(x.dtype), [x.shape[1], *[1] * (x.rank - 2)])


def _channel_affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return compositions.affine(
        x, *(None if v is None else _by_channel(x, v) for v in (weight, bias))
    )


@lowers("native_group_norm")
def group_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: Size,
    eps: float,
) -> list[Value]:
    image = x if x.shape[:2] == (batch, channels) else reshaped(x, [batch, channels, area])
    normal, *statistics = compositions.normalize_groups(widened(image), groups, eps)
    result = _channel_affine(normal, weight, bias)
    return call.fitted(reshaped(result, call.shape), *statistics)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    center: Value,
    variance: Value,
    _momentum: float,
    eps: float,
) -> list[Value]:
    """A scale and a shift that depend on the weights alone, so they can be worked out ahead."""
    x = widened(x)
    scale = compositions.affine((variance.cast(x.dtype) + eps).map(ge.RsqrtOp), weight, None)
    shift = compositions.affine(-center.cast(x.dtype), scale, bias)
    return call.fitted(_channel_affine(x, scale, shift))


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_history(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    training: bool,
    _: float,
    eps: float,
) -> list[Value]:
    if not training:
        raise Unsupported("it has no statistics to evaluate with")
    normal, *statistics = compositions.normalize(widened(x), [0, *range(2, x.rank)], eps)
    return call.fitted(_channel_affine(normal, weight, bias), *statistics)


@lowers("_native_batch_norm_legit_functional")
def batch_norm_in_training(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    old_center: Value,
    old_variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    if not training:
        raise Unsupported("it is lowered only for training")
    x, over = widened(x), [0, *range(2, x.rank)]
    centered, center, variance = compositions.moments(x, over)
    scale = (variance + eps).map(ge.RsqrtOp)
    count = compositions.count(x, over)
    averages = [
        old.cast(x.dtype) * (1 - momentum) + new.reshape(old.shape) * momentum
        for old, new in ((old_center, center), (old_variance, variance * count / (count - 1)))
    ]
    return call.fitted(_channel_affine(centered * scale, weight, bias), center, scale, *averages)
