"""Pooling, as reductions over a window."""

from collections.abc import Sequence

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.frontends.torch.lowerings.call import Call, lowers, widened
from transroad.support.dtypes import DType
from transroad.support.index import Index, Shape, Size, axes, flatten, substitute


class Pool:
    """Patches `[..., outputs..., taps...]` over the last `count` axes."""

    def __init__(self, call: Call, count: int, *settings: Sequence[Size]):
        """The settings are the kernel's size, the strides, the padding and the dilations."""
        taps, strides, padding, dilations = (
            [*(setting or settings[0])] * count for setting in settings
        )
        self.count, rank = count, len(call.shape)
        self.shape: Shape = (*call.shape, *taps[:count])
        self.over = range(rank, rank + count)
        index = axes(rank + count)
        steps = zip(
            index[rank - count : rank], index[rank:], strides, padding, dilations, strict=False
        )
        self.at: Index = (*index[: rank - count], *(o * s + t * d - p for o, t, s, p, d in steps))

    def patches(self, x: Value, fill: float) -> Value:
        return x.window(self.shape, self.at, fill)


class AdaptivePool:
    """The same for patches that cover the last `count` axes of `x`, and so differ in size."""

    def __init__(self, call: Call, x: Value, count: int):
        self.count, rank = count, x.rank
        self.over, index = range(rank, rank + count), axes(rank + count)
        self.at: list[Size] = [*index[: rank - count]]
        self.lengths: list[Size] = []
        taps = []
        for axis in range(rank - count, rank):
            old, new = x.shape[axis], max(call.sizes.constant(call.shape[axis]), 1)
            start, end = index[axis] * old // new, ((index[axis] + 1) * old + new - 1) // new
            self.at.append(start + index[axis + count])
            self.lengths.append(end - start)
            taps.append((old + 2 * new - 2) // new)
        self.shape: Shape = (*call.shape, *taps)

    def patches(self, x: Value, fill: float) -> Value:
        patches = x.window(self.shape, self.at, fill)
        for tap, length in zip(axes(len(self.shape))[-self.count :], self.lengths, strict=True):
            patches = (x.builder.index(self.shape, length - tap) > 0).select(patches, fill)
        return patches


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Value, sizes: Sequence[Size]) -> list[Value]:
    return _maxima(call, x, AdaptivePool(call, x, len(sizes)))


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, x: Value, sizes: Sequence[Size]) -> list[Value]:
    pool = AdaptivePool(call, x, len(sizes))
    mean = pool.patches(widened(x), 0).sum(pool.over)
    for length in pool.lengths:
        mean = mean / x.builder.index(mean.shape, length).cast(mean.dtype)
    return call.fitted(mean)


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(call: Call, x: Value, *arguments: Sequence[Size]) -> list[Value]:
    pool = Pool(call, 3 if "3d" in str(call.node.target) else 2, *arguments[:4])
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
    pool = Pool(call, 3 if "3d" in str(call.node.target) else 2, taps, strides, padding, [1])
    total = widened(x).window(pool.shape, pool.at).sum(pool.over).named("average_pool")
    if divisor is not None:
        return call.fitted(total / divisor)
    count = x.builder.full([], 1, DType.int64)
    origin = dict.fromkeys(map(str, axes(len(pool.shape))[-pool.count :]), 0)
    for axis in range(-pool.count, 0):
        spare = ([*padding] * pool.count)[axis + pool.count] if counts_padding else 0
        start = x.builder.index(total.shape, substitute(pool.at[axis], origin))
        end = (start + pool.shape[axis]).map(ge.MinimumOp, x.shape[axis] + spare)
        count = count * (end - start.map(ge.MaximumOp, -spare))
    return call.fitted(total / count.cast(total.dtype))
