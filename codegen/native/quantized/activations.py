"""Quantizes rows of floats to int8, with a scale for each group of terms.

An outlier would leave the rest of its group no precision. So what rounding has left of such a
group is quantized again, and makes one more *step* of the sum. That depends on the row alone: in a
step that only another row needs, a row has zeros.
"""

from collections.abc import Iterator, Mapping
from operator import add

from xdsl.ir import SSAValue

from transroad.codegen.native.algorithms.packing import Span
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.algorithms.reduction import across_lanes
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import F32, I8, I32, I64, Register, shaped
from transroad.codegen.native.quantized.base import Scratch
from transroad.codegen.native.quantized.dots import VectorDots
from transroad.dialects.kernel.access import LANE
from transroad.support.index import Size, ceil_div, var
from transroad.support.target import WORD_BYTES

ROUNDS = 3
"""The most steps for one group, which keep as many bits as a float32 has."""
OUTLIER_OCTAVES = 5.5
"""An outlier is about 45 times the geometric mean of its row's nonzero elements."""
RESIDUAL_OCTAVES = 2
"""The limit is lower for a residual. Few groups have one, so precision costs little there."""
OCTAVE = 128
"""The top 16 bits of a positive float32 are its logarithm, in this unit."""
ROUNDER = 1.5 * 2**23
"""To add it rounds a small float, and leaves the integer in the low bits."""
SMALLEST_PEAK = 1e-36
"""Below this, 127 over a peak overflows."""


def copy_floats(point: Point, value: SSAValue, depth: int, into: Matrix) -> Iterator[Register]:
    """Copies a row, with zeros up to `depth`. Gives each vector of it."""
    code, length = point.code, point.function.domain["k"]
    for k, mask in code.vectors(length):
        vector = point.at(mask, k=k + LANE).floats(value)
        into.put(0, k, vector)
        yield vector
    written = ceil_div(length, code.lanes)
    for number in code.loop(depth // code.lanes - written):
        into.put(0, (written + number) * code.lanes, code.floats(0.0))


class QuantizedRows:
    """The steps of each of an item's tiles. A step has a group, and terms for each row."""

    def __init__(self, dots: VectorDots, mr: int, kc: int, groups: int, bias: int, sums: bool):
        """A row's sum starts at minus `bias` times its terms'. `sums` keeps that as a float too."""
        self.dots, self.mr, self.kc, self.groups = dots, mr, kc, groups
        self.bias, self.keeps_sums = bias, sums
        self.row_words = kc * dots.term_bytes // WORD_BYTES

    def scratch(self) -> Mapping[str, tuple[Size, Size]]:
        steps = var("tiles") * ROUNDS * self.groups
        return {
            "floats": (self.mr, self.groups * self.kc + 16),  # apart in the cache's sets
            "limits": (self.mr, 1),
            "is_pending": (self.groups, 1),
            "step_count": (var("tiles"), 1),
            "step_group": (steps, 1),
            "terms": (steps, self.mr * self.row_words),
            **dict.fromkeys(("row_scales", "row_starts", "row_sums"), (steps, self.mr)),
        }

    def first_step(self, tile: Size) -> Size:
        return tile * ROUNDS * self.groups

    def step_count(self, code: Code, tile: Size, scratch: Scratch) -> Size:
        return code.name(scratch["step_count"].address(tile, 0).load(I32).cast("zext", I64))

    def group_of(self, code: Code, step: Size, scratch: Scratch) -> Size:
        return code.name(scratch["step_group"].address(step, 0).load(I32).cast("zext", I64))

    def pack(self, point: Point, lhs: SSAValue, tile: Size, rows: Span, scratch: Scratch) -> None:
        code = point.code
        for row in code.loop(rows.count):
            self._copy_row(point.at(m=rows.start + row), lhs, row, scratch)
        for group in code.loop(self.groups):
            scratch["is_pending"].put(group, 0, code.number(1, I32))
        count = code.local(code.number(0))
        for _ in code.loop(ROUNDS):
            for group in code.loop(self.groups):
                with code.when(scratch["is_pending"].address(group, 0).load(I32) > 0):
                    step = self.first_step(tile) + code.name(count.get())
                    self._add_step(code, step, group, rows, scratch)
                    count.set(count.get() + 1)
            for row in code.loop(rows.count):
                limit = scratch["limits"].address(row, 0)
                limit.store(limit.load(I32) - RESIDUAL_OCTAVES * OCTAVE)
        scratch["step_count"].put(tile, 0, count.get().cast("trunc", I32))

    def _copy_row(self, point: Point, lhs: SSAValue, row: Size, scratch: Scratch) -> None:
        """Also finds the limit above which an element is an outlier, as a logarithm."""
        code = point.code
        total, count = (code.local(code.number(0, I32).spread(code.lanes)) for _ in range(2))
        for vector in copy_floats(point, lhs, self.groups * self.kc, scratch["floats"].below(row)):
            logarithm = _magnitude(vector) >> 16
            total.set(total.get() + logarithm)
            count.set(count.get() + logarithm.at_most(1))
        logarithms = across_lanes(total.get().cast("sitofp", F32), add)
        mean = logarithms / count.get().reduced("add").at_least(1).cast("sitofp", F32)
        scratch["limits"].put(row, 0, (mean + OUTLIER_OCTAVES * OCTAVE).cast("fptosi", I32))

    def _add_step(self, code: Code, step: Size, group: Size, rows: Span, scratch: Scratch) -> None:
        scratch["step_group"].put(step, 0, code.index(group).cast("trunc", I32))
        scratch["row_scales"].put(step, 0, code.number(0.0, F32).spread(self.mr))
        is_pending = code.local(code.number(0, I32))
        for row in code.loop(rows.count, is_hot=True):
            has_outlier = self._quantize(code, step, group, row, scratch)
            is_pending.set(is_pending.get() | has_outlier.cast("zext", I32))
        scratch["is_pending"].put(group, 0, is_pending.get())

    def _quantize(
        self, code: Code, step: Size, group: Size, row: Size, scratch: Scratch
    ) -> Register:
        """Leaves the residual if the group has an outlier, and else zeros. Tells which."""
        address = scratch["floats"].address(row, group * self.kc)
        x = address.load(shaped(F32, self.kc))
        peak_bits = _magnitude(x).reduced("smax")  # a NaN's are the greatest
        peak = peak_bits.cast("bitcast", F32)
        scale = peak * (1 / 127)
        shifted = x.fma((peak > SMALLEST_PEAK).select(127.0 / peak, 0.0), ROUNDER)
        words = shifted.cast("bitcast", I32)
        scratch["terms"].put(
            step, row * self.row_words, self.dots.arranged(words.cast("trunc", I8))
        )
        scratch["row_scales"].put(step, row, scale)
        if self.bias or self.keeps_sums:
            total = (words.reduced("add") << 16) >> 16
            scratch["row_starts"].put(step, row, total * -self.bias)
            scratch["row_sums"].put(step, row, total.cast("sitofp", F32))
        has_outlier = (peak_bits >> 16) > scratch["limits"].address(row, 0).load(I32)
        address.store(has_outlier.select((shifted - ROUNDER).fma(-scale, x), 0.0))
        return has_outlier


def _magnitude(x: Register) -> Register:
    """Its bits without the sign, which order as the floats do."""
    return x.cast("bitcast", I32) & 0x7FFFFFFF
