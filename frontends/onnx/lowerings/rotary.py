"""ONNX Runtime's rotary embeddings."""

from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import take, widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.heads import depth_of, merge_heads, shape_of, split_heads
from transroad.frontends.onnx.lowerings.node import Node
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import axes


def rotated(
    node: Node, x: Value, positions: Value, cos: Value, sin: Value, is_interleaved: bool
) -> Value:
    """Turns a pair of each head's features for each column of the tables, and leaves the rest.

    `positions` broadcast to `[batch, length]`.
    """
    batch, heads, length, depth = x.shape
    pairs = node.sizes.constant(shape_of(cos, "cos_cache", 2)[1])
    if not node.sizes.holds(depth - 2 * pairs):
        raise Error(f"its tables turn {2 * pairs} features, but a head has {depth}")
    rows = positions.broadcast([batch, length]).reshape([batch, 1, length])
    cos, sin = (widened(take(node.fitted(y, [y.shape[0], pairs]), 0, rows)) for y in (cos, sin))
    start, step = (1, 2) if is_interleaved else (pairs, 1)
    real, imaginary = (widened(x.narrow(3, at, pairs, step)) for at in (0, start))
    parts = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    parts = [y.reshape([*y.shape, 1]) for y in parts] if is_interleaved else parts
    turned = node.builder.concat(parts, -1).reshape([batch, heads, length, 2 * pairs])
    turned = turned.named("rotary").cast(x.dtype)
    rest = depth - 2 * pairs
    return turned if rest == 0 else node.builder.concat([turned, x.narrow(3, 2 * pairs, rest)], 3)


@lowers("com.microsoft.RotaryEmbedding")
def rotary_embedding(node: Node, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    node.choice("scale", 1.0)
    node.choice("is_packed_batching", 0)
    shape_of(x, "input", 3, 4)
    turned = 2 * node.sizes.constant(shape_of(cos, "cos_cache", 2)[1])
    if (wanted := node["rotary_embedding_dim"]) not in (0, turned):
        raise Error(f"rotary_embedding_dim={wanted}, but its tables turn {turned} features")
    heads = x
    if x.rank == 3:
        count = node["num_heads"] if wanted else node["num_heads"] or depth_of(node, x, turned)
        heads = split_heads(node, x, count)
    batch, count, length, depth = heads.shape
    node.choice("num_heads", 0, node.sizes.constant(count))
    if not wanted and not node.sizes.equal(depth, turned):
        raise Error(f"it needs rotary_embedding_dim to turn {turned} of a head's {depth} features")
    if positions.rank == 2:
        positions = node.fitted(positions, [batch, length])
    else:
        first = node.fitted(positions, [1] * min(positions.rank, 1)).cast(DType.int64)
        positions = first + node.builder.index([length], axes(1)[0])
    result = rotated(node, heads, positions, cos, sin, node.choice("interleaved", 0, 1) == 1)
    return merge_heads(result) if x.rank == 3 else result
