"""Matrix products as outer products of a column of scalars and a panel's row of vectors.

An item is a block of rows times as many panels as fit in half of the level-2 cache. A right operand
that is not stored as panels is packed there first, so it is fast whichever way it lies.
"""

from collections.abc import Mapping
from functools import partial

from xdsl.dialects.builtin import f32
from xdsl.ir import SSAValue

from transroad.codegen.native.code import LANE, Matrix
from transroad.codegen.native.packing import Span, pack
from transroad.codegen.native.point import Point, sources
from transroad.codegen.native.schedule import ITEM_STEPS, Schedule, Work
from transroad.codegen.native.tiles import Tile, heights, multiply, vectors_for
from transroad.codegen.native.values import Value
from transroad.dialects import kernel
from transroad.support.index import (
    Division,
    Size,
    ceil_div,
    is_nonnegative,
    round_up,
    substitute,
    terms,
    var,
)
from transroad.support.target import CpuTarget

MAX_DEPTH = 1024
"""A longer sum is made in blocks, so that a tile's rows stay in the level-1 cache."""

LIGHT_EPILOGUE = 6
"""An epilogue of at most so many ops is written out for each register of a tile."""

PACKING_ROWS = 24
"""To fetch and pack a panel takes as long as to multiply so many rows by it."""


class Panels(Schedule):
    PARAMETERS = ("rows", "panels")

    def __init__(self, function: kernel.FuncOp, target: CpuTarget):
        super().__init__(function, target)
        (self.op,) = function.find(kernel.ContractOp)
        stored = [n for n in range(1, target.tile[1] + 1) if self._lies_in_panels(n * self.lanes)]
        self.packs_left, self.packs_right = not self._is_plain_matrix(), not stored
        self.vectors = stored[0] if stored else vectors_for(self.typical("n"), target)
        self.width = self.vectors * self.lanes
        self.height = min((target.registers - self.vectors - 1) // self.vectors, 8)
        k = self.domain["k"]
        is_known = isinstance(k, int) and k > 0
        self.depth = round_up(ceil_div(k, ceil_div(k, MAX_DEPTH)), 16) if is_known else MAX_DEPTH
        self.is_deep = not isinstance(k, int) or k > MAX_DEPTH

    def _lies_in_panels(self, width: int) -> bool:
        """Whether each panel is one run of memory, and the last is there in full."""
        load, k = self.op.rhs.owner, self.domain["k"]
        if not isinstance(load, kernel.LoadOp) or load.inputs:
            return False
        within = substitute(load.offset, {"n": var("n") * width + LANE}, {str(LANE): width})
        start = substitute(within, {"k": 0, str(LANE): 0})
        ends = {axis: self.domain[axis] - 1 for axis in self.batch}
        last = substitute(start, ends | {"n": ceil_div(self.domain["n"], width) - 1})
        assert isinstance(load.buffer.type, kernel.BufferType)
        is_padded = is_nonnegative(load.buffer.type.span.data[0] - last - k * width)
        is_rising = all(c > 0 and not _has_division(m) for m, c in terms(start).items())
        return within == start + var("k") * width + LANE and is_rising and is_padded

    def _is_plain_matrix(self) -> bool:
        load = self.op.lhs.owner
        if not isinstance(load, kernel.LoadOp) or load.inputs or load.result.type != f32:
            return False
        return load.offset - substitute(load.offset, {"k": 0}) == var("k")

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        """Of the cuts that fit the cache, the one with which the last thread finishes first."""
        batches, tiles = self.batches(extents), -(-extents["m"] // self.height)
        panels = -(-extents["n"] // self.width)
        assert isinstance(self.depth, int)
        room = max(self.target.cache_bytes // (2 * 4 * self.depth * self.width), 1)
        setup = PACKING_ROWS if self.packs_right else PACKING_ROWS // 4
        row_steps = max(extents["k"], 1) * self.vectors

        def work(cut: tuple[int, int]) -> Work:
            items = batches * -(-tiles // cut[0]) * -(-panels // cut[1])
            return Work(items, {"rows": cut[0], "panels": cut[1]})

        def duration(cut: tuple[int, int]) -> float:
            rows = cut[0] * self.height
            steps = row_steps * (cut[1] * (rows + setup) + rows * 0.1) + ITEM_STEPS / 8
            # Threads never run at quite the same speed, which costs a part of the last item.
            return (-(-work(cut).items // threads) + 0.25 * (threads > 1)) * steps

        fewest = -(-tiles * self.height // 1024)  # this bounds the partial sums
        tall = {
            max(-(-tiles // (max(fewest, 1) * n)), 1) for n in (1, 2, 3, 4, 8, threads, 4 * threads)
        }
        wide = {max(-(-panels // -(-max(panels, 1) // n)), 1) for n in range(1, room + 1)}
        return work(min(((a, b) for a in sorted(tall) for b in sorted(wide)), key=duration))

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        tiles = var("rows") * var("panels") if self.is_deep else 1
        return {
            "left": (self.lanes * 2 * self.packs_left, self.depth),
            "right": (var("panels") * self.depth * self.packs_right, self.width),
            "sums": (tiles * self.height, self.width),
        }

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, (m, n, k) = origin.code, (self.domain[axis] for axis in "mnk")
        all_tiles, all_panels = ceil_div(m, self.height), ceil_div(n, self.width)
        high = code.opaque(ceil_div(all_tiles, var("rows")))
        wide = code.opaque(ceil_div(all_panels, var("panels")))
        band = code.opaque(item // wide)
        point = origin.at(**self.unravel(code, code.opaque(band // high), self.batch))
        tiles = Span.block(code, "m", all_tiles, code.opaque(band % high), var("rows"))
        panels = Span.block(code, "n", all_panels, code.opaque(item % wide), var("panels"))
        last = code.positive(ceil_div(k, self.depth) - 1)
        for block in code.loop(last + 1):
            count = code.least(self.depth, k - block * self.depth)
            inner = Span("k", block * self.depth, count)
            for panel in code.loop(panels.count * self.packs_right):
                columns = Span.block(code, "n", n, panels.start + panel, self.width)
                into = scratch["right"].below(panel * self.depth)
                pack(self, point, self.op.rhs, inner, columns, into)
            for tile in code.loop(tiles.count):
                rows = Span.block(code, "m", m, tiles.start + tile, self.height)
                if self.packs_left:
                    pack(self, point, self.op.lhs, rows, inner, scratch["left"])
                for panel in code.loop(panels.count):
                    columns = Span.block(code, "n", n, panels.start + panel, self.width)
                    here = {
                        "left": scratch["left"],
                        "right": scratch["right"].below(panel * self.depth),
                        "sums": scratch["sums"].below(
                            (tile * panels.count + panel) * self.height * self.is_deep
                        ),
                    }
                    self._tile(point, rows, columns, inner, here)

    def _tile(
        self, point: Point, rows: Span, columns: Span, inner: Span, scratch: Mapping[str, Matrix]
    ) -> None:
        code, sums = point.code, scratch["sums"]
        is_last = code.index(inner.start + inner.count).compare("==", code.index(self.domain["k"]))
        is_pending = code.cell(is_last)
        for height in code.cases(rows.count, heights(self.domain["m"], self.height)):
            left = partial(self._left, point, rows, inner, scratch["left"])
            right = partial(self._right, point, columns, inner, scratch["right"])
            tile = multiply(code, (height, self.vectors), inner.count, left, right)
            if height == self.height and self._finishes_in_registers():
                self._finish(point, rows, columns, tile)
                is_pending.set(~is_last)
                continue
            for row, column, total in tile:
                if self.is_deep:
                    total += (code.index(inner.start) > 0).select(sums.vector(row, column), 0.0)
                sums.put(row, column, total)
        with code.when(is_pending.get()):
            finish_from_memory(self, point, self.op.result, rows, columns, sums)

    def _left(
        self, point: Point, rows: Span, inner: Span, packed: Matrix, row: int, k: Size
    ) -> Value:
        if self.packs_left:
            return packed.scalar(row, k)
        return point.at(m=rows.start + row, k=inner.start + k).get(self.op.lhs)

    def _right(
        self, point: Point, columns: Span, inner: Span, packed: Matrix, k: Size, column: Size
    ) -> Value:
        if self.packs_right:
            return packed.vector(k, column)
        return point.at(k=inner.start + k, n=columns.start + column + LANE).floats(self.op.rhs)

    def _finishes_in_registers(self) -> bool:
        ops = list(sources(op.value for op in self.stores))
        is_light = len(ops) <= LIGHT_EPILOGUE and not any(op.name.startswith("math") for op in ops)
        return is_light and not self.is_deep and self.domain["n"] % self.width == 0

    def _finish(self, point: Point, rows: Span, columns: Span, tile: Tile) -> None:
        for row, column, total in tile:
            here = point.at(m=rows.start + row, n=columns.start + column + LANE)
            here.given(self.op.result, total).store(self.stores)


def finish_from_memory(
    schedule: Schedule, point: Point, result: SSAValue, rows: Span, columns: Span, sums: Matrix
) -> None:
    """Runs the epilogue on a block of finished sums."""
    for row in point.code.loop(rows.count):
        for column, mask in point.code.vectors(columns.count):
            here = point.at(mask, m=rows.start + row, n=columns.start + column + LANE)
            here.given(result, sums.vector(row, column)).store(schedule.stores)


def _has_division(monomial: tuple[object, ...]) -> bool:
    return any(isinstance(atom, Division) for atom in monomial)
