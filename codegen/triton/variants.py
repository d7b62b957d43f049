"""What a build of a kernel may assume about its arguments, and when that holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from transroad.codegen.triton.grid import Grid
from transroad.dialects import kernel
from transroad.dialects.kernel.access import contiguous_axes
from transroad.support.index import (
    Atom,
    Division,
    Size,
    evaluate,
    product,
    terms,
    var,
    variables,
)
from transroad.support.target import ALIGNMENT

NARROW_LIMIT = (1 << 31) - (1 << 16)
"""What fits in 32 bits, less room for the lanes past the end of an axis."""


@dataclass(frozen=True)
class Variant:
    is_fast: bool
    """Indices fit in 32 bits, and every buffer starts at a multiple of `ALIGNMENT` bytes."""
    multiples: frozenset[str] = frozenset()
    """The sizes that are multiples of `ALIGNMENT`."""


GENERAL = Variant(is_fast=False)


class Variants:
    """Chooses the best variant for given sizes, supposing that the buffers are aligned."""

    def __init__(self, func: kernel.FuncOp, grid: Grid):
        indices = [e for op in func.find(kernel.IndexedOp) for e in op.expressions]
        indices = [*map(grid.flattened, indices), *(axis.extent for axis in grid.axes)]
        # One more, so that a size of zero cannot hide a large factor beside it.
        limits = {name: var(name) + 1 for name in func.size_hints}
        limits |= {axis.name: _magnitude(axis.extent, limits) + 1 for axis in grid.axes}
        self.magnitudes = {_magnitude(e, limits) for index in indices for e in _within(index)}
        # A hint that no access gains from would only multiply the builds.
        self._hinted = [
            name
            for name in _strides(func) & func.size_hints.keys()
            if _divides(func.size_hints[name])
        ]

    def choose(self, sizes: Mapping[str, int]) -> Variant:
        if any(evaluate(magnitude, sizes) > NARROW_LIMIT for magnitude in self.magnitudes):
            return GENERAL
        return Variant(True, frozenset(name for name in self._hinted if _divides(sizes[name])))


def is_aligned(addresses: Sequence[int]) -> bool:
    return gcd(ALIGNMENT, *addresses) == ALIGNMENT


def _divides(size: int) -> bool:
    return size % ALIGNMENT == 0


def _strides(func: kernel.FuncOp) -> set[str]:
    """The variables that decide whether runs of elements start and end on a vector's boundary."""
    found: set[str] = set()
    for access in func.find(kernel.AccessOp):
        runs = [func.domain[axis] for axis in contiguous_axes(access, func.domain)]
        for monomial, factor in (t for size in (access.offset, *runs) for t in terms(size).items()):
            for atom in () if _divides(factor) else monomial:
                found |= {atom} if isinstance(atom, str) else atom.variables
    return found


def _within(size: Size) -> Iterator[Size]:
    """`size`, and each operand of a division inside it."""
    yield size
    for atom in (atom for monomial in terms(size) for atom in monomial):
        if isinstance(atom, Division):
            yield from _within(atom.numerator)
            yield from _within(atom.denominator)


def _magnitude(size: Size, limits: Mapping[str, Size]) -> Size:
    """A bound on every partial sum of `size`. Loaded indices do not count: they have 64 bits."""

    def bound(atom: Atom) -> Size:
        if isinstance(atom, str):
            return limits.get(atom, 1)
        if atom.is_remainder:
            return _magnitude(atom.denominator, limits)
        top, bottom = _magnitude(atom.numerator, limits), atom.denominator
        return top // bottom + 1 if variables(bottom) <= variables(*limits.values()) else top

    return sum((abs(c) * product(map(bound, monomial)) for monomial, c in terms(size).items()), 0)
