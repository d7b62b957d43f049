"""Operators that move elements by a rule."""

import itertools
from collections.abc import Sequence

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.creation import extents, scalar_for
from transroad.frontends.onnx.lowerings.node import Node
from transroad.support.errors import Error
from transroad.support.index import Size, axes, ceil_div, product

FAR = 1 << 62
"""Exporters write a slice's open end as the greatest int64, or nearly."""


def reshaped(node: Node, x: Value, shape: Sequence[Size]) -> Value:
    if not node.sizes.equal(product(shape), x.spec.numel):
        old, new = ([*map(node.sizes.hint, sizes)] for sizes in (x.shape, shape))
        raise Error(f"cannot reshape {old} to {new}")
    return compositions.reshaped(x, shape)


@lowers("Reshape")
def reshape(node: Node, x: Value, target: Value) -> Value:
    shape = node.elements(target)
    for axis, n in enumerate(shape):
        if not node.sizes.depends_on_data(n):
            shape[axis] = n if node.sizes.holds(n - 1) else node.sizes.constant(n)
        elif not node["allowzero"] and x.shape[axis : axis + 1] != (n,):
            # A 0 stands for the old size, so that must be 0 too.
            node.sizes.require((n - 1) * (x.shape[axis] if axis < x.rank else 1))
    if not node["allowzero"]:
        shape = [x.shape[axis] if n == 0 else n for axis, n in enumerate(shape)]
    if -1 in shape:
        shape[shape.index(-1)] = x.spec.numel // product(n for n in shape if n != -1)
    return reshaped(node, x, extents(node, shape))


@lowers("Flatten")
def flat(node: Node, x: Value) -> Value:
    return x.reshape([product(x.shape[: node["axis"]]), product(x.shape[node["axis"] :])])


@lowers("Squeeze")
def squeeze(node: Node, x: Value, over: Value | None = None) -> Value:
    dropped = node.axes(x.rank, over)
    if not dropped and over is None:
        dropped = [axis for axis, n in enumerate(x.shape) if node.sizes.equal(n, 1)]
    x = node.fitted(x, [1 if axis in dropped else n for axis, n in enumerate(x.shape)])
    return x.reshape([n for axis, n in enumerate(x.shape) if axis not in dropped])


@lowers("Unsqueeze")
def unsqueeze(node: Node, x: Value, over: Value | None = None) -> Value:
    rank = x.rank + len(node.listed("axes", over))
    old = iter(x.shape)
    added = node.axes(rank, over)
    return x.reshape([1 if axis in added else next(old) for axis in range(rank)])


@lowers("Transpose")
def transpose(node: Node, x: Value) -> Value:
    return x.transpose(node["perm"] or range(x.rank)[::-1])


@lowers("Expand")
def expand(node: Node, x: Value, target: Value) -> Value:
    shape = node.common_shape(x.shape, wanted := extents(node, node.elements(target)))
    node.fitted(node.builder.full(wanted, 0, x.dtype), shape, may_repeat=True)
    return node.fitted(x, shape, may_repeat=True).broadcast(shape)


@lowers("Tile")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    pairs = [*zip(extents(node, node.elements(repeats)), x.shape, strict=True)]
    spread = x.reshape([n for size in x.shape for n in (1, size)])
    return spread.broadcast([n for pair in pairs for n in pair]).reshape([*map(product, pairs)])


def joined(node: Node, parts: Sequence[Value], axis: int) -> Value:
    axis = parts[0].axis(axis)
    # Exporters start an empty cache as a tensor of shape [0], whatever the others' rank.
    parts = [x for x in parts if x.shape != (0,)] or parts
    first = parts[0].shape
    fitted = [node.fitted(x, (*first[:axis], x.shape[axis], *first[axis + 1 :])) for x in parts]
    return node.builder.concat(fitted, axis)


@lowers("Concat")
def concat(node: Node, *parts: Value) -> Value:
    return joined(node, parts, node["axis"])


def pieces(node: Node, x: Value, lengths: Sequence[Size]) -> list[Value]:
    if not node.sizes.equal(sum(extents(node, lengths)), x.shape[node["axis"]]):
        raise Error(f"pieces of {[*map(node.sizes.hint, lengths)]} do not make up {x.spec}")
    starts = itertools.accumulate(lengths, initial=0)
    return [x.narrow(node["axis"], *span) for span in zip(starts, lengths, strict=False)]


@lowers("Split")
def split(node: Node, x: Value, given: Value | None = None) -> list[Value]:
    count = len(node.proto.output)
    total = x.shape[node["axis"]]
    share = ceil_div(total, count)
    even = [*[share] * (count - 1), total - share * (count - 1)]
    return pieces(node, x, node.listed("split", given) or even)


@lowers("Slice")
def sliced(
    node: Node,
    x: Value,
    starts: Value,
    ends: Value,
    over: Value | None = None,
    steps: Value | None = None,
) -> Value:
    sizes = node.sizes
    firsts = node.elements(starts)
    lasts = node.elements(ends)
    strides = [*map(sizes.constant, node.elements(steps))] or [1] * len(firsts)
    chosen = node.axes(x.rank, over) or range(len(firsts))

    def clamped(position: Size, size: Size, least: int, most: Size) -> Size:
        if isinstance(position, int) and abs(position) >= FAR:
            return most if position > 0 else least
        position = position if sizes.holds(position) else position + size
        return sizes.minimum(sizes.maximum(position, least), most)

    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        size, back = x.shape[axis], int(step < 0)
        start = clamped(first, size, 0, size - back)
        end = clamped(last, size, -back, size - back)
        span = sizes.maximum(start - end if back else end - start, 0)
        length = ceil_div(span, abs(step))
        x = x.narrow(axis, start, length, step if length != 1 else 1)
    return x


@lowers("Pad")
def pad(
    node: Node, x: Value, widths: Value, fill: Value | None = None, over: Value | None = None
) -> Value:
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    amounts = node.elements(widths)
    chosen = node.axes(x.rank, over) or range(x.rank)
    half = len(chosen)
    for axis, before, after in zip(chosen, amounts[:half], amounts[half:], strict=True):
        (length,) = extents(node, [before + x.shape[axis] + after])
        front, back = (-node.sizes.minimum(n, 0) for n in (before, after))
        if mode == "constant":
            value = scalar_for(x, fill) if fill is not None and fill.spec.numel else 0
            padded = compositions.pad(x, axis, before + front, after + back, value)
            x = padded.narrow(axis, front, length)
        elif before != 0 or after != 0:
            kept = x.narrow(axis, front, extents(node, [x.shape[axis] - front - back])[0])
            x = _continued(node, kept, axis, before + front, length)
    return x


def _continued(node: Node, x: Value, axis: int, before: Size, length: Size) -> Value:
    at = node.builder.index([length], axes(1)[0] - before)
    size = x.shape[axis]
    if node["mode"] == "wrap":
        at = compositions.remainder(at, node.builder.full([], size, at.dtype))
    elif node["mode"] == "reflect" and node.sizes.holds(size - 2):
        at = -abs(abs(at).map(ge.RemOp, 2 * size - 2) - (size - 1)) + (size - 1)
    return compositions.take(x, axis, at.map(ge.MaximumOp, 0).map(ge.MinimumOp, size - 1))


@lowers("DepthToSpace")
def depth_to_space(node: Node, x: Value) -> Value:
    batch, depth, height, width = x.shape
    block = node["blocksize"]
    channels = depth // block**2
    if node["mode"] == "CRD":
        x = reshaped(node, x, [batch, channels, block, block, height, width])
        x = x.transpose([0, 1, 4, 2, 5, 3])
    else:
        x = reshaped(node, x, [batch, block, block, channels, height, width])
        x = x.transpose([0, 3, 4, 1, 5, 2])
    return x.reshape([batch, channels, height * block, width * block])


@lowers("SpaceToDepth")
def space_to_depth(node: Node, x: Value) -> Value:
    batch, channels, height, width = x.shape
    block = node["blocksize"]
    x = reshaped(node, x, [batch, channels, height // block, block, width // block, block])
    x = x.transpose([0, 1, 3, 5, 2, 4] if node["mode"] == "CRD" else [0, 3, 5, 1, 2, 4])
    return x.reshape([batch, channels * block**2, height // block, width // block])
