"""Layouts: where each element of a logical tensor lies in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from transroad.support.dtypes import DType
from transroad.support.index import Index, Shape, Size, ceil_div, flatten, product
from transroad.support.utils.lazy import cached_property


@dataclass(frozen=True)
class Piece:
    """One physical axis: a logical axis whole, the number of its tile, or a place in that tile."""

    axis: int
    tile: int = 1
    is_inner: bool = False

    def coordinate(self, index: Index) -> Size:
        return index[self.axis] % self.tile if self.is_inner else index[self.axis] // self.tile

    def extent(self, shape: Shape) -> Size:
        return self.tile if self.is_inner else ceil_div(shape[self.axis], self.tile)


@dataclass(frozen=True)
class Tiling:
    """Axes padded to whole tiles and split, with the pieces in row-major order."""

    pieces: tuple[Piece, ...]

    @staticmethod
    def of_order(order: Sequence[int]) -> Tiling:
        return Tiling(tuple(Piece(axis) for axis in order))

    @property
    def has_tiles(self) -> bool:
        return any(piece.is_inner for piece in self.pieces)

    def renumbered(self, new_axis: Sequence[int]) -> Tiling:
        """The same bytes, for a tensor whose axis `new_axis[a]` is this one's axis `a`."""
        return Tiling(tuple(replace(piece, axis=new_axis[piece.axis]) for piece in self.pieces))

    def fits(self, rank: int) -> bool:
        """Whether every axis appears whole, or as one pair of tile number and place."""
        tiles = [piece for piece in self.pieces if not piece.is_inner]
        places = [replace(piece, is_inner=False) for piece in self.pieces if piece.is_inner]
        return (
            sorted(piece.axis for piece in tiles) == list(range(rank))
            and len(set(places)) == len(places)
            and set(places) == {piece for piece in tiles if piece.tile > 1}
        )


@dataclass(frozen=True)
class Strides:
    """A caller's tensor, as PyTorch describes it."""

    strides: Shape

    def fits(self, rank: int) -> bool:
        return len(self.strides) == rank


Layout: TypeAlias = Tiling | Strides | None
"""None is row-major."""


@dataclass(frozen=True)
class TensorSpec:
    """All that is known of a tensor at compile time. The shape is always the logical one."""

    dtype: DType
    shape: Shape
    layout: Layout = None

    def laid_out(self, layout: Layout) -> TensorSpec:
        """This tensor in `layout`, spelt as row-major if that is what it amounts to."""
        spec = replace(self, layout=layout)
        if spec.is_tiled:
            return spec
        plain = replace(self, layout=None)
        axes = zip(spec.strides, plain.strides, self.shape, strict=True)
        is_row_major = 0 in self.shape or all(a == b or size == 1 for a, b, size in axes)
        return plain if is_row_major else spec

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        strides = self.layout.strides if isinstance(self.layout, Strides) else ()
        return all(isinstance(size, int) for size in (*self.shape, *strides))

    @property
    def is_tiled(self) -> bool:
        return isinstance(self.layout, Tiling) and self.layout.has_tiles

    @property
    def is_padded(self) -> bool:
        return self.is_tiled and self.span != self.numel

    @property
    def tiling(self) -> Tiling:
        """The layout of a tensor that is not described by strides."""
        assert not isinstance(self.layout, Strides)
        return self.layout or Tiling.of_order(range(self.rank))

    @property
    def physical_shape(self) -> Shape:
        return tuple(piece.extent(self.shape) for piece in self.tiling.pieces)

    @cached_property
    def strides(self) -> Shape:
        """The stride of each logical axis of a tensor without tiles."""
        if isinstance(self.layout, Strides):
            return self.layout.strides
        order = [piece.axis for piece in self.tiling.pieces]
        return tuple(
            product(self.shape[inner] for inner in order[order.index(axis) + 1 :])
            for axis in range(self.rank)
        )

    @property
    def span(self) -> Size:
        """How many elements lie between the first and the last, padding and gaps included."""
        if not isinstance(self.layout, Strides):
            return product(self.physical_shape)
        return 0 if 0 in self.shape else self.offset(tuple(n - 1 for n in self.shape)) + 1

    @property
    def nbytes(self) -> Size:
        return self.span * self.dtype.itemsize

    def offset(self, index: Index) -> Size:
        """Where the element at `index` lies, counted in elements."""
        if isinstance(self.layout, Strides):
            return sum(i * stride for i, stride in zip(index, self.layout.strides, strict=True))
        coordinates = tuple(piece.coordinate(index) for piece in self.tiling.pieces)
        return flatten(coordinates, self.physical_shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
