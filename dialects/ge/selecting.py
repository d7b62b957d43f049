"""Compositions whose results have sizes that data decides, for all front ends."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from transroad.dialects import ge
from transroad.dialects.ge import control_flow
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import argsort, scan, take
from transroad.dialects.ge.control_flow import Values
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes

Bind = Callable[[Value], Size]
"""Makes a size of a count."""


def nonzero(mask: Value, bind: Bind) -> Value:
    """The row-major positions at which it is true."""
    flat = mask.reshape([mask.spec.numel])
    count = bind(flat.cast(DType.int64).sum())
    slots = flat.select(scan(flat.cast(DType.int64), ge.SumOp, 0) - 1, count)
    spare = mask.builder.full([count + 1], 0, DType.int64)  # its last slot takes all the others
    positions = mask.builder.index(flat.shape, axes(1)[0])
    return spare.scatter(positions, [slots]).narrow(0, 0, count).named("nonzero")


def coordinates(positions: Value, shape: Sequence[Size]) -> list[Value]:
    """For each axis, from row-major positions in that shape."""
    found = []
    for size in reversed(shape[1:]):
        divisor = positions.builder.full([], size, DType.int64).map(ge.MaximumOp, 1)
        found.append(positions.map(ge.RemOp, divisor))
        positions = positions / divisor
    return [positions, *reversed(found)][: len(shape)]


class Unique(NamedTuple):
    firsts: Value
    """Where each distinct row first occurs, in the order of their values."""
    inverse: Value
    """For each row, its place among those."""
    counts: Value


def unique(rows: Value, bind: Bind, is_consecutive: bool = False) -> Unique:
    """Of a matrix. NaN differs from itself. With `is_consecutive`, only neighbours are merged."""
    build, (length, width), (i, j) = rows.builder, rows.shape, axes(2)
    order = positions = build.index([length], i)
    if not is_consecutive:

        def by_column(column: Value, state: Values) -> tuple[Values, Values]:
            keys = rows.gather([length], [state[0], column])
            return [take(state[0], 0, argsort(keys, 0, descending=False))], []

        (order,), _ = control_flow.scan(build, width, [order], by_column, reverse=True)
    ordered = take(rows, 0, order)
    differs = ordered.ne(ordered.window(rows.shape, [i - 1, j])).max(1).reshape([length])
    is_first = differs | positions.eq(0)
    starts = nonzero(is_first, bind)
    ends = starts.window(starts.shape, [i + 1], -1)
    ranks = scan(is_first.cast(DType.int64), ge.SumOp, 0) - 1
    counts = (ends < 0).select(length, ends) - starts
    return Unique(take(order, 0, starts), positions.scatter(ranks, [order]), counts)


def suppress(corners: Value, is_candidate: Value, most: Value, threshold: Value) -> Value:
    """Non-maximum suppression: which boxes stay, at most `most` in each row.

    `corners` is `[rows, boxes, 4]`, with the best box first, and its low corner before its high.
    Each round takes every row's first candidate, and strikes out those that overlap it.
    """
    build, (rows, boxes), (row, box) = corners.builder, is_candidate.shape, axes(2)
    places = build.index([rows, boxes], box)
    sides = [corners.narrow(2, at, 1).reshape([rows, boxes]) for at in range(4)]

    def take_one(count: Value, left: Value, kept: Value) -> Values:
        first = left.select(places, boxes - 1).min(1)
        taken = [x.gather([rows, 1], [row, first]) for x in sides]
        low = [sides[at].map(ge.MaximumOp, taken[at]) for at in (0, 1)]
        high = [sides[at].map(ge.MinimumOp, taken[at]) for at in (2, 3)]
        shared = _area(*low, *(b.map(ge.MaximumOp, a) for a, b in zip(low, high, strict=True)))
        overlaps = shared / (_area(*sides) + _area(*taken) - shared) > threshold
        is_taken = places.eq(first) & left
        return [count + 1, left & ~is_taken & ~overlaps, kept | is_taken]

    def goes_on(count: Value, left: Value, _: Value) -> Value:
        return (count < most) & left.max().reshape([])

    first = build.full([], 0, DType.int64), is_candidate, build.full([rows, boxes], 0, DType.bool)
    return control_flow.while_loop(build, goes_on, take_one, first)[2]


def _area(top: Value, left: Value, bottom: Value, right: Value) -> Value:
    return (bottom - top) * (right - left)
