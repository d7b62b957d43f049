"""Chooses how a CPU multiplies by a right operand that is bytes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from transroad.dialects import kernel
from transroad.dialects.kernel.access import Codes
from transroad.dialects.kernel.code_schedules import (
    AMX_ROWS,
    STEP_TERMS,
    CodeGemm,
    DecodingGemv,
    IntegerGemm,
    QuantizedGemm,
    shares_scales,
)
from transroad.dialects.kernel.cpu_schedules import MOST_TILE_ROWS
from transroad.support.encoding import CodeFormat
from transroad.support.target import ByteDots, best_width, register_tile

SPARE_REGISTERS = 3
"""For the left operand, a mask and a product."""
DECODING_ROWS = 4

S = TypeVar("S", bound=CodeGemm)


class CodeGemmSelector:
    def __init__(
        self, function: kernel.FuncOp, codes: Codes, lanes: int, registers: int, dots: ByteDots
    ):
        self.accesses, self.codes = function.accesses(), codes
        self.lanes, self.registers, self.dots = lanes, registers, dots
        widest = register_tile(registers)[1] * lanes
        self.nr = best_width(function.hint("n"), lanes, widest)
        if isinstance(load := codes.bytes.owner, kernel.LoadOp):
            assert isinstance(load.buffer.type, kernel.BufferType)
            panels = load.buffer.type.panels
            if panels and panels.width % lanes == 0 and panels.width <= widest:
                self.nr = panels.width

    def schedules(self) -> Iterator[CodeGemm]:
        """In order of preference. If none takes every shape, the codes are decoded to panels."""
        lanes, nr, decode = self.lanes, self.nr, self.codes.decode
        steps = [kc for kc in STEP_TERMS if shares_scales(self.accesses, self.codes, kc)]
        if decode is None:
            for dots, mr in self._tiles():
                yield self._first_in_place([IntegerGemm(lanes, mr=mr, nr=nr, dots=dots)])
        elif steps and decode.rounds_activations and self.codes.format is not CodeFormat.fp8:
            # Every schedule has the same `kc`, so that a row's result does not depend on its batch.
            for dots, mr in self._tiles():
                schedule = QuantizedGemm(lanes, mr=mr, nr=nr, dots=dots, kc=steps[0])
                yield self._first_in_place([schedule])
        elif steps:
            rows = min(DECODING_ROWS, self._most_rows(operands=2))
            yield self._first_in_place([DecodingGemv(lanes, mr=rows, nr=nr, kc=x) for x in steps])

    def _tiles(self) -> Iterator[tuple[ByteDots, int]]:
        dots = self.dots
        if dots is ByteDots.amx:
            yield dots, AMX_ROWS
            dots = ByteDots.vnni
        is_split = dots is ByteDots.madd or self.codes.format.per_byte == 2
        yield dots, self._most_rows(operands=2 if is_split else 1)

    def _most_rows(self, operands: int) -> int:
        """Each word of the right operand is split into so many registers."""
        vectors = self.nr // self.lanes
        free = self.registers - operands * vectors - SPARE_REGISTERS
        return min(free // vectors, MOST_TILE_ROWS)

    def _first_in_place(self, schedules: list[S]) -> S:
        in_place = (x for x in schedules if x.can_read_in_place(self.accesses))
        return next(in_place, replace(schedules[0], pack_rhs=True))
