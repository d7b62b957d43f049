"""Operators whose results' sizes depend on data."""

from functools import partial

from transroad.dialects import ge
from transroad.dialects.ge import selecting
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import along, argsort, take
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes, product


def _at_most(node: Node, size: Size) -> selecting.Bind:
    return partial(node.sizes.bind, hint=max(node.sizes.hint(size), 2))


def _true_positions(node: Node, mask: Value) -> Value:
    return selecting.nonzero(mask, _at_most(node, mask.spec.numel))


@lowers("NonZero")
def nonzero(node: Node, x: Value) -> Value:
    positions = _true_positions(node, x.cast(DType.bool))
    row = positions.reshape([1, *positions.shape])
    if not x.rank:
        return row.narrow(0, 0, 0)
    return node.builder.concat(selecting.coordinates(row, x.shape), 0)


@lowers("Compress")
def compress(node: Node, x: Value, condition: Value) -> Value:
    if node["axis"] is None:
        x = x.reshape([x.spec.numel])
    axis = axis_of(node["axis"] or 0, x.rank)
    condition = condition.narrow(0, 0, node.sizes.minimum(condition.shape[0], x.shape[axis]))
    return take(x, axis, _true_positions(node, condition))


@lowers("Unique")
def unique(node: Node, x: Value) -> list[Value]:
    if node["axis"] is None:
        x = x.reshape([x.spec.numel])
    axis = axis_of(node["axis"] or 0, x.rank)
    rows = x.transpose([axis, *(a for a in range(x.rank) if a != axis)])
    rows = rows.reshape([rows.shape[0], product(rows.shape[1:])])
    firsts, inverse, counts = selecting.unique(rows, _at_most(node, rows.shape[0]))
    if not node["sorted"]:
        order = argsort(firsts, 0, descending=False)
        places = order.scatter(node.builder.index(order.shape, axes(1)[0]), [order])
        firsts, counts = take(firsts, 0, order), take(counts, 0, order)
        inverse = take(places, 0, inverse)
    return [take(x, axis, firsts), firsts, inverse, counts]


@lowers("NonMaxSuppression")
def suppress(
    node: Node,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
) -> Value:
    build, (batch, classes, count) = node.builder, scores.shape
    most = build.full([], 0, DType.int64) if most is None else most.reshape([])
    overlap = build.full([], 0, boxes.dtype) if overlap is None else overlap.reshape([])
    one, other = (node.fitted(boxes, [batch, count, 4]).narrow(2, at, 2) for at in (0, 2))
    if node["center_point_box"]:
        one, other = one - other / 2, one + other / 2
    corners = build.concat([one.map(ge.MinimumOp, other), one.map(ge.MaximumOp, other)], 2)

    order = argsort(scores, 2, descending=True)
    image, *_, side = axes(4)
    corners = corners.gather([*order.shape, 4], [image, order.reshape([*order.shape, 1]), side])
    is_candidate = build.full(order.shape, True, DType.bool)
    if least_score is not None:
        ordered = scores.gather(order.shape, along(scores, 2, order))
        is_candidate = ordered > least_score.reshape([])
    rows = [batch * classes, count]
    is_kept = selecting.suppress(
        corners.reshape([*rows, 4]), is_candidate.reshape(rows), most, overlap
    )

    positions = _true_positions(node, is_kept)
    positions = positions.reshape([*positions.shape, 1])
    *found, _ = selecting.coordinates(positions, order.shape)
    return build.concat([*found, take(order.reshape([order.spec.numel]), 0, positions)], 1)
