"""Products of up to 32 rows with a transposed weight, which is read in place.

The operands swap roles: the rows are packed, side by side in vectors, and each element of the
weight is spread over a vector. Blocks of the result are transposed back for the epilogue.
"""

from collections.abc import Mapping

from transroad.codegen.native.algorithms.base import ITEM_STEPS, Algorithm, Work
from transroad.codegen.native.algorithms.microkernel import LhsRuns, multiply
from transroad.codegen.native.algorithms.packed_gemm import finish_from_memory
from transroad.codegen.native.algorithms.packing import Span, pack, transposed
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Matrix
from transroad.codegen.native.llvm.values import F32, Register
from transroad.dialects import kernel
from transroad.dialects.kernel.cpu_schedules import SwappedGemm
from transroad.support.index import Size, ceil_div, round_up, var
from transroad.support.target import CpuTarget

COLUMNS = SwappedGemm.BLOCK_COLUMNS

ITEMS_PER_THREAD = 2
"""Few, since each packs the rows again."""


class SwappedGemmLoops(Algorithm[SwappedGemm]):
    PARAMETERS = ("blocks",)

    def __init__(self, function: kernel.FuncOp, schedule: SwappedGemm, target: CpuTarget):
        super().__init__(function, schedule, target)
        (self.op,) = function.find(kernel.ContractOp)
        self.width, self.vectors = schedule.nr, schedule.nr // self.lanes

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        total, batches = -(-extents["n"] // COLUMNS), self.batches(extents)
        parts = -(-threads * ITEMS_PER_THREAD // max(batches, 1))
        blocks = max(-(-total // parts), -(-ITEM_STEPS // (COLUMNS * extents["k"] * self.vectors)))
        return Work(batches * -(-total // blocks), {"blocks": blocks})

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        panels = ceil_div(self.domain["m"], self.width)
        return {
            "rows": (panels * round_up(self.domain["k"], self.lanes), self.width),
            "swapped": (COLUMNS, self.width),
            "sums": (self.width, COLUMNS),
        }

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, (m, n, k) = origin.code, (self.domain[axis] for axis in "mnk")
        wide = code.opaque(ceil_div(n, var("blocks") * COLUMNS))
        point = self.matrices(origin, item // wide)
        blocks = Span.block(
            code, "n", ceil_div(n, COLUMNS), code.opaque(item % wide), var("blocks")
        )
        depth = round_up(k, self.lanes)
        for panel in code.loop(ceil_div(m, self.width)):
            rows, into = (
                Span.block(code, "m", m, panel, self.width),
                scratch["rows"].below(panel * depth),
            )
            pack(self, point, self.op.lhs, Span("k", 0, k), rows, into)
        for block in code.loop(blocks.count):
            columns = Span.block(code, "n", n, blocks.start + block, COLUMNS)
            for panel in code.loop(ceil_div(m, self.width)):
                self._products(
                    point, columns, scratch["rows"].below(panel * depth), scratch["swapped"]
                )
                self._transpose_back(scratch["swapped"], scratch["sums"])
                rows = Span.block(code, "m", m, panel, self.width)
                finish_from_memory(self, point, self.op.result, rows, columns, scratch["sums"])

    def _products(self, point: Point, columns: Span, rows: Matrix, into: Matrix) -> None:
        code, height, n = point.code, self.schedule.mr, self.domain["n"]
        for tile in code.loop(ceil_div(columns.count, height)):
            first = code.opaque(columns.start + tile * height)
            ahead, _ = point.at(n=first + 2 * height, k=0).address(self.op.rhs)

            def start(row: int, k: Size, first: Size = first) -> Register:
                column = first + row if n % height == 0 else code.least(first + row, n - 1)
                return point.at(n=column, k=k).address(self.op.rhs)[0]

            def fetch(k: Size, ahead: Register = ahead) -> None:
                ahead.offset(code.index(k * height), F32).prefetch()

            shape = height, self.vectors
            for row, column, total in multiply(
                code, shape, self.domain["k"], LhsRuns(start), rows.vector, fetch
            ):
                into.put(tile * height + row, column, total)

    def _transpose_back(self, swapped: Matrix, sums: Matrix) -> None:
        code, lanes = swapped.code, self.lanes
        for block in code.loop(COLUMNS // lanes):
            for vector in code.loop(self.vectors):
                square = [swapped.vector(block * lanes + i, vector * lanes) for i in range(lanes)]
                for i, row in enumerate(transposed(square)):
                    sums.put(vector * lanes + i, block * lanes, row)
