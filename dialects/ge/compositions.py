"""Operators that are written in terms of others, once for all front ends.

Those that take several steps compute a narrow float in float32, and round it once at the end.
"""

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr, UnitAttr

from transroad.dialects import ge
from transroad.dialects.ge.builder import Operand, Value
from transroad.dialects.syntax import number
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes, flatten, is_at_least, product
from transroad.support.layout import TensorSpec

SCAN_BLOCK = 32
SMALL_IMAGE = 16
"""A norm over so few pixels is done in one kernel."""


def widened(x: Value) -> Value:
    """Narrow floats are computed in float32, and rounded once at the end."""
    return x.cast(x.dtype.arithmetic) if x.dtype.is_float else x


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    """For counts that are equal by a guard, as `n` and `2 * (n // 2)` can be."""
    if (count := product(shape)) != x.spec.numel:
        x = x.reshape([x.spec.numel]).narrow(0, 0, count)
    return x.reshape(shape)


def relu(x: Value) -> Value:
    return x.builder.apply(ge.MaximumOp, 0, x).named("relu")


def sigmoid(x: Value) -> Value:
    return (1 / (1 + (-widened(x)).map(ge.ExpOp))).named("sigmoid").cast(x.dtype)


def gelu(x: Value, approximate: bool = False) -> Value:
    dtype, x = x.dtype, widened(x)
    if approximate:
        curve = (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).map(ge.TanhOp)
    else:
        curve = (x * math.sqrt(0.5)).map(ge.ErfOp)
    return (0.5 * x * (1 + curve)).named("gelu").cast(dtype)


def count(x: Value, over: Sequence[int]) -> Size:
    """How many elements a reduction over these axes combines."""
    return product(x.shape[axis] for axis in {x.axis(axis) for axis in over}) if x.rank else 1


def mean(x: Value, over: Sequence[int]) -> Value:
    """Summed in a wider float, in which equal numbers add up exactly."""
    wide = x.cast(DType.float64) if x.dtype is DType.float32 else widened(x)
    return (wide.sum(over) / count(x, over)).named("mean").cast(x.dtype)


def softmax(x: Value, axis: int) -> Value:
    wide = widened(x)
    weights = (wide - wide.max(axis)).map(ge.ExpOp)
    return (weights * (1 / weights.sum(axis))).named("softmax").cast(x.dtype)


def log_softmax(x: Value, axis: int) -> Value:
    wide = widened(x)
    shifted = wide - wide.max(axis)
    total = shifted.map(ge.ExpOp).sum(axis)
    return (shifted - total.map(ge.LogOp)).named("log_softmax").cast(x.dtype)


def moments(x: Value, over: Sequence[int]) -> tuple[Value, Value, Value]:
    """`x` less its mean, that mean, and the variance, all unrounded.

    This is the corrected two-pass algorithm: the second pass also finds the error of the first
    one's mean. So equal numbers give exact zeros, and a large mean cancels nothing.
    """
    x, terms = widened(x), count(x, over)
    rough = (x.sum(over) / terms).named("mean")
    rest = x - rough
    error = rest.sum(over) / terms
    variance = ((rest * rest).sum(over) / terms - error * error).map(ge.MaximumOp, 0)
    center = rough + error
    return x - center, center, variance.named("variance")


def normalize(x: Value, over: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """`x` with zero mean and unit variance, its mean, and one over its deviation."""
    centered, center, variance = moments(x, over)
    scale = (variance + epsilon).map(ge.RsqrtOp)
    return (centered * scale).cast(x.dtype), center.cast(x.dtype), scale.cast(x.dtype)


def normalize_groups(x: Value, groups: Size, epsilon: float) -> tuple[Value, Value, Value]:
    """As `normalize`, over groups of channels and the axes after them.

    An image's statistics are taken for each channel, and then combined. With channels last, a
    group is too narrow to fill a vector or a cache line.
    """
    batch, channels, *sizes = x.shape
    grouped, area = [batch, groups, channels // groups], product(sizes)
    if grouped[2] == 1 or is_at_least(SMALL_IMAGE, area):
        normal, center, scale = normalize(reshaped(x, [*grouped, area]), [2, 3], epsilon)
        return reshaped(normal, x.shape), center, scale
    _, means, variances = moments(x, range(2, x.rank))
    rest, center, _ = moments(reshaped(means, grouped), [2])
    variance = mean(reshaped(variances, grouped) + rest * rest, [2])
    scale = (variance + epsilon).map(ge.RsqrtOp)
    shift, factor = (reshaped(each.broadcast(grouped), means.shape) for each in (center, scale))
    return (x - shift) * factor, center, scale


def affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * weight.cast(x.dtype) if weight is not None else x
    return x + bias.cast(x.dtype) if bias is not None else x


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


def along(x: Value, axis: int, index: Value) -> list[Size | Value]:
    """The places in `x` that `index` gives on one axis, for a gather or a scatter."""
    return [index if a == x.axis(axis) else i for a, i in enumerate(axes(x.rank))]


def scattered(
    x: Value, updates: Value, at: Sequence[Size | Value], accumulate: bool | str
) -> Value:
    """Narrow types are added up in a wider one."""
    wide = x.dtype
    if accumulate and x.dtype.bits < 32:
        wide = DType.float32 if x.dtype.is_float else DType.int32
    return x.cast(wide).scatter(updates.cast(wide), at, accumulate).cast(x.dtype)


def _axis_last(x: Value, axis: int) -> tuple[Value, list[int]]:
    """`x` with `axis` at the end, and the order that puts it back."""
    order = [*(a for a in range(x.rank) if a != x.axis(axis)), x.axis(axis)]
    return x.transpose(order), [*map(order.index, range(x.rank))]


def scan(x: Value, kind: type[ge.ReduceOp], axis: int) -> Value:
    """At each index, the reduction of the elements up to it."""
    if not x.rank or 0 in x.shape:
        return x
    rows, back = _axis_last(widened(x), axis)
    return _scan_rows(rows, kind, levels=2).transpose(back).named("scan").cast(x.dtype)


def _scan_rows(x: Value, kind: type[ge.ReduceOp], levels: int) -> Value:
    """Scans blocks, and then their totals. A symbolic length gets only `levels` rounds of that."""
    combine, neutral = {
        ge.SumOp: (ge.AddOp, 0),
        ge.ProductOp: (ge.MulOp, 1),
        ge.MaxOp: (ge.MaximumOp, x.dtype.limits[0]),
        ge.MinOp: (ge.MinimumOp, x.dtype.limits[1]),
    }[kind]
    (*batch, length), (*at, i, j) = x.shape, axes(x.rank + 1)
    if length <= SCAN_BLOCK if isinstance(length, int) else not levels:
        # A term has the same place in each of the sums, so they all round it alike.
        is_earlier = x.builder.index([*batch, length, length], i - j) >= 0
        earlier = is_earlier.select(x.reshape([*batch, 1, length]), neutral)
        return earlier.reduce(kind, -1).reshape(x.shape)
    count = (length + SCAN_BLOCK - 1) // SCAN_BLOCK
    blocks = x.window([*batch, count, SCAN_BLOCK], [*at, i * SCAN_BLOCK + j], neutral)
    inner = _scan_rows(blocks, kind, 0)
    totals = inner.narrow(-1, SCAN_BLOCK - 1, 1)
    after = _scan_rows(totals.reshape([*batch, count]), kind, levels - 1)
    before = after.window([*batch, count, 1], [*at, i - 1], neutral)
    whole = inner.map(combine, before)
    if x.dtype.is_float and kind in (ge.SumOp, ge.ProductOp):
        # A block's end and the next one's start are rounded differently. Nothing that is on one
        # side of the end may be on the other side of the start, or a sum of positives could fall.
        end, start = totals.map(combine, before), after.reshape([*batch, count, 1])
        crosses = ((whole <= end) & (whole > start)) | ((whole >= end) & (whole < start))
        whole = (crosses & inner.ne(neutral)).select(start, whole)
    return whole.reshape([*batch, count * SCAN_BLOCK]).narrow(-1, 0, length)


def argsort(x: Value, axis: int, descending: bool, count: Size | None = None) -> Value:
    """A stable order, with NaN as the greatest, or its first `count` positions."""
    rows, back = _axis_last(x, axis)
    spec = TensorSpec(DType.int64, (*rows.shape[:-1], rows.shape[-1] if count is None else count))
    flag = UnitAttr() if descending else None
    order = x.builder.emit(ge.ArgsortOp, [rows.transdata(None)], spec, descending=flag)
    return order.named("argsort").transpose(back)


def sum_of_products(x: Value, y: Value) -> Value:
    """`x @ y`, for the dtypes that `ge.matmul` does not take."""
    wide = x.dtype.arithmetic
    rows = x.cast(wide).reshape([*x.shape, 1])
    total = (rows * y.cast(wide).reshape([*y.shape[:-2], 1, *y.shape[-2:]])).sum(-2)
    return total.reshape([*total.shape[:-2], y.shape[-1]]).named("matmul")


def masked(scores: Value, bias: Value | None, causal: bool) -> Value:
    scores = scores + bias.cast(scores.dtype) if bias is not None else scores
    if not causal:
        return scores
    *_, row, column = axes(scores.rank)
    return (scores.builder.index(scores.shape, row - column) >= 0).select(scores, -math.inf)


def attention_gradients(
    operands: Sequence[Value],
    results: Sequence[Value],
    slope: Value,
    bias: Value | None,
    scale: float,
    causal: bool,
    dtypes: Sequence[DType],
) -> list[Value]:
    """Those of the query, key and value, from both results of attention and the first's `slope`."""
    (query, key, _), (result, log_sum_exp) = operands, results
    drift = (slope.cast(DType.float32) * result.cast(DType.float32)).sum(-1).named("drift")
    inputs = [*operands, slope, log_sum_exp, drift.reshape(log_sum_exp.shape)]
    if bias is not None:
        inputs.append(bias.broadcast((*query.shape[:-1], key.shape[-2])))
    return [
        query.builder.emit(
            ge.AttentionGradientOp,
            inputs,
            TensorSpec(dtype, like.shape),
            wanted=StringAttr(name),
            scale=number(float(scale)),
            causal=UnitAttr() if causal else None,
        ).named(name)
        for name, like, dtype in zip(ge.ATTENTION_OPERANDS, operands, dtypes, strict=True)
    ]


def attention(
    query: Value, key: Value, value: Value, bias: Value | None, scale: float, causal: bool
) -> tuple[Value, Value]:
    """`ge.attention`, for the dtypes that it does not take."""
    scores = masked(sum_of_products(query, key.T) * scale, bias, causal)
    top = scores.max(-1)
    is_fully_masked = top.eq(-math.inf)
    top = is_fully_masked.select(0, top)
    weights = (scores - top).map(ge.ExpOp)
    total = is_fully_masked.select(1, weights.sum(-1))
    log_sum_exp = (top + total.map(ge.LogOp)).reshape(query.shape[:-1])
    return sum_of_products(weights, value) / total, log_sum_exp


def plain_attention_gradients(
    operands: Sequence[Value],
    results: Sequence[Value],
    slope: Value,
    bias: Value | None,
    scale: float,
    causal: bool,
) -> list[Value]:
    """`attention_gradients`, for the dtypes that `ge.attention_gradient` does not take."""
    (query, key, value), (result, log_sum_exp) = operands, results
    scores = masked(sum_of_products(query, key.T) * scale, bias, causal)
    weights = (scores - log_sum_exp.reshape([*log_sum_exp.shape, 1])).map(ge.ExpOp)
    slopes = weights * (sum_of_products(slope, value.T) - (slope * result).sum(-1)) * scale
    return [sum_of_products(*x) for x in ((slopes, key), (slopes.T, query), (weights.T, slope))]
