"""Evaluates a block of a value into scratch memory, whatever the layout of its loads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from transroad.codegen.native.algorithms.base import Algorithm
from transroad.codegen.native.algorithms.point import Point
from transroad.codegen.native.llvm.builder import Code, Matrix
from transroad.codegen.native.llvm.values import F32, Register, shaped
from transroad.dialects.kernel.access import LANE
from transroad.support.index import Size, ceil_div


@dataclass(frozen=True)
class Span:
    """A range of one axis."""

    axis: str
    start: Size
    count: Size

    @staticmethod
    def block(code: Code, axis: str, extent: Size, number: Size, step: Size) -> "Span":
        """The block with this number, when `extent` is cut at every `step`."""
        start = number * step
        return Span(axis, start, step if extent % step == 0 else code.least(step, extent - start))

    def part(self, code: Code, number: Size, step: Size) -> "Span":
        inner = Span.block(code, self.axis, self.count, number, step)
        return Span(self.axis, self.start + inner.start, inner.count)


def pack(
    algorithm: Algorithm[Any],
    point: Point,
    value: SSAValue,
    rows: Span,
    columns: Span,
    into: Matrix,
) -> None:
    """Both sides of `into` must have room for a whole number of vectors."""
    code = point.code
    if algorithm.is_vectorizable(value, columns.axis) or not algorithm.is_vectorizable(
        value, rows.axis
    ):
        for row in code.loop(rows.count):
            for column, mask in code.vectors(columns.count):
                at = {rows.axis: rows.start + row, columns.axis: columns.start + column + LANE}
                into.put(row, column, point.at(mask, **at).floats(value))
        return
    for first, picked in _blocks(code, columns):
        for row, mask in code.vectors(rows.count):
            here = point.at(mask, **{rows.axis: rows.start + row + LANE})
            vectors = [here.at(**{columns.axis: x}).floats(value) for x in picked]
            for lane, vector in enumerate(transposed(vectors)):
                into.put(row + lane, first, vector)


def pack_filter(
    point: Point, value: SSAValue, shape: Sequence[int], rows: Span, columns: Span, into: Matrix
) -> None:
    """For an OIHW filter, in blocks of `shape` channels and taps that are read in order."""
    code, lanes, (channels, taps) = point.code, point.code.lanes, shape
    for first, picked in _blocks(code, columns):
        for block in code.loop(rows.count // (channels * taps)):
            top = block * channels * taps
            starts = [point.at(k=rows.start + top, n=x).address(value)[0] for x in picked]
            for step in code.loop(channels * taps // lanes):
                along = code.index(step * lanes)
                vectors = [x.offset(along, F32).load(shaped(F32, lanes)) for x in starts]
                for lane, vector in enumerate(transposed(vectors)):
                    place = step * lanes + lane
                    into.put(top + place % taps * channels + place // taps, first, vector)


def _blocks(code: Code, columns: Span) -> Iterator[tuple[Size, list[Size]]]:
    """The start of each vector's worth of columns, and their positions. The last one repeats."""
    for block in code.loop(ceil_div(columns.count, code.lanes)):
        wanted = [block * code.lanes + lane for lane in range(code.lanes)]
        if columns.count % code.lanes != 0:
            wanted = [code.least(x, columns.count - 1) for x in wanted]
        yield block * code.lanes, [columns.start + x for x in wanted]


def exchange(a: Register, b: Register, run: int) -> tuple[Register, Register]:
    """Swaps each odd run of lanes in `a` with the even run before it in `b`."""
    lanes = a.lanes or 0
    low = [lanes + i - run if i & run else i for i in range(lanes)]
    high = [lanes + i if i & run else i + run for i in range(lanes)]
    return a.shuffle(low, b), a.shuffle(high, b)


def transposed(vectors: Sequence[Register]) -> list[Register]:
    """A square of vectors, mirrored. Each round swaps one bit of the row and column numbers."""
    rows = list(vectors)
    for bit in (1 << power for power in range(len(rows).bit_length() - 1)):
        for top in (row for row in range(len(rows)) if not row & bit):
            rows[top], rows[top + bit] = exchange(rows[top], rows[top + bit], bit)
    return rows
