"""The loops that all products with bytes share.

An item is a block of rows times some panels. It packs all its rows first. Then each panel is read
once, and meets every tile of rows while the next is prefetched.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from xdsl.ir import SSAValue

from transroad.codegen.native.algorithms.base import Algorithm, Work
from transroad.codegen.native.algorithms.microkernel import heights
from transroad.codegen.native.algorithms.packed_gemm import LINE_BYTES, finish_from_memory
from transroad.codegen.native.algorithms.packing import Span, transposed
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import I8, I32, Register, shaped
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE, codes_of, loads_of
from transroad.dialects.kernel.code_schedules import CodeGemm
from transroad.support.index import Size, ceil_div, round_up, var
from transroad.support.target import WORD_BYTES, CpuTarget

CACHE_SHARE = 1 / 4
"""Of the level-2 cache, for an item's packed rows."""
FETCH_ROWS, ITEM_TERMS = 12, 4096
"""To fetch a panel takes as long as to multiply so many rows by it, and to start an item as long
as so many terms of one row."""
LOW_TILE = 2
"""With at most so many rows, a tile waits for memory, and so prefetches just ahead of itself."""
PREFETCH_BYTES = 6 << 10
"""That far ahead. On Zen 5, 2 KiB is a tenth slower, and 12 KiB no faster."""

Scratch = Mapping[str, Matrix]
S = TypeVar("S", bound=CodeGemm)


@dataclass(frozen=True)
class TileOperands:
    number: Size
    """Of the tile of rows, in its item."""
    rows: Span
    panel: Register
    """The address of the panel's words."""
    stored: Register
    """Their address before `prepare_panel`."""
    bytes_left: Size | None
    """From there to the end of the item's panels, if they are read in place."""


class CodeGemmLoops(Algorithm[S]):
    PARAMETERS = ("tiles", "panels")
    PACKING_PANELS: ClassVar[float] = 1
    """To pack a row takes as long as to multiply it by so many panels."""

    def __init__(self, function: kernel.FuncOp, schedule: S, target: CpuTarget):
        super().__init__(function, schedule, target)
        (self.op,) = function.find(kernel.ContractOp)
        codes = codes_of(self.op.rhs)
        assert codes is not None
        self.codes, self.mr, self.nr = codes, schedule.mr, schedule.nr
        self.vectors, self.depth = self.nr // self.lanes, schedule.padded_depth(self.domain["k"])
        self.word_terms = WORD_BYTES * codes.format.per_byte
        self.words = self.depth // self.word_terms
        """In a column of a panel."""
        self.panel_bytes = self.words * self.nr * WORD_BYTES
        self.speed = 1.0
        """Of its arithmetic, against dot products in vectors."""

    @abstractmethod
    def pack_tile(self, point: Point, number: Size, rows: Span, scratch: Scratch) -> None:
        """Puts these rows of the left operand into scratch memory."""

    @abstractmethod
    def multiply(self, code: Code, tile: TileOperands, scratch: Scratch) -> None:
        """Fills `scratch["sums"]`."""

    def prepare_panel(
        self, point: Point, columns: Span, panel: Register, scratch: Scratch
    ) -> Register:
        """Does what all tiles share, and gives the words that they are to read."""
        return panel

    def around_item(self, code: Code) -> AbstractContextManager[None]:
        return nullcontext()

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        """Of the cuts that fit the cache, the one with which the last thread finishes first."""
        m, n, k = (max(extents[axis], 1) for axis in "mnk")
        batches, tiles, panels = self.batches(extents), -(-m // self.mr), -(-n // self.nr)
        room = max(int(self.target.cache_bytes * CACHE_SHARE) // (self.mr * k), 1)
        shares = {1, 2, 3, 4, 8, threads, 2 * threads, 4 * threads, 8 * threads}
        fetch = FETCH_ROWS * (2 if self.schedule.pack_rhs else 1)

        def cuts() -> Iterator[tuple[float, Work]]:
            for tall in sorted({-(-tiles // (-(-tiles // room) * share)) for share in shares}):
                for wide in sorted({-(-panels // share) for share in shares}):
                    items = batches * -(-tiles // tall) * -(-panels // wide)
                    rows = min(tall * self.mr, m)
                    steps = rows * self.PACKING_PANELS + wide * (rows / self.speed + fetch)
                    # Threads never run at quite the same speed, which costs a part of an item.
                    turns = -(-items // threads) + 0.25 * (threads > 1)
                    work = Work(items, {"tiles": tall, "panels": wide})
                    yield turns * ((steps + fetch / 2) * k + ITEM_TERMS), work

        best = min(cuts(), key=lambda cut: cut[0])[1]
        return best if extents["m"] and extents["n"] else Work(0, best.parameters)

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        words = round_up(self.words, self.lanes) * self.schedule.pack_rhs
        return {
            "sums": (self.mr, self.nr),
            "panel": (words, self.nr),
            "columns": (self.lanes, words),
        }

    def write_item(self, item: Size, origin: Point, scratch: Scratch) -> None:
        code, m, n = origin.code, self.domain["m"], self.domain["n"]
        all_tiles, all_panels = ceil_div(m, self.mr), ceil_div(n, self.nr)
        high = code.opaque(ceil_div(all_tiles, var("tiles")))
        wide = code.opaque(ceil_div(all_panels, var("panels")))
        row_block = code.opaque(item // wide)
        point = self.matrices(origin, row_block // high)
        tiles = Span.block(code, "m", all_tiles, code.opaque(row_block % high), var("tiles"))
        panels = Span.block(code, "n", all_panels, code.opaque(item % wide), var("panels"))
        if not self.schedule.pack_rhs:  # these arrive while the rows are packed
            first = self._words(point, panels.start * self.nr)
            for line in code.loop(PREFETCH_BYTES // LINE_BYTES):
                first.offset(code.index(line * LINE_BYTES), I8).prefetch()
        for tile in code.loop(tiles.count):
            rows = Span.block(code, "m", m, tiles.start + tile, self.mr)
            self.pack_tile(point, tile, rows, scratch)
        with self.around_item(code):
            for panel in code.loop(panels.count):
                columns = Span.block(code, "n", n, panels.start + panel, self.nr)
                self._panel(point, tiles, columns, panels.count - panel, scratch)

    def _words(self, point: Point, column: Size) -> Register:
        return point.at(k=0, n=column).address(self.codes.bytes)[0]

    def _panel(
        self, point: Point, tiles: Span, columns: Span, panels_left: Size, scratch: Scratch
    ) -> None:
        code = point.code
        if self.schedule.pack_rhs:
            self._pack_panel(point, columns, scratch)
            words, bytes_left = scratch["panel"].start, None
        else:
            words, bytes_left = self._words(point, columns.start), panels_left * self.panel_bytes
        stored, words = words, self.prepare_panel(point, columns, words, scratch)
        for tile in code.loop(tiles.count):
            rows = Span.block(code, "m", self.domain["m"], tiles.start + tile, self.mr)
            self.multiply(code, TileOperands(tile, rows, words, stored, bytes_left), scratch)
            finish_from_memory(self, point, self.op.result, rows, columns, scratch["sums"])

    def _pack_panel(self, point: Point, columns: Span, scratch: Scratch) -> None:
        """Copies a vector's worth of columns, each as a run of bytes, and transposes the words."""
        code, lanes, copied = point.code, self.lanes, scratch["columns"]
        for vector in code.loop(self.vectors):
            for lane in code.loop(lanes):
                column = code.least(vector * lanes + lane, columns.count - 1)
                here, per_byte = point.at(n=columns.start + column), self.codes.format.per_byte
                self.copy_bytes(here, self.codes.bytes, copied.address(lane, 0), per_byte)
            for block in code.loop(ceil_div(self.words, lanes)):
                square = [copied.vector(lane, block * lanes) for lane in range(lanes)]
                for lane, words in enumerate(transposed(square)):
                    scratch["panel"].put(block * lanes + lane, vector * lanes, words)

    def copy_bytes(self, point: Point, value: SSAValue, into: Register, per_byte: int = 1) -> None:
        """All those along `k`, and zeros up to the padded depth."""
        code, count = point.code, ceil_div(self.domain["k"], per_byte)
        zeros = code.number(0, I8).spread(self.lanes)
        whole = count // self.lanes
        for vector in code.loop(ceil_div(self.depth // per_byte, self.lanes) - whole):
            into.offset(code.index((whole + vector) * self.lanes), I8).store(zeros)
        run = self.accesses.lhs_run(value, value.type) if per_byte == 1 else None
        if run and run.stride == 1 and not any(load.mask for load in loads_of(value)):
            for number in code.loop(1 if run.length == count else count // run.length):
                source, _ = point.at(k=number * run.length).address(value)
                into.offset(code.index(number * run.length), I8).copy(
                    source, code.index(run.length)
                )
            return
        for first, mask in code.vectors(count):
            found = point.at(mask, k=(first + LANE) * per_byte).get(value).spread(self.lanes)
            into.offset(code.index(first), I8).store(mask.select(found, zeros) if mask else found)

    def heights(self, code: Code, rows: Span) -> Iterator[int]:
        """One copy of the code for each. If the rows are not known, a tile may be taller."""
        if isinstance(m := self.domain["m"], int):
            yield from code.cases(rows.count, heights(m, self.mr))
            return
        choices = sorted({1, -(-self.mr // 2), self.mr})
        height = code.number(self.mr)
        for choice in reversed(choices[:-1]):
            height = (code.index(rows.count) > choice).select(height, choice)
        yield from code.cases(code.name(height), choices)

    def each_word(
        self, code: Code, tile: TileOperands, height: int, first: Size, count: Size, most: int = 4
    ) -> Iterator[tuple[Size, list[Register]]]:
        """Loops over `count` words of each column. Gives their number, and them as vectors.

        It is unrolled at `most` so many times.
        """
        most = most if height <= LOW_TILE else min(most, 2)
        unrolled = next(n for n in (most, 1) if count % n == 0)
        prefetch = self.prefetcher(code, tile, height)
        for turn in code.loop(count // unrolled, is_hot=True):
            for word in (turn * unrolled + step for step in range(unrolled)):
                prefetch(first + word)
                row = tile.panel.offset(code.index((first + word) * self.nr), I32)
                places = (row.offset(code.number(x), I32) for x in range(0, self.nr, self.lanes))
                yield word, [place.load(shaped(I32, self.lanes)) for place in places]

    def prefetcher(self, code: Code, tile: TileOperands, height: int) -> Callable[[Size], None]:
        """Never past the item's panels, since the next ones are another thread's."""
        if tile.bytes_left is None:
            return lambda word: None
        row_bytes = self.nr * WORD_BYTES
        lines, last = -(-row_bytes // LINE_BYTES), tile.bytes_left - row_bytes

        def just_ahead(word: Size) -> None:
            start = code.least(word * row_bytes + PREFETCH_BYTES, last)
            for line in range(lines):
                tile.stored.offset(code.index(start + line * LINE_BYTES), I8).prefetch()

        next_panel = code.least(self.panel_bytes, tile.bytes_left - self.panel_bytes)
        first_word = code.least(tile.number, lines - 1) * self.words

        def share_of_next_panel(word: Size) -> None:
            offset = next_panel + (first_word + word) * (row_bytes // lines)
            tile.stored.offset(code.index(offset), I8).prefetch()

        return just_ahead if height <= LOW_TILE else share_of_next_panel
