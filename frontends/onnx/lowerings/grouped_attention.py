"""ONNX Runtime's `GroupQueryAttention`, in which each row of a batch has a length of its own.

A row's tokens fill the cache from its first slot on. The lengths are data, so they take no build.
Only the total decides a shape: a past that is shorter grows to it, and any other is a buffer.
"""

import math

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.dialects.ge.folding import constant, index_expression
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.heads import (
    depth_of,
    merge_heads,
    past_of,
    scale_of,
    split_features,
    split_heads,
)
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.lowerings.rotary import rotated
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, axes

Input = Value | None


@lowers("com.microsoft.GroupQueryAttention")
def group_query_attention(
    node: Node,
    query: Value,
    key: Input,
    value: Input,
    past_key: Input,
    past_value: Input,
    last_slots: Value,
    total_length: Value,
    cos: Input = None,
    sin: Input = None,
    position_ids: Input = None,
    bias: Input = None,
    sink: Input = None,
    _k_scale: None = None,
    _v_scale: None = None,
    _q_norm_weight: None = None,
    _k_norm_weight: None = None,
    counts: Input = None,
) -> list[Value]:
    for name in ("kv_cache_bit_width", "qk_output", "sliding_window_cache"):
        node.choice(name, 0)
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, "NONE")
    query, key, value = _heads(node, query, key, value)
    batch, heads, length, _ = query.shape
    past_key, past_value = past_of(node, past_key, past_value, key, value)
    total = _total(node, total_length, past_key.shape[2] + length)
    slots = node.sizes.maximum(total, past_key.shape[2])

    ends = _by_row(node, last_slots, batch) + 1
    new = ends.map(ge.MinimumOp, length) if counts is None else _by_row(node, counts, batch)
    starts = ends - new
    steps = node.builder.index([length, 1], axes(2)[0])
    places = starts + steps

    if node.choice("do_rotary", 0, 1):
        if cos is None or sin is None:
            raise Error("do_rotary=1 needs cos_cache and sin_cache")
        positions = places
        if position_ids is not None:
            positions = node.fitted(position_ids, [batch, length]).reshape(places.shape)
        if counts is not None:  # padding may reach past the tables
            positions = (steps < new).select(positions, 0)
        elif position_ids is not None:  # a prompt counts on from the very first
            is_prompt = node.builder.index([], total - length).eq(0)
            first = positions.narrow(0, 0, 1).narrow(2, 0, 1)
            positions = is_prompt.select(first + steps, positions)
        tables = cos, sin, node.choice("rotary_interleaved", 0, 1) == 1
        positions = positions.reshape([batch, length])
        query, key = (rotated(node, x, positions, *tables) for x in (query, key))

    # Lengths that the past or the total do not bear out become bad indices, which fail the call.
    is_sound = (new >= 0) & (new <= length) & (starts <= past_key.shape[2]) & (ends <= total)
    targets = is_sound.select(places, -1)
    key = _appended(past_key, key, starts, targets, slots)
    value = _appended(past_value, value, starts, targets, slots)

    if bias is None:
        bias = node.builder.full([], 0, DType.float32)
    else:
        bias = node.fitted(bias, [batch, heads, length, total], may_repeat=True)
        bias = widened(bias.broadcast([*bias.shape[:-1], total]))
        bias = compositions.pad(bias, -1, 0, slots - total)
    bias = _shown(node, places, ends, slots).select(bias, -math.inf)
    return [merge_heads(_attend(node, query, key, value, bias, sink)), key, value]


def _heads(node: Node, query: Value, key: Input, value: Input) -> list[Value]:
    heads, shared = node["num_heads"], node["kv_num_heads"]
    if shared < 1 or heads % shared:
        raise Error(f"num_heads={heads} is no multiple of kv_num_heads={shared}")
    if key is None and value is None:
        depth = depth_of(node, query, heads + 2 * shared)
        query, key, value = split_features(
            node, query, [n * depth for n in (heads, shared, shared)]
        )
    if key is None or value is None:
        raise Error("it needs both a key and a value, or both packed in its query")
    query = split_heads(node, query, heads)
    shape = query.shape[0], shared, *query.shape[2:]
    return [query, *(node.fitted(split_heads(node, x, shared), shape) for x in (key, value))]


def _total(node: Node, x: Value, typical: Size) -> Size:
    """Unless shapes give it, each call binds it. To specialise would take a build for each step."""
    source = op.source if isinstance(op := x.ssa.owner, ge.CastOp) else x.ssa
    if constant(source) is None and index_expression(source) is None:
        return node.sizes.bind(x, node.sizes.hint(typical))
    total: Size = node.number(x)
    return total


def _by_row(node: Node, x: Value, batch: Size) -> Value:
    numbers = node.fitted(x.reshape([x.spec.numel]), [batch])
    return numbers.cast(DType.int64).reshape([batch, 1, 1, 1])


def _appended(past: Value, new: Value, starts: Value, places: Value, slots: Size) -> Value:
    """Each row's past up to its start, then what is new, and zeros in the other slots."""
    grown = compositions.pad(past, 2, 0, slots - past.shape[2])
    kept = (past.builder.index([slots, 1], axes(2)[0]) < starts).select(grown, 0)
    return kept.scatter(new, compositions.along(kept, 2, places)).named("present")


def _shown(node: Node, places: Value, ends: Value, slots: Size) -> Value:
    """Which slots the query at each place sees."""
    slot = node.builder.index([slots], axes(1)[0])
    if not node.choice("causal", 0, 1):
        node.choice("local_window_size", -1)
        return slot < ends
    is_shown: Value = (slot < ends) & (slot <= places)
    if (window := node["local_window_size"]) > 0:
        is_shown &= slot > places - window
    else:
        node.choice("local_window_size", -1)
    return is_shown


def _for_each_head(x: Value, heads: Size) -> Value:
    batch, shared, *rest = x.shape
    grouped = x.reshape([batch, shared, 1, *rest])
    return grouped.broadcast([batch, shared, heads // shared, *rest]).reshape([batch, heads, *rest])


def _attend(node: Node, query: Value, key: Value, value: Value, bias: Value, sink: Input) -> Value:
    heads, scale = query.shape[1], scale_of(node, query)
    key, value = _for_each_head(key, heads), _for_each_head(value, heads)
    if (cap := node["softcap"]) > 0:
        # The fused op cannot cap its scores, so it gets them as a bias, and adds nothing to them.
        scores = query.matmul(key.T, DType.float32)
        bias = (scores * (scale / cap)).map(ge.TanhOp) * cap + bias
        query, key = (node.builder.full([*x.shape[:-1], 1], 0, x.dtype) for x in (query, key))
    result, log_sum_exp = node.builder.attention(query, key, value, bias, scale, causal=False)
    result.named("attention")
    if sink is None and node["smooth_softmax"] != 1:
        return result
    # A sink is one more score in the softmax, of a key whose value is zero.
    lead = log_sum_exp.reshape([*log_sum_exp.shape, 1])
    if sink is not None:
        lead -= widened(node.fitted(sink, [heads])).reshape([heads, 1, 1])
    return (widened(result) * compositions.sigmoid(lead)).cast(result.dtype)
