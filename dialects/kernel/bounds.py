"""Proves that a kernel stays inside its buffers, for given sizes.

Interval arithmetic decides most accesses at once. Where it cannot, the ranges are halved until it
can, or until few enough points are left to try each.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, IntegerType
from xdsl.ir import SSAValue

from transroad.dialects import kernel
from transroad.dialects.kernel.addressing import Address, Condition
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import (
    Atom,
    Size,
    evaluate,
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


def check_bounds(
    function: kernel.FuncOp,
    sizes: Sequence[int],
    elements: Mapping[SSAValue, NDArray[np.bool_]] = MappingProxyType({}),
) -> None:
    """Raises an `Error` for the first load or store that may lie outside its buffer.

    For a buffer that has gaps or padding, `elements` tells which places may be touched.
    """
    named = dict(zip(function.size_hints, sizes, strict=True))
    extents = {axis: evaluate(extent, named) for axis, extent in function.domain.items()}
    name = function.sym_name.data + (f" at the sizes {named}" if named else "")
    if min((*sizes, *extents.values()), default=0) < 0:
        raise Error(f"@{name} has a negative size", where=where(function))
    if any(extent == 0 for axis, extent in extents.items() if axis[0] in "dmn"):
        return
    empty = {axis for axis, extent in extents.items() if extent == 0}
    for access in function.find(kernel.AccessOp):
        if not empty.isdisjoint(variables(access.offset)):
            continue
        assert isinstance(access.buffer.type, kernel.BufferType)
        span = evaluate(access.buffer.type.span.data[0], named)
        if problem := _Access(access, named, extents).problem(span, elements.get(access.buffer)):
            hint = "mend the offset, or mask it with a kernel.within or a kernel.check"
            raise Error(f"{access.name} in @{name} {problem}", where=where(access), hint=hint)


class _Access(Address):
    """Each loaded index has a range too."""

    def __init__(self, op: kernel.AccessOp, sizes: Mapping[str, int], extents: Mapping[str, int]):
        self._ranges = {axis: Interval(0, extent - 1) for axis, extent in extents.items()}
        super().__init__(op, sizes)
        self._sizes_used = self.offset, *(size for x in self.conditions for size in (x.x, x.end))

    def problem(self, span: int, elements: NDArray[np.bool_] | None) -> str | None:
        names = variables(*self._sizes_used)
        boxes: list[Box] = [{name: self._ranges[name] for name in sorted(names)}]
        if any(low > high for low, high in boxes[0].values()):
            return None
        for _ in range(MOST_BOXES):
            if not boxes:
                return None
            box = boxes.pop()
            low, high = interval_of(self.offset, box)
            is_inside = 0 <= low <= high < span and elements is None
            if is_inside or any(_is_false(x, box) for x in self.conditions):
                continue
            if prod(high - low + 1 for low, high in box.values()) > FEW_POINTS:
                boxes += halves(box)
            elif (offset := self._stray_offset(box, span, elements)) is not None:
                verb = "may reach" if self.loaded else "reaches"
                if 0 <= offset < span:
                    return f"{verb} the offset {offset}, which is padding"
                return f"{verb} the offset {offset}, but its buffer has {span} elements"
        return "cannot be proved to stay inside its buffer"

    def _stray_offset(self, box: Box, span: int, elements: NDArray[np.bool_] | None) -> int | None:
        numbers = (n for size in self._sizes_used for n in terms(size).values())
        points = points_of(box, *numbers)
        offsets = tabulate(self.offset, points)
        strays = np.asarray((offsets < 0) | (offsets >= span))
        if elements is not None:
            strays = strays | ~elements[np.where(strays, 0, offsets).astype(np.int64)]
        for condition in self.conditions:
            strays = strays & condition.holds_at(points)
        return int(np.broadcast_to(offsets, strays.shape)[strays][0]) if strays.any() else None

    def _variable_for(self, value: SSAValue) -> Size:
        low, high = self._range_of(value)
        self._ranges[name := f"i_{len(self.loaded)}"] = Interval(0, high - low)
        return var(name) + low  # a variable of an expression is not negative

    def _range_of(self, value: SSAValue) -> Interval:
        assert isinstance(value.type, IntegerType)
        bound = 1 << value.type.bitwidth - 1
        match op := value.owner:
            case arith.ConstantOp(value=IntegerAttr() as number):
                return Interval(number.value.data, number.value.data)
            case kernel.ApplyOp(mask=None):
                return interval_of(self.index(value), self._ranges)
            case arith.MinSIOp() | arith.MaxSIOp():
                pick = min if isinstance(op, arith.MinSIOp) else max
                return Interval(*map(pick, self._range_of(op.lhs), self._range_of(op.rhs)))
            case arith.SelectOp():
                first, second = self._range_of(op.lhs), self._range_of(op.rhs)
                return Interval(min(first.low, second.low), max(first.high, second.high))
            case arith.ExtUIOp(input=SSAValue(type=IntegerType() as narrow)):
                return Interval(0, (1 << narrow.bitwidth) - 1)
        return Interval(-bound, bound - 1)


def points_of(box: Box, *coefficients: int) -> dict[str, Any]:
    """An array for each axis. They broadcast, and do not overflow with these coefficients."""
    is_huge = any(abs(n) >= 1 << 31 for n in chain(*box.values(), coefficients))
    runs = (np.arange(a, b + 1, dtype=object if is_huge else int) for a, b in box.values())
    return dict(zip(box, np.meshgrid(*runs, indexing="ij", sparse=True), strict=True))


def halves(box: Box) -> list[Box]:
    name = max(box, key=lambda name: box[name].high - box[name].low)
    low, high = box[name]
    middle = (low + high) // 2
    return [{**box, name: half} for half in (Interval(middle + 1, high), Interval(low, middle))]


def _is_false(condition: Condition, box: Box) -> bool:
    x, end = (interval_of(size, box) for size in (condition.x, condition.end))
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
