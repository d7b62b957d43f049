"""Products of up to 32 rows with a transposed weight, which is read where it lies.

The operands swap roles: the rows are packed, side by side in vectors, and each element of the
weight is spread over a vector. Blocks of the result are turned back for the epilogue.
"""

from collections.abc import Mapping

from xdsl.dialects.builtin import f32

from transroad.codegen.native.algorithms.base import ITEM_STEPS, Algorithm, Work
from transroad.codegen.native.algorithms.microkernel import Left, multiply
from transroad.codegen.native.algorithms.packed_gemm import finish_from_memory
from transroad.codegen.native.algorithms.packing import Span, pack, transposed
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Matrix
from transroad.codegen.native.llvm.values import F32, Register
from transroad.dialects import kernel
from transroad.support.index import Size, ceil_div, round_up, var, variables
from transroad.support.target import CpuTarget

COLUMNS = 48
"""In a block: a multiple of every tile's height and every vector's lanes."""
MOST_ROWS, DEEPEST = 32, 4096
ITEMS_PER_THREAD = 2
"""Few, since each packs the rows again."""


class Turned(Algorithm):
    PARAMETERS = ("blocks",)

    def __init__(self, function: kernel.FuncOp, target: CpuTarget):
        super().__init__(function, target)
        (self.op,) = function.find(kernel.ContractOp)
        load, k = self.op.rhs.owner, self.domain["k"]
        is_plain = isinstance(load, kernel.LoadOp) and not load.inputs and self.op.rhs.type == f32
        is_row = isinstance(load, kernel.LoadOp) and "k" not in variables(load.offset - var("k"))
        is_near = self.hint("m") <= MOST_ROWS and isinstance(k, int) and 0 < k <= DEEPEST
        self._fits = is_plain and is_row and is_near and self.streams(self.op.lhs, "k")
        self.vectors = min(range(1, 4), key=lambda vectors: self._cost(self.hint("m"), vectors))
        self.width = self.vectors * self.lanes

    def _height(self, vectors: int) -> int:
        most = (self.target.registers - vectors - 1) // vectors
        return max(height for height in (4, 6, 8) if height <= most)  # more would share cache sets

    def _cost(self, rows: int, vectors: int) -> float:
        """In rows. With one vector, each multiply-add has to wait for a load of its own."""
        return (rows + -rows % (vectors * self.lanes)) * (1.2 if vectors == 1 else 1)

    def suits(self, extents: Mapping[str, int]) -> bool:
        m, is_wide = extents["m"], extents["n"] >= 2 * COLUMNS
        return (
            self._fits
            and is_wide
            and 0 < m <= MOST_ROWS
            and self._cost(m, self.vectors) <= 1.35 * m
        )

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        total, batches = -(-extents["n"] // COLUMNS), self.batches(extents)
        parts = -(-threads * ITEMS_PER_THREAD // max(batches, 1))
        blocks = max(-(-total // parts), -(-ITEM_STEPS // (COLUMNS * extents["k"] * self.vectors)))
        return Work(batches * -(-total // blocks), {"blocks": blocks})

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        panels = ceil_div(self.domain["m"], self.width)
        return {
            "rows": (panels * round_up(self.domain["k"], self.lanes), self.width),
            "turned": (COLUMNS, self.width),
            "sums": (self.width, COLUMNS),
        }

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, (m, n, k) = origin.code, (self.domain[axis] for axis in "mnk")
        wide = code.opaque(ceil_div(n, var("blocks") * COLUMNS))
        point = origin.at(**self.unravel(code, code.opaque(item // wide), self.batch))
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
                    point, columns, scratch["rows"].below(panel * depth), scratch["turned"]
                )
                self._turn_back(scratch["turned"], scratch["sums"])
                rows = Span.block(code, "m", m, panel, self.width)
                finish_from_memory(self, point, self.op.result, rows, columns, scratch["sums"])

    def _products(self, point: Point, columns: Span, rows: Matrix, into: Matrix) -> None:
        code, height, n = point.code, self._height(self.vectors), self.domain["n"]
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
                code, shape, self.domain["k"], Left(start), rows.vector, fetch
            ):
                into.put(tile * height + row, column, total)

    def _turn_back(self, turned: Matrix, sums: Matrix) -> None:
        code, lanes = turned.code, self.lanes
        for block in code.loop(COLUMNS // lanes):
            for vector in code.loop(self.vectors):
                square = [turned.vector(block * lanes + i, vector * lanes) for i in range(lanes)]
                for i, row in enumerate(transposed(square)):
                    sums.put(vector * lanes + i, block * lanes, row)
