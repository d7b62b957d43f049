"""Proves that a kernel stays inside its buffers, for given sizes.

Interval arithmetic decides most accesses at once. Where it cannot, the ranges are halved until it
can, or until few enough points are left to try each.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, IntegerType
from xdsl.ir import SSAValue

from transroad.dialects import kernel
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import (
    Atom,
    Size,
    evaluate,
    substitute,
    tabulate,
    terms,
    var,
    variables,
)

FEW_POINTS = 1 << 16
MOST_BOXES = 1 << 16


class Interval(NamedTuple):
    low: int
    high: int


Box: TypeAlias = Mapping[str, Interval]
Condition: TypeAlias = tuple[Size, Size]
"""`0 <= x < end`."""


def check_bounds(function: kernel.FuncOp, sizes: Sequence[int]) -> None:
    """Raises an `Error` for the first load or store that may lie outside its buffer."""
    named = dict(zip(function.size_hints, sizes, strict=True))
    extents = {axis: evaluate(extent, named) for axis, extent in function.domain.items()}
    name = function.sym_name.data + (f" at the sizes {named}" if named else "")
    if min((*sizes, *extents.values()), default=0) < 0:
        raise Error(f"@{name} has a negative size", where=where(function))
    if any(extent == 0 for axis, extent in extents.items() if axis[0] in "dmn"):
        return
    for access in function.find(kernel.AccessOp):
        assert isinstance(access.buffer.type, kernel.BufferType)
        span = evaluate(access.buffer.type.span.data[0], named)
        if problem := _Access(access, named, extents).problem(span):
            hint = "mend the offset, or mask it with a kernel.within or a kernel.check"
            raise Error(f"{access.name} in @{name} {problem}", where=where(access), hint=hint)


def places_stored(
    function: kernel.FuncOp, stores: Sequence[kernel.StoreOp], sizes: Sequence[int]
) -> int:
    """At most how many places they write. A small kernel's are counted, whatever its masks."""
    named = dict(zip(function.size_hints, sizes, strict=True))
    extents = {axis: evaluate(extent, named) for axis, extent in function.domain.items()}
    places, most = set[int](), 0
    for store in stores:
        offset = substitute(store.offset, named)
        used = {x: n for x, n in extents.items() if store.indices or x in variables(offset)}
        if store.indices or prod(used.values()) > FEW_POINTS:
            most += prod(used.values())
        else:
            grid = np.meshgrid(*map(np.arange, used.values()), indexing="ij", sparse=True)
            places.update(np.ravel(tabulate(offset, dict(zip(used, grid, strict=True)))).tolist())
    return len(places) + most


class _Access:
    """An offset and the conditions of its mask, over the axes and the loaded indices."""

    def __init__(self, op: kernel.AccessOp, sizes: Mapping[str, int], extents: Mapping[str, int]):
        self._sizes = sizes
        self._ranges = {axis: Interval(0, extent - 1) for axis, extent in extents.items()}
        self._loaded: dict[SSAValue, Size] = {}
        (self._offset,) = self._expressions(op)
        self._conditions = [*self._conditions_of(op.mask)]

    def problem(self, span: int) -> str | None:
        names = variables(self._offset, *(x for pair in self._conditions for x in pair))
        boxes: list[Box] = [{name: self._ranges[name] for name in sorted(names)}]
        if any(low > high for low, high in boxes[0].values()):
            return None
        for _ in range(MOST_BOXES):
            if not boxes:
                return None
            box = boxes.pop()
            low, high = interval_of(self._offset, box)
            if 0 <= low <= high < span or any(_is_false(x, box) for x in self._conditions):
                continue
            if prod(high - low + 1 for low, high in box.values()) > FEW_POINTS:
                boxes += _halves(box)
            elif (offset := self._stray_offset(box, span)) is not None:
                verb = "may reach" if self._loaded else "reaches"
                return f"{verb} the offset {offset}, but its buffer has {span} elements"
        return "cannot be proved to stay inside its buffer"

    def _stray_offset(self, box: Box, span: int) -> int | None:
        sizes = self._offset, *(size for pair in self._conditions for size in pair)
        numbers = [*chain(*box.values()), *(n for size in sizes for n in terms(size).values())]
        is_huge = any(abs(n) >= 1 << 31 for n in numbers)
        runs = (np.array(range(a, b + 1), object if is_huge else int) for a, b in box.values())
        points = dict(zip(box, np.meshgrid(*runs, indexing="ij", sparse=True), strict=True))
        offsets = tabulate(self._offset, points)
        strays = np.asarray((offsets < 0) | (offsets >= span))
        for pair in self._conditions:
            x, end = (tabulate(size, points) for size in pair)
            strays = strays & (x >= 0) & (x < end)
        return int(np.broadcast_to(offsets, strays.shape)[strays][0]) if strays.any() else None

    def _expressions(self, op: kernel.IndexedOp) -> list[Size]:
        names = {**self._sizes, **{name: self._index(x) for name, x in op.indices.items()}}
        return [substitute(x, names) for x in op.expressions]

    def _index(self, value: SSAValue) -> Size:
        if isinstance(value.owner, kernel.ApplyOp) and value.owner.mask is None:
            return self._expressions(value.owner)[0]
        if value not in self._loaded:
            interval = self._range_of(value)
            # A variable of an expression is not negative.
            self._ranges[name := f"i_{len(self._loaded)}"] = Interval(0, interval[1] - interval[0])
            self._loaded[value] = var(name) + interval.low
        return self._loaded[value]

    def _range_of(self, value: SSAValue) -> Interval:
        assert isinstance(value.type, IntegerType)
        bound = 1 << value.type.bitwidth - 1
        match op := value.owner:
            case arith.ConstantOp(value=IntegerAttr() as number):
                return Interval(number.value.data, number.value.data)
            case kernel.ApplyOp(mask=None):
                return interval_of(self._index(value), self._ranges)
            case arith.MinSIOp() | arith.MaxSIOp():
                pick = min if isinstance(op, arith.MinSIOp) else max
                return Interval(*map(pick, self._range_of(op.lhs), self._range_of(op.rhs)))
            case arith.SelectOp():
                first, second = self._range_of(op.lhs), self._range_of(op.rhs)
                return Interval(min(first.low, second.low), max(first.high, second.high))
            case arith.ExtUIOp(input=SSAValue(type=IntegerType() as narrow)):
                return Interval(0, (1 << narrow.bitwidth) - 1)
        return Interval(-bound, bound - 1)

    def _conditions_of(self, mask: SSAValue | None) -> Iterator[Condition]:
        """Some of those that hold wherever `mask` does."""
        op = mask.owner if mask is not None else None
        if isinstance(op, kernel.WithinOp | kernel.CheckOp):
            x, end = self._expressions(op)
            yield x, end
            yield from self._conditions_of(op.mask)
        elif isinstance(op, arith.AndIOp):
            yield from self._conditions_of(op.lhs)
            yield from self._conditions_of(op.rhs)


def _halves(box: Box) -> list[Box]:
    name = max(box, key=lambda name: box[name].high - box[name].low)
    low, high = box[name]
    middle = (low + high) // 2
    return [{**box, name: half} for half in (Interval(middle + 1, high), Interval(low, middle))]


def _is_false(condition: Condition, box: Box) -> bool:
    x, end = (interval_of(size, box) for size in condition)
    return x.high < 0 or x.low >= end.high


def interval_of(size: Size, box: Box) -> Interval:
    """It holds every value, and perhaps others."""
    low = high = 0
    for monomial, coefficient in terms(size).items():
        ends = [coefficient]
        for atom in monomial:
            ends = [a * b for a in ends for b in _interval_of_atom(atom, box)]
        low, high = low + min(ends), high + max(ends)
    return Interval(low, high)


def _interval_of_atom(atom: Atom, box: Box) -> Interval:
    if isinstance(atom, str):
        return box[atom]
    top, bottom = interval_of(atom.numerator, box), interval_of(atom.denominator, box)
    if bottom.low < 1:
        most = max(map(abs, (*top, *bottom)))
        return Interval(-most, most)
    quotients = [a // b for a in top for b in bottom]
    if not atom.is_remainder:
        return Interval(min(quotients), max(quotients))
    if bottom.low == bottom.high and min(quotients) == max(quotients):
        return Interval(top.low % bottom.low, top.high % bottom.low)
    return Interval(0, bottom.high - 1)
