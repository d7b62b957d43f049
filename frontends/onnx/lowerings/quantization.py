"""The operators that go between floats and codes."""

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.codes import bits_of
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.lowerings.quantized import (
    QuantizedTensor,
    Scaling,
    dequantize,
    quantize,
)
from transroad.frontends.onnx.tensors import FOUR_BIT_TYPES, element_type
from transroad.support.dtypes import DType
from transroad.support.errors import Error


def _scaling(node: Node, x: Value, scale: Value, zero: Value | None, dtype: DType) -> Scaling:
    block = node["block_size"] or 0

    def flat(setting: Value) -> Value:
        return setting.reshape([setting.spec.numel]) if setting.rank > 1 and not block else setting

    zero = None if zero is None else flat(zero)
    return Scaling.of(node, x, flat(scale), zero, node["axis"] or 0, block, dtype)


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    if zero is not None:
        dtype, bits = zero.dtype, bits_of(zero)
    elif (code := node["output_dtype"]) in FOUR_BIT_TYPES:
        dtype, bits = FOUR_BIT_TYPES[code], 4
    else:
        dtype, bits = element_type(code) if code else DType.uint8, None
    scaling = _scaling(node, x, scale, zero, dtype)
    x = x.cast(element_type(node["precision"]) if node["precision"] else scale.dtype)
    return quantize(x, scaling, bits)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = element_type(node["output_dtype"]) if node["output_dtype"] else scale.dtype
    return dequantize(QuantizedTensor(x, _scaling(node, x, scale, zero, x.dtype)), dtype)


def quantize_dynamically(x: Value) -> QuantizedTensor:
    """To uint8, with a range that holds all of `x` and 0."""
    if x.dtype is not DType.float32:
        raise Error(f"it quantizes float32, not {x.dtype}")
    # Rows come first: threads share them, and a norm's kernel finds their ranges on its way.
    # An image's rows are short, so it goes by planes.
    rows = range(2, x.rank) if x.rank > 3 else [-1]
    low = x.min(rows).named("range").min().reshape([]).map(ge.MinimumOp, 0)
    high = x.max(rows).named("range").max().reshape([]).map(ge.MaximumOp, 0)
    scale = high.eq(low).select(1, (high - low) / 255)
    zero = (-low / scale).map(ge.MinimumOp, 255).map(ge.RoundOp).cast(DType.uint8)
    scaling = Scaling(scale, zero)
    return QuantizedTensor(quantize(x.builder.wrap(x.ssa), scaling), scaling)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node, x: Value) -> list[Value]:
    y = quantize_dynamically(x)
    return [y.codes, y.scaling.scale, y.scaling.zero]
