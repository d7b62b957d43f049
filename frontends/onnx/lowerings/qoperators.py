"""Operators that take codes: those of dynamic quantization, and of the QOperator form."""

from collections.abc import Callable
from functools import partial

from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.onnx.lowerings import integer_products as products
from transroad.frontends.onnx.lowerings import recurrent, windows
from transroad.frontends.onnx.lowerings.codes import BYTES, as_signed, flipped
from transroad.frontends.onnx.lowerings.movement import joined
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.frontends.onnx.lowerings.qdq import added
from transroad.frontends.onnx.lowerings.quantization import quantize_dynamically
from transroad.frontends.onnx.lowerings.quantized import (
    QuantizedTensor,
    Scaling,
    Term,
    dequantize,
    quantize,
    scaled,
    whole_term,
)
from transroad.support.dtypes import DType
from transroad.support.errors import Error

Input = Value | None


def _requantized(node: Node, x: Value, scale: Value, zero: Input, dtype: DType) -> Value:
    """Without a zero point, to codes of `dtype`."""
    dtype = dtype if zero is None else zero.dtype
    if dtype not in BYTES:
        raise Error(f"it quantizes to {dtype}, not to int8 or uint8")
    return quantize(x, Scaling.of(node, x, scale, zero, -2, dtype=dtype))


def _matmul(
    node: Node,
    multiply: Callable[[Node, QuantizedTensor, QuantizedTensor], Value],
    x: QuantizedTensor,
    y: QuantizedTensor,
) -> Value:
    """As in NumPy, a vector is a row on the left, and a column on the right."""
    if not x.codes.rank or not y.codes.rank:
        raise Error("it cannot multiply a tensor without axes")
    if x.codes.rank > 1 and y.codes.rank > 1:
        return multiply(node, x, y)
    if any(z.codes.rank == 1 and not z.scaling.is_per_tensor for z in (x, y)):
        raise Error("a vector takes one scale and one zero point")
    a = x if x.codes.rank > 1 else QuantizedTensor(x.codes.reshape([1, *x.codes.shape]), x.scaling)
    b = y if y.codes.rank > 1 else QuantizedTensor(y.codes.reshape([*y.codes.shape, 1]), y.scaling)
    total = multiply(node, a, b)
    *batch, rows, columns = total.shape
    return total.reshape([*batch, *[rows] * (a is x), *[columns] * (b is y)])


def _left(node: Node, codes: Value, scale: Input, zero: Input) -> QuantizedTensor:
    return QuantizedTensor.of_bytes(node, codes, scale, zero, axis=-2)


def _right(node: Node, codes: Value, scale: Input, zero: Input) -> QuantizedTensor:
    return QuantizedTensor.of_bytes(node, codes, scale, zero, axis=-1)


@lowers("MatMulInteger")
def matmul_integer(
    node: Node, a: Value, b: Value, a_zero: Input = None, b_zero: Input = None
) -> Value:
    x, y = _left(node, a, None, a_zero), _right(node, b, None, b_zero)
    return _matmul(node, products.integer_matmul, x, y)


@lowers("ConvInteger")
def conv_integer(
    node: Node, x: Value, w: Value, x_zero: Input = None, w_zero: Input = None
) -> Value:
    image = QuantizedTensor.of_bytes(node, x, None, x_zero, axis=1)
    return products.integer_convolution(
        node, image, QuantizedTensor.of_bytes(node, w, None, w_zero)
    )


def _biased(node: Node, x: Value, bias: Input) -> Value:
    return x if bias is None else x + node.fitted(bias, x.shape[-1:]).cast(x.dtype)


@lowers("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    node: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Input = None,
    b_zero: Input = None,
    bias: Input = None,
) -> Value:
    # ONNX Runtime's fusion may hand over the two scales in either order.
    if a_scale.spec.numel != 1 and b_scale.spec.numel == 1:
        a_scale, b_scale = b_scale, a_scale
    x, y = _left(node, a, a_scale, a_zero), _right(node, b, b_scale, b_zero)
    return _biased(node, _matmul(node, products.scaled_matmul, x, y), bias).cast(a_scale.dtype)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node, a: Value, b: Value, scale: Value, zero: Input = None, bias: Input = None
) -> Value:
    x, y = quantize_dynamically(a), _right(node, b, scale, zero)
    return _biased(node, _matmul(node, products.scaled_matmul, x, y), bias)


@lowers("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(node: Node, x: Value, w: Value, r: Value, *others: Value) -> list[Value]:
    """Its weights are `[directions, inputs, gates]`. Each step quantizes the state anew."""
    *optional, w_scale, w_zero, r_scale, r_zero = others

    def projection(codes: Value, scale: Value, zero: Value, way: int) -> recurrent.Projection:
        def own(y: Value) -> Value:
            return (
                node.fitted(y, [codes.shape[0], *y.shape[1:]])
                .narrow(0, way, 1)
                .reshape(y.shape[1:])
            )

        weight = _right(node, own(codes), own(scale), own(zero))
        return lambda y, _: products.scaled_matmul(node, quantize_dynamically(y), weight)

    def projections(way: int) -> tuple[recurrent.Projection, recurrent.Projection]:
        return projection(w, w_scale, w_zero, way), projection(r, r_scale, r_zero, way)

    return recurrent.recur(node, "LSTM", x, r.shape[:0:-1], projections, *optional)


@lowers("QLinearMatMul")
def qlinear_matmul(node: Node, *inputs: Value) -> Value:
    x, y, (scale, zero) = _left(node, *inputs[:3]), _right(node, *inputs[3:6]), inputs[6:]
    return _requantized(node, _matmul(node, products.scaled_matmul, x, y), scale, zero, zero.dtype)


@lowers("QLinearConv")
def qlinear_conv(node: Node, *inputs: Value) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    image = QuantizedTensor.of_bytes(node, x, x_scale, x_zero, axis=1)
    filters = QuantizedTensor.of_bytes(node, w, w_scale, w_zero)
    total = products.scaled_convolution(node, image, filters, *bias)
    return _requantized(node, total, scale, zero, zero.dtype)


@lowers("com.microsoft.QGemm")
def qgemm(
    node: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Input = None,
    scale: Input = None,
    zero: Input = None,
) -> Value:
    if (a.rank, b.rank) != (2, 2):
        raise Error(f"it multiplies matrices, not {a.spec} and {b.spec}")
    x = _left(node, a.T if node["transA"] else a, a_scale, a_zero)
    y = _right(node, b.T if node["transB"] else b, b_scale, b_zero)
    ((values, factor),) = products.scaled_matmul(node, x, y, bias).terms
    total = scaled(Term(values, factor * node["alpha"]))
    return total if scale is None else _requantized(node, total, scale, zero, a.dtype)


def _floats(node: Node, codes: Value, scale: Value, zero: Input) -> Value:
    x = QuantizedTensor.of_bytes(node, codes, scale, zero)
    if not x.scaling.is_per_tensor:
        raise Error("it takes one scale and one zero point for each tensor")
    return dequantize(x)


def on_floats(name: str, count: int, formula: Callable[..., Value]) -> Lowering:
    """Its inputs are `count` operands with their scales and zero points, then the result's."""

    def lower(node: Node, *inputs: Value) -> Value:
        operands = [_floats(node, *inputs[3 * i : 3 * i + 3]) for i in range(count)]
        scale, *zero = inputs[3 * count :]
        result = formula(node, *operands)
        return _requantized(node, result, scale, zero[0] if zero else None, inputs[0].dtype)

    return Lowering([f"com.microsoft.{name}"], lower)


def _multiply(node: Node, x: Value, y: Value) -> Value:
    x, y = node.broadcastable(x, y)
    return scaled(whole_term(x * y))


def _softmax(node: Node, x: Value) -> Value:
    axis = axis_of(node["axis"], x.rank)
    if node["opset"] >= 13:
        return compositions.softmax(x, axis)
    rows = x.reshape([*x.shape[:axis], compositions.count(x, range(axis, x.rank))])
    return compositions.softmax(rows, axis).reshape(x.shape)


def _pooled(pool: Callable[[Node, Value], Value], node: Node, x: Value) -> Value:
    if x.rank < 3:
        raise Error(f"it cannot pool {x.spec}")
    if not node["channels_last"]:
        return pool(node, x)
    y = pool(node, x.transpose([0, -1, *range(1, x.rank - 1)]))
    return y.transpose([0, *range(2, x.rank), 1])


def _mean(node: Node, x: Value) -> Value:
    return compositions.mean(x, range(2, x.rank))


ON_FLOATS = [
    on_floats("QLinearAdd", 2, added),
    on_floats("QLinearMul", 2, _multiply),
    on_floats("QLinearSigmoid", 1, lambda node, x: compositions.sigmoid(x)),
    on_floats("QLinearLeakyRelu", 1, lambda node, x: (x < 0).select(x * node["alpha"], x)),
    on_floats("QLinearSoftmax", 1, _softmax),
    on_floats("QLinearAveragePool", 1, partial(_pooled, windows.average_pool.function)),
    on_floats("QLinearGlobalAveragePool", 1, partial(_pooled, _mean)),
]


@lowers("com.microsoft.QLinearWhere")
def qlinear_where(node: Node, condition: Value, *inputs: Value) -> Value:
    x, y, (scale, *zero) = _floats(node, *inputs[:3]), _floats(node, *inputs[3:6]), inputs[6:]
    chosen = Value.select(*node.broadcastable(condition, x, y))
    return _requantized(node, chosen, scale, zero[0] if zero else None, inputs[0].dtype)


@lowers("com.microsoft.QLinearConcat")
def qlinear_concat(node: Node, scale: Value, zero: Value, *inputs: Value) -> Value:
    if len(inputs) % 3:
        raise Error("each of its parts needs a scale and a zero point")
    parts = (_floats(node, *inputs[first : first + 3]) for first in range(0, len(inputs), 3))
    codes = [as_signed(_requantized(node, x, scale, zero, zero.dtype)) for x in parts]
    whole = joined(node, codes, node["axis"])
    return whole if zero.dtype.is_signed else flipped(whole)
