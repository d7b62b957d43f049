"""Packed GEMM: outer products of a column of scalars and a panel's row of vectors.

An item is a block of rows times some groups of panels, each of which fits in its share of the
level-2 cache. A right operand that is not stored as panels is packed there first, so it is fast in
any layout. While one group is multiplied, the next is prefetched.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from transroad.codegen.native.algorithms.base import ITEM_STEPS, Algorithm, Work
from transroad.codegen.native.algorithms.microkernel import (
    LhsRuns,
    Tile,
    heights,
    multiply,
)
from transroad.codegen.native.algorithms.packing import Span, pack, pack_filter
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import I8, I32, Register
from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.kernel.access import LANE
from transroad.dialects.kernel.cpu_schedules import LhsPacking, PackedGemm
from transroad.support.index import Size, ceil_div, round_up, var
from transroad.support.target import CpuTarget

MAX_ROWS = 1024
"""In an item. This bounds the partial sums."""

PACKING_ROWS = 32
"""To fetch and pack a panel takes as long as to multiply so many rows by it."""

SCATTERED_ROWS = 1.1
"""The cost of sharing out a tall result's columns: each core then reads what others wrote."""

STREAMS = 4
"""To read at so many places at once, far apart, is a fifth faster than to read at one."""
LINE_BYTES = 64


@dataclass(frozen=True)
class Block:
    """A tile's rows and columns, and the part of the sum that is made now."""

    rows: Span
    columns: Span
    inner: Span


class PackedGemmLoops(Algorithm[PackedGemm]):
    PARAMETERS = ("tiles", "panels", "groups")

    def __init__(self, function: kernel.FuncOp, schedule: PackedGemm, target: CpuTarget):
        super().__init__(function, schedule, target)
        (self.op,) = function.find(kernel.ContractOp)
        self.mr, self.nr, self.kc = schedule.mr, schedule.nr, schedule.kc
        self.vectors = self.nr // self.lanes
        self.splits_sum = schedule.splits_sum(self.accesses)

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        """Of the cuts that fit the cache, the one with which the last thread finishes first."""
        batches, tiles = self.batches(extents), max(-(-extents["m"] // self.mr), 1)
        panels = max(-(-extents["n"] // self.nr), 1)
        room = max(self.schedule.cache_bytes // (4 * self.kc * self.nr), 1)
        if tiles <= self.vectors:  # the left operand stays in the cache anyway
            room = 1
        setup = PACKING_ROWS if self.schedule.pack_rhs else PACKING_ROWS // 4
        row_steps, is_tall = max(extents["k"], 1) * self.vectors, extents["m"] > extents["n"] / 2

        def cuts() -> Iterator[tuple[float, Work]]:
            fewest = -(-tiles * self.mr // MAX_ROWS)
            usual, whole = {1, 2, 3, 4, 8}, {threads, 2 * threads, 4 * threads}
            for wide in sorted({-(-panels // n) for n in usual | whole | {panels}}):
                groups = -(-wide // room)
                wide = -(-wide // groups)
                across = max(batches, 1) * -(-panels // (wide * groups))
                shares = {fewest * n for n in usual} | {max(n // across, fewest) for n in whole}
                for tall in sorted({-(-tiles // n) for n in shares}):
                    items = batches * -(-tiles // tall) * -(-panels // (wide * groups))
                    rows = tall * self.mr
                    steps = groups * (wide * (rows + setup) + rows / 10) + wide * PACKING_ROWS / 2
                    # Threads never run at quite the same speed, which costs a part of an item.
                    turns = -(-items // threads) + 0.25 * (threads > 1)
                    work = Work(items, {"tiles": tall, "panels": wide, "groups": groups})
                    turns *= SCATTERED_ROWS if is_tall and across > batches else 1
                    yield turns * (steps * row_steps + ITEM_STEPS / 8), work

        best = min(cuts(), key=lambda cut: cut[0])[1]
        return best if extents["m"] and extents["n"] else Work(0, best.parameters)

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        tiles, depth = var("tiles") * var("panels") if self.splits_sum else 1, round_up(self.kc, 16)
        is_column_major = self.schedule.lhs is LhsPacking.column_major
        return {
            "left": (depth, self.lanes * 2) if is_column_major else (self.lanes * 2, depth),
            "right": (var("panels") * depth * self.schedule.pack_rhs, self.nr),
            "sums": (tiles * self.mr, self.nr),
        }

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, (m, n, k) = origin.code, (self.domain[axis] for axis in "mnk")
        all_tiles, all_panels = ceil_div(m, self.mr), ceil_div(n, self.nr)
        all_groups = code.opaque(ceil_div(all_panels, var("panels")))
        high = code.opaque(ceil_div(all_tiles, var("tiles")))
        wide = code.opaque(ceil_div(all_groups, var("groups")))
        row_block = code.opaque(item // wide)
        point = self.matrices(origin, row_block // high)
        tiles = Span.block(code, "m", all_tiles, code.opaque(row_block % high), var("tiles"))
        groups = Span.block(code, "n", all_groups, code.opaque(item % wide), var("groups"))
        for vector in code.loop(ceil_div(self.schedule.lhs_run or 0, self.lanes)):
            scratch["left"].put(0, vector * self.lanes, code.floats(0.0))  # a padded tap's run
        for group in code.loop(groups.count):
            panels = Span.block(code, "n", all_panels, groups.start + group, var("panels"))
            for block in code.loop(code.positive(ceil_div(k, self.kc) - 1) + 1):
                count = code.least(self.kc, k - block * self.kc)
                is_even = isinstance(k, int) and k > 0 and k % self.kc == 0
                inner = Span("k", block * self.kc, self.kc if is_even else count)
                self._group(point, tiles, panels, inner, scratch)

    def _group(
        self, point: Point, tiles: Span, panels: Span, inner: Span, scratch: Mapping[str, Matrix]
    ) -> None:
        code, m, n, depth = point.code, self.domain["m"], self.domain["n"], round_up(self.kc, 16)
        for panel in code.loop(panels.count * self.schedule.pack_rhs):
            columns = Span.block(code, "n", n, panels.start + panel, self.nr)
            into = scratch["right"].below(panel * depth)
            if self.schedule.oihw:
                pack_filter(point, self.op.rhs, self.schedule.oihw, inner, columns, into)
            else:
                pack(self, point, self.op.rhs, inner, columns, into)
        for tile in code.loop(tiles.count):
            rows = Span.block(code, "m", m, tiles.start + tile, self.mr)
            if self.schedule.lhs is LhsPacking.row_major:
                pack(self, point, self.op.lhs, rows, inner, scratch["left"])
            elif self.schedule.lhs is LhsPacking.column_major:
                pack(self, point, self.op.lhs, inner, rows, scratch["left"])
            for panel in code.loop(panels.count):
                block = Block(rows, Span.block(code, "n", n, panels.start + panel, self.nr), inner)
                sums = scratch["sums"].below(
                    (tile * panels.count + panel) * self.mr * self.splits_sum
                )
                left = self._left(point, block, scratch["left"])
                right = partial(self._right, point, block, scratch["right"].below(panel * depth))
                self._tile(point, block, sums, left, right, self._prefetcher(point, block, tile))

    def _left(self, point: Point, block: Block, scratch: Matrix) -> LhsRuns:
        if self.schedule.lhs is LhsPacking.column_major:
            return LhsRuns(lambda row, k: scratch.address(k, row), step=2 * self.lanes)
        if self.schedule.lhs is LhsPacking.row_major:
            return LhsRuns(scratch.address)

        def start(row: int, k: Size) -> Register:
            here = point.at(m=block.rows.start + row, k=block.inner.start + k)
            address, mask = here.address(self.op.lhs)
            return mask.select(address, scratch.start) if mask else address

        return LhsRuns(start, self.schedule.lhs_run, self.schedule.lhs_stride or 1)

    def _right(self, point: Point, block: Block, packed: Matrix, k: Size, column: Size) -> Register:
        if self.schedule.pack_rhs:
            return packed.vector(k, column)
        here = point.at(k=block.inner.start + k, n=block.columns.start + column + LANE)
        return here.floats(self.op.rhs)

    def _prefetcher(self, point: Point, block: Block, tile: Size) -> Callable[[Size], None]:
        """Each of the first tiles fetches a share of the panel that will take this one's place.

        A share is cut into `lines` streams, which each step of the sum moves by `pace` bytes.
        If there are few, the steps take turns among `ways` parts of each.
        """
        code, inner, columns = point.code, block.inner, block.columns
        if not (shares := self.schedule.prefetch_tiles):
            return lambda k: None
        ahead, _ = point.at(k=0, n=columns.start + var("panels") * self.nr).address(self.op.rhs)
        step = self.nr * dtype_of(self.op.rhs.type).itemsize
        if self.splits_sum:
            deeper, _ = point.at(k=inner.start + inner.count, n=columns.start).address(self.op.rhs)
            ahead = self._is_last(code, inner).select(ahead, deeper)
            if self.schedule.pack_rhs:
                return self._column_prefetcher(code, ahead, code.least(tile, shares - 1), shares)
        lines = -(-step // (LINE_BYTES * shares))
        stride = -(-step // (lines * shares))
        ahead = ahead.offset(
            code.index(code.least(tile, shares) * inner.count * lines * stride), I8
        )
        pace = code.name((code.index(tile) < shares).select(code.number(stride), 0))
        ways = max(STREAMS // lines, 1) if shares == 1 else 1

        def prefetch(k: Size) -> None:
            k = k // ways + k % ways * (inner.count // ways)
            for line in range(lines):
                ahead.offset(code.index((line * inner.count + k) * pace), I8).prefetch()

        return prefetch

    def _column_prefetcher(
        self, code: Code, block: Register, share: Size, shares: int
    ) -> Callable[[Size], None]:
        """For a block whose columns are each a run of memory. The steps take turns among them."""
        size, columns = dtype_of(self.op.rhs.type).itemsize, -(-self.nr // shares)
        turns = min(1 << (columns - 1).bit_length(), LINE_BYTES // size)
        at_once = -(-columns // turns)
        first = code.opaque(share * turns * at_once)

        def prefetch(k: Size) -> None:
            for number in range(at_once):
                column = first + number * turns + k % turns
                block.offset(code.index((column * self.domain["k"] + k) * size), I8).prefetch()

        return prefetch

    def _is_last(self, code: Code, inner: Span) -> Register:
        return code.index(inner.start + inner.count).compare("==", code.index(self.domain["k"]))

    def _tile(
        self,
        point: Point,
        block: Block,
        sums: Matrix,
        left: LhsRuns,
        right: Callable[[Size, Size], Register],
        prefetch: Callable[[Size], None],
    ) -> None:
        code, rows, inner = point.code, block.rows, block.inner
        is_pending = code.local(self._is_last(code, inner))
        for height in code.cases(rows.count, heights(self.domain["m"], self.mr)):
            tile = self._multiply(code, height, inner.count, left, right, prefetch)
            if height == self.mr and self.schedule.register_epilogue:
                self._finish(point, block, tile)
                is_pending.set(~is_pending.get())
                continue
            for row, column, total in tile:
                if self.splits_sum:
                    total += (code.index(inner.start) > 0).select(sums.vector(row, column), 0.0)
                sums.put(row, column, total)
        with code.when(is_pending.get()):
            finish_from_memory(self, point, self.op.result, rows, block.columns, sums)

    def _multiply(
        self,
        code: Code,
        height: int,
        depth: Size,
        left: LhsRuns,
        right: Callable[[Size, Size], Register],
        prefetch: Callable[[Size], None],
    ) -> Tile:
        return multiply(code, (height, self.vectors), depth, left, right, prefetch)

    def _finish(self, point: Point, block: Block, tile: Tile) -> None:
        for row, column, total in tile:
            here = point.at(m=block.rows.start + row, n=block.columns.start + column + LANE)
            here.given(self.op.result, total).store(self.stores)


def finish_from_memory(
    algorithm: Algorithm[Any],
    point: Point,
    result: SSAValue,
    rows: Span,
    columns: Span,
    sums: Matrix,
) -> None:
    """Runs the epilogue on a block of finished sums."""
    for row in point.code.loop(rows.count):
        for column, mask in point.code.vectors(columns.count):
            here = point.at(mask, m=rows.start + row, n=columns.start + column + LANE)
            total = sums.vector(row, column)
            total = total.cast("bitcast", I32) if result.type == i32 else total
            here.given(result, total).store(algorithm.stores)
