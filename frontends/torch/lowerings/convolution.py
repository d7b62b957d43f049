"""Convolutions."""

from collections.abc import Sequence

from xdsl.dialects.builtin import UnitAttr

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr
from transroad.dialects.ge.builder import Value
from transroad.frontends.torch.lowerings.call import Call, lowers
from transroad.frontends.torch.lowerings.contractions import allows_tf32
from transroad.support.index import Size
from transroad.support.layout import TensorSpec


def convolve(
    x: Value,
    w: Value,
    shape: Sequence[Size],
    steps: Sequence[Sequence[Size]],
    transposed: bool = False,
) -> Value:
    """Unrounded. `steps` are the strides, padding and dilations, each for all axes or for one."""
    strides, padding, dilations = (
        SizesAttr(tuple(s * (x.rank - 2))[: x.rank - 2]) for s in map(list, steps)
    )
    return x.builder.emit(
        ge.ConvolutionOp,
        [x, w],
        TensorSpec(x.dtype.arithmetic if x.dtype.is_float else x.dtype, tuple(shape)),
        strides=strides,
        padding=padding,
        dilations=dilations,
        transposed=UnitAttr() if transposed else None,
        tf32=UnitAttr() if allows_tf32(x.dtype) else None,
    ).named("convolution")


def turned(w: Value, groups: int) -> Value:
    """A filter with inputs and outputs swapped within each group."""
    outputs, inputs, *taps = w.shape
    grouped = w.reshape([groups, outputs // groups, inputs, *taps])
    swapped = grouped.transpose([0, 2, 1, *range(3, grouped.rank)])
    return swapped.reshape([groups * inputs, outputs // groups, *taps])


@lowers("convolution")
def convolution(
    call: Call,
    x: Value,
    w: Value,
    bias: Value | None,
    strides: Sequence[Size],
    padding: Sequence[Size],
    dilations: Sequence[Size],
    transposed: bool,
    _output_padding: Sequence[Size],
    groups: int,
) -> Value:
    w = turned(w, groups) if transposed else w
    y = convolve(x, w, call.shape, (strides, padding, dilations), transposed)
    if bias is not None:
        y = y + bias.cast(y.dtype).reshape([*bias.shape, *[1] * (x.rank - 2)])
    return y.cast(call.dtype)
