"""Operators that read between the elements of a tensor."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.creation import extents
from transroad.frontends.onnx.lowerings.node import Node
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, axes

RADII = {"linear": 1, "cubic": 2}
FINEST_SCALE = 64
"""The greatest denominator of a scale that counts as exact."""


def _weight(distance: Value, mode: str, a: float) -> Value:
    d = abs(distance)
    if mode == "linear":
        return compositions.relu(1 - d)
    far = (d < 2).select(((d - 5) * d + 8) * d * a - 4 * a, 0)
    return (d <= 1).select(((a + 2) * d - (a + 3)) * d * d + 1, far)


def _clamped(at: Value, size: Size) -> Value:
    return at.map(ge.MaximumOp, 0).map(ge.MinimumOp, size - 1)


@lowers("Resize")
def resize(
    node: Node,
    x: Value,
    region: Value | None = None,
    scales: Value | None = None,
    target: Value | None = None,
) -> Value:
    over = node.axes(x.rank) or range(x.rank)
    mode = node.choice("mode", "nearest", *RADII)
    is_cropped = node["coordinate_transformation_mode"] == "tf_crop_and_resize"
    if mode != "nearest" and not x.dtype.is_float:
        raise Error("it interpolates integers")
    y = x if mode == "nearest" else widened(x)
    is_outside = None
    plans = _plans(node, [x.shape[axis] for axis in over], scales, target)
    for position, (axis, (new, scale)) in enumerate(zip(over, plans, strict=True)):
        old, ends = x.shape[axis], None
        if is_cropped and region is not None:
            ends = [
                region.narrow(0, i, 1).cast(DType.float64) for i in (position, position + len(over))
            ]
        elif new == old and scale in (None, 1):
            continue
        at = _coordinates(node, old, new, scale, ends)
        y = _nearest(node, y, axis, at) if mode == "nearest" else _blended(node, y, axis, at, scale)
        if ends:
            is_off = ((at < 0) | (at > old - 1)).reshape([new, *[1] * (x.rank - 1 - axis)])
            is_outside = is_outside | is_off if is_outside is not None else is_off
    return (
        is_outside.select(node["extrapolation_value"], y) if is_outside is not None else y
    ).cast(x.dtype)


def _plans(
    node: Node, old: Sequence[Size], scales: Value | None, target: Value | None
) -> list[tuple[Size, float | None]]:
    """Each axis's new size, and its scale unless that is the ratio of the sizes."""
    policy = node.choice("keep_aspect_ratio_policy", None, "stretch", "not_larger", "not_smaller")
    if wanted := extents(node, node.elements(target)):
        if policy in (None, "stretch"):
            return [(size, None) for size in wanted]
        sizes = [*map(node.sizes.constant, old)]
        ratios = (node.sizes.constant(b) / a for a, b in zip(sizes, wanted, strict=True))
        ratio = min(ratios) if policy == "not_larger" else max(ratios)
        return [(int(ratio * size + 0.5), ratio) for size in sizes]
    if min(factors := node.elements(scales)) <= 0:
        raise Error(f"its scales {factors} are not positive")
    return [(_scaled(node, size, x), x) for size, x in zip(old, factors, strict=True)]


def _scaled(node: Node, size: Size, scale: float) -> Size:
    """It stays symbolic for a scale such as 0.5, whose product needs no rounding."""
    top, bottom = scale.as_integer_ratio()
    if bottom <= FINEST_SCALE:
        return size * top // bottom
    scaled: Size = node.number(
        (node.builder.full([], size, DType.float32) * scale).cast(DType.int64)
    )
    return scaled


def _coordinates(
    node: Node, old: Size, new: Size, scale: float | None, ends: Sequence[Value] | None
) -> Value:
    """Where each new element lies among the old ones."""
    at = node.builder.index([new], axes(1)[0]).cast(DType.float64)

    def shrunk(x: Value) -> Value:
        """A scale is a float32, and only at that precision is 3 / 0.6 as much as 5."""
        return (x / scale).cast(DType.float32).cast(x.dtype) if scale else x * old / new

    match node["coordinate_transformation_mode"]:
        case "pytorch_half_pixel" | "align_corners" if node.sizes.equal(new, 1):
            return at
        case "half_pixel" | "pytorch_half_pixel":
            return shrunk(at + 0.5) - 0.5
        case "half_pixel_symmetric":
            return (
                shrunk(at + 0.5) - 0.5 + (-shrunk(node.builder.full([], new, at.dtype)) + old) / 2
            )
        case "asymmetric":
            return shrunk(at)
        case "tf_half_pixel_for_nn":
            return shrunk(at + 0.5)
        case "align_corners":
            return at * (old - 1) / (new - 1)
        case "tf_crop_and_resize" if ends:
            share = at + 0.5 if node.sizes.equal(new, 1) else at / (new - 1)
            return (ends[0] + share * (ends[1] - ends[0])) * (old - 1)
    raise Error(f"the coordinates {node['coordinate_transformation_mode']!r} are not supported")


def _nearest(node: Node, x: Value, axis: int, at: Value) -> Value:
    rule = node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if rule.startswith("round"):
        at, rule = (at - 0.5, "ceil") if rule.endswith("floor") else (at + 0.5, "floor")
    whole = at.map(ge.FloorOp if rule == "floor" else ge.CeilOp).cast(DType.int64)
    return compositions.take(x, axis, _clamped(whole, x.shape[axis]))


def _blended(node: Node, x: Value, axis: int, at: Value, scale: float | None) -> Value:
    mode = node["mode"]
    size = x.shape[axis]
    stretch = 1.0
    if node["antialias"]:
        stretch = min(scale or node.sizes.constant(at.shape[0]) / node.sizes.constant(size), 1)
    radius = math.ceil(RADII[mode] / stretch)
    base = at.map(ge.FloorOp)
    taps = [base + offset for offset in range(1 - radius, 1 + radius)]
    weights = [_weight((tap - at) * stretch, mode, node["cubic_coeff_a"]) for tap in taps]
    if node["exclude_outside"]:
        weights = [
            ((tap >= 0) & (tap < size)).select(w, 0) for tap, w in zip(taps, weights, strict=True)
        ]
    total = reduce(operator.add, weights)
    terms = (
        compositions.take(x, axis, _clamped(tap.cast(DType.int64), size))
        * (weight / total).cast(x.dtype).reshape([*at.shape, *[1] * (x.rank - 1 - axis)])
        for tap, weight in zip(taps, weights, strict=True)
    )
    return reduce(operator.add, terms)


@lowers("GridSample")
def grid_sample(node: Node, x: Value, grid: Value) -> Value:
    mode = node.choice("mode", "nearest", "linear", "cubic", "bilinear", "bicubic").removeprefix(
        "bi"
    )
    count = x.rank - 2
    wide = x.dtype.arithmetic if x.dtype.is_float else DType.float32
    grid = node.fitted(grid, (x.shape[0], *grid.shape[1:-1], count)).cast(wide)
    shape = (*x.shape[:2], *grid.shape[1:-1])
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid.narrow(-1, count - 1 - axis, 1).reshape([shape[0], 1, *shape[2:]])
        at = (unit + 1) / 2 * (size - 1) if node["align_corners"] else ((unit + 1) * size - 1) / 2
        taps.append(_taps(node, at, size, mode))
    terms = []
    for corner in itertools.product(*taps):
        term = x.gather(shape, [*axes(2), *(place for place, _ in corner)]).cast(wide)
        weight = reduce(operator.mul, (weight for _, weight in corner))
        terms.append(weight.eq(0).select(0, term * weight))
    return reduce(operator.add, terms).cast(x.dtype)


def _taps(node: Node, at: Value, size: Size, mode: str) -> list[tuple[Value, Value]]:
    """The elements around `at` on one axis, and their weights."""
    padding = node.choice("padding_mode", "zeros", "border", "reflection")

    def brought_in(at: Value) -> Value:
        if padding == "reflection" and node.sizes.holds(size - 2):
            border, span = (0.0, size - 1) if node["align_corners"] else (0.5, size)
            at = -abs(abs(at + border).map(ge.RemOp, 2 * span) - span) + span - border
        return _clamped(at, size)

    at = at if padding == "zeros" or mode == "cubic" else brought_in(at)
    if mode == "nearest":
        pairs = [(at.map(ge.RoundOp), node.builder.full([], 1, at.dtype))]
    else:
        places = [at.map(ge.FloorOp) + offset for offset in range(1 - RADII[mode], 1 + RADII[mode])]
        pairs = [(place, _weight(place - at, mode, -0.75)) for place in places]
    if padding == "zeros":
        pairs = [(place, ((place >= 0) & (place < size)).select(w, 0)) for place, w in pairs]
    return [(_clamped(brought_in(place).cast(DType.int64), size), w) for place, w in pairs]
