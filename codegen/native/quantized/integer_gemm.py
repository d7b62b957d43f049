"""The exact product of two matrices of int8."""

from collections.abc import Mapping

from transroad.codegen.native.algorithms.packing import Span
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import I8, I32, Register, shaped
from transroad.codegen.native.quantized.base import Scratch, TileOperands
from transroad.codegen.native.quantized.dot_gemm import DotGemmLoops
from transroad.dialects.kernel.code_schedules import AMX_TERMS, IntegerGemm
from transroad.support.index import Size, ceil_div, var
from transroad.support.target import WORD_BYTES

CHUNK = 64
"""Bytes that are arranged at a time."""


class IntegerGemmLoops(DotGemmLoops[IntegerGemm]):
    PACKING_PANELS = 0.2

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        rows, words = var("tiles") * self.mr, ceil_div(self.depth, CHUNK) * (CHUNK // WORD_BYTES)
        # One more line keeps the rows of a tile out of each other's sets of the cache.
        packed = rows, words * self.dots.term_bytes + CHUNK // WORD_BYTES
        return {**super().scratch(), "left": packed, "starts": (rows, 1), "row": (1, words)}

    def pack_tile(self, point: Point, number: Size, rows: Span, scratch: Scratch) -> None:
        code, dots = point.code, self.dots
        for row in code.loop(rows.count):
            here, place = point.at(m=rows.start + row), number * self.mr + row
            into, total = scratch["left"].address(place, 0), code.local(code.number(0, I32))
            if dots.is_widened or dots.bias:
                copied, chunks = scratch["row"].start, ceil_div(self.depth, CHUNK)
                last = copied.offset(code.index(code.positive(chunks - 1) * CHUNK), I8)
                with code.when(code.index(chunks) > 0):
                    last.store(code.number(0, I8).spread(CHUNK))
                self.copy_bytes(here, self.op.lhs, copied)
                for chunk in code.loop(chunks):
                    terms = copied.offset(code.index(chunk * CHUNK), I8).load(shaped(I8, CHUNK))
                    offset = code.index(chunk * CHUNK * dots.term_bytes)
                    into.offset(offset, I8).store(dots.arranged(terms))
                    total.set(total.get() + _sum(terms))
            else:
                self.copy_bytes(here, self.op.lhs, into)
            scratch["starts"].put(place, 0, total.get() * -dots.bias)

    def multiply(self, code: Code, tile: TileOperands, scratch: Scratch) -> None:
        left, sums = scratch["left"].below(tile.number * self.mr), scratch["sums"]
        if self.is_amx:
            self._multiply_tiles(code, tile, scratch)
            return
        for height in self.heights(code, tile.rows):
            rows = [left.address(row, 0) for row in range(height)]
            places = (tile.number * self.mr + row for row in range(height))
            starts = [scratch["starts"].address(place, 0).load(I32) for place in places]
            for row, totals in enumerate(self.dot(code, tile, rows, starts, (0, self.words))):
                for vector, total in enumerate(totals):
                    sums.put(row, vector * self.lanes, total)

    def _multiply_tiles(self, code: Code, tile: TileOperands, scratch: Scratch) -> None:
        left, words = scratch["left"], AMX_TERMS // WORD_BYTES
        tiles, prefetch = self.tiles(code), self.prefetcher(code, tile, self.mr)
        tiles.clear()
        for step in code.loop(self.depth // AMX_TERMS, is_hot=True):
            lhs = left.address(tile.number * self.mr, step * words)
            panel = tile.panel.offset(code.index(step * words * self.nr), I32)
            tiles.add(lhs, left.stride * WORD_BYTES, panel, is_signed=True)
            for word in range(words):
                prefetch(step * words + word)
        tiles.store(scratch["sums"].start)


def _sum(terms: Register) -> Register:
    """Made unsigned, bytes are summed by one instruction on x86."""
    unsigned = terms.apply("xor", -128).cast("zext", I32)
    return unsigned.reduced("add") - 128 * CHUNK
