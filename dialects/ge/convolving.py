"""Convolutions and their gradients, written once for all front ends.

`steps` are the strides, padding and dilations, each for all axes or for one.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import UnitAttr

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import sum_of_products
from transroad.support.index import Shape, Size, axes, product
from transroad.support.layout import TensorSpec, Tiling

Steps = Sequence[Sequence[Size]]


def _for_each_axis(steps: Steps, count: int) -> list[Shape]:
    return [(tuple(each) * count)[:count] for each in steps]


def convolve(
    x: Value,
    w: Value,
    shape: Sequence[Size],
    steps: Steps,
    transposed: bool = False,
    tf32: bool = False,
    precise: bool = False,
) -> Value:
    """Unrounded."""
    strides, padding, dilations = map(SizesAttr, _for_each_axis(steps, x.rank - 2))
    return x.builder.emit(
        ge.ConvolutionOp,
        [x, w],
        TensorSpec(x.dtype.arithmetic if x.dtype.is_float else x.dtype, tuple(shape)),
        strides=strides,
        padding=padding,
        dilations=dilations,
        transposed=UnitAttr() if transposed else None,
        tf32=UnitAttr() if tf32 else None,
        precise=UnitAttr() if precise else None,
    ).named("convolution")


def swap_channels(w: Value, groups: int) -> Value:
    """A filter with inputs and outputs swapped within each group."""
    outputs, inputs, *taps = w.shape
    grouped = w.reshape([groups, outputs // groups, inputs, *taps])
    swapped = grouped.transpose([0, 2, 1, *range(3, grouped.rank)])
    return swapped.reshape([groups * inputs, outputs // groups, *taps])


def channels_last(x: Value) -> Value:
    """`[N, ..., C]`, and so in memory."""
    order = (0, *range(2, x.rank), 1)
    return x.transdata(Tiling.of_order(order)).transpose(order)


def filter_gradient(x: Value, dy: Value, shape: Shape, steps: Steps, tf32: bool = False) -> Value:
    """Unrounded, of a filter of this shape that takes `x` to something like `dy`.

    It sums over positions, and no run of those is free of padding. So the padding is written out.
    """
    (filters, channels, *taps), (batch, _, *sizes) = shape, dy.shape
    groups, count = x.shape[1] // channels, len(taps)
    strides, padding, dilations = _for_each_axis(steps, count)
    x, index = channels_last(x), axes(2 * count + 2)
    if any(padding):
        spans = zip(sizes, strides, taps, dilations, strict=True)
        reach = [(n - 1) * s + (t - 1) * d + 1 for n, s, t, d in spans]
        at = [i - p for i, p in zip(axes(x.rank), (0, *padding, 0), strict=True)]
        x = x.window([batch, *reach, x.shape[-1]], at)
    parts = zip(index[1 : count + 1], strides, index[count + 1 : -1], dilations, strict=True)
    at = [index[0], *(o * s + t * d for o, s, t, d in parts), index[-1]]
    rows, share = product([batch, *sizes]), filters // groups
    patches = x.window([batch, *sizes, *taps, x.shape[-1]], at)
    patches = patches.reshape([rows, product(taps), groups, channels])
    dy, wide = channels_last(dy).reshape([rows, groups, share]), x.dtype.arithmetic
    if channels == 1 and groups != 1:  # depthwise: vectors run along the groups
        total = (patches.cast(wide) * dy.cast(wide).reshape([rows, 1, groups, share])).sum(0)
        return total.reshape([product(taps), filters]).T.reshape(shape)
    patches = patches.transpose([2, 1, 3, 0]).reshape([groups, product(taps) * channels, rows])
    dy = dy.transpose([1, 0, 2])
    total = (
        patches.matmul(dy, wide, tf32)
        if x.dtype in ge.MATRIX_DTYPES
        else sum_of_products(patches, dy)
    )
    total = total.named("filter_gradient").reshape([groups, product(taps), channels, share])
    return total.transpose([0, 3, 2, 1]).reshape(shape)
