"""Matrix products as outer products of a column of scalars and a panel's row of vectors.

An item is a block of rows times some groups of panels, of which one fits in a quarter of the
level-2 cache. A right operand that is not stored as panels is packed there first, so it is fast
whichever way it lies. While one group is multiplied, the next is fetched.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod

from xdsl.ir import SSAValue

from transroad.codegen.native.algorithms.base import ITEM_STEPS, Algorithm, Work
from transroad.codegen.native.algorithms.microkernel import (
    Left,
    Tile,
    heights,
    multiply,
    vectors_for,
)
from transroad.codegen.native.algorithms.packing import Span, pack, pack_filter
from transroad.codegen.native.algorithms.point import Point, sources
from transroad.codegen.native.llvm.builder import LANE, Code, Matrix
from transroad.codegen.native.llvm.values import I8, Register
from transroad.codegen.native.operands import lies_in_panels, lies_in_rows, run_of, taps_inside
from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.support.index import Size, ceil_div, round_up, var
from transroad.support.target import CpuTarget

BLOCKINGS = ((1024, 1 / 4), (1024, 1 / 2), (1024, 1 / 8), (512, 1 / 4), (4096, 1 / 2))
"""The tuner's choices, each a depth and the share of the level-2 cache for a group of panels.

A longer sum is made in blocks, so that a tile's rows stay in the level-1 cache.
"""
MAX_ROWS = 1024
"""In an item. This bounds the partial sums."""

LIGHT_EPILOGUE = 10
"""An epilogue of at most so many ops is written out for each register of a tile."""

PACKING_ROWS = 24
"""To fetch and pack a panel takes as long as to multiply so many rows by it."""

FEW_PANELS = 4
"""For so few, a left operand that runs along its rows is read in place, and not packed."""

FETCHING_TILES = 8
"""Spread over several, fetching takes no time beside their arithmetic."""
STREAMS = 4
"""To read at so many places at once, far apart, is a fifth faster than to read at one."""
LINE_BYTES = 64


@dataclass(frozen=True)
class Block:
    """A tile's rows and columns, and the part of the sum that is made now."""

    rows: Span
    columns: Span
    inner: Span


class Panels(Algorithm):
    PARAMETERS = ("tiles", "panels", "groups")

    def __init__(self, function: kernel.FuncOp, target: CpuTarget):
        super().__init__(function, target)
        (self.op,) = function.find(kernel.ContractOp)
        self.most_depth, self.share = BLOCKINGS[function.choice % len(BLOCKINGS)]
        choices = range(1, target.tile[1] + 1)
        stored = [n for n in choices if lies_in_panels(function, self.op.rhs, n * self.lanes)]
        vectors = stored[0] if stored else vectors_for(self.hint("n"), target)
        self._arrange(vectors, not stored, *run_of(function, self.op.lhs) or (None, 1))

    def _arrange(self, vectors: int, packs_right: bool, run: Size | None, step: int) -> None:
        self.vectors, self.packs_right, self.step = vectors, packs_right, step
        self.width = vectors * self.lanes
        self.height = min((self.target.registers - vectors - 1) // vectors, 8)
        is_worth_packing = self.step != 1 and self.hint("n") > FEW_PANELS * self.width
        self.depth, self.run = self._cut_depth(None if is_worth_packing else run)
        self.filter = self._filter_in_stretches()
        if self.filter:
            self.depth = max(self.depth // prod(self.filter), 1) * prod(self.filter)
        self.packs_left = self.run == 0
        self.is_deep = not isinstance(k := self.domain["k"], int) or k > self.depth

    def _filter_in_stretches(self) -> tuple[int, int] | None:
        """The channels and taps of a stretch, if a block of the sum can hold whole ones."""
        shape = taps_inside(self.function, self.op.rhs, self.lanes)
        fits = shape and prod(shape) <= 2 * self.most_depth and prod(shape) % (self.run or 1) == 0
        return shape if fits else None

    def _cut_depth(self, run: Size | None) -> tuple[int, int | None]:
        """The depth of a block, and the left operand's run: None is all of it, and 0 none."""
        k = self.domain["k"]
        blocks = max(-(-k // self.most_depth), 1) if isinstance(k, int) else 0
        depth = max(-(-k // (blocks * 16)), 1) * 16 if isinstance(k, int) else self.most_depth
        if run == k and not any(load.mask for load in self.loads(self.op.lhs)):
            return depth, None
        if not (
            isinstance(run, int) and isinstance(k, int) and blocks and 0 < run <= self.most_depth
        ):
            return depth, 0
        return -(-k // (run * blocks)) * run, run

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        """Of the cuts that fit the cache, the one with which the last thread finishes first."""
        batches, tiles = self.batches(extents), max(-(-extents["m"] // self.height), 1)
        panels = max(-(-extents["n"] // self.width), 1)
        room = max(int(self.target.cache_bytes * self.share) // (4 * self.depth * self.width), 1)
        if tiles <= self.vectors:  # the left operand stays in the cache anyway
            room = 1
        setup = PACKING_ROWS if self.packs_right else PACKING_ROWS // 4
        row_steps = max(extents["k"], 1) * self.vectors

        def cuts() -> Iterator[tuple[float, Work]]:
            fewest = -(-tiles * self.height // MAX_ROWS)
            shares = {1, 2, 3, 4, 8, threads, 2 * threads, 4 * threads}
            for tall in sorted({-(-tiles // (fewest * n)) for n in shares}):
                for wide in sorted({-(-panels // n) for n in shares | {panels}}):
                    groups = -(-wide // room)
                    wide = -(-wide // groups)
                    items = batches * -(-tiles // tall) * -(-panels // (wide * groups))
                    rows = tall * self.height
                    steps = groups * (wide * (rows + setup) + rows / 10) + wide * PACKING_ROWS / 2
                    # Threads never run at quite the same speed, which costs a part of an item.
                    turns = -(-items // threads) + 0.25 * (threads > 1)
                    work = Work(items, {"tiles": tall, "panels": wide, "groups": groups})
                    yield turns * (steps * row_steps + ITEM_STEPS / 8), work

        best = min(cuts(), key=lambda cut: cut[0])[1]
        return best if extents["m"] and extents["n"] else Work(0, best.parameters)

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        tiles, depth = var("tiles") * var("panels") if self.is_deep else 1, round_up(self.depth, 16)
        return {
            "left": (depth, self.lanes * 2) if self._left_is_turned else (self.lanes * 2, depth),
            "right": (var("panels") * depth * self.packs_right, self.width),
            "sums": (tiles * self.height, self.width),
        }

    @property
    def _left_is_turned(self) -> bool:
        """Whether it runs along `m`, and so is packed with a tile's rows side by side."""
        return not self.streams(self.op.lhs, "k") and self.streams(self.op.lhs, "m")

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, (m, n, k) = origin.code, (self.domain[axis] for axis in "mnk")
        all_tiles, all_panels = ceil_div(m, self.height), ceil_div(n, self.width)
        all_groups = code.opaque(ceil_div(all_panels, var("panels")))
        high = code.opaque(ceil_div(all_tiles, var("tiles")))
        wide = code.opaque(ceil_div(all_groups, var("groups")))
        band = code.opaque(item // wide)
        point = origin.at(**self.unravel(code, code.opaque(band // high), self.batch))
        tiles = Span.block(code, "m", all_tiles, code.opaque(band % high), var("tiles"))
        groups = Span.block(code, "n", all_groups, code.opaque(item % wide), var("groups"))
        for vector in code.loop(ceil_div(self.run or 0, self.lanes)):
            scratch["left"].put(0, vector * self.lanes, code.floats(0.0))  # a padded tap's run
        for group in code.loop(groups.count):
            panels = Span.block(code, "n", all_panels, groups.start + group, var("panels"))
            for block in code.loop(code.positive(ceil_div(k, self.depth) - 1) + 1):
                count = code.least(self.depth, k - block * self.depth)
                is_even = isinstance(k, int) and k > 0 and k % self.depth == 0
                inner = Span("k", block * self.depth, self.depth if is_even else count)
                self._group(point, tiles, panels, inner, scratch)

    def _group(
        self, point: Point, tiles: Span, panels: Span, inner: Span, scratch: Mapping[str, Matrix]
    ) -> None:
        code, m, n, depth = point.code, self.domain["m"], self.domain["n"], round_up(self.depth, 16)
        for panel in code.loop(panels.count * self.packs_right):
            columns = Span.block(code, "n", n, panels.start + panel, self.width)
            into = scratch["right"].below(panel * depth)
            if self.filter:
                pack_filter(point, self.op.rhs, self.filter, inner, columns, into)
            else:
                pack(self, point, self.op.rhs, inner, columns, into)
        for tile in code.loop(tiles.count):
            rows = Span.block(code, "m", m, tiles.start + tile, self.height)
            if self.packs_left:
                spans = (inner, rows) if self._left_is_turned else (rows, inner)
                pack(self, point, self.op.lhs, *spans, scratch["left"])
            for panel in code.loop(panels.count):
                block = Block(
                    rows, Span.block(code, "n", n, panels.start + panel, self.width), inner
                )
                sums = scratch["sums"].below(
                    (tile * panels.count + panel) * self.height * self.is_deep
                )
                left = self._left(point, block, scratch["left"])
                right = partial(self._right, point, block, scratch["right"].below(panel * depth))
                self._tile(point, block, sums, left, right, self._fetch(point, block, tile))

    def _left(self, point: Point, block: Block, scratch: Matrix) -> Left:
        if self.packs_left and self._left_is_turned:
            return Left(lambda row, k: scratch.address(k, row), step=2 * self.lanes)
        if self.packs_left:
            return Left(scratch.address)

        def start(row: int, k: Size) -> Register:
            here = point.at(m=block.rows.start + row, k=block.inner.start + k)
            address, mask = here.address(self.op.lhs)
            return mask.select(address, scratch.start) if mask else address

        return Left(start, self.run, self.step)

    def _right(self, point: Point, block: Block, packed: Matrix, k: Size, column: Size) -> Register:
        if self.packs_right:
            return packed.vector(k, column)
        here = point.at(k=block.inner.start + k, n=block.columns.start + column + LANE)
        return here.floats(self.op.rhs)

    def _fetch(self, point: Point, block: Block, tile: Size) -> Callable[[Size], None]:
        """Each of the first tiles fetches a share of the panel that will take this one's place.

        A share is cut into `lines` streams, which each step of the sum moves by `pace` bytes.
        If there are few, the steps take turns among `ways` parts of each.
        """
        code, inner, columns = point.code, block.inner, block.columns
        if self.packs_right and not lies_in_rows(self.function, self.op.rhs):
            return lambda k: None
        ahead, _ = point.at(k=0, n=columns.start + var("panels") * self.width).address(self.op.rhs)
        step = self.width * dtype_of(self.op.rhs.type).itemsize
        if self.packs_right:
            ahead = ahead.offset(code.index(inner.start * step), I8)
        elif self.is_deep:
            deeper, _ = point.at(k=inner.start + inner.count, n=columns.start).address(self.op.rhs)
            ahead = self._is_last(code, inner).select(ahead, deeper)
        shares = min(max(-(-self.hint("m") // self.height), 1), FETCHING_TILES)
        lines = -(-step // (LINE_BYTES * shares))
        stride = -(-step // (lines * shares))
        ahead = ahead.offset(
            code.index(code.least(tile, shares) * inner.count * lines * stride), I8
        )
        pace = code.name((code.index(tile) < shares).select(code.number(stride), 0))
        ways = max(STREAMS // lines, 1) if shares == 1 else 1

        def fetch(k: Size) -> None:
            k = k // ways + k % ways * (inner.count // ways)
            for line in range(lines):
                ahead.offset(code.index((line * inner.count + k) * pace), I8).prefetch()

        return fetch

    def _is_last(self, code: Code, inner: Span) -> Register:
        return code.index(inner.start + inner.count).compare("==", code.index(self.domain["k"]))

    def _tile(
        self,
        point: Point,
        block: Block,
        sums: Matrix,
        left: Left,
        right: Callable[[Size, Size], Register],
        fetch: Callable[[Size], None],
    ) -> None:
        code, rows, inner = point.code, block.rows, block.inner
        is_pending = code.local(self._is_last(code, inner))
        for height in code.cases(rows.count, heights(self.domain["m"], self.height)):
            tile = self._multiply(code, height, inner.count, left, right, fetch)
            if height == self.height and self._finishes_in_registers():
                self._finish(point, block, tile)
                is_pending.set(~is_pending.get())
                continue
            for row, column, total in tile:
                if self.is_deep:
                    total += (code.index(inner.start) > 0).select(sums.vector(row, column), 0.0)
                sums.put(row, column, total)
        with code.when(is_pending.get()):
            finish_from_memory(self, point, self.op.result, rows, block.columns, sums)

    def _multiply(
        self,
        code: Code,
        height: int,
        depth: Size,
        left: Left,
        right: Callable[[Size, Size], Register],
        fetch: Callable[[Size], None],
    ) -> Tile:
        return multiply(code, (height, self.vectors), depth, left, right, fetch)

    def _finishes_in_registers(self) -> bool:
        ops = list(sources(op.value for op in self.stores))
        is_light = len(ops) <= LIGHT_EPILOGUE and not any(op.name.startswith("math") for op in ops)
        is_dense = all(self.is_contiguous(op, "n") for op in self.stores)
        return is_light and is_dense and not self.is_deep and self.domain["n"] % self.width == 0

    def _finish(self, point: Point, block: Block, tile: Tile) -> None:
        for row, column, total in tile:
            here = point.at(m=block.rows.start + row, n=block.columns.start + column + LANE)
            here.given(self.op.result, total).store(self.stores)


def finish_from_memory(
    schedule: Algorithm, point: Point, result: SSAValue, rows: Span, columns: Span, sums: Matrix
) -> None:
    """Runs the epilogue on a block of finished sums."""
    for row in point.code.loop(rows.count):
        for column, mask in point.code.vectors(columns.count):
            here = point.at(mask, m=rows.start + row, n=columns.start + column + LANE)
            here.given(result, sums.vector(row, column)).store(schedule.stores)
