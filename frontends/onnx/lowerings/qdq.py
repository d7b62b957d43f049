"""Float operators whose operands were dequantized, computed on the codes instead.

A rule takes a node, its ordinary lowering and its inputs. It gives None to leave the node to that.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from transroad.dialects.ge.builder import Value
from transroad.frontends.onnx.lowerings.codes import BYTES, Flipped, Unpacked, as_signed, flipped
from transroad.frontends.onnx.lowerings.integer_products import scaled_convolution, scaled_matmul
from transroad.frontends.onnx.lowerings.node import Node, along_axis
from transroad.frontends.onnx.lowerings.quantized import (
    Dequantized,
    QuantizedTensor,
    Scaled,
    Term,
    can_decode_along,
    decoded,
    dequantize,
    scaled,
    whole_term,
)
from transroad.support.dtypes import DType

Plain = Callable[..., Any]

MOVES = frozenset(
    {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
    | {"Gather", "Slice", "Split", "DepthToSpace", "SpaceToDepth"}
)
"""The operators that only move the elements of their first input."""

MOST_TERMS = 3
"""Those of a product, its bias and a residual. A longer sum is not computed again."""


def lower_on_codes(node: Node, plain: Plain, inputs: Sequence[Any]) -> Any:
    """None if there is nothing to gain."""
    rule = _RULES.get(node.proto.op_type)
    is_quantized = any(isinstance(x, Scaled | Flipped | Unpacked) for x in inputs)
    return rule(node, plain, *inputs) if rule and is_quantized else None


def _moved(node: Node, plain: Plain, x: Value, *others: Any) -> Any:
    def each(wrap: Callable[[Value], Value], codes: Value) -> Any:
        made = _moved(node, plain, codes, *others)
        made = plain(codes, *others) if made is None else made
        return [*map(wrap, made)] if isinstance(made, list) else wrap(made)

    match x:
        case Flipped():
            return each(flipped, x.signed)
        case Unpacked(bits=bits):
            return each(lambda y: Unpacked(y.builder, y.ssa, bits), x.builder.wrap(x.ssa))
        case Dequantized(source=source) if source.scaling.is_per_tensor:
            # A table of packed codes is looked up through `ge.decode`, which leaves it packed.
            if not (node.proto.op_type == "Gather" and isinstance(source.codes, Unpacked)):
                return each(lambda y: dequantize(replace(source, codes=y), x.dtype), source.codes)
    return None


def _transpose(node: Node, plain: Plain, x: Value) -> Any:
    if not isinstance(x, Dequantized):
        return _moved(node, plain, x)
    order = [*map(x.axis, node["perm"] or range(x.rank)[::-1])]
    return dequantize(x.source.transposed(order), x.dtype)


def _max_pool(node: Node, plain: Plain, x: Value) -> Any:
    if node.gives(1):
        return None
    if isinstance(x, Flipped):
        return _moved(node, plain, x)
    if (source := _bytes(x, range(x.rank))) is None:
        return None
    # A negative scale turns the order of the codes round, and so does inverting their bits.
    turn = -(source.scaling.scale < 0).cast(DType.int8)
    best = plain(as_signed(source.codes) ^ turn)[0] ^ turn
    codes = best if source.codes.dtype.is_signed else flipped(best)
    return dequantize(replace(source, codes=codes), x.dtype)


def _bytes(x: Value, summed: Sequence[int]) -> QuantizedTensor | None:
    """What `x` was dequantized from, if those codes can be summed over these axes as they are."""
    if not isinstance(x, Dequantized) or x.rank < 2 or x.source.codes.dtype not in BYTES:
        return None
    return x.source if x.source.scaling.is_same_along(summed) else None


def _weight(x: Value, summed: Sequence[int]) -> Value:
    """Decoded along the axes that are summed, if it can be."""
    if isinstance(x, Dequantized) and can_decode_along(x.source, summed):
        return decoded(x.source, summed, x.dtype)
    return x


def _bias_term(bias: Value) -> Term:
    """A bias has few elements, so it is the factor."""
    return Term(bias.builder.full([], 1, DType.float32), bias)


def _matmul(node: Node, plain: Plain, x: Value, y: Value) -> Any:
    if (a := _bytes(x, [-1])) and (b := _bytes(y, [-2])):
        return scaled_matmul(node, a, b).cast(x.dtype)
    return plain(x, _weight(y, [y.rank - 2]))


def _gemm(node: Node, plain: Plain, x: Value, y: Value, bias: Value | None = None) -> Any:
    left, right = 0 if node["transA"] else 1, 1 if node["transB"] else 0
    if (x.rank, y.rank) != (2, 2):
        return None
    if not ((a := _bytes(x, [left])) and (b := _bytes(y, [right]))):
        return plain(x, _weight(y, [right]), bias)
    a, b = a.transposed([1 - left, left]), b.transposed([right, 1 - right])
    ((values, factor),) = scaled_matmul(node, a, b).terms
    terms = [Term(values, factor * node["alpha"])]
    if bias is not None and node["beta"]:
        bias = node.fitted(bias, values.shape, may_repeat=True).cast(DType.float32)
        terms.append(_bias_term(bias * node["beta"]))
    return scaled(*terms).cast(x.dtype)


def _convolution(node: Node, plain: Plain, x: Value, w: Value, bias: Value | None = None) -> Any:
    summed = [*range(2, w.rank), 1]
    if not ((a := _bytes(x, range(x.rank))) and (b := _bytes(w, summed))):
        return plain(x, _weight(w, summed), bias)
    total = scaled_convolution(node, a, b)
    if bias is not None:
        total = scaled(*total.terms, _bias_term(along_axis(node, bias, total, 1)))
    return total.cast(x.dtype)


def added(node: Node, x: Value, y: Value) -> Value:
    x, y = node.broadcastable(x, y)
    terms = (*x.terms, *y.terms) if isinstance(x, Scaled) and isinstance(y, Scaled) else ()
    total = x + y
    if not 0 < len(terms) <= MOST_TERMS:
        terms = (whole_term(total),)
    return Scaled(total.builder, total.ssa, terms)


def _add(node: Node, plain: Plain, x: Value, y: Value) -> Any:
    is_scaled = isinstance(x, Scaled) and isinstance(y, Scaled)
    return added(node, x, y) if is_scaled and x.dtype is DType.float32 else None


def _clamped(node: Node, plain: Plain, x: Value, *others: Any) -> Any:
    """It stays a sum, of one term, so that no element need be divided."""
    is_sum = isinstance(x, Scaled) and not isinstance(x, Dequantized)
    return scaled(whole_term(plain(x, *others))) if is_sum else None


_RULES: Mapping[str, Callable[..., Any]] = {
    **dict.fromkeys(MOVES, _moved),
    "Transpose": _transpose,
    "MaxPool": _max_pool,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _convolution,
    "Add": _add,
    "Relu": _clamped,
    "Clip": _clamped,
}
