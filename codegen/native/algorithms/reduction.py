"""Reduction kernels: one pass over a row for each round of reductions, and one for the stores."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf, prod

from transroad.codegen.native.algorithms.base import Algorithm, Work, share
from transroad.codegen.native.algorithms.point import Point, sources
from transroad.codegen.native.llvm.builder import LANE, Matrix
from transroad.codegen.native.llvm.scalar_ops import maximum, minimum, register_type
from transroad.codegen.native.llvm.values import F32, F64, Register
from transroad.dialects import kernel
from transroad.support.index import Size, ceil_div, product, var, variables
from transroad.support.target import CpuTarget

Combiner = Callable[[Register, Register], Register]

_COMBINERS: dict[str, Combiner] = {
    "sum": operator.add,
    "product": operator.mul,
    "max": maximum,
    "min": minimum,
}

SHORT_SUM = 128
"""A lane that may add up more float32 terms than this does so in float64."""

MOST_SUMS, FEWEST_BANDS, SHORT_BODY = 4, 16, 40
"""Vectors across rows go side by side, so that their sums overlap and share addresses."""


def across_lanes(vector: Register, combine: Combiner) -> Register:
    while vector.lanes and (half := vector.lanes // 2):
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.lane(0)


class Reduction(Algorithm):
    """Vectors run along the row, or across rows if that is how memory runs."""

    PARAMETERS = ("rows",)

    def __init__(self, function: kernel.FuncOp, target: CpuTarget):
        super().__init__(function, target)
        self.reductions, self.reduced = function.find(kernel.RowReduceOp), function.axes_named("r")
        accesses = function.find(kernel.AccessOp)
        moving = [op for op in accesses if not variables(op.offset).isdisjoint(self.reduced)]

        def usefulness(axis: str) -> int:
            return sum(self.is_contiguous(op, axis) for op in moving) * min(self.hint(axis), 4)

        self.axis = max([*reversed(self.reduced), *reversed(self.batch)], key=usefulness)
        self.is_across = self.axis in self.batch
        self.outer = [axis for axis in self.batch if axis != self.axis]
        self.inner = [axis for axis in self.reduced if axis != self.axis]
        self.ways = max(filter(self._may_go_together, range(2, MOST_SUMS + 1)), default=1)

    def _may_go_together(self, ways: int) -> bool:
        bands = prod(map(self.hint, self.batch)) // (ways * self.lanes)
        is_even = self.is_across and self.domain[self.axis] % (ways * self.lanes) == 0
        is_short = len(self.function.body.block.ops) <= SHORT_BODY
        return is_even and is_short and bands >= FEWEST_BANDS

    def _bands(self, extents: Mapping[str, Size]) -> Size:
        return ceil_div(extents[self.axis], self.ways * self.lanes) if self.is_across else 1

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        total = prod(extents[axis] for axis in self.outer) * self._bands(extents)
        assert isinstance(total, int)
        vectors = -(-prod(extents.values()) // (max(total, 1) * self.lanes))
        rows = share(total, (vectors + 4) * len(self.function.body.block.ops), threads)
        return Work(-(-total // rows), {"rows": rows})

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, first = origin.code, item * var("rows")
        bands = code.opaque(self._bands(self.domain))
        total = product(self.domain[axis] for axis in self.outer) * bands
        for step in code.loop(code.least(var("rows"), total - first)):
            number = code.opaque(first + step)
            row = origin.at(**self.unravel(code, code.opaque(number // bands), self.outer))
            rows = self._band(row, code.opaque(number % bands)) if self.is_across else [row]
            for reductions in self._rounds():
                self._reduce(rows, reductions)
            self._store(rows)

    def _band(self, row: Point, number: Size) -> list[Point]:
        start, extent = number * self.ways * self.lanes, self.domain[self.axis]
        mask = None if extent % self.lanes == 0 else row.code.mask(extent - start)
        places = (start + way * self.lanes + LANE for way in range(self.ways))
        return [row.at(mask, **{self.axis: place}) for place in places]

    def _rounds(self) -> list[list[kernel.RowReduceOp]]:
        """The reductions, each in the first round that comes after all those it needs."""
        level: dict[kernel.RowReduceOp, int] = {}
        for op in self.reductions:
            needed = (level[x] for x in sources([op.source]) if isinstance(x, kernel.RowReduceOp))
            level[op] = 1 + max(needed, default=0)
        return [[op for op in level if level[op] == n] for n in sorted(set(level.values()))]

    def _points(self, rows: list[Point], axes: Sequence[str]) -> Iterator[list[Point]]:
        """Loops over these axes, and then along the vectors."""
        code = rows[0].code
        if axes:
            for place in code.loop(self.domain[axes[0]]):
                yield from self._points([row.at(**{axes[0]: place}) for row in rows], axes[1:])
        elif self.is_across:
            yield [row.at() for row in rows]
        else:
            for start, mask in code.vectors(self.domain[self.axis]):
                yield [row.at(mask, **{self.axis: start + LANE}) for row in rows]

    def _reduce(self, rows: list[Point], reductions: Sequence[kernel.RowReduceOp]) -> None:
        for row in rows:
            row.hoist((op.source for op in reductions), self.along)
        totals = {
            (way, op): row.code.local(self._identity(row, op))
            for way, row in enumerate(rows)
            for op in reductions
        }
        for points in self._points(rows, self.inner):
            for (way, op), total in totals.items():
                old, term, mask = total.get(), points[way].get(op.source), points[way].mask
                term = term if term.element == old.element else term.cast("fpext", F64)
                new = _COMBINERS[op.combiner.data](old, term)
                total.set(mask.select(new, old) if mask else new)
        for (way, op), total in totals.items():
            result, element = total.get(), register_type(op.result.type)
            if not self.is_across:
                result = across_lanes(result, _COMBINERS[op.combiner.data])
            result = result if result.element == element else result.cast("fptrunc", F32)
            rows[way].given(op.result, result)

    def _identity(self, row: Point, op: kernel.RowReduceOp) -> Register:
        element, combiner = register_type(op.result.type), op.combiner.data
        terms = product(self.domain[axis] for axis in self.reduced)
        is_short = isinstance(terms, int) and terms <= SHORT_SUM * (self.is_across or self.lanes)
        if combiner == "sum":
            element, value = F64 if element == F32 and not is_short else element, 0.0
        elif combiner == "product":
            value = 1
        elif element in (F32, F64):
            value = -inf if combiner == "max" else inf
        else:
            value = -(1 << element.width - 1) if combiner == "max" else (1 << element.width - 1) - 1
        return row.code.number(value or 0, element).spread(self.lanes)

    def _store(self, rows: list[Point]) -> None:
        per_row = [op for op in self.stores if variables(op.offset).isdisjoint(self.reduced)]
        for row in rows:
            row.hoist((op.value for op in self.stores), self.along)
        if others := [op for op in self.stores if op not in per_row]:
            for points in self._points(rows, self.inner):
                for point in points:
                    point.store(others)
        for row in rows:
            row.store(per_row)
