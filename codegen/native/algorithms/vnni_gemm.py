"""Matrix products on bfloat16, by instructions that take two steps of the sum at once."""

from collections.abc import Callable

from llvmlite import ir

from transroad.codegen.native.algorithms.microkernel import LhsRuns, Tile, multiply
from transroad.codegen.native.algorithms.packed_gemm import Block, PackedGemmLoops
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import F32, I32, Register, call, shaped
from transroad.support.index import Size


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 32)


class VnniGemmLoops(PackedGemmLoops):
    """Both operands are read in place, with each pair of bfloat16 passing as one float32."""

    def _right(self, point: Point, block: Block, packed: Matrix, k: Size, column: Size) -> Register:
        here = point.at(k=block.inner.start + 2 * k, n=block.columns.start + column)
        return here.address(self.op.rhs)[0].load(shaped(F32, self.lanes))

    def _multiply(
        self,
        code: Code,
        height: int,
        depth: Size,
        left: LhsRuns,
        right: Callable[[Size, Size], Register],
        prefetch: Callable[[Size], None],
    ) -> Tile:
        def prefetch_both(k: Size) -> None:
            prefetch(2 * k)
            prefetch(2 * k + 1)

        halved = LhsRuns(lambda row, k: left.start(row, 2 * k), left.run and left.run // 2)
        has_instruction = "+avx512bf16" in self.target.features and self.lanes == 16
        dot = _dot if has_instruction else _spelt_out
        return multiply(code, (height, self.vectors), depth // 2, halved, right, prefetch_both, dot)


def _dot(a: Register, b: Register, total: Register) -> Register:
    pairs = (Register(x.builder, x.builder.bitcast(x.raw, _PAIRS)) for x in (a, b))
    return call(a.builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


def _spelt_out(a: Register, b: Register, total: Register) -> Register:
    """What that instruction does, so that any CPU can test all around it."""
    x, y = (value.cast("bitcast", I32) for value in (a, b))
    for p, q in ((x & -0x10000, y & -0x10000), (x << 16, y << 16)):
        total = p.cast("bitcast", F32).fma(q.cast("bitcast", F32), total)
    return total
