"""GEMV: products of a few rows with a row-major matrix, which is read once, from front to back."""

from collections.abc import Mapping

from transroad.codegen.native.algorithms.base import ITEM_STEPS, Algorithm, Work
from transroad.codegen.native.algorithms.packed_gemm import finish_from_memory
from transroad.codegen.native.algorithms.packing import Span
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Matrix
from transroad.codegen.native.llvm.scalar_ops import widened
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE
from transroad.dialects.kernel.cpu_schedules import Gemv
from transroad.support.index import Size, ceil_div, var
from transroad.support.target import CpuTarget

MOST_COLUMNS = 2048
"""In an item, so that its sums stay in the level-1 cache."""


class GemvLoops(Algorithm[Gemv]):
    PARAMETERS = ("vectors",)

    def __init__(self, function: kernel.FuncOp, schedule: Gemv, target: CpuTarget):
        super().__init__(function, schedule, target)
        (self.op,) = function.find(kernel.ContractOp)

    def partition(self, extents: Mapping[str, int], threads: int) -> Work:
        total, batches = -(-extents["n"] // self.lanes), self.batches(extents)
        rounds = max(-(-extents["n"] // (MOST_COLUMNS * threads)), 1)
        parts = min(rounds * threads, max(total * extents["k"] // ITEM_STEPS, 1))
        vectors = min(max(-(-total // parts), 1), MOST_COLUMNS // self.lanes)
        return Work(batches * -(-total // vectors), {"vectors": vectors})

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        return {"sums": (Gemv.MOST_ROWS, MOST_COLUMNS + self.lanes)}

    def write_item(self, item: Size, origin: Point, scratch: Mapping[str, Matrix]) -> None:
        code, sums, step = origin.code, scratch["sums"], var("vectors") * self.lanes
        m, n, k = (self.domain[axis] for axis in "mnk")
        wide = code.opaque(ceil_div(n, step))
        point = self.matrices(origin, item // wide)
        columns = Span.block(code, "n", n, code.opaque(item % wide), step)
        for row in code.loop(m):
            for vector in code.loop(var("vectors")):
                sums.put(row, vector * self.lanes, code.floats(0.0))
        unroll = self.schedule.unroll
        for group in code.loop(k // unroll):
            self._add(point, [group * unroll + i for i in range(unroll)], columns, sums)
        for rest in code.loop(k % unroll):
            self._add(point, [k // unroll * unroll + rest], columns, sums)
        finish_from_memory(self, point, self.op.result, Span("m", 0, m), columns, sums)

    def _add(self, point: Point, depths: list[Size], columns: Span, sums: Matrix) -> None:
        code = point.code
        for row in code.loop(self.domain["m"]):
            factors = [widened(point.at(m=row, k=k).get(self.op.lhs)) for k in depths]
            for column, mask in code.vectors(columns.count, is_hot=True):
                here, total = (
                    point.at(mask, n=columns.start + column + LANE),
                    sums.vector(row, column),
                )
                for k, factor in zip(depths, factors, strict=True):
                    total = here.at(k=k).floats(self.op.rhs).fma(factor, total)
                    here.at(k=k + self.schedule.unroll).prefetch(self.op.rhs)
                sums.put(row, column, total)
