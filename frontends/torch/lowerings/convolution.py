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
    groups: Size,
) -> Value:
    steps = [[*map(call.sizes.constant, sizes)] for sizes in (strides, padding, dilations)]
    if (groups := call.sizes.constant(groups)) > 1:
        for channels in (x.shape[1], *w.shape[:2]):
            call.sizes.constant(channels)
    w = turned(w, groups) if transposed else w
    x = call.aligned(x, (call.shape[0], groups * w.shape[1], *x.shape[2:]))
    y = convolve(x, w, call.shape, steps, transposed, allows_tf32(x.dtype))
    if bias is not None:
        y = y + bias.cast(y.dtype).reshape([*bias.shape, *[1] * (x.rank - 2)])
    return y.cast(call.dtype)
