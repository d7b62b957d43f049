"""What the products by dot products of bytes share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import I32, Register
from transroad.codegen.native.quantized.amx import Tiles
from transroad.codegen.native.quantized.base import CodeGemmLoops, TileOperands
from transroad.codegen.native.quantized.dots import VectorDots
from transroad.dialects import kernel
from transroad.dialects.kernel.code_schedules import AMX_TERMS, DotGemm
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import Size
from transroad.support.target import ByteDots, CpuTarget

AMX_SPEED = 4

S = TypeVar("S", bound=DotGemm)


class DotGemmLoops(CodeGemmLoops[S]):
    def __init__(self, function: kernel.FuncOp, schedule: S, target: CpuTarget):
        super().__init__(function, schedule, target)
        self.dots = VectorDots(schedule.dots, self.codes.format, target)
        self.is_amx, self.tile_terms = schedule.dots is ByteDots.amx, AMX_TERMS
        self.speed = AMX_SPEED if self.is_amx else 1
        if self.is_amx and target.byte_dots is not ByteDots.amx:
            message = f"the kernel {function.sym_name.data!r} needs AMX, which {target.cpu} lacks"
            raise Error(message, where=where(function), hint="schedule it for this target")

    def tiles(self, code: Code) -> Tiles:
        return Tiles(code, self.vectors, self.tile_terms)

    def around_item(self, code: Code) -> AbstractContextManager[None]:
        return self.tiles(code).configured() if self.is_amx else super().around_item(code)

    def dot(
        self,
        code: Code,
        tile: TileOperands,
        rows: Sequence[Register],
        starts: Sequence[Register],
        words: tuple[Size, Size],
    ) -> list[list[Register]]:
        """The integer sums of a register tile, over the first and the count of `words`.

        Each of its `rows` is the address of the arranged terms, and has a sum to start from.
        """
        dots, lanes = self.dots, self.lanes
        is_narrow = lanes == dots.target.lanes and dots.sums_in_16_bits(words[1])
        firsts = [code.number(0, I32)] * len(starts) if is_narrow else starts
        sums = [[code.local(x.spread(lanes)) for _ in range(self.vectors)] for x in firsts]
        add = dots.add_narrow if is_narrow else dots.add
        for word, vectors in self.each_word(code, tile, len(rows), *words):
            operands = [dots.split(vector) for vector in vectors]
            for row, row_sums in zip(rows, sums, strict=True):
                places = (code.index(word * dots.ways + way) for way in range(dots.ways))
                lhs = [row.offset(place, I32).load(I32).spread(lanes) for place in places]
                for rhs, total in zip(operands, row_sums, strict=True):
                    total.set(add(total.get(), lhs, rhs))
        if not is_narrow:
            return [[total.get() for total in row_sums] for row_sums in sums]
        pairs = zip(sums, starts, strict=True)
        return [[dots.widened(x.get()) + start.spread(lanes) for x in row] for row, start in pairs]
