"""Reduction kernels: one pass over a row for each round of reductions, and one for the stores."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf, prod

from transroad.codegen.native.algorithms.base import Algorithm, Work, share
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Matrix
from transroad.codegen.native.llvm.scalar_ops import maximum, minimum, register_type
from transroad.codegen.native.llvm.values import F32, F64, Register
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE, producers
from transroad.dialects.kernel.cpu_schedules import VectorReduction
from transroad.support.index import Size, ceil_div, product, var, variables
from transroad.support.target import CpuTarget

Combiner = Callable[[Register, Register], Register]

_COMBINERS: dict[str, Combiner] = {
    "sum": operator.add,
    "product": operator.mul,
    "max": maximum,
    "min": minimum,
}


def across_lanes(vector: Register, combine: Combiner) -> Register:
    while vector.lanes and (half := vector.lanes // 2):
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector.lane(0)


class ReductionLoops(Algorithm[VectorReduction]):
    """Vectors run along the row, or across rows if that is how memory runs."""

    PARAMETERS = ("rows",)

    def __init__(self, function: kernel.FuncOp, schedule: VectorReduction, target: CpuTarget):
        super().__init__(function, schedule, target)
        self.reductions, self.reduced = function.find(kernel.RowReduceOp), function.axes_named("r")
        self.axis, self.unroll = schedule.axis, schedule.unroll
        self.is_across = self.axis in self.batch
        self.outer = [axis for axis in self.batch if axis != self.axis]
        self.inner = [axis for axis in self.reduced if axis != self.axis]

    def _strips(self, extents: Mapping[str, Size]) -> Size:
        return ceil_div(extents[self.axis], self.unroll * self.lanes) if self.is_across else 1

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        total = prod(extents[axis] for axis in self.outer) * self._strips(extents)
        assert isinstance(total, int)
        vectors = -(-prod(extents.values()) // (max(total, 1) * self.lanes))
        rows = share(total, (vectors + 4) * len(self.function.body.block.ops), threads)
        return Work(-(-total // rows), {"rows": rows})

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, first = origin.code, item * var("rows")
        strips = code.opaque(self._strips(self.domain))
        total = product(self.domain[axis] for axis in self.outer) * strips
        for step in code.loop(code.least(var("rows"), total - first)):
            number = code.opaque(first + step)
            row = origin.at(**self.unravel(code, code.opaque(number // strips), self.outer))
            rows = self._strip(row, code.opaque(number % strips)) if self.is_across else [row]
            for reductions in self._rounds():
                self._reduce(rows, reductions)
            self._store(rows)

    def _strip(self, row: Point, number: Size) -> list[Point]:
        start, extent = number * self.unroll * self.lanes, self.domain[self.axis]
        mask = None if extent % self.lanes == 0 else row.code.mask(extent - start)
        places = (start + vector * self.lanes + LANE for vector in range(self.unroll))
        return [row.at(mask, **{self.axis: place}) for place in places]

    def _rounds(self) -> list[list[kernel.RowReduceOp]]:
        """The reductions, each in the first round that comes after all those it needs."""
        level: dict[kernel.RowReduceOp, int] = {}
        for op in self.reductions:
            needed = (level[x] for x in producers([op.source]) if isinstance(x, kernel.RowReduceOp))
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
            (vector, op): row.code.local(self._identity(row, op))
            for vector, row in enumerate(rows)
            for op in reductions
        }
        for points in self._points(rows, self.inner):
            for (vector, op), total in totals.items():
                old, term, mask = total.get(), points[vector].get(op.source), points[vector].mask
                term = term if term.element == old.element else term.cast("fpext", F64)
                new = _COMBINERS[op.combiner.data](old, term)
                total.set(mask.select(new, old) if mask else new)
        for (vector, op), total in totals.items():
            result, element = total.get(), register_type(op.result.type)
            if not self.is_across:
                result = across_lanes(result, _COMBINERS[op.combiner.data])
            result = result if result.element == element else result.cast("fptrunc", F32)
            rows[vector].given(op.result, result)

    def _identity(self, row: Point, op: kernel.RowReduceOp) -> Register:
        element, combiner = register_type(op.result.type), op.combiner.data
        if combiner == "sum":
            element, value = F64 if element == F32 and self.schedule.wide_sums else element, 0.0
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
