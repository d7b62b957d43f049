"""Where a program is: its blocks, its loops, their masks, and index expressions over them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from transroad.codegen.triton.grid import Axis, Grid
from transroad.codegen.triton.variants import NARROW_LIMIT, Variant
from transroad.codegen.triton.writer import SourceWriter, grouped
from transroad.support.index import (
    Atom,
    Expr,
    Notation,
    Size,
    is_nonnegative,
    product,
    show,
    terms,
    var,
    variables,
)

Tile: TypeAlias = tuple[str, ...]
"""The axes of a block of values, in the order of its dimensions."""

_PYTHON = Notation(times=" * ")


class Named(NamedTuple):
    """A value in the generated code, and the axes of the tile along which it varies."""

    text: str
    along: frozenset[str] = frozenset()


def block(axis: str) -> str:
    return f"BLOCK_{axis.upper()}"


def shape(tile: Tile, along: Collection[str] | None = None) -> str:
    sizes = (block(axis) if along is None or axis in along else "1" for axis in tile)
    return f"[{', '.join(sizes)}]"


class Indexer:
    def __init__(self, code: SourceWriter, grid: Grid, variant: Variant):
        self.code, self.grid = code, grid
        self.blocked = frozenset(axis.name for axis in grid.axes if axis.block)
        self._widen = "" if variant.is_fast else ".to(tl.int64)"
        self._parts = {at: part for part, at in grid.coordinates.items()}
        self._positions: dict[str, str] = {}

    def begin(self) -> None:
        """Defines the sides of the blocks."""
        axes = self.grid.axes
        self.code.write(*(f"{block(a.name)}: tl.constexpr = {a.block}" for a in axes if a.block))

    @contextmanager
    def program(self) -> Iterator[None]:
        """Encloses the work on one tile, where every axis that needs no loop is defined."""
        own = f"tl.program_id(0){self._widen}"
        if not self.grid.persistent or self.grid.programs == 1:
            self._define_axes(self.code.let("pid", own) if self._split_axes() else own)
            yield
            return
        pid, count = self.code.names.fresh("pid"), self._count(self.grid.programs)
        # As one loop, a tile's first loads overlap the last one's epilogue.
        steps = f"tl.range({own}, {count}, {self.grid.persistent}, flatten=True)"
        with self.code.loop(None, f"for {pid} in {steps}:"):
            self._define_axes(pid)
            yield

    def _split_axes(self) -> list[Axis]:
        return [axis for axis in self.grid.parallel if axis.blocks != 1]

    def _define_axes(self, pid: str) -> None:
        axes, self._positions = self.grid.axes, self._place_program(pid)
        for axis in axes:
            if axis.is_reversed and (position := self._positions.get(axis.name)):
                from_end = f"{self._count(axis.blocks)} - 1 - {grouped(position)}"
                self._positions[axis.name] = self.code.let(f"{axis.name}_block", from_end)
            if axis.blocks == 1 and axis.block:
                self.code.write(f"{axis.name} = {self.lanes(block(axis.name))}")
            elif position := self._positions.get(axis.name):
                lanes = f"{grouped(position)} * {block(axis.name)} + {self.lanes(block(axis.name))}"
                self.code.write(f"{axis.name} = {lanes if axis.block else position}")

    def start_of_block(self, name: str) -> str | None:
        """The first index of this program's block of a parallel axis, unless there is only one."""
        position = self._positions.get(name)
        return f"{grouped(position)} * {block(name)}" if position else None

    def end_of_block(self, name: str) -> str:
        """The index after the last of this program's block of a parallel axis."""
        position = self._positions.get(name)
        return f"({position} + 1) * {block(name)}" if position else block(name)

    def is_looped(self, name: str) -> bool:
        return self.grid[name].is_serial and self.grid[name].blocks != 1

    @contextmanager
    def loop(
        self, name: str, stop: str | None = None, prefetch: bool = False, first: str | None = None
    ) -> Iterator[str]:
        """Goes over an axis, at most up to `stop`, and gives the index at which a block starts.

        It skips the blocks before the one with the index `first`. An axis that fits a block needs
        no loop. Triton pipelines only the loads that feed a dot, unless it is to `prefetch` all.
        """
        if not self.is_looped(name):
            yield "0"
            return
        axis = self.grid[name]
        end = self.spell(axis.extent)
        if isinstance(axis.extent, int) and axis.extent > NARROW_LIMIT:
            end = f"tl.full((), {end}, tl.int64)"  # Triton may read the literal as unsigned
        end = f"tl.minimum({stop}, {end})" if stop else end
        start = self.code.names.fresh(f"{name}_start")
        begin = f"{first} // {block(name)} * {block(name)}" if first else "0"
        bounds = f"{begin}, {end}, {block(name)}"
        steps = f"{'tl.static_range' if axis.is_unrolled else 'range'}({bounds})"
        if prefetch:
            steps = f"tl.range({bounds}, num_stages={self.grid.stages})"
        with self.code.loop(name, f"for {start} in {steps}:"):
            self.code.write(f"{name} = {start} + {self.lanes(block(name))}")
            yield start

    def lanes(self, count: str | int) -> str:
        return f"tl.arange(0, {count}){self._widen}"

    def defined(self, tile: Tile) -> set[str]:
        """The axes of `tile` that have a value here."""
        return {name for name in tile if not self.is_looped(name) or self.code.is_inside(name)}

    def masks(self, tile: Tile, along: Collection[str]) -> list[str]:
        """The conditions under which a value that varies `along` some axes is in the domain."""
        found = []
        for axis in (self.grid[name] for name in tile if name in along):
            if axis.is_ragged:
                inside = f"{axis.name} < {self.spell(axis.extent)}"
                mask = self.code.let(f"{axis.name}_mask", inside, {axis.name})
                found.append(_oriented(mask, axis.name, tile))
        return found

    def along(self, size: Size, loaded: Mapping[str, Named]) -> frozenset[str]:
        used = variables(size)
        return (used & self.blocked).union(*(loaded[name].along for name in used & loaded.keys()))

    def may_be_negative(self, size: Size, loaded: Collection[str]) -> bool:
        is_known = variables(size).isdisjoint(loaded)
        return not (is_known and is_nonnegative(size, self.grid.extents))

    def spell(self, size: Size, tile: Tile = (), loaded: Mapping[str, Named] = {}) -> str:
        """An expression of the flattened axes. Each quotient and remainder gets its own line."""

        def name(atom: Atom) -> str:
            if isinstance(atom, str):
                return loaded[atom].text if atom in loaded else _oriented(atom, atom, tile)
            top, bottom = (self.spell(e, tile, loaded) for e in (atom.numerator, atom.denominator))
            if self.may_be_negative(atom.numerator, loaded):
                text = f"{'floor_mod' if atom.is_remainder else 'floor_div'}({top}, {bottom})"
            else:
                text = f"{grouped(top)} {'%' if atom.is_remainder else '//'} {grouped(bottom)}"
            value = Expr({(atom,): 1})
            hint = self._parts.get(value, "remainder" if atom.is_remainder else "quotient")
            return self.code.let(hint, text, self.along(value, loaded))

        summands = (c * product(var(name(a)) for a in atoms) for atoms, c in terms(size).items())
        return show(sum(summands, 0), _PYTHON)

    def _place_program(self, rest: str) -> dict[str, str]:
        """The program's block of each axis. The grid is flat, as only its first side is long."""
        axes, positions = self._split_axes(), {}
        if self.grid.group_m:
            *axes, rows, columns = axes
            count = self._count(rows.blocks * columns.blocks)
            inner = self.code.let("tile", f"{rest} % {count}") if axes else rest
            names = [self.code.names.fresh(f"{axis.name}_block") for axis in (rows, columns)]
            counts = f"{self._count(rows.blocks)}, {self._count(columns.blocks)}"
            self.code.write(
                f"{', '.join(names)} = grouped_tile({inner}, {counts}, {self.grid.group_m})"
            )
            positions, rest = {rows.name: names[0], columns.name: names[1]}, f"{rest} // {count}"
        for axis in reversed(axes[1:]):
            count = self._count(axis.blocks)
            positions[axis.name], rest = f"{rest} % {count}", f"{rest} // {count}"
        return positions | {axis.name: rest for axis in axes[:1]}

    def _count(self, blocks: Size) -> str:
        return grouped(self.spell(blocks or 1))  # an empty grid is never launched


def _oriented(text: str, axis: str, tile: Tile) -> str:
    """A vector over `axis`, as a row or a column of `tile`."""
    if len(tile) < 2 or axis not in tile:
        return text
    return f"{text}[{', '.join(':' if other == axis else 'None' for other in tile)}]"
