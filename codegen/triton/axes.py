"""How a kernel's domain is divided among programs, loops and the lanes of a tile."""

from collections.abc import Mapping
from dataclasses import dataclass

from transroad.dialects import kernel
from transroad.support.index import (
    Size,
    ceil_div,
    product,
    simplify,
    substitute,
    terms,
    unflatten,
    var,
)
from transroad.support.utils.lazy import cached_property


@dataclass(frozen=True)
class Axis:
    """Some axes of the domain, flattened into one and taken a `block` at a time."""

    name: str
    parts: Mapping[str, Size]
    block: int | None
    """None for a scalar: each program then takes one index."""
    is_serial: bool = False
    """Whether each program goes over all of the axis, as it does to reduce it."""

    @cached_property
    def extent(self) -> Size:
        return product(self.parts.values())

    @property
    def blocks(self) -> Size:
        return ceil_div(self.extent, self.block or 1)

    @property
    def is_ragged(self) -> bool:
        """Whether the last block may reach past the end."""
        return self.extent % (self.block or 1) != 0

    @property
    def coordinates(self) -> dict[str, Size]:
        if self.extent == 0:  # dividing by zero would lose the dependence on this axis
            return dict.fromkeys(self.parts, var(self.name))
        index = unflatten(var(self.name), tuple(self.parts.values()))
        return dict(zip(self.parts, index, strict=True))


@dataclass(frozen=True)
class Grid:
    axes: tuple[Axis, ...]
    warps: int
    stages: int = 1
    """How many iterations of a loop have their loads in flight."""
    band: int = 1
    """How many blocks of rows advance together over the columns, to share them in the cache."""

    def __getitem__(self, name: str) -> Axis:
        return next(axis for axis in self.axes if axis.name == name)

    @property
    def parallel(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.is_serial]

    @property
    def programs(self) -> Size:
        return product(axis.blocks for axis in self.parallel)

    @cached_property
    def extents(self) -> dict[str, Size]:
        return {axis.name: axis.extent for axis in self.axes if axis.extent != 0}

    @cached_property
    def coordinates(self) -> dict[str, Size]:
        """Each axis of the domain, in terms of the flattened ones."""
        return {part: at for axis in self.axes for part, at in axis.coordinates.items()}

    def flattened(self, expression: Size) -> Size:
        return simplify(substitute(expression, self.coordinates, self.extents), self.extents)


def contiguous_axes(access: kernel.AccessOp, domain: Mapping[str, Size]) -> list[str]:
    """The axes along which `access` moves by one element."""
    strides = terms(access.offset)
    return [axis for axis, extent in domain.items() if extent != 1 and strides.get((axis,)) == 1]
