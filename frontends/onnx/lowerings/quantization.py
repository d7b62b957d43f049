"""Integers that stand for real numbers, by a scale and a zero point."""

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.onnx.lowerings.contractions import multiplied
from transroad.frontends.onnx.lowerings.node import Node, along_axis
from transroad.frontends.onnx.lowerings.windows import biased, convolved
from transroad.frontends.onnx.tensors import element_type
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import axes


def _spread(node: Node, setting: Value, x: Value) -> Value:
    """A scale or zero point for all of `x`, for each index of an axis, or for blocks of them."""
    if not (block := node["block_size"]):
        return along_axis(node, setting, x, node["axis"] or 0 if setting.spec.numel != 1 else 0)
    at = [i // block if a == x.axis(node["axis"]) else i for a, i in enumerate(axes(x.rank))]
    return setting.window(x.shape, at).cast(x.dtype)


def _saturated(steps: Value, zero: Value | int, dtype: DType) -> Value:
    if dtype.is_float:
        raise Error(f"it quantizes to {dtype}")
    least, most = dtype.limits
    return (
        (steps.map(ge.RoundOp) + zero).map(ge.MaximumOp, least).map(ge.MinimumOp, most).cast(dtype)
    )


@lowers("QuantizeLinear")
def quantize(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    x = x.cast(element_type(node["precision"]) if node["precision"] else scale.dtype)
    steps = widened(x / _spread(node, scale, x))
    dtype = element_type(node["output_dtype"]) if node["output_dtype"] else DType.uint8
    return _saturated(
        steps,
        _spread(node, zero, steps) if zero is not None else 0,
        zero.dtype if zero is not None else dtype,
    )


@lowers("DequantizeLinear")
def dequantize(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    x = x.cast(DType.float32)
    y = (x - _spread(node, zero, x) if zero is not None else x) * _spread(node, scale, x)
    return y.cast(element_type(node["output_dtype"]) if node["output_dtype"] else scale.dtype)


def _centered(node: Node, x: Value, zero: Value | None, axis: int) -> Value:
    x = x.cast(DType.int32)
    return x - _beside(node, zero, x, axis) if zero is not None else x


def _beside(node: Node, setting: Value, x: Value, axis: int) -> Value:
    if setting.rank > 1:
        return node.fitted(setting, x.shape, may_repeat=True).cast(x.dtype)
    return along_axis(node, setting, x, axis if setting.spec.numel != 1 else 0)


def _integer_product(
    node: Node, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    if "Conv" in node.proto.op_type:
        return convolved(node, _centered(node, x, x_zero, 1), _centered(node, y, y_zero, 0))
    return multiplied(node, _centered(node, x, x_zero, -2), _centered(node, y, y_zero, -1))


INTEGER_PRODUCTS = Lowering(["MatMulInteger", "ConvInteger"], _integer_product)


@lowers("QLinearMatMul", "QLinearConv")
def quantized_product(node: Node, *inputs: Value) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero, *bias = inputs
    total = biased(node, _integer_product(node, x, y, x_zero, y_zero), bias[0] if bias else None)
    total = total.cast(DType.float32)
    columns = 1 if "Conv" in node.proto.op_type else -1
    factor = _beside(node, x_scale, total, -2) * _beside(node, y_scale, total, columns)
    steps = total * (factor / _beside(node, scale, total, -2))
    return _saturated(steps, _beside(node, zero, steps, -2), zero.dtype)
