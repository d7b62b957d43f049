"""A few rows of floats times codes, which are decoded in registers. Nothing is rounded."""

from collections.abc import Mapping

from transroad.codegen.native.algorithms.packing import Span
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code, Local
from transroad.codegen.native.llvm.scalar_ops import code_value
from transroad.codegen.native.llvm.values import Register
from transroad.codegen.native.quantized.activations import copy_floats
from transroad.codegen.native.quantized.base import CodeGemmLoops, Scratch, TileOperands
from transroad.codegen.native.quantized.scales import PanelScales
from transroad.dialects import kernel
from transroad.dialects.kernel.code_schedules import DecodingGemv
from transroad.support.index import Size, evaluate, var
from transroad.support.target import CpuTarget

SPEED = 1 / 8


class DecodingGemvLoops(CodeGemmLoops[DecodingGemv]):
    def __init__(self, function: kernel.FuncOp, schedule: DecodingGemv, target: CpuTarget):
        super().__init__(function, schedule, target)
        assert self.codes.decode is not None
        self.kc, self.speed = schedule.kc, SPEED
        self.scales = PanelScales(self.codes.decode, self.depth // self.kc, self.kc, self.nr)

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        floats = var("tiles") * self.mr, self.depth
        return {**super().scratch(), **self.scales.scratch(), "floats": floats}

    def pack_tile(self, point: Point, number: Size, rows: Span, scratch: Scratch) -> None:
        for row in point.code.loop(self.mr):  # a tile may be taller than its rows
            here = point.at(m=rows.start + point.code.least(row, rows.count - 1))
            into = scratch["floats"].below(number * self.mr + row)
            for _ in copy_floats(here, self.op.lhs, evaluate(self.depth, {}), into):
                pass

    def prepare_panel(
        self, point: Point, columns: Span, panel: Register, scratch: Scratch
    ) -> Register:
        self.scales.load(point, columns, scratch)
        return panel

    def multiply(self, code: Code, tile: TileOperands, scratch: Scratch) -> None:
        sums, columns = scratch["sums"], range(0, self.nr, self.lanes)
        for height in self.heights(code, tile.rows):
            for row in code.loop(height):
                for column in columns:
                    sums.put(row, column, code.floats(0.0))
            for group in code.loop(self.scales.groups):
                for row, products in enumerate(self._group(code, tile, height, group, scratch)):
                    for column, product in zip(columns, products, strict=True):
                        scale = scratch["scales"].vector(group, column)
                        sums.put(row, column, product.get().fma(scale, sums.vector(row, column)))

    def _group(
        self, code: Code, tile: TileOperands, height: int, group: Size, scratch: Scratch
    ) -> list[list[Local]]:
        columns, words = range(0, self.nr, self.lanes), self.kc // self.word_terms
        floats, shared = scratch["floats"].below(tile.number * self.mr), self.scales.zero_point
        zero_points = [
            scratch["zero_points"].vector(group, column) if shared is None else code.floats(shared)
            for column in columns
        ]
        sums = [[code.local(code.floats(0.0)) for _ in columns] for _ in range(height)]
        for word, vectors in self.each_word(code, tile, height, group * words, words, most=1):
            for position in range(self.word_terms):
                k = group * self.kc + word * self.word_terms + position
                factors = [floats.scalar(row, k) for row in range(height)]
                for number, vector in enumerate(vectors):
                    value = code_value(vector, position, self.codes.format) - zero_points[number]
                    for factor, row_sums in zip(factors, sums, strict=True):
                        row_sums[number].set(value.fma(factor, row_sums[number].get()))
        return sums
