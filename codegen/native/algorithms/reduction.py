"""Reduction kernels: one pass over a row for each round of reductions, and one for the stores."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, prod

from transroad.codegen.native.algorithms.base import Algorithm, Work, share
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Matrix
from transroad.codegen.native.llvm.scalar_ops import COMBINERS, Combiner, register_type
from transroad.codegen.native.llvm.values import F32, F64, Register
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE, producers
from transroad.dialects.kernel.cpu_schedules import VectorReduction
from transroad.support.index import Shape, Size, ceil_div, product, unflatten, var, variables
from transroad.support.target import CpuTarget

_IGNORING_NAN: Mapping[str, Combiner] = {"max": Register.at_least, "min": Register.at_most}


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

    def _tiles(self, extents: Mapping[str, Size]) -> Shape:
        """How many there are on each of the outer axes."""
        return tuple(ceil_div(extents[axis], self._height(axis)) for axis in self.outer)

    def _height(self, axis: str) -> int:
        is_jammed = axis in (self.schedule.jam or ())
        return (self.schedule.jam_rows or 1) if is_jammed else 1

    def _tile(self, origin: Point, number: Size) -> list[Point]:
        code, points = origin.code, [origin.at()]
        for axis, tile in zip(self.outer, unflatten(number, self._tiles(self.domain)), strict=True):
            height, extent = self._height(axis), self.domain[axis]
            start = code.opaque(tile) * height
            places = [start + row for row in range(height)]
            if extent % height != 0:
                places = [code.least(place, extent - 1) for place in places]
            points = [point.at(**{axis: place}) for point in points for place in places]
        return points

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        total = product(self._tiles(extents)) * self._strips(extents)
        assert isinstance(total, int)
        vectors = -(-prod(extents.values()) // (max(total, 1) * self.lanes))
        rows = share(total, (vectors + 4) * len(self.function.body.block.ops), threads)
        return Work(-(-total // rows), {"rows": rows})

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, first = origin.code, item * var("rows")
        strips = code.opaque(self._strips(self.domain))
        total = product(self._tiles(self.domain)) * strips
        for step in code.loop(code.least(var("rows"), total - first)):
            number = code.opaque(first + step)
            tile, strip = number // strips, number % strips
            if self.schedule.jam:  # a strip's columns stay in the cache while the rows pass
                count = code.opaque(product(self._tiles(self.domain)))
                tile, strip = number % count, number // count
            rows = self._tile(origin, code.opaque(tile))
            if self.is_across:
                strip = code.opaque(strip)
                rows = [point for row in rows for point in self._strip(row, strip)]
            for reductions in self._rounds():
                self._reduce(rows, reductions)
            self._store(rows)

    def _strip(self, row: Point, number: Size) -> list[Point]:
        width, extent = self.unroll * self.lanes, self.domain[self.axis]
        first = 0 if self._strips(self.domain) == 1 else number * width
        points = []
        for start in (first + vector * self.lanes for vector in range(self.unroll)):
            mask = None if extent % width == 0 else row.code.mask(extent - start)
            points.append(row.at(mask, **{self.axis: start + LANE}))
        return points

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
        # An extreme takes one instruction if it ignores NaN, so those are collected beside it.
        nans = {
            (vector, op): rows[0].code.local(total.get())
            for (vector, op), total in totals.items()
            if op.combiner.data in _IGNORING_NAN and total.get().is_float
        }
        for points in self._points(rows, self.inner):
            for (vector, op), total in totals.items():
                old, term, mask = total.get(), points[vector].get(op.source), points[vector].mask
                term = term if term.element == old.element else term.cast("fpext", F64)
                if nan := nans.get((vector, op)):
                    is_nan = term.compare("!=", term)
                    nan.set((is_nan & mask if mask else is_nan).select(term, nan.get()))
                new = (_IGNORING_NAN if nan else COMBINERS)[op.combiner.data](old, term)
                total.set(mask.select(new, old) if mask else new)
        for (vector, op), total in totals.items():
            result, element = total.get(), register_type(op.result.type)
            if nan := nans.get((vector, op)):
                result = COMBINERS[op.combiner.data](result, nan.get())
            if not self.is_across:
                result = across_lanes(result, COMBINERS[op.combiner.data])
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
