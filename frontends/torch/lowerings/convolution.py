"""Convolutions."""

from collections.abc import Sequence

from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import convolve, turned
from transroad.frontends.torch.lowerings.call import Call, lowers
from transroad.frontends.torch.lowerings.contractions import allows_tf32
from transroad.support.index import Size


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
    y = convolve(x, w, call.shape, (strides, padding, dilations), transposed, allows_tf32(x.dtype))
    if bias is not None:
        y = y + bias.cast(y.dtype).reshape([*bias.shape, *[1] * (x.rank - 2)])
    return y.cast(call.dtype)
