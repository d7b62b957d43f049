"""Convolutions."""

from collections.abc import Sequence

from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.dialects.ge.convolving import Steps, convolve, filter_gradient, swap_channels
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import is_differentiated
from transroad.frontends.torch.tf32 import in_convolutions
from transroad.support.dtypes import DType
from transroad.support.index import Size


def _settled(call: Call, x: Value, w: Value, steps: Steps, groups: Size) -> tuple[Steps, int]:
    """The steps and the groups as constants. With several groups, the channels must be too."""
    if (groups := call.sizes.constant(groups)) > 1:
        for channels in (x.shape[1], *w.shape[:2]):
            call.sizes.constant(channels)
    return [[*map(call.sizes.constant, sizes)] for sizes in steps], groups


def _allows_tf32(call: Call, x: Value) -> bool:
    return x.dtype is DType.float32 and in_convolutions(call.specs.device)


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
    groups: Size,
) -> Value:
    steps, groups = _settled(call, x, w, (strides, padding, dilations), groups)
    w = swap_channels(w, groups) if transposed else w
    x = call.aligned(x, (call.shape[0], groups * w.shape[1], *x.shape[2:]))
    # In training, a rounding error at a near tie of a ReLU or a pool would reroute a gradient.
    precise = is_differentiated(call.node.graph)
    y = convolve(x, w, call.shape, steps, transposed, _allows_tf32(call, x), precise)
    if bias is not None:
        y = y + bias.cast(y.dtype).reshape([*bias.shape, *[1] * (x.rank - 2)])
    return y.cast(call.dtype)


@lowers("convolution_backward")
def convolution_backward(
    call: Call,
    dy: Value,
    x: Value,
    w: Value,
    _bias_shape: object,
    strides: Sequence[Size],
    padding: Sequence[Size],
    dilations: Sequence[Size],
    transposed: bool,
    _output_padding: Sequence[Size],
    groups: Size,
    is_wanted: Sequence[bool],
) -> list[Value | None]:
    steps, groups = _settled(call, x, w, (strides, padding, dilations), groups)
    tf32 = _allows_tf32(call, x)
    dx = convolve(
        dy, w if transposed else swap_channels(w, groups), x.shape, steps, not transposed, tf32
    )
    wide, narrow = (dy, x) if transposed else (x, dy)
    dw = filter_gradient(wide, narrow, w.shape, steps, tf32)
    db = widened(dy).sum([0, *range(2, dy.rank)]).reshape([dy.shape[1]])
    return [
        gradient.cast(call.result(position).dtype) if is_wanted[position] else None
        for position, gradient in enumerate((dx, dw, db))
    ]
