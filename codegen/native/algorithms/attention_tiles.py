"""What attention and its gradients share: items of rows `m`, each of which goes over `j`."""

from collections.abc import Iterable, Iterator, Mapping
from math import inf

from xdsl.ir import SSAValue

from transroad.codegen.native.algorithms.base import Algorithm, Work
from transroad.codegen.native.algorithms.microkernel import LhsRuns, heights, multiply
from transroad.codegen.native.algorithms.packing import Span, pack
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import I1
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE
from transroad.dialects.kernel.cpu_schedules import PackedAttention
from transroad.support.index import Size, ceil_div, round_up, var
from transroad.support.target import CpuTarget

KEYS = PackedAttention.BLOCK_KEYS

MOST_TILES = 64
"""Tiles of rows in an item."""


class AttentionTiles(Algorithm[PackedAttention]):
    PARAMETERS = ("tiles",)

    def __init__(self, function: kernel.FuncOp, schedule: PackedAttention, target: CpuTarget):
        super().__init__(function, schedule, target)
        self.height = schedule.mr
        self.key_width, self.value_width = schedule.key_nr, schedule.value_nr

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        batches, total = self.batches(extents), -(-extents["m"] // self.height)
        parts = max(-(-total // MOST_TILES), -(-2 * threads // max(batches, 1)) * (threads > 1), 1)
        tiles = max(-(-total // parts), min(total, 4), 1)
        return Work(batches * -(-total // tiles), {"tiles": tiles})

    def _place(self, item: Size, origin: Point) -> tuple[Point, Span]:
        """An item's point in the batch, and its rows."""
        code, m, step = origin.code, self.domain["m"], var("tiles") * self.height
        high = code.opaque(ceil_div(m, step))
        point = origin.at(**self.unravel(code, code.opaque(item // high), self.batch))
        return point, Span.block(code, "m", m, code.opaque(item % high), step)

    def _whole(self, axis: str) -> Span:
        return Span(axis, 0, self.domain[axis])

    def _padded(self, axis: str) -> Size:
        return round_up(self.domain[axis], self.lanes)

    def _heights(self) -> Iterable[int]:
        return heights(self.domain["m"], self.height)

    def _rows_shape(self, axis: str) -> tuple[Size, Size]:
        """Room for an item's rows, with their features along `axis`."""
        return var("tiles") * self.height + self.lanes, self._padded(axis)

    def _panels_shape(self, axis: str) -> tuple[Size, Size]:
        return KEYS // self.key_width * self._padded(axis), self.key_width

    def _panels(self, code: Code, axis: str, block: Span) -> Iterator[tuple[Size, Size]]:
        """The number of each panel of `block`, and its first row in scratch memory."""
        for panel in code.loop(ceil_div(block.count, self.key_width)):
            yield panel, panel * self._padded(axis)

    def _pack_panels(
        self, point: Point, value: SSAValue, axis: str, block: Span, into: Matrix
    ) -> None:
        for panel, top in self._panels(point.code, axis, block):
            part = block.part(point.code, panel, self.key_width)
            pack(self, point, value, self._whole(axis), part, into.below(top))

    def _dots(
        self, axis: str, rows: Span, block: Span, left: Matrix, panels: Matrix, into: Matrix
    ) -> None:
        """The sums over `axis`, for a tile of packed rows and a block that is packed as panels."""
        code, runs = into.code, LhsRuns(left.address)
        for panel, top in self._panels(code, axis, block):
            right = panels.below(top).vector
            for vectors in self._widths(code, block.count - panel * self.key_width):
                for height in code.cases(rows.count, self._heights()):
                    shape = height, vectors
                    for row, column, dot in multiply(code, shape, self.domain[axis], runs, right):
                        into.put(row, panel * self.key_width + column, dot)

    def _widths(self, code: Code, left: Size) -> Iterable[int]:
        """The last few keys, such as a vision transformer's 197th, take a tile of one vector."""
        keys, whole = self.domain["j"], self.key_width // self.lanes
        if not isinstance(keys, int) or not 0 < keys % self.key_width <= self.lanes:
            return [whole]
        vectors = (code.index(left) > self.lanes).select(code.number(whole), 1)
        return code.cases(code.name(vectors), sorted({1, whole}))

    def _up_to_diagonal(self, code: Code, keys: Span, queries: Span) -> Span:
        reach = code.positive(queries.start + queries.count - keys.start)
        return Span("j", keys.start, code.least(keys.count, reach))

    def _unmasked(self, point: Point, bias: SSAValue | None, block: Span, rows: Span) -> Span:
        """Without the end that `bias` hides from all `rows`, as padding or a cache's free slots."""
        if bias is None:
            return block
        code, vectors = point.code, ceil_div(block.count, self.lanes)
        left = code.local(code.index(vectors))
        for after in code.forever():
            code.leave(after, left.get() < 1)
            start, is_seen = code.name(left.get() - 1) * self.lanes, code.local(code.number(0, I1))
            line = point.at(code.mask(block.count - start), j=block.start + start + LANE)
            for row in code.loop(rows.count if "m" in self.along[bias] else 1):
                seen = line.at(m=rows.start + row).floats(bias).compare("!=", -inf)
                is_seen.set(is_seen.get() | (seen & line.mask if line.mask else seen).any())
            code.leave(after, is_seen.get())
            left.set(left.get() - 1)
        return Span("j", block.start, code.least(block.count, code.name(left.get()) * self.lanes))
