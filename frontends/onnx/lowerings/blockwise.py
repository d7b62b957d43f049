"""ONNX Runtime's operators on weights that have a scale for each block of codes."""

import numpy as np

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.codes import Unpacked, unpack
from transroad.frontends.onnx.lowerings.contractions import multiplied
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.frontends.onnx.lowerings.quantized import (
    Blocks,
    QuantizedTensor,
    Scaling,
    decoded,
    dequantize,
)
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, ceil_div, product

INT8_ACCURACY = 4
"""The `accuracy_level` that lets activations be rounded to int8."""


def _block_size(node: Node, bits: int) -> int:
    block: int = node["block_size"]
    if block <= 0 or block * bits % 8:
        raise Error(f"block_size={block} does not make blocks of whole bytes")
    return block


def _shaped(x: Value, what: str, *shape: Size) -> Value:
    """Older files have such tensors flat."""
    if x.spec.numel != product(shape) or (x.rank > 1 and x.shape[0] != shape[0]):
        raise Error(f"its {what} are {x.spec}, but its attributes ask for {list(shape)}")
    return x.reshape(shape)


def _zero_points(node: Node, zero: Value | None, scales: Value, bits: int) -> Value:
    """Those of uint8 codes: packed as the codes are, or floats, or the middle of the range."""
    if zero is None:
        return node.builder.full([], 1 << bits - 1, DType.uint8)
    if zero.dtype.is_float:
        return _shaped(zero, "zero points", *scales.shape)
    if zero.dtype is not DType.uint8:
        raise Error(f"its zero points are {zero.dtype}, not uint8 or floats")
    *outer, count = scales.shape
    packed = _shaped(zero, "zero points", *outer, ceil_div(count * bits, 8))
    return packed if bits == 8 else unpack(packed, bits, count)


@lowers("com.microsoft.MatMulNBits")
def matmul_n_bits(
    node: Node,
    x: Value,
    b: Value,
    scales: Value,
    zero: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    node.choice("weight_prepacked", 0)
    bits, depth, columns = node.choice("bits", 2, 4, 8), node["K"], node["N"]
    count = ceil_div(depth, block := _block_size(node, bits))
    if min(depth, columns) < 1:
        raise Error("its K and N must be positive")
    if x.dtype not in ge.MATRIX_DTYPES or (b.dtype, scales.dtype) != (DType.uint8, x.dtype):
        raise Error(f"it cannot multiply {x.dtype} by {b.dtype} codes with {scales.dtype} scales")
    if groups is not None:
        given = node.tracer.known(groups)
        if given is None or not np.array_equal(given[:depth], np.arange(depth) // block):
            raise Error("its g_idx must be a constant in order; quantize without act_order")
    x = node.fitted(x, [*x.shape[:-1], depth])
    codes = unpack(_shaped(b, "codes", columns, count * block * bits // 8), bits, depth)
    scales = _shaped(scales, "scales", columns, count)
    scaling = Scaling(scales, _zero_points(node, zero, scales, bits), Blocks(1, block))
    rounds = node["accuracy_level"] == INT8_ACCURACY
    total = multiplied(node, x, decoded(QuantizedTensor(codes, scaling), [1], x.dtype, rounds).T)
    if bias is not None:
        total = total + node.fitted(bias, [columns]).cast(total.dtype)
    return total.cast(x.dtype)


@lowers("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    node: Node, data: Value, index: Value, scales: Value, zero: Value | None = None
) -> Value:
    axis, along = (axis_of(node[x], data.rank) for x in ("gather_axis", "quantize_axis"))
    if index.dtype not in (DType.int32, DType.int64):
        raise Error(f"its indices are {index.dtype}, not int32 or int64")
    if isinstance(data, Unpacked):
        scaling = Scaling.of(node, data, scales, zero, along, _block_size(node, data.bits))
    elif data.dtype is DType.uint8:
        bits = node.choice("bits", 2, 4, 8)
        data = unpack(data, bits, data.shape[-1] * 8 // bits)
        scaling = Scaling.of(node, data, scales, None, along, _block_size(node, bits))
        scaling = Scaling(scales, _zero_points(node, zero, scales, bits), scaling.blocks)
    else:
        raise Error(f"its codes are {data.dtype}, not int4, uint4 or uint8")
    table = dequantize(QuantizedTensor(data, scaling), scales.dtype)
    # Unlike Gather, it gives zeros for an index that is out of range.
    index = compositions.wrap_negative(index, size := table.shape[axis])
    is_inside = (index >= 0) & (index < size)
    rows = compositions.take(table, axis, is_inside.select(index, 0))
    return is_inside.reshape([*index.shape, *[1] * (table.rank - 1 - axis)]).select(rows, 0)
