"""Convolutions and pooling."""

from collections.abc import Callable, Sequence

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.dialects.ge.convolving import convolve, swap_channels
from transroad.dialects.ge.pooling import Pool
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.onnx.lowerings.creation import extents
from transroad.frontends.onnx.lowerings.node import Node, along_axis
from transroad.frontends.onnx.lowerings.norms import norm
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, axes, ceil_div, flatten


class Geometry:
    """Where the windows of a node lie on the spatial axes of `x`."""

    def __init__(self, node: Node, x: Value, taps: Sequence[Size]):
        self._node = node
        self.sizes = x.shape[2:]
        count = x.rank - 2
        self.strides: list[int] = node["strides"] or [1] * count
        self.dilations: list[int] = node["dilations"] or [1] * count
        self.reaches = [(t - 1) * d + 1 for t, d in zip(taps, self.dilations, strict=True)]
        self.mode = (
            node.choice("auto_pad", None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER") or "NOTSET"
        )
        pads = node["pads"] if node["pads"] and self.mode == "NOTSET" else [0] * 2 * count
        self.before: list[Size] = [*pads[:count]]
        self.after: list[Size] = [*pads[count:]]
        if min(*self.strides, *self.dilations, *map(node.sizes.hint, taps)) < 1:
            raise Error("its kernel, strides and dilations must be positive")

    def share(self, axis: int, total: Size) -> None:
        """Splits `total` padding between both ends. The mode says which gets an odd element."""
        short, long = total // 2, total - total // 2
        is_upper = self.mode == "SAME_UPPER"
        self.before[axis], self.after[axis] = (short, long) if is_upper else (long, short)

    def outputs(self) -> list[Size]:
        counts, sizes = [], self._node.sizes
        for axis, (size, stride) in enumerate(zip(self.sizes, self.strides, strict=True)):
            reach = self.reaches[axis]
            if self.mode.startswith("SAME"):
                self.share(
                    axis, sizes.maximum((ceil_div(size, stride) - 1) * stride + reach - size, 0)
                )
            room = size + self.before[axis] + self.after[axis] - reach
            last = room // stride
            if self._node["ceil_mode"] and self.mode == "NOTSET":  # none may start in the padding
                last = sizes.minimum(
                    ceil_div(room, stride), (size + self.before[axis] - 1) // stride
                )
            counts.append(last + 1)
        return [*extents(self._node, counts)]

    def steps(self) -> list[Sequence[Size]]:
        return [self.strides, [*map(self._node.sizes.constant, self.before)], self.dilations]


def convolved(node: Node, x: Value, w: Value) -> Value:
    """Unrounded, and without a bias."""
    x = node.fitted(x, (x.shape[0], node["group"] * w.shape[1], *x.shape[2:]))
    geometry = Geometry(node, x, w.shape[2:])
    return convolve(x, w, [x.shape[0], w.shape[0], *geometry.outputs()], geometry.steps())


def biased(node: Node, y: Value, bias: Value | None) -> Value:
    return y + along_axis(node, bias, y, 1) if bias is not None else y


@lowers("Conv")
def convolution(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    return biased(node, convolved(node, x, w), bias).cast(x.dtype)


@lowers("ConvTranspose")
def transposed_convolution(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    x = node.fitted(x, (x.shape[0], w.shape[0], *x.shape[2:]))
    geometry = Geometry(node, x, w.shape[2:])
    count = x.rank - 2
    shape = []
    for axis, (size, stride) in enumerate(zip(geometry.sizes, geometry.strides, strict=True)):
        whole = (size - 1) * stride + geometry.reaches[axis]
        whole += node["output_padding"][axis] if node["output_padding"] else 0
        if node["output_shape"] or geometry.mode.startswith("SAME"):
            wanted = node["output_shape"][axis - count] if node["output_shape"] else size * stride
            if geometry.mode == "NOTSET":  # what is missing then comes at the end
                whole = node.sizes.maximum(whole, wanted)
            geometry.share(axis, whole - wanted)
        shape.append(whole - geometry.before[axis] - geometry.after[axis])
    w = swap_channels(w, node["group"])
    y = convolve(x, w, [x.shape[0], w.shape[0], *extents(node, shape)], geometry.steps(), True)
    return biased(node, y, bias).cast(x.dtype)


def _pool(node: Node, x: Value) -> tuple[Pool, Geometry]:
    geometry = Geometry(node, x, taps := node["kernel_shape"])
    shape = (*x.shape[:2], *geometry.outputs())
    return Pool(
        shape, len(taps), taps, geometry.strides, geometry.before, geometry.dilations
    ), geometry


@lowers("MaxPool")
def max_pool(node: Node, x: Value) -> list[Value]:
    pool, _ = _pool(node, x)
    patches = pool.patches(x, x.dtype.limits[0])
    index = axes(x.rank)
    best = patches.max(pool.over).named("max_pool")
    shape = pool.shape[: x.rank]
    if not node.gives(1):
        return [best.reshape(shape)]
    places = pool.patches(node.builder.index(x.shape, flatten(index, x.shape)), -1)
    is_best = (patches.eq(best) | patches.ne(patches)) & (places >= 0)
    found = is_best.select(places, DType.int64.limits[1]).min(pool.over).reshape(shape)
    if node["storage_order"]:
        order = [0, 1, *range(x.rank - 1, 1, -1)]
        place = flatten(tuple(index[a] for a in order), tuple(x.shape[a] for a in order))
        found = compositions.take(
            node.builder.index(x.shape, place).reshape([x.spec.numel]), 0, found
        )
    return [best.reshape(shape), found]


@lowers("AveragePool")
def average_pool(node: Node, x: Value) -> Value:
    pool, geometry = _pool(node, x)
    total = pool.patches(widened(x), 0).sum(pool.over).named("average_pool")
    count = node.builder.full([], 1, DType.int64)
    for axis, taps in enumerate(node["kernel_shape"]):
        low, high = (
            (geometry.before[axis], geometry.after[axis]) if node["count_include_pad"] else (0, 0)
        )
        step = geometry.dilations[axis]
        end = (pool.shape[2 + axis] - 1) * geometry.strides[axis] + geometry.reaches[axis]
        may_differ = node["count_include_pad"] and node["ceil_mode"] and step > 1
        if may_differ and not node.sizes.holds(low + x.shape[2 + axis] + high - end):
            raise Error("ONNX and ONNX Runtime count a dilated window past the padding differently")
        start = axes(total.rank)[2 + axis] * geometry.strides[axis] - geometry.before[axis]
        skipped, reached = (
            node.builder.index(total.shape, end - start + step - 1).map(ge.MaximumOp, 0) / step
            for end in (-low, x.shape[2 + axis] + high)
        )
        count = count * (reached.map(ge.MinimumOp, taps) - skipped)
    return (total / count.cast(total.dtype)).cast(x.dtype).reshape(pool.shape[: x.rank])


@lowers("LpPool")
def norm_pool(node: Node, x: Value) -> Value:
    pool, _ = _pool(node, x)
    y = norm(pool.patches(widened(x), 0), node["p"], pool.over)
    return y.cast(x.dtype).reshape(pool.shape[: x.rank])


def over_space(name: str, formula: Callable[[Node, Value, Sequence[int]], Value]) -> Lowering:
    return Lowering([name], lambda node, x: formula(node, x, range(2, x.rank)).cast(x.dtype))


GLOBAL_POOLS = [
    over_space("GlobalAveragePool", lambda node, x, over: compositions.mean(x, over)),
    over_space("GlobalMaxPool", lambda node, x, over: x.max(over)),
    over_space("GlobalLpPool", lambda node, x, over: norm(widened(x), node["p"], over)),
]
