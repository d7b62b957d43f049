"""Reductions of a few terms, with neighbouring points side by side in registers."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from transroad.codegen.native.algorithms.base import Work, share
from transroad.codegen.native.algorithms.microkernel import heights
from transroad.codegen.native.algorithms.packing import Span
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.algorithms.reduction import ReductionLoops
from transroad.codegen.native.llvm.builder import Matrix
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE
from transroad.dialects.kernel.cpu_schedules import SlidingWindow, VectorReduction
from transroad.support.index import Size, ceil_div, product, unflatten, var
from transroad.support.target import CpuTarget


class SlidingWindowLoops(ReductionLoops):
    """A tile goes through all channels, so memory is read in order."""

    def __init__(self, function: kernel.FuncOp, schedule: SlidingWindow, target: CpuTarget):
        kept, count = function.axes_named("d"), 1 + schedule.grouped
        *self.slower, self.slide = kept[:-count]
        super().__init__(function, VectorReduction(schedule.lanes, kept[-1], unroll=1), target)
        self.width, self.channels = schedule.columns, {x: self.domain[x] for x in kept[-count:]}
        self.inner = sorted(self.reduced, key=schedule.taps.__eq__)

    def _count(self, extents: Mapping[str, Size]) -> Size:
        tiles = ceil_div(extents[self.slide], self.width)
        return product(extents[axis] for axis in self.slower) * tiles

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        total = self._count(extents)
        assert isinstance(total, int)
        terms = -(-prod(extents.values()) // (max(total, 1) * self.lanes))
        rows = share(total, 2 * terms, threads)
        return Work(-(-total // rows), {"rows": rows})

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, first, extent = origin.code, item * var("rows"), self.domain[self.slide]
        wide = code.opaque(ceil_div(extent, self.width))
        for step in code.loop(code.least(var("rows"), self._count(self.domain) - first)):
            number = code.opaque(first + step)
            row = origin.at(**self.unravel(code, code.opaque(number // wide), self.slower))
            tile = Span.block(code, self.slide, extent, code.opaque(number % wide), self.width)
            for width in code.cases(tile.count, heights(extent, self.width)):
                for start, mask in code.vectors(product(self.channels.values()), is_hot=True):
                    index = unflatten(start + LANE, tuple(self.channels.values()))
                    here = row.at(mask, **dict(zip(self.channels, index, strict=True)))
                    points = [here.at(**{self.slide: tile.start + i}) for i in range(width)]
                    for reductions in self._rounds():
                        self._reduce(points, reductions)
                    self._store(points)

    def _points(self, rows: list[Point], axes: Sequence[str]) -> Iterator[list[Point]]:
        if len(axes) != 1:
            yield from super()._points(rows, axes)
            return
        taps = self.domain[axes[0]]
        assert isinstance(taps, int)
        for tap in range(taps):
            yield [row.at(**{axes[0]: tap}) for row in rows]
