"""The register tile at the heart of matmul and attention."""

from collections.abc import Callable, Iterable

from transroad.codegen.native.code import Code
from transroad.codegen.native.values import Value
from transroad.support.index import Size
from transroad.support.target import CpuTarget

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
    """The tile width that wastes least on `columns`, given that narrow tiles load more."""

    def cost(vectors: int) -> float:
        return -(-columns // (vectors * target.lanes)) * (vectors + 0.3)

    return min(range(target.tile[1], 0, -1), key=cost)


def heights(rows: Size, most: int) -> Iterable[int]:
    """The heights of the tiles that `rows` is cut into."""
    if isinstance(rows, int):
        return sorted({min(rows, most), rows % most} - {0}) or [most]
    return range(1, most + 1)
