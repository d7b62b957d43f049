"""Operators that put patches back into an image, or read it at places that tensors give."""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import reshaped, widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.contractions import multiplied
from transroad.frontends.onnx.lowerings.creation import extents
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.lowerings.windows import Geometry, biased
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, axes, flatten, product


@lowers("Col2Im")
def fold(node: Node, x: Value, image: Value, block: Value) -> Value:
    """Each pixel sums, over the taps, the one patch that has that tap on it."""
    taps = [*map(node.sizes.constant, node.elements(block))]
    shape = (x.shape[0], x.shape[1] // product(taps), *extents(node, node.elements(image)))
    geometry = Geometry(node, node.builder.full(shape, 0, x.dtype), taps)
    counts = geometry.outputs()
    x = node.fitted(x, [shape[0], shape[1] * product(taps), product(counts)])
    whole, at = (*shape, *taps), axes(len(shape) + len(taps))
    pixel, tap = at[2 : len(shape)], at[len(shape) :]
    steps = zip(pixel, tap, geometry.before, geometry.dilations, strict=True)
    starts = [*zip((i + pad - t * d for i, t, pad, d in steps), geometry.strides, strict=True)]
    patches = reshaped(widened(x), [*shape[:2], *taps, *counts])
    terms = patches.window(whole, [*at[:2], *tap, *(start // step for start, step in starts)])
    is_on_a_patch = node.builder.index(whole, sum(start % step for start, step in starts)).eq(0)
    total = is_on_a_patch.select(terms, 0).sum(range(len(shape), len(whole)))
    return total.reshape(shape).cast(x.dtype)


@lowers("MaxUnpool")
def max_unpool(node: Node, x: Value, places: Value, target: Value | None = None) -> Value:
    g = Geometry(node, x, node["kernel_shape"])
    spans = zip(g.sizes, g.strides, g.reaches, g.before, g.after, strict=True)
    inferred = [*x.shape[:2], *((n - 1) * step + reach - a - b for n, step, reach, a, b in spans)]
    shape = extents(node, node.elements(target) or inferred)
    zeros = node.builder.full([product(shape)], 0, x.dtype)
    return zeros.scatter(x, [node.fitted(places, x.shape)]).reshape(shape)


def _corners(x: Value, outer: Sequence[Size | Value], at: Sequence[Value]) -> list[Value]:
    """The terms of a linear interpolation on the last axes, with zeros around `x`."""
    terms = []
    for offsets in itertools.product((0, 1), repeat=len(at)):
        places, weights, tests = [], [], []
        for exact, offset, size in zip(at, offsets, x.shape[len(outer) :], strict=True):
            whole = exact.map(ge.FloorOp) + offset
            tests.append((whole >= 0) & (whole < size))
            places.append(tests[-1].select(whole, 0).cast(DType.int64))
            weights.append(1 - abs(exact - whole))
        term = widened(x.gather(at[0].shape, [*outer, *places])) * reduce(operator.mul, weights)
        terms.append(reduce(operator.and_, tests).select(term, 0))
    return terms


@lowers("RoiAlign")
def roi_align(node: Node, x: Value, boxes: Value, images: Value) -> Value:
    if (samples := node["sampling_ratio"]) < 1:
        raise Error("with sampling_ratio=0, its boxes decide how many samples it takes")
    mode = node.choice("coordinate_transformation_mode", None, "half_pixel", "output_half_pixel")
    (count,), bins = images.shape, (node["output_height"], node["output_width"])
    shape = (count, x.shape[1], *bins, samples, samples)
    column = [count, 1, 1, 1, 1, 1]
    boxes = widened(node.fitted(boxes, [count, 4])) * node["spatial_scale"]
    boxes = boxes - 0.5 if mode == "half_pixel" else boxes
    at, tests = [], []
    for axis, size in enumerate(x.shape[2:]):
        start, end = (boxes.narrow(1, i - axis, 1).reshape(column) for i in (1, 3))
        span = end - start if mode == "half_pixel" else (end - start).map(ge.MaximumOp, 1)
        bin, sample = (
            node.builder.index(shape, axes(6)[i + axis]).cast(span.dtype) for i in (2, 4)
        )
        width = span / bins[axis]
        place = start + bin * width + (sample + 0.5) * width / samples
        tests.append((place >= -1) & (place <= size))
        at.append(place.map(ge.MaximumOp, 0).map(ge.MinimumOp, size - 1))
    terms = _corners(x, [images.reshape(column), axes(2)[1]], at)
    is_inside = tests[0] & tests[1]
    if node.choice("mode", "avg", "max") == "avg":
        y: Value = is_inside.select(reduce(operator.add, terms), 0).sum([4, 5]) / samples**2
    else:  # of the weighted corners, as in ONNX's reference and ONNX Runtime
        y = is_inside.select(reduce(lambda a, b: a.map(ge.MaximumOp, b), terms), 0).max([4, 5])
    return y.reshape(shape[:4]).cast(x.dtype)


@lowers("DeformConv")
def deformable_convolution(
    node: Node,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    groups, shifts = node["group"] or 1, node["offset_group"] or 1
    batch, (filters, depth, *taps) = x.shape[0], w.shape
    x = node.fitted(x, (batch, groups * depth, *x.shape[2:]))
    geometry = Geometry(node, x, taps)
    counts, rank = geometry.outputs(), len(taps)
    shape = (batch, shifts, x.shape[1] // shifts, *taps, *counts)
    shared = (batch, shifts, 1, *taps, *counts)
    index = axes(len(shape))
    offsets = node.fitted(offsets, [batch, shifts * product(taps) * rank, *counts])
    offsets = widened(offsets).reshape([batch, shifts * product(taps), rank, *counts])
    at = []
    for axis in range(rank):
        start = index[3 + rank + axis] * geometry.strides[axis] - geometry.before[axis]
        regular = node.builder.index(shape, start + index[3 + axis] * geometry.dilations[axis])
        at.append(regular.cast(offsets.dtype) + offsets.narrow(2, axis, 1).reshape(shared))
    patches = reduce(operator.add, _corners(x, [index[0], flatten(index[1:3], shape[1:3])], at))
    if mask is not None:
        mask = node.fitted(mask, [batch, shifts * product(taps), *counts])
        patches = patches * widened(mask).reshape(shared)
    patches = patches.reshape([batch, groups, depth * product(taps), product(counts)])
    rows = widened(w).reshape([groups, filters // groups, depth * product(taps)])
    y = multiplied(node, rows, patches).reshape([batch, filters, *counts])
    return biased(node, y, bias).cast(x.dtype)
