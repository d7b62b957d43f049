"""Chooses among a CPU's ways to multiply matrices."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from xdsl.dialects.builtin import bf16
from xdsl.ir import SSAValue

from transroad.dialects import kernel
from transroad.dialects.kernel.access import Run, loads_of, producers
from transroad.dialects.kernel.cpu_schedules import (
    LARGEST_FIELD,
    MOST_TILE_ROWS,
    DotProduct,
    Gemv,
    LhsPacking,
    PackedGemm,
    SwappedGemm,
    VnniGemm,
)
from transroad.support.index import round_up
from transroad.support.target import best_width, register_tile


class Blocking(NamedTuple):
    most_kc: int
    """A longer sum is made in blocks, so that a tile's rows stay in the level-1 cache."""
    cache_share: float
    """Of the level-2 cache, for a group of panels."""


BLOCKINGS = (
    Blocking(1024, 1 / 4),
    Blocking(1024, 1 / 2),
    Blocking(1024, 1 / 8),
    Blocking(512, 1 / 4),
    Blocking(4096, 1 / 2),
)
"""The cost model's, and then those that the tuner tries."""

LONGEST_FILTER_BLOCK = 2304
"""An OIHW filter that is read in place is summed in blocks: all the taps of some channels.

Long runs stream best from memory, so its panels are two vectors wide, which the cache still holds.
"""

LIGHT_EPILOGUE = 10
"""An epilogue of at most so many ops is written out for each register of a tile."""

FEW_PANELS = 4
"""For so few, a column-major left operand is read in place, and not packed."""

PREFETCH_TILES = 8
"""Spread over several, prefetching takes no time beside their arithmetic."""

DEEPEST_SWAPPED, GEMV_UNROLL = 4096, 8


def dot_product_rows(registers: int) -> int:
    """Each row needs a register for itself, and one for each column."""
    return (registers - 1) // (DotProduct.TILE_COLUMNS + 1)


class GemmSelector:
    def __init__(
        self, function: kernel.FuncOp, lanes: int, registers: int, cache_bytes: int, bf16_dots: bool
    ):
        self.function, self.accesses = function, function.accesses()
        self.lanes, self.registers, self.cache_bytes = lanes, registers, cache_bytes
        self.bf16_dots = bf16_dots
        (self.op,) = function.find(kernel.ContractOp)
        self.depth = function.domain["k"]
        self.widest = register_tile(registers)[1] * lanes
        panels = self.accesses.rhs_panels(self.op.rhs)
        fits = panels and panels.width % lanes == 0 and panels.width <= self.widest
        self.panels = panels if fits else None
        """How the right operand is stored, if a register tile can take it so."""

    def schedules(self) -> Iterator[kernel.Schedule]:
        """In order of preference. With few rows, to pack would cost more than to multiply."""
        packed = self.packed(BLOCKINGS[0])
        if not isinstance(packed, VnniGemm):
            yield from self._in_place()
        yield packed

    def packed(self, blocking: Blocking) -> PackedGemm:
        return self._vnni(blocking) or self._float32(blocking)

    def _in_place(self) -> Iterator[kernel.Schedule]:
        is_lhs_along_k = self._is_vectorizable(self.op.lhs, "k")
        is_shallow = isinstance(self.depth, int) and 0 < self.depth <= DEEPEST_SWAPPED
        has_few_rows = self.function.hint("m") <= SwappedGemm.MOST_ROWS
        is_rhs_along_k = self.accesses.is_k_contiguous(self.op.rhs)
        if is_lhs_along_k and is_rhs_along_k and is_shallow and has_few_rows:
            yield self._swapped()
        if is_lhs_along_k and self._is_vectorizable(self.op.rhs, "k"):
            yield DotProduct(self.lanes, dot_product_rows(self.registers))
        if self._is_vectorizable(self.op.rhs, "n") and not self._has_panels(interleave=1):
            yield Gemv(self.lanes, GEMV_UNROLL)

    def _swapped(self) -> SwappedGemm:
        def tile(vectors: int) -> SwappedGemm:
            most = self._most_rows(vectors)
            rows = max(n for n in (4, 6, 8) if n <= most)  # more would share cache sets
            return SwappedGemm(self.lanes, rows, vectors * self.lanes)

        return min(map(tile, (1, 2, 3)), key=lambda x: x.cost(self.function.hint("m")))

    def _vnni(self, blocking: Blocking) -> PackedGemm | None:
        if not (self.bf16_dots and self._has_panels(interleave=2) and self.op.rhs.type == bf16):
            return None
        run = self.accesses.lhs_run(self.op.lhs, bf16)
        if not run or run.stride != 1 or run.length % 2 != 0:
            return None
        schedule = self._blocked(VnniGemm, blocking, run)
        return schedule if schedule.lhs is LhsPacking.in_place else None

    def _float32(self, blocking: Blocking) -> PackedGemm:
        return self._blocked(PackedGemm, blocking, self.accesses.lhs_run(self.op.lhs))

    def _blocked(self, kind: type[PackedGemm], blocking: Blocking, run: Run | None) -> PackedGemm:
        columns = self.function.hint("n")
        pack_rhs = not self._has_panels(kind.INTERLEAVE)
        is_oihw = self.accesses.oihw_block(self.op.rhs, self.lanes) is not None
        nr = best_width(columns, self.lanes, 2 * self.lanes if is_oihw else self.widest)
        if self.panels and not pack_rhs:
            nr = self.panels.width
        mr = min(self._most_rows(nr // self.lanes), MOST_TILE_ROWS)

        if run and run.stride != 1 and columns > FEW_PANELS * nr:
            run = None
        is_whole = bool(run and run.length == self.depth and not self._is_lhs_masked())
        lhs_run = None if is_whole else self._short_run(run, blocking)
        lhs = LhsPacking.in_place if is_whole or lhs_run else self._lhs_packing()

        kc = self._kc(blocking, multiple=lhs_run or 16)
        if oihw := self._oihw_block(lhs_run):
            kc = max(kc // prod(oihw), 1) * prod(oihw)
        can_prefetch = not pack_rhs or oihw or self.accesses.is_column_major(self.op.rhs)
        tiles = max(-(-self.function.hint("m") // mr), 1)
        return kind(
            self.lanes,
            mr,
            nr,
            kc,
            cache_bytes=min(int(self.cache_bytes * blocking.cache_share), LARGEST_FIELD),
            lhs=lhs,
            lhs_stride=run.stride if run and lhs is LhsPacking.in_place else None,
            lhs_run=lhs_run,
            pack_rhs=pack_rhs,
            oihw=oihw,
            prefetch_tiles=min(tiles, PREFETCH_TILES) if can_prefetch else None,
            register_epilogue=self._has_light_epilogue(nr, kc),
        )

    def _short_run(self, run: Run | None, blocking: Blocking) -> int | None:
        """Its length, if a block of the sum can hold whole runs."""
        if run and isinstance(run.length, int) and isinstance(self.depth, int):
            return run.length if 0 < run.length <= blocking.most_kc else None
        return None

    def _kc(self, blocking: Blocking, multiple: int) -> int:
        """Blocks of about equal length."""
        if not isinstance(self.depth, int):
            return blocking.most_kc
        blocks = max(-(-self.depth // blocking.most_kc), 1)
        kc = round_up(max(-(-self.depth // blocks), 1), multiple)
        assert isinstance(kc, int)
        return kc

    def _oihw_block(self, lhs_run: int | None) -> tuple[int, int] | None:
        block = self.accesses.oihw_block(self.op.rhs, self.lanes)
        if block and prod(block) <= LONGEST_FILTER_BLOCK and prod(block) % (lhs_run or 1) == 0:
            return block
        return None

    def _lhs_packing(self) -> LhsPacking:
        lhs = self.op.lhs
        if not self._is_vectorizable(lhs, "k") and self._is_vectorizable(lhs, "m"):
            return LhsPacking.column_major
        return LhsPacking.row_major

    def _has_light_epilogue(self, nr: int, kc: int) -> bool:
        stores = self.accesses.stores
        ops = list(producers(op.value for op in stores))
        is_light = len(ops) <= LIGHT_EPILOGUE and not any(op.name.startswith("math") for op in ops)
        is_dense = all(self.accesses.is_contiguous(op, "n", self.lanes) for op in stores)
        is_one_block = isinstance(self.depth, int) and self.depth <= kc
        return is_light and is_dense and is_one_block and self.function.domain["n"] % nr == 0

    def _most_rows(self, vectors: int) -> int:
        """A row of the right operand, and a scalar of the left one, need registers too."""
        return (self.registers - vectors - 1) // vectors

    def _has_panels(self, interleave: int) -> bool:
        return self.panels is not None and self.panels.interleave == interleave

    def _is_lhs_masked(self) -> bool:
        return any(load.mask for load in loads_of(self.op.lhs))

    def _is_vectorizable(self, operand: SSAValue, axis: str) -> bool:
        return self.accesses.is_vectorizable(operand, axis, self.lanes)
