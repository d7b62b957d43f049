"""ONNX Runtime's attentions in which each head has keys of its own."""

import math

from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.contractions import multiplied
from transroad.frontends.onnx.lowerings.fused import with_bias
from transroad.frontends.onnx.lowerings.heads import (
    depth_of,
    merge_heads,
    past_of,
    scale_of,
    shape_of,
    split_features,
    split_heads,
    with_any_length,
)
from transroad.frontends.onnx.lowerings.integer_products import scaled_matmul
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.lowerings.quantized import QuantizedTensor
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, axes

Input = Value | None

_LOWEST = -(2 - 2**-23) * 2**127
"""The least finite float32."""


def _shown(node: Node, mask: Value, batch: Size, queries: Size, keys: Size) -> Value:
    """Which keys are no padding. A mask has flags, or each row's end and then perhaps its start."""
    shape = shape_of(mask, "mask", 1, 2, 3)
    if mask.rank == 3:
        return node.fitted(mask, [batch, queries, keys]).reshape([batch, 1, queries, keys]) > 0
    if mask.rank == 2:
        flags = node.fitted(mask, [batch, keys], may_repeat=True)
        if flags.shape[1] == 1:  # it would move all of a row's scores alike
            return node.builder.full([], True, DType.bool)
        return flags.reshape([flags.shape[0], 1, 1, keys]) > 0
    count = 1 if node.sizes.equal(shape[0], batch) else 2
    if not node.sizes.equal(shape[0], count * batch):
        raise Error("a mask of one axis must have one or two numbers for each row of the batch")
    bounds = node.fitted(mask, [count * batch]).cast(DType.int64).reshape([count, batch, 1, 1, 1])
    end, start = (bounds.narrow(0, i, 1).reshape([batch, 1, 1, 1]) for i in (0, count - 1))
    column = node.builder.index([keys], axes(1)[0])
    return column < end if count == 1 else (column < end) & (column >= start)


def _attend(
    node: Node, query: Value, key: Value, value: Value, past: Size, mask: Input, bias: Input
) -> Value:
    """The first `past` keys come before the first query."""
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    zero, future = node.builder.full([], 0, DType.float32), -math.inf
    if bias is not None:
        bias = widened(node.fitted(bias, [batch, heads, queries, keys], may_repeat=True))
    if mask is not None:
        fill = node["mask_filter_value"]
        padding = _shown(node, mask, batch, queries, keys).select(zero, fill)
        bias = padding if bias is None else padding + bias
        future = _LOWEST if fill <= _LOWEST else future  # ONNX Runtime hides both alike then
    is_causal = node.choice("unidirectional", 0, 1) == 1
    if is_causal and not node.sizes.equal(keys, past + queries):
        if not node.sizes.equal(queries, 1):
            raise Error("unidirectional=1 needs as many new keys as queries, or a single query")
        is_causal = False
    if is_causal and (past != 0 or future != -math.inf):
        row, column = axes(2)
        is_earlier = node.builder.index([queries, keys], past + row - column) >= 0
        bias, is_causal = is_earlier.select(zero if bias is None else bias, future), False
    result, _ = node.builder.attention(query, key, value, bias, scale_of(node, query), is_causal)
    return merge_heads(result.named("attention"))


def _self_attention(
    node: Node, projected: Value, mask: Input, past: Input, bias: Input
) -> list[Input]:
    """`projected` has queries, keys and values side by side, and a past stacks the last two."""
    node.choice("do_rotary", 0)
    node.choice("past_present_share_buffer", 0)
    widths = node["qkv_hidden_sizes"] or [depth_of(node, projected, 3)] * 3
    if len(widths) != 3 or widths[0] != widths[1]:
        raise Error(f"qkv_hidden_sizes={widths} must be three, of which the first two are equal")
    parts = split_features(node, projected, widths)
    query, key, value = (split_heads(node, x, node["num_heads"]) for x in parts)
    if past is None and not node.gives(1):
        return [_attend(node, query, key, value, 0, mask, bias)]
    if widths[1] != widths[2]:
        raise Error(f"with a past or a present, qkv_hidden_sizes={widths} must all be equal")
    present = node.builder.concat([x.reshape([1, *x.shape]) for x in (key, value)], 0)
    if past is not None:
        present = node.builder.concat([with_any_length(node, past, present), present], 3)
    key, value = (present.narrow(0, i, 1).reshape(present.shape[1:]) for i in (0, 1))
    earlier = 0 if past is None else past.shape[3]
    return [_attend(node, query, key, value, earlier, mask, bias), present]


@lowers("com.microsoft.Attention")
def attention(
    node: Node,
    x: Value,
    weights: Value,
    bias: Input = None,
    mask: Input = None,
    past: Input = None,
    attention_bias: Input = None,
    *_refused: None,
) -> list[Input]:
    projected = with_bias(node, multiplied(node, x, weights), bias).cast(x.dtype)
    return _self_attention(node, projected, mask, past, attention_bias)


@lowers("com.microsoft.QAttention")
def quantized_attention(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Input = None,
    x_zero: Input = None,
    weight_zero: Input = None,
    past: Input = None,
) -> list[Input]:
    left = QuantizedTensor.of_bytes(node, x, x_scale, x_zero, axis=-2)
    right = QuantizedTensor.of_bytes(node, weights, weight_scale, weight_zero, axis=-1)
    projected = with_bias(node, scaled_matmul(node, left, right), bias).cast(bias.dtype)
    return _self_attention(node, projected, mask, past, None)


def _unpacked(node: Node, x: Value, count: int) -> list[Value]:
    """From `[batch, length, heads, count, depth]`."""
    batch, length, _, _, depth = x.shape
    heads = node["num_heads"]
    x = node.fitted(x, [batch, length, heads, count, depth])
    return [x.narrow(3, i, 1).reshape([batch, length, heads * depth]) for i in range(count)]


def _operands(node: Node, query: Value, key: Input, value: Input) -> list[Value]:
    if key is not None and value is not None:
        return [query, key, value]
    if value is None and key is not None and key.rank == 5:
        return [query, *_unpacked(node, key, 2)]
    if value is None and key is None and query.rank == 5:
        return _unpacked(node, query, 3)
    raise Error("it needs a key and a value, or them packed in a query or a key of 5 axes")


@lowers("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: Node,
    query: Value,
    key: Input = None,
    value: Input = None,
    bias: Input = None,
    mask: Input = None,
    attention_bias: Input = None,
    past_key: Input = None,
    past_value: Input = None,
    *_refused: None,
) -> list[Value]:
    heads = node["num_heads"]
    query, key, value = parts = _operands(node, query, key, value)
    # Keys and values that come as heads are a cross attention's cache, and have their bias.
    is_cached = key.rank == value.rank == 4
    if is_cached and past_key is not None:
        raise Error("it takes no past_key with a key of 4 axes")
    if past_key is not None and not (node.gives(1) and node.gives(2)):
        raise Error("with a past, it must give present_key and present_value")
    if bias is not None:
        widths = [node.sizes.constant(x.shape[-1]) for x in parts]
        widths[1:] = [n * heads if is_cached else n for n in widths[1:]]
        query, key, value = (
            x if x.rank == 4 else with_bias(node, x, own).cast(x.dtype)
            for x, own in zip(parts, split_features(node, bias, widths), strict=True)
        )
    query = split_heads(node, query, heads)
    if not is_cached:
        key, value = split_heads(node, key, heads), split_heads(node, value, heads)
    key = with_any_length(node, key, query)
    value = node.fitted(value, [*key.shape[:-1], value.shape[-1]])
    past_key, past_value = past_of(node, past_key, past_value, key, value)
    if (earlier := past_key.shape[2]) != 0:
        key, value = (node.builder.concat(x, 2) for x in ([past_key, key], [past_value, value]))
    return [_attend(node, query, key, value, earlier, mask, attention_bias), key, value]
