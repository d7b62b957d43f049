"""Exact products of codes, as products of int8.

The sum of `(a - p) * (b - q)` over `k` terms is `sum(a * b) - p * (sum(b) - k * q) - q * sum(a)`.
So zero points are left to the epilogue, and a weight's sums are computed ahead of the call.
"""

from collections.abc import Callable, Sequence

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.folding import constant
from transroad.dialects.ge.pooling import Pool
from transroad.frontends.onnx.lowerings.codes import FLIP, as_signed
from transroad.frontends.onnx.lowerings.contractions import multiplied
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.lowerings.quantized import QuantizedTensor, Scaled, Term, scaled
from transroad.frontends.onnx.lowerings.windows import Geometry
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, axes, product
from transroad.support.layout import TensorSpec


def _signed(x: QuantizedTensor, summed: Sequence[int]) -> tuple[Value, Value | None]:
    """Its codes as int8, and their zero point as int32, unless that is known to be 0."""
    if not x.scaling.is_same_along(summed):
        raise Error("a scale or a zero point varies along an axis that it sums over")
    zero, shift = x.scaling.zero, 0 if x.codes.dtype.is_signed else FLIP
    is_zero = constant(zero.ssa) == shift
    return as_signed(x.codes), None if is_zero else zero.cast(DType.int32) - shift


def _corrected(
    total: Value,
    zeros: tuple[Value | None, Value | None],
    row_sums: Callable[[], Value],
    column_sums: Value,
    depth: Size,
    bias: Value | None,
) -> Value:
    left, right = zeros
    if bias is not None and bias.dtype is not DType.int32:
        raise Error(f"its bias is {bias.dtype}, not int32")
    if left is not None:
        offset = left * (-column_sums if right is None else right * depth - column_sums)
        bias = offset if bias is None else bias + offset
    total = total if bias is None else total + bias
    return total if right is None else total - right * row_sums()


def integer_matmul(
    node: Node, x: QuantizedTensor, y: QuantizedTensor, bias: Value | None = None
) -> Value:
    """Of operands with at least two axes."""
    (a, a_zero), (b, b_zero) = _signed(x, [-1]), _signed(y, [-2])
    total = multiplied(node, a, b)

    def fitted(x: Value | None) -> Value | None:
        return None if x is None else node.fitted(x, total.shape, may_repeat=True)

    def sums(x: Value, axis: int) -> Value:
        return node.fitted(x.cast(DType.int32).sum(axis), total.shape, may_repeat=True)

    zeros = fitted(a_zero), fitted(b_zero)
    return _corrected(total, zeros, lambda: sums(a, -1), sums(b, -2), b.shape[-2], fitted(bias))


def scaled_matmul(
    node: Node, x: QuantizedTensor, y: QuantizedTensor, bias: Value | None = None
) -> Scaled:
    total = integer_matmul(node, x, y, bias).cast(DType.float32)
    left, right = (node.fitted(z.scaling.scale, total.shape, may_repeat=True) for z in (x, y))
    return scaled(Term(total, left.cast(DType.float32) * right.cast(DType.float32)))


def integer_convolution(
    node: Node, x: QuantizedTensor, w: QuantizedTensor, bias: Value | None = None
) -> Value:
    rank, groups = x.codes.rank, node["group"]
    if rank < 3 or w.codes.rank != rank:
        raise Error(f"it cannot convolve {x.codes.spec} with {w.codes.spec}")
    (a, a_zero), (b, b_zero) = _signed(x, range(rank)), _signed(w, range(1, rank))
    filters, channels, *taps = b.shape
    a = node.fitted(a, (a.shape[0], groups * channels, *a.shape[2:]))
    geometry = Geometry(node, a, taps)
    shape = (a.shape[0], filters, *geometry.outputs())
    a = _padded(a, a_zero, geometry, shape[2:])
    steps = geometry.strides, [0] * len(taps), geometry.dilations
    strides, padding, dilations = (SizesAttr(tuple(x)) for x in steps)
    total = node.builder.emit(
        ge.ConvolutionOp,
        [a, b],
        TensorSpec(DType.int32, shape),
        strides=strides,
        padding=padding,
        dilations=dilations,
    ).named("convolution")

    def patch_sums() -> Value:
        batch, sizes = shape[0], a.shape[2:]
        pixels = a.cast(DType.int32).reshape([batch, groups, channels, *sizes]).sum(2)
        pool = Pool((batch, groups, 1, *shape[2:]), len(taps), taps, *steps)
        sums = pool.patches(pixels, 0).sum(pool.over).reshape(pool.shape[: rank + 1])
        if groups == 1:
            return sums.reshape([batch, 1, *shape[2:]])
        return sums.broadcast([batch, groups, filters // groups, *shape[2:]]).reshape(shape)

    if bias is not None:
        bias = _by_channel(node.fitted(bias, [filters]), rank)
    zeros = a_zero, None if b_zero is None else _by_channel(b_zero, rank)
    filter_sums = _by_channel(b.cast(DType.int32).sum(range(1, rank)), rank)
    return _corrected(total, zeros, patch_sums, filter_sums, product(b.shape[1:]), bias)


def scaled_convolution(
    node: Node, x: QuantizedTensor, w: QuantizedTensor, bias: Value | None = None
) -> Scaled:
    total = integer_convolution(node, x, w, bias).cast(DType.float32)
    left, right = (_by_channel(y.scaling.scale, total.rank).cast(DType.float32) for y in (x, w))
    return scaled(Term(total, left * right))


def _by_channel(x: Value, rank: int) -> Value:
    """A number, or one for each filter, ready to be broadcast to a result."""
    return x.reshape([x.spec.numel, *[1] * (rank - 2)]) if x.rank else x


def _padded(x: Value, zero: Value | None, geometry: Geometry, outputs: Sequence[Size]) -> Value:
    """With its zero point. A kernel also copies patches fastest where none needs a mask."""
    if 0 in outputs or all(n == 0 for n in (*geometry.before, *geometry.after)):
        return x
    strides, before, _ = geometry.steps()
    spans = zip(outputs, strides, geometry.reaches, strict=True)
    shape = [*x.shape[:2], *((n - 1) * stride + reach for n, stride, reach in spans)]
    at = [i - n for i, n in zip(axes(x.rank), (0, 0, *before), strict=True)]
    padded = x.window(shape, at)
    if zero is None:
        return padded
    is_inside = x.builder.full(x.shape, True, DType.bool).window(shape, at)
    return is_inside.select(padded, zero.cast(DType.int8)).named("pad")
