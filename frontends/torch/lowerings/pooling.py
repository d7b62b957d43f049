"""Pooling, as reductions over a window."""

from collections.abc import Iterable, Sequence
from operator import sub
from typing import Any

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.dialects.ge.pooling import Pool
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.support.dtypes import DType
from transroad.support.index import Index, Shape, Size, axes, flatten, substitute


class AdaptivePool:
    """Like `Pool`, for patches that cover the last `count` axes of `x`, and so differ in size."""

    def __init__(self, call: Call, x: Value, shape: Shape, count: int):
        self.count = count
        rank = x.rank
        self.over = range(rank, rank + count)
        index = axes(rank + count)
        self.at: list[Size] = [*index[: rank - count]]
        self.lengths: list[Size] = []
        taps = []
        for axis in range(rank - count, rank):
            old = x.shape[axis]
            new = max(call.sizes.constant(shape[axis]), 1)
            start = index[axis] * old // new
            end = ((index[axis] + 1) * old + new - 1) // new
            self.at.append(start + index[axis + count])
            self.lengths.append(end - start)
            taps.append((old + 2 * new - 2) // new)
        self.shape: Shape = (*shape, *taps)

    def patches(self, x: Value, fill: float) -> Value:
        patches = x.window(self.shape, self.at, fill)
        return _within(patches, map(sub, self.lengths, axes(len(self.shape))[-self.count :]), fill)

    def holders(self, shape: Shape) -> tuple[Shape, Index, list[Size]]:
        index = axes(len(self.shape))
        counts = []
        places = []
        guards = []
        for axis in self.over:
            position = index[axis - self.count]
            old = shape[axis - self.count]
            new = self.shape[axis - self.count]
            counts.append((new + 2 * old - 2) // old)
            places.append(position * new // old + index[axis])
            guards.append((position + 1) * new - places[-1] * old)
        return (*shape, *counts), (*index[: -2 * self.count], *places), guards

    def averaged(self, total: Value) -> Value:
        for length in self.lengths:
            total = total / total.builder.index(total.shape, length).cast(total.dtype)
        return total


def _within(x: Value, guards: Iterable[Size], fill: float) -> Value:
    for guard in guards:
        x = (x.builder.index(x.shape, guard) > 0).select(x, fill)
    return x


def _dimensions(call: Call) -> int:
    return 3 if "3d" in str(call.node.target) else 2


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Value, sizes: Sequence[Size]) -> list[Value]:
    return _maxima(call, x, AdaptivePool(call, x, call.shape, len(sizes)))


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, x: Value, sizes: Sequence[Size]) -> list[Value]:
    pool = AdaptivePool(call, x, call.shape, len(sizes))
    return call.fitted(pool.averaged(pool.patches(widened(x), 0).sum(pool.over)))


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(call: Call, x: Value, *arguments: Sequence[Size]) -> list[Value]:
    pool = Pool(call.shape, _dimensions(call), *arguments[:4])
    return _maxima(call, x, pool)


def _maxima(call: Call, x: Value, pool: Pool | AdaptivePool) -> list[Value]:
    patches = pool.patches(x, x.dtype.limits[0])
    best = patches.max(pool.over).named("max_pool")
    # PyTorch reports the first of equal maxima, but the last of several NaNs.
    plane = x.shape[-pool.count :]
    places = x.builder.index(x.shape, flatten(axes(x.rank)[-pool.count :], plane))
    positions = pool.patches(places, -1)
    first = (patches.eq(best) & (positions >= 0)).select(positions, DType.int64.limits[1])
    found = first.min(pool.over)
    if x.dtype.is_float:
        last_nan = patches.ne(patches).select(positions, -1).max(pool.over)
        found = (last_nan >= 0).select(last_nan, found)
    return call.fitted(best, found)


@lowers("avg_pool2d", "avg_pool3d")
def average_pool(
    call: Call,
    x: Value,
    taps: Sequence[Size],
    strides: Sequence[Size],
    padding: Sequence[Size],
    _ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> list[Value]:
    pool = Pool(call.shape, _dimensions(call), taps, strides, padding, [1])
    total = widened(x).window(pool.shape, pool.at).sum(pool.over).named("average_pool")
    return call.fitted(_averaged(total, x, pool, counts_padding, divisor))


def _averaged(
    total: Value, x: Value, pool: Pool, counts_padding: bool, divisor: int | None
) -> Value:
    """`total`, which has an element for each patch of `x`, divided by each patch's size."""
    if divisor is not None:
        return total / divisor
    count = x.builder.full([], 1, DType.int64)
    origin = dict.fromkeys(map(str, axes(len(pool.shape))[-pool.count :]), 0)
    for axis in range(-pool.count, 0):
        spare = pool.padding[axis] if counts_padding else 0
        start = x.builder.index(total.shape, substitute(pool.at[axis], origin))
        end = (start + pool.shape[axis]).map(ge.MinimumOp, x.shape[axis] + spare)
        count = count * (end - start.map(ge.MaximumOp, -spare))
    return total / count.cast(total.dtype)


# Backward passes gather from the patches that hold each element, so no two write to one place.


def _spread(dy: Value, x: Value, pool: Pool | AdaptivePool) -> Value:
    shape, at, guards = pool.holders(x.shape)
    return _within(dy.window(shape, at), guards, 0).sum(pool.over)


def _routed(dy: Value, x: Value, found: Value, pool: Pool | AdaptivePool) -> Value:
    """Sends each patch's gradient to the element that was its maximum."""
    shape, at, _ = pool.holders(x.shape)
    place = flatten(axes(x.rank)[-pool.count :], x.shape[-pool.count :])
    is_best = found.window(shape, at, -1).eq(x.builder.index(shape, place))
    return is_best.select(widened(dy.window(shape, at)), 0).sum(pool.over)


def _adaptive_backward_pool(call: Call, dy: Value, x: Value) -> AdaptivePool:
    count = _dimensions(call)
    if any(size != 1 for size in dy.shape[-count:]):  # then each element divides to find a patch
        call.leave_if_large(x)
    return AdaptivePool(call, x, dy.shape, count)


@lowers("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(call: Call, dy: Value, x: Value, *arguments: Any) -> list[Value]:
    pool = Pool(dy.shape, _dimensions(call), *arguments[:4])
    return call.fitted(_routed(dy, x, arguments[-1], pool))


@lowers("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
def adaptive_max_pool_backward(call: Call, dy: Value, x: Value, found: Value) -> list[Value]:
    return call.fitted(_routed(dy, x, found, _adaptive_backward_pool(call, dy, x)))


@lowers("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(call: Call, dy: Value, x: Value) -> list[Value]:
    pool = _adaptive_backward_pool(call, dy, x)
    return call.fitted(_spread(pool.averaged(widened(dy)), x, pool))


@lowers("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_backward(
    call: Call,
    dy: Value,
    x: Value,
    taps: Sequence[Size],
    strides: Sequence[Size],
    padding: Sequence[Size],
    _ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> list[Value]:
    pool = Pool(dy.shape, _dimensions(call), taps, strides, padding, [1])
    return call.fitted(_spread(_averaged(widened(dy), x, pool, counts_padding, divisor), x, pool))
