"""The register tile at the heart of matmul and attention."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain

from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import F32, Register
from transroad.support.index import Size, ceil_div

SHORT_SUM = 64
UNROLLED = 4
"""Steps of a large tile's sum in one turn of its loop."""

Tile = list[tuple[int, int, Register]]
"""Vectors, each with its row and first column."""


@dataclass(frozen=True)
class LhsRuns:
    """Where a tile's scalars are: float32 in runs, of which `start(row, k)` gives the address."""

    start: Callable[[int, Size], Register]
    run: int | None = None
    """How many there are in a run. None is all."""
    step: int = 1


def multiply(
    code: Code,
    shape: tuple[int, int],
    depth: Size,
    left: LhsRuns,
    right: Callable[[Size, Size], Register],
    meanwhile: Callable[[Size], None] = lambda k: None,
    add_product: Callable[[Register, Register, Register], Register] = Register.fma,
) -> Tile:
    """Sums a scalar of each row times `right(k, column)`, a vector, for `k` up to `depth`."""
    height, vectors = shape
    totals = [[code.local(code.floats(0.0)) for _ in range(vectors)] for _ in range(height)]
    # A low tile has registers to spare for sums of short blocks, which round less.
    is_low = height <= 2 and left.run is None
    run = SHORT_SUM if is_low else left.run
    for number in code.loop(ceil_div(depth, run) if run else 1):
        first = number * (run or 0)
        starts = [left.start(row, first) for row in range(height)]
        sums = [[code.local(code.floats(0.0)) for _ in row] for row in totals] if is_low else totals
        count = code.least(SHORT_SUM, depth - first) if is_low else run or depth
        unrolled = UNROLLED if height * vectors >= 8 and count % UNROLLED == 0 else 1
        rounds = code.loop(count // unrolled, is_hot=True)
        for k in (turn * unrolled + step for turn in rounds for step in range(unrolled)):
            meanwhile(first + k)
            columns = [right(first + k, vector * code.lanes) for vector in range(vectors)]
            for start, row_sums in zip(starts, sums, strict=True):
                factor = start.offset(code.index(k * left.step), F32).load(F32).spread(code.lanes)
                for column, local in zip(columns, row_sums, strict=True):
                    local.set(add_product(factor, column, local.get()))
        for total, part in zip(chain(*totals), chain(*sums), strict=True) if is_low else ():
            total.set(total.get() + part.get())
    return [
        (row, vector * code.lanes, local.get())
        for row, row_sums in enumerate(totals)
        for vector, local in enumerate(row_sums)
    ]


def heights(rows: Size, most: int) -> Iterable[int]:
    """The heights of the tiles that `rows` is cut into."""
    if isinstance(rows, int):
        return sorted({min(rows, most), rows % most} - {0}) or [most]
    return range(1, most + 1)
