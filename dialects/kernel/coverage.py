"""Proves that a kernel's stores leave no element of a buffer out."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from math import prod
from operator import and_
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from transroad.dialects import kernel
from transroad.dialects.kernel.addressing import Address
from transroad.dialects.kernel.bounds import FEW_POINTS, Box, Interval, halves, points_of
from transroad.support.errors import Error
from transroad.support.index import (
    Size,
    axes,
    by_axis,
    evaluate,
    is_at_least,
    substitute,
    tabulate,
    var,
    variables,
)
from transroad.support.layout import Strides, TensorSpec

MOST_POINTS = 1 << 30


class Stores(NamedTuple):
    """Those of one launch, to one of its kernel's buffers."""

    function: kernel.FuncOp
    buffer: SSAValue
    sizes: Sequence[int]


def stores_all(spec: TensorSpec, symbols: Mapping[str, int], launches: Sequence[Stores]) -> bool:
    """Whether together they are sure to write each element of a tensor."""
    if any(stores_in_order(x.function, x.buffer, by_axis(x.sizes, "s")) for x in launches):
        return True
    if evaluate(spec.numel, symbols) == 0:
        return True
    is_left = elements_of(spec, symbols)
    for launch in launches:
        for offsets in _stored_offsets(*launch):
            is_left[offsets[(offsets >= 0) & (offsets < len(is_left))]] = False  # or a check fails
    return not is_left.any()


def elements_of(spec: TensorSpec, symbols: Mapping[str, int]) -> NDArray[np.bool_]:
    """For each place of a tensor's memory, whether it holds an element, and is no padding."""
    span, count = evaluate(spec.span, symbols), evaluate(spec.numel, symbols)
    if not 0 <= min(span, count) <= max(span, count) <= MOST_POINTS:
        raise Error(f"a kernel on {spec} cannot be proved safe", hint="use smaller sizes")
    if span == count and not isinstance(spec.layout, Strides):
        return np.ones(span, bool)
    box = {x: Interval(0, evaluate(n, symbols) - 1) for x, n in by_axis(spec.shape, "@").items()}
    offset = substitute(spec.offset(axes(spec.rank, "@")), symbols)  # no symbol has such a name
    is_element = np.zeros(span, bool)
    for points in map(points_of, _small_boxes(box)):
        is_element[tabulate(offset, points)] = True
    return is_element


def stores_in_order(function: kernel.FuncOp, buffer: SSAValue, sizes: Mapping[str, Size]) -> bool:
    """Whether one store's axes count through the whole buffer, whatever sizes are left open."""
    assert isinstance(buffer.type, kernel.BufferType)
    span = substitute(buffer.type.span.data[0], sizes)
    extents = {axis: substitute(extent, sizes) for axis, extent in function.domain.items()}
    stores = _certain_stores(function, buffer, sizes)
    return span == 0 or any(_run_length(x, extents) == span for x in stores)


def _run_length(store: Address, extents: Mapping[str, Size]) -> Size | None:
    """How many elements from the first on it is sure to write."""
    origin = dict.fromkeys(extents, 0)
    strides = {axis: substitute(store.offset, origin | {axis: 1}) for axis in extents}
    length: Size = 1
    offset: Size = 0
    while axis := next((x for x in origin if strides[x] == length and extents[x] != 1), None):
        del origin[axis]
        offset, length = offset + length * var(axis), length * extents[axis]
    has_points = all(is_at_least(extents[x], 1) for x in origin if _is_a_place(x, store))
    is_run = not store.conditions and substitute(store.offset, origin) == offset
    return length if is_run and has_points else None


def _stored_offsets(
    function: kernel.FuncOp, buffer: SSAValue, sizes: Sequence[int]
) -> Iterator[NDArray[np.int64]]:
    named = dict(zip(function.size_hints, sizes, strict=True))
    extents = {axis: evaluate(extent, named) for axis, extent in function.domain.items()}
    for store in _certain_stores(function, buffer, named):
        used = variables(store.offset, *(n for x in store.conditions for n in (x.x, x.end)))
        places = {axis: n for axis, n in extents.items() if _is_a_place(axis, store)}
        box = {axis: Interval(0, n - 1) for axis, n in places.items() if axis in used}
        if used <= box.keys() and min(places.values(), default=1) > 0:
            for points in map(points_of, _small_boxes(box)):
                holds = reduce(and_, (x.holds_at(points) for x in store.conditions), True)
                offsets, is_kept = np.broadcast_arrays(tabulate(store.offset, points), holds)
                yield offsets[is_kept].astype(np.int64)


def _small_boxes(box: Box) -> Iterator[Box]:
    """Nothing, if there are too many points to try."""
    count = prod(high - low + 1 for low, high in box.values())
    if count <= 16 * FEW_POINTS:
        yield box
    elif count <= MOST_POINTS:
        for half in halves(box):
            yield from _small_boxes(half)


def _is_a_place(axis: str, store: Address) -> bool:
    """A store happens once for each point of these axes. It comes after a loop over any other."""
    return axis[0] in "dmn" or axis in variables(store.offset)


def _certain_stores(
    function: kernel.FuncOp, buffer: SSAValue, sizes: Mapping[str, Size]
) -> Iterator[Address]:
    """Those whose places no data decides. A check is no condition, since it fails the call."""
    for op in function.find(kernel.StoreOp):
        if op.buffer is buffer and not op.accumulate and (store := Address(op, sizes)).is_exact:
            store.conditions = [x for x in store.conditions if not x.is_checked]
            yield store
