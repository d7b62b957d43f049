"""Matrix products on bfloat16, by instructions that take two steps of the sum at once."""

from collections.abc import Callable, Mapping

from llvmlite import ir
from xdsl.dialects.builtin import bf16

from transroad.codegen.native.algorithms.microkernel import Left, Tile, multiply
from transroad.codegen.native.algorithms.packed_gemm import Block, Panels
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import F32, I32, Register, call, shaped
from transroad.codegen.native.operands import lies_in_panels, run_of
from transroad.dialects import kernel
from transroad.support.index import Size
from transroad.support.target import CpuTarget


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 32)


class Pairs(Panels):
    """Both operands are read in place, with each pair of bfloat16 passing as one float32."""

    def __init__(self, function: kernel.FuncOp, target: CpuTarget):
        super().__init__(function, target)
        run, step = run_of(function, self.op.lhs, bf16) or (1, 1)
        choices = range(1, target.tile[1] + 1) if target.has_bf16_dots else ()
        stored = [n for n in choices if lies_in_panels(function, self.op.rhs, n * self.lanes, 2)]
        self._fits = bool(stored) and self.op.rhs.type == bf16 and step == 1 and run % 2 == 0
        if self._fits:
            self._arrange(stored[0], False, run, step)

    def suits(self, extents: Mapping[str, int]) -> bool:
        return self._fits and not self.packs_left

    def _right(self, point: Point, block: Block, packed: Matrix, k: Size, column: Size) -> Register:
        here = point.at(k=block.inner.start + 2 * k, n=block.columns.start + column)
        return here.address(self.op.rhs)[0].load(shaped(F32, self.lanes))

    def _multiply(
        self,
        code: Code,
        height: int,
        depth: Size,
        left: Left,
        right: Callable[[Size, Size], Register],
        fetch: Callable[[Size], None],
    ) -> Tile:
        def fetch_both(k: Size) -> None:
            fetch(2 * k)
            fetch(2 * k + 1)

        halved = Left(lambda row, k: left.start(row, 2 * k), left.run and left.run // 2)
        dot = _dot if "+avx512bf16" in self.target.features else _spelt_out
        return multiply(code, (height, self.vectors), depth // 2, halved, right, fetch_both, dot)


def _dot(a: Register, b: Register, total: Register) -> Register:
    pairs = (Register(x.builder, x.builder.bitcast(x.raw, _PAIRS)) for x in (a, b))
    return call(a.builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


def _spelt_out(a: Register, b: Register, total: Register) -> Register:
    """What that instruction does, so that any CPU can test all around it."""
    x, y = (value.cast("bitcast", I32) for value in (a, b))
    for p, q in ((x & -0x10000, y & -0x10000), (x << 16, y << 16)):
        total = p.cast("bitcast", F32).fma(q.cast("bitcast", F32), total)
    return total
