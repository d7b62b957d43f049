"""The heads of ONNX Runtime's attentions, as `[batch, heads, length, depth]`."""

import math
from collections.abc import Sequence
from itertools import accumulate

from transroad.dialects.ge.builder import Value
from transroad.frontends.onnx.lowerings.node import Node
from transroad.support.errors import Error
from transroad.support.index import Shape


def shape_of(x: Value, name: str, *ranks: int) -> Shape:
    if x.rank not in ranks:
        raise Error(f"its {name} has {x.rank} axes, not {' or '.join(map(str, ranks))}")
    return x.shape


def depth_of(node: Node, x: Value, heads: int) -> int:
    width = node.sizes.constant(x.shape[-1])
    if not 0 < heads <= width or width % heads:
        raise Error(f"{width} features do not make {heads} heads")
    return width // heads


def split_features(node: Node, x: Value, widths: Sequence[int]) -> list[Value]:
    x = node.fitted(x, [*x.shape[:-1], sum(widths)])
    ends = accumulate(widths)
    return [x.narrow(-1, end - width, width) for end, width in zip(ends, widths, strict=True)]


def split_heads(node: Node, x: Value, heads: int) -> Value:
    """From `[batch, length, features]`."""
    batch, length, _ = shape_of(x, "query, key or value", 3)
    depth = depth_of(node, x, heads)
    x = node.fitted(x, [batch, length, heads * depth])
    return x.reshape([batch, length, heads, depth]).transpose([0, 2, 1, 3])


def merge_heads(x: Value) -> Value:
    batch, heads, length, depth = x.shape
    return x.transpose([0, 2, 1, 3]).reshape([batch, length, heads * depth])


def with_any_length(node: Node, x: Value, like: Value) -> Value:
    """`x`, which may differ from `like` only in its length."""
    length = shape_of(x, "key, value or past", like.rank)[-2]
    return node.fitted(x, [*like.shape[:-2], length, like.shape[-1]])


def past_of(
    node: Node, past_key: Value | None, past_value: Value | None, key: Value, value: Value
) -> tuple[Value, Value]:
    """A past that is left out is an empty one."""
    if past_key is None and past_value is None:
        return key.narrow(2, 0, 0), value.narrow(2, 0, 0)
    if past_key is None or past_value is None:
        raise Error("it needs both past_key and past_value, or neither")
    past_key = with_any_length(node, past_key, key)
    return past_key, node.fitted(past_value, [*past_key.shape[:-1], value.shape[-1]])


def scale_of(node: Node, query: Value) -> float:
    return node["scale"] or 1 / math.sqrt(node.sizes.constant(query.shape[-1]))
