"""How a kernel's domain is divided among programs, loops and the lanes of a tile."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from transroad.dialects import kernel
from transroad.dialects.kernel.gpu_schedules import (
    WARP_THREADS,
    FlashAttention,
    SerialScatter,
    TiledGemv,
    TiledLoop,
    TiledMatmul,
    TiledReduction,
    TiledTranspose,
)
from transroad.support.errors import InternalError
from transroad.support.index import (
    Size,
    ceil_div,
    product,
    simplify,
    substitute,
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
    is_reversed: bool = False
    """Whether programs take its blocks from the last to the first."""
    is_unrolled: bool = False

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
    group_m: int | None = None
    """How many blocks of rows advance together over the columns, to share them in the cache."""
    persistent: int | None = None
    """The most programs that are launched. Each then does the work of several in turn."""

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


def grid_of(func: kernel.FuncOp, schedule: kernel.Schedule) -> Grid:
    """Spells a schedule out as axes."""

    def axis(name: str, parts: Iterable[str], block: int | None, is_serial: bool = False) -> Axis:
        return Axis(name, {part: func.domain[part] for part in parts}, block, is_serial)

    names, batch = list(func.domain), axis("batch", func.axes_named("d"), None)
    match schedule:
        case TiledLoop():
            return Grid((axis("i", names, schedule.block),), schedule.warps)
        case TiledTranspose():
            rows = axis("row", names[: schedule.row_axes], schedule.rows)
            columns = axis("column", names[schedule.row_axes :], schedule.columns)
            return Grid((rows, columns), schedule.warps)
        case SerialScatter():
            steps = axis("step", (x for x in names if x not in schedule.parallel), 1, True)
            return Grid((steps, axis("i", schedule.parallel, WARP_THREADS)), schedule.warps)
        case TiledReduction():
            terms = axis("r", func.axes_named("r"), schedule.columns, is_serial=True)
            terms = replace(terms, is_unrolled=schedule.unrolled)
            return Grid((axis("row", schedule.order, schedule.rows), terms), schedule.warps)
        case TiledGemv():
            k = axis("k", "k", schedule.k, is_serial=True)
            return Grid((batch, axis("m", "m", 1), axis("n", "n", schedule.n), k), schedule.warps)
        case TiledMatmul() | FlashAttention():
            m, n = axis("m", "m", schedule.m), axis("n", "n", schedule.n)
            k = axis("k", "k", schedule.k, is_serial=True)
            if isinstance(schedule, TiledMatmul):
                order = schedule.group_m, schedule.programs
                return Grid((batch, m, n, k), schedule.warps, schedule.stages, *order)
            m = replace(m, is_reversed=schedule.last_first)
            j = axis("j", "j", schedule.j, is_serial=True)
            v = [axis("v", "v", schedule.k, is_serial=True)] if "v" in names else []
            return Grid((batch, m, n, k, j, *v), schedule.warps, schedule.stages)
    raise InternalError(f"{schedule.NAME} is no schedule for a GPU")
