"""Floats times integer codes: rows are quantized, and each group's integer sum is scaled."""

from collections.abc import Mapping

from transroad.codegen.native.algorithms.packing import Span
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import F32, I8, I32, Register, shaped
from transroad.codegen.native.quantized.activations import QuantizedRows
from transroad.codegen.native.quantized.base import Scratch, TileOperands
from transroad.codegen.native.quantized.dot_gemm import DotGemmLoops
from transroad.codegen.native.quantized.scales import PanelScales
from transroad.dialects import kernel
from transroad.dialects.kernel.code_schedules import QuantizedGemm
from transroad.support.index import Size, evaluate
from transroad.support.target import WORD_BYTES, CpuTarget

AMX_STEPS = 4
"""So many steps' tiles are stored before they are scaled, which keeps the sums in registers."""


class QuantizedGemmLoops(DotGemmLoops[QuantizedGemm]):
    def __init__(self, function: kernel.FuncOp, schedule: QuantizedGemm, target: CpuTarget):
        super().__init__(function, schedule, target)
        assert self.codes.decode is not None
        self.kc = self.tile_terms = schedule.kc
        groups = evaluate(self.depth // self.kc, {})
        self.scales = PanelScales(self.codes.decode, groups, self.kc, self.nr)
        bias = self.dots.bias + (self.scales.zero_point or 0)
        self.unpacks = self.is_amx and self.dots.is_halved
        """AMX reads whole bytes from memory."""
        self.unpacked_bias = bias if self.unpacks and 0 <= bias < 16 else 0
        """What unpacking takes off each code."""
        has_zero_points = self.scales.zero_point is None
        self.rows = QuantizedRows(
            self.dots, self.mr, self.kc, groups, bias - self.unpacked_bias, has_zero_points
        )

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        return {
            **super().scratch(),
            **self.rows.scratch(),
            **self.scales.scratch(),
            "unpacked": (2 * self.words * self.unpacks, self.nr),
            "products": (AMX_STEPS * self.mr * self.is_amx, self.nr),
        }

    def pack_tile(self, point: Point, number: Size, rows: Span, scratch: Scratch) -> None:
        self.rows.pack(point, self.op.lhs, number, rows, scratch)

    def prepare_panel(
        self, point: Point, columns: Span, panel: Register, scratch: Scratch
    ) -> Register:
        code = point.code
        self.scales.load(point, columns, scratch)
        if not self.unpacks:
            return panel
        for word in code.loop(self.words, is_hot=True):
            for column in range(0, self.nr, self.lanes):
                address = panel.offset(code.index(word * self.nr + column), I32)
                for way, half in enumerate(self.dots.split(address.load(shaped(I32, self.lanes)))):
                    codes = half.viewed(I8) - self.unpacked_bias
                    scratch["unpacked"].put(2 * word + way, column, codes)
        return scratch["unpacked"].start

    def multiply(self, code: Code, tile: TileOperands, scratch: Scratch) -> None:
        first = self.rows.first_step(tile.number)
        steps = Span("k", first, self.rows.step_count(code, tile.number, scratch))
        if self.is_amx:
            self._multiply_tiles(code, tile, steps, scratch)
            return
        sums, words = scratch["sums"], self.kc // self.word_terms
        for height in self.heights(code, tile.rows):
            self._clear(code, height, scratch)
            for step in (first + number for number in code.loop(steps.count)):
                group = self.rows.group_of(code, step, scratch)
                places = (row * self.rows.row_words for row in range(height))
                rows = [scratch["terms"].address(step, place) for place in places]
                starts = [self._start(code, step, row, scratch) for row in range(height)]
                products = self.dot(code, tile, rows, starts, (group * words, words))
                scales = {
                    x: scratch["scales"].vector(group, x) for x in range(0, self.nr, self.lanes)
                }
                for row, vectors in enumerate(products):
                    row_scale = scratch["row_scales"].scalar(step, row)
                    for (column, scale), product in zip(scales.items(), vectors, strict=True):
                        centered = self._centered(product, step, group, row, column, scratch)
                        total = centered.fma(scale * row_scale, sums.vector(row, column))
                        sums.put(row, column, total)

    def _multiply_tiles(
        self, code: Code, tile: TileOperands, steps: Span, scratch: Scratch
    ) -> None:
        self._clear(code, self.mr, scratch)
        for number in code.loop(steps.count // AMX_STEPS):
            self._add_tiles(code, tile, steps.start + number * AMX_STEPS, AMX_STEPS, scratch)
        rest = steps.start + code.opaque(steps.count // AMX_STEPS) * AMX_STEPS
        for number in code.loop(steps.count % AMX_STEPS):
            self._add_tiles(code, tile, rest + number, 1, scratch)

    def _add_tiles(
        self, code: Code, tile: TileOperands, first: Size, count: int, scratch: Scratch
    ) -> None:
        tiles, prefetch = self.tiles(code), self.prefetcher(code, tile, self.mr)
        sums, products, words = scratch["sums"], scratch["products"], self.kc // self.word_terms
        groups = [self.rows.group_of(code, first + number, scratch) for number in range(count)]
        for number, group in enumerate(groups):
            panel = tile.panel.offset(code.index(group * (self.kc // WORD_BYTES) * self.nr), I32)
            is_signed = self.unpacks or self.codes.format.is_signed_integer
            tiles.clear()
            tiles.add(scratch["terms"].address(first + number, 0), self.kc, panel, is_signed)
            tiles.store(products.address(number * self.mr, 0))
            for word in range(words):
                prefetch(group * words + word)
        columns = range(0, self.nr, self.lanes)
        scales = {(x, y): scratch["scales"].vector(x, y) for x in groups for y in columns}
        for row in code.loop(tile.rows.count, is_hot=True):
            for column in columns:
                total = sums.vector(row, column)
                for number, group in enumerate(groups):
                    product = products.vector(number * self.mr + row, column).cast("bitcast", I32)
                    product += self._start(code, first + number, row, scratch)
                    centered = self._centered(product, first + number, group, row, column, scratch)
                    scale = scales[group, column] * scratch["row_scales"].scalar(
                        first + number, row
                    )
                    total = centered.fma(scale, total)
                sums.put(row, column, total)

    def _clear(self, code: Code, height: int, scratch: Scratch) -> None:
        for row in code.loop(height):
            for column in range(0, self.nr, self.lanes):
                scratch["sums"].put(row, column, code.floats(0.0))

    def _start(self, code: Code, step: Size, row: Size, scratch: Scratch) -> Register:
        if not self.rows.bias:
            return code.number(0, I32)
        return scratch["row_starts"].address(step, row).load(I32)

    def _centered(
        self, product: Register, step: Size, group: Size, row: Size, column: int, scratch: Scratch
    ) -> Register:
        """An integer sum as a float, less what its group's zero points have added."""
        total = product.cast("sitofp", F32)
        if self.scales.zero_point is not None:
            return total
        row_sum = scratch["row_sums"].scalar(step, row)
        return scratch["zero_points"].vector(group, column).fma(-row_sum, total)
