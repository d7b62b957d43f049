"""The register tile at the heart of matmul and attention."""

from collections.abc import Callable, Iterable

from transroad.codegen.native.code import Code
from transroad.codegen.native.values import Value
from transroad.support.index import Size
from transroad.support.target import CpuTarget, best_width

Tile = list[tuple[int, int, Value]]
"""Vectors, each with its row and first column."""


def multiply(
    code: Code,
    shape: tuple[int, int],
    depth: Size,
    left: Callable[[int, Size], Value],
    right: Callable[[Size, Size], Value],
) -> Tile:
    """Sums `left(row, k) * right(k, column)`, a scalar times a vector, for `k` up to `depth`."""
    height, vectors = shape
    totals = [[code.cell(code.floats(0.0)) for _ in range(vectors)] for _ in range(height)]
    for k in code.loop(depth, is_hot=True):
        columns = [right(k, vector * code.lanes) for vector in range(vectors)]
        for row, cells in enumerate(totals):
            factor = left(row, k).spread(code.lanes)
            for column, cell in zip(columns, cells, strict=True):
                cell.set(factor.fma(column, cell.get()))
    return [
        (row, vector * code.lanes, cell.get())
        for row, cells in enumerate(totals)
        for vector, cell in enumerate(cells)
    ]


def vectors_for(columns: int, target: CpuTarget) -> int:
    return best_width(columns, target.lanes, target.tile[1] * target.lanes) // target.lanes


def heights(rows: Size, most: int) -> Iterable[int]:
    """The heights of the tiles that `rows` is cut into."""
    if isinstance(rows, int):
        return sorted({min(rows, most), rows % most} - {0}) or [most]
    return range(1, most + 1)
