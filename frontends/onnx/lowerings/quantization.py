"""The operators that go between floats and codes."""

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.formats import Format
from transroad.frontends.onnx.lowerings import unsigned
from transroad.frontends.onnx.lowerings.carried import (
    Carried,
    Typed,
    carrier_of,
    converted,
    numbers,
    type_of,
    typed,
)
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.lowerings.quantized import (
    QuantizedTensor,
    Scaling,
    dequantize,
    quantize,
)
from transroad.frontends.onnx.tensors import any_type, element_type
from transroad.support.dtypes import DType
from transroad.support.errors import Error


def _scaling(node: Node, x: Value, scale: Value, zero: Value | None, dtype: DType) -> Scaling:
    block = node["block_size"] or 0

    def flat(setting: Value) -> Value:
        return setting.reshape([setting.spec.numel]) if setting.rank > 1 and not block else setting

    zero = None if zero is None else flat(zero)
    return Scaling.of(node, x, flat(scale), zero, node["axis"] or 0, block, dtype)


def _spread(node: Node, x: Value, setting: Value) -> Value:
    """A float scale or zero point, ready to be broadcast to `x`."""
    return _scaling(node, x, setting, None, DType.int8).spread(x)[0]


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(node: Node, x: Typed, scale: Typed, zero: Typed | None = None) -> Typed:
    if isinstance(x, Carried):
        raise Error(f"it does not quantize {x.format} tensors")
    type = any_type(node["output_dtype"]) if node["output_dtype"] else DType.uint8
    type, scale = type if zero is None else type_of(zero), numbers(scale)
    x = x.cast(element_type(node["precision"]) if node["precision"] else scale.dtype)
    if isinstance(type, Format) and type.minifloat:
        steps = widened(x / _spread(node, x, scale).cast(x.dtype))
        if zero is not None:  # to add 0 would lose the sign of -0
            offset = _spread(node, x, numbers(zero)).cast(steps.dtype)
            steps = offset.eq(0).select(steps, steps + offset)
        return converted(steps, type, node["saturate"] != 0)
    dtype = type.carrier if isinstance(type, Format) else type
    origin = node.builder.full([], 0, dtype) if zero is None else carrier_of(zero)
    if isinstance(type, DType) or type.is_narrow_integer:
        return quantize(x, _scaling(node, x, scale, origin, dtype), type.bits)
    if type.bits != 16:
        raise Error(f"its codes cannot be {type}")
    signed = quantize(x, _scaling(node, x, scale, unsigned.reordered(origin), dtype))
    return typed(unsigned.reordered(signed), type)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(node: Node, x: Typed, scale: Typed, zero: Typed | None = None) -> Value:
    dtype = any_type(node["output_dtype"]) if node["output_dtype"] else type_of(scale)
    if isinstance(dtype, Format):
        raise Error(f"it cannot give {dtype} tensors; set its output_dtype")
    if zero is not None and type_of(zero) != type_of(x):
        raise Error(f"its zero point is {type_of(zero)}, but its codes are {type_of(x)}")
    scale, origin = numbers(scale), None if zero is None else numbers(zero)
    if isinstance(x, Carried):
        if x.format.bits > 16:
            raise Error(f"its codes cannot be {x.format}")
        if (x := numbers(x)).dtype.is_float:
            steps = x if origin is None else x - _spread(node, x, origin)
            return (steps * _spread(node, x, scale).cast(x.dtype)).cast(dtype)
    return dequantize(QuantizedTensor(x, _scaling(node, x, scale, origin, x.dtype)), dtype)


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
