"""Intel's AMX: products of whole tiles of bytes."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import I8, VOID, Register, call
from transroad.dialects.kernel.code_schedules import AMX_ROWS
from transroad.support.index import Size
from transroad.support.target import WORD_BYTES

ROW_BYTES = 64
LHS, RHS = 4, (5, 6, 7)
"""The numbers of the tile registers. Those from 0 hold the sums."""


class Tiles:
    """Sums for 16 rows and `vectors` times 16 columns, `terms` at a time."""

    def __init__(self, code: Code, vectors: int, terms: int):
        self.code, self.vectors, self.terms = code, vectors, terms

    @contextmanager
    def configured(self) -> Iterator[None]:
        """The registers are released afterwards, since PyTorch's kernels set them up their way."""
        columns = [*[ROW_BYTES] * LHS, self.terms, *[ROW_BYTES] * len(RHS)]
        rows = [*[AMX_ROWS] * (LHS + 1), *[self.terms // WORD_BYTES] * len(RHS)]
        config = struct.pack("<B15x8H16x8B8x", 1, *columns, *rows)
        constant = ir.Constant(ir.VectorType(I8, len(config)), list(config))
        self._call("ldtilecfg", self.code.local(Register(self.code.builder, constant)).address)
        yield
        self._call("tilerelease")

    def clear(self) -> None:
        for vector in range(self.vectors):
            self._call("tilezero", vector)

    def add(self, lhs: Register, lhs_stride: Size, panel: Register, is_signed: bool) -> None:
        """`lhs` points at rows of signed bytes, and `panel` at their words of codes."""
        code = self.code
        self._call("tileloadd64", LHS, lhs, code.index(lhs_stride))
        for vector in range(self.vectors):
            rhs = RHS[vector % len(RHS)]
            self._call("tileloadd64", rhs, *self._columns(panel, vector))
            self._call("tdpbssd" if is_signed else "tdpbsud", vector, LHS, rhs)

    def store(self, sums: Register) -> None:
        for vector in range(self.vectors):
            self._call("tilestored64", vector, *self._columns(sums, vector))

    def _columns(self, start: Register, vector: int) -> tuple[Register, Register]:
        """Their address and stride."""
        number = self.code.number
        return start.offset(number(vector * ROW_BYTES), I8), number(self.vectors * ROW_BYTES)

    def _call(self, name: str, *arguments: Register | int) -> None:
        values = (self.code.number(x, I8) if isinstance(x, int) else x for x in arguments)
        call(self.code.builder, f"llvm.x86.{name}", VOID, *values)
