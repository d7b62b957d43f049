"""Matrix products as dot products, for few rows or few columns.

With few rows, to pack a weight would cost more than to multiply by it. If both operands run along
the summed axis, as a linear layer's do, they are read in place.
"""

from collections.abc import Mapping, Sequence
from operator import add
from typing import Any

from xdsl.ir import SSAValue

from transroad.codegen.native.algorithms.base import Algorithm, Work, share
from transroad.codegen.native.algorithms.microkernel import heights
from transroad.codegen.native.algorithms.packed_gemm import finish_from_memory
from transroad.codegen.native.algorithms.packing import Span, exchange
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import Register
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE
from transroad.dialects.kernel.cpu_schedules import DotProduct
from transroad.support.index import Size, ceil_div, product, var
from transroad.support.target import CpuTarget

ROWS, COLUMNS = DotProduct.BLOCK_ROWS, DotProduct.TILE_COLUMNS

ITEMS_PER_THREAD = 2
"""Few, since each starts with nothing fetched."""


class DotProductLoops(Algorithm[DotProduct]):
    PARAMETERS = ("blocks",)

    def __init__(self, function: kernel.FuncOp, schedule: DotProduct, target: CpuTarget):
        super().__init__(function, schedule, target)
        (self.op,) = function.find(kernel.ContractOp)

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        m, n, k = (extents[axis] for axis in "mnk")
        total = self.batches(extents) * -(-m // ROWS) * -(-n // self.lanes)
        blocks = share(total, (min(m, ROWS) + 4) * k, threads)
        blocks = max(blocks, -(-total // (threads * ITEMS_PER_THREAD)))
        return Work(-(-total // blocks), {"blocks": blocks})

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        return {"sums": (ROWS, self.lanes)}

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, first, m, n = origin.code, item * var("blocks"), self.domain["m"], self.domain["n"]
        high, wide = code.opaque(ceil_div(m, ROWS)), code.opaque(ceil_div(n, self.lanes))
        total = product(self.domain[axis] for axis in self.batch) * high * wide
        for step in code.loop(code.least(var("blocks"), total - first)):
            block = code.opaque(first + step)
            row_block = code.opaque(block // wide)
            point = origin.at(**self.unravel(code, code.opaque(row_block // high), self.batch))
            rows = Span.block(code, "m", m, code.opaque(row_block % high), ROWS)
            columns = Span.block(code, "n", n, code.opaque(block % wide), self.lanes)
            operands, mr = (self.op.lhs, self.op.rhs), self.schedule.mr
            dot_block(self, point, operands, rows, columns, mr, scratch["sums"])
            finish_from_memory(self, point, self.op.result, rows, columns, scratch["sums"])


def dot_block(
    algorithm: Algorithm[Any],
    point: Point,
    operands: tuple[SSAValue, SSAValue],
    rows: Span,
    columns: Span,
    mr: int,
    into: Matrix,
) -> None:
    """Fills `into` with the sums over `k` of the operands' products, `mr` rows at a time."""
    code, (lhs, rhs) = point.code, operands
    for group in code.loop(ceil_div(columns.count, COLUMNS)):
        picked = [group * COLUMNS + column for column in range(COLUMNS)]
        if algorithm.domain[columns.axis] % COLUMNS != 0:
            picked = [code.least(column, columns.count - 1) for column in picked]
        ahead = _fetched(code, code.opaque(columns.start // COLUMNS + group))
        for tile in code.loop(ceil_div(rows.count, mr)):
            part = Span.block(code, rows.axis, rows.count, tile, mr)
            for height in code.cases(part.count, heights(algorithm.domain[rows.axis], mr)):
                totals = [[code.local(code.floats(0.0)) for _ in picked] for _ in range(height)]
                for k, mask in code.vectors(algorithm.domain["k"], is_hot=True):
                    here, top = point.at(mask, k=k + LANE), rows.start + part.start
                    left = [here.at(**{rows.axis: top + i}).floats(lhs) for i in range(height)]
                    for position, column in enumerate(picked):
                        right = here.at(**{columns.axis: columns.start + column}).floats(rhs)
                        here.at(**{columns.axis: ahead[position]}).prefetch(rhs)
                        for factor, row_sums in zip(left, totals, strict=True):
                            row_sums[position].set(factor.fma(right, row_sums[position].get()))
                for row, row_sums in enumerate(totals):
                    sums = _sum_each([local.get() for local in row_sums])
                    into.put(part.start + row, group * COLUMNS, sums)


def _fetched(code: Code, group: Size) -> list[Size]:
    """Columns to fetch meanwhile. The next group's follow them, which makes long streams."""
    first = (group // COLUMNS + 1) * COLUMNS * COLUMNS + group % COLUMNS
    return [code.opaque(first + column * COLUMNS) for column in range(COLUMNS)]


def _sum_each(vectors: Sequence[Register]) -> Register:
    """A vector of the sums of four vectors' lanes."""
    a, b, c, d = vectors
    total: Register = add(*exchange(add(*exchange(a, b, 1)), add(*exchange(c, d, 1)), 2))
    while total.lanes and (half := total.lanes // 2) >= COLUMNS:
        total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
    return total
