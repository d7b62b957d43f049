"""The schedules of native kernels. GEMM's tile sizes have the names that BLIS gives them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import auto
from math import prod
from typing import ClassVar

from xdsl.dialects.builtin import bf16, f32
from xdsl.utils.exceptions import VerifyException
from xdsl.utils.str_enum import StrEnum

from transroad.dialects.kernel.access import Accesses, loads_of
from transroad.dialects.kernel.body import ContractOp, Panels
from transroad.dialects.kernel.schedule import KernelKind, Schedule
from transroad.dialects.syntax import require
from transroad.support.index import var, variables

MOST_TILE_ROWS, MOST_TILE_VECTORS = 8, 4
LARGEST_FIELD = (1 << 31) - 1


@dataclass(frozen=True)
class CpuSchedule(Schedule):
    lanes: int
    """Float32 elements in a vector."""

    def verify(self, accesses: Accesses) -> None:
        require(self.lanes in (4, 8, 16), "a vector has 4, 8 or 16 lanes")
        for name in (field.name for field in fields(self) if field.type is int):
            is_valid = 0 < getattr(self, name) <= LARGEST_FIELD
            require(is_valid, f"{name} must be from 1 to {LARGEST_FIELD}")

    def _verify_tile(self, rows: int, *widths: int) -> None:
        require(rows <= MOST_TILE_ROWS, f"a register tile has at most {MOST_TILE_ROWS} rows")
        for width in widths:
            fits = width % self.lanes == 0 and width <= MOST_TILE_VECTORS * self.lanes
            require(fits, f"a register tile is 1 to {MOST_TILE_VECTORS} whole vectors wide")


@dataclass(frozen=True)
class VectorLoop(CpuSchedule):
    """Vectors along the last axis, in blocks of `columns` that threads share.

    Loads that are contiguous along the axis `transposed` instead are transposed in registers.
    With `interleaved`, the last axis is a few channels. Vectors then run along the one before it,
    and are interleaved as they are stored.
    """

    NAME = "vector_loop"
    KIND = KernelKind.pointwise
    columns: int
    transposed: str | None = None
    interleaved: bool = False

    MOST_INTERLEAVED: ClassVar[int] = 4

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        require(self.columns % self.lanes == 0, "a block is whole vectors")
        outer = list(accesses.domain)[:-1]
        require(self.transposed in (None, *outer), "only an outer axis can be transposed")
        if self.interleaved:
            message = "it interleaves plain stores of up to four channels, and transposes nothing"
            require(self.can_interleave(accesses) and not self.transposed, message)

    @staticmethod
    def can_interleave(accesses: Accesses) -> bool:
        if len(accesses.domain) < 2:
            return False
        *_, (along, _), (last, count) = accesses.domain.items()
        if not isinstance(count, int) or not 1 < count <= VectorLoop.MOST_INTERLEAVED:
            return False
        starts = (op.offset - count * var(along) - var(last) for op in accesses.stores)
        is_plain = not any(op.inputs or op.accumulate for op in accesses.stores)
        return is_plain and variables(*starts).isdisjoint((along, last))


@dataclass(frozen=True)
class VectorReduction(CpuSchedule):
    """One pass over a row for each round of dependent reductions, with vectors along `axis`.

    If that is a kept axis, `unroll` vectors go side by side. `wide_sums` adds float32 in float64.
    On each kept axis in `jam`, `jam_rows` points go side by side too, and share their loads. That
    is the register tile of a product of float64 or of integers.
    """

    NAME = "vector_reduction"
    KIND = KernelKind.reduction
    axis: str
    unroll: int
    wide_sums: bool = False
    jam: tuple[str, ...] | None = None
    jam_rows: int | None = None

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        require(self.axis in accesses.domain, f"there is no axis {self.axis}")
        can_unroll = self.axis[0] == "d" and self.unroll <= 2 * MOST_TILE_VECTORS
        require(self.unroll == 1 or can_unroll, f"{self.axis} cannot be unrolled so far")
        if self.jam:
            others = {axis for axis in accesses.domain if axis[0] == "d"} - {self.axis}
            is_tile = len({*self.jam} & others) == len(self.jam) <= 2
            require(is_tile and 1 < (self.jam_rows or 0) <= 8, "it jams 2 to 8 rows of kept axes")
            require(self.can_jam(accesses), "it jams only what stores one result for each row")

    @staticmethod
    def can_jam(accesses: Accesses) -> bool:
        """A tile at an edge repeats its last row."""
        offsets = variables(*(op.offset for op in accesses.stores))
        is_per_row = not any(name[0] == "r" for name in offsets)
        return is_per_row and not any(op.accumulate for op in accesses.stores)


@dataclass(frozen=True)
class SlidingWindow(CpuSchedule):
    """For a few terms at each point, as in a depthwise convolution or a pool.

    Vectors run along the last kept axis, or if `grouped` along the last two as one. `columns`
    points of the axis before go side by side. The terms' axis `taps` is unrolled, so that they
    share the loads where windows overlap.
    """

    NAME = "sliding_window"
    KIND = KernelKind.reduction
    columns: int
    taps: str
    grouped: bool = False

    MOST_TAPS: ClassVar[int] = 11
    MOST_TERMS: ClassVar[int] = MOST_TAPS**2

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        self._verify_tile(self.columns)
        require(self.suits(accesses), "it takes two kept axes, few terms and a result for each row")
        require(self.taps in accesses.domain and self.taps[0] == "r", "taps is an axis of terms")
        require(not self.grouped or self.has_groups(accesses), "there are no groups of 2, 4 or 8")

    @staticmethod
    def suits(accesses: Accesses) -> bool:
        taps = [n for axis, n in accesses.domain.items() if axis[0] == "r"]
        known = [n for n in taps if isinstance(n, int) and 0 < n <= SlidingWindow.MOST_TAPS]
        is_few = known == taps and prod(known) <= SlidingWindow.MOST_TERMS
        has_axes = len(accesses.domain) - len(taps) >= 2
        return is_few and has_axes and VectorReduction.can_jam(accesses)

    @staticmethod
    def has_groups(accesses: Accesses) -> bool:
        kept = [n for axis, n in accesses.domain.items() if axis[0] == "d"]
        return len(kept) >= 3 and kept[-1] in (2, 4, 8)


class LhsPacking(StrEnum):
    in_place = auto()
    row_major = auto()
    column_major = auto()


@dataclass(frozen=True)
class PackedGemm(CpuSchedule):
    """Outer products in an `mr` x `nr` register tile, over blocks of `kc` terms.

    - The right operand is read as panels of `nr` columns, about `cache_bytes` of them at a time.
      With `pack_rhs`, each call packs them. `oihw = [channels, taps]` says that it packs them
      from a convolution's filter in OIHW order.
    - The left operand is packed as `lhs` says, or read in place with `lhs_stride` between terms.
      With `lhs_run`, that stride holds only within each run of so many terms.
    - The first `prefetch_tiles` tiles of a panel prefetch the next panel.
    - With `register_epilogue`, the epilogue is applied to the accumulators, and not in a loop
      over the finished tile.
    """

    NAME = "packed_gemm"
    KIND = KernelKind.contraction
    mr: int
    nr: int
    kc: int
    cache_bytes: int
    lhs: LhsPacking
    lhs_stride: int | None = None
    lhs_run: int | None = None
    pack_rhs: bool = False
    oihw: tuple[int, ...] | None = None
    prefetch_tiles: int | None = None
    register_epilogue: bool = False

    INTERLEAVE: ClassVar[int] = 1

    def splits_sum(self, accesses: Accesses) -> bool:
        """Whether there may be several blocks of terms."""
        depth = accesses.domain["k"]
        return not isinstance(depth, int) or depth > self.kc

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        self._verify_tile(self.mr, self.nr)
        self._verify_lhs(accesses)
        rhs = contraction_of(accesses).rhs
        if not self.pack_rhs:
            is_packed = accesses.rhs_panels(rhs) == Panels(self.nr, self.INTERLEAVE)
            require(is_packed, f"the right operand is not in panels of {self.nr}; add pack_rhs")
        if self.oihw is not None:
            fits = self.oihw == accesses.oihw_block(rhs, self.lanes)
            require(fits and self.kc % prod(self.oihw) == 0, "the filter has other blocks")
        if self.prefetch_tiles is not None:
            require(self.prefetch_tiles > 0, "prefetch_tiles must be positive, or left out")
            is_plain = not self.pack_rhs or self.oihw or accesses.is_column_major(rhs)
            require(is_plain, "the right operand cannot be prefetched; remove prefetch_tiles")
        if self.register_epilogue:
            is_whole = not self.splits_sum(accesses) and accesses.domain["n"] % self.nr == 0
            require(is_whole, "an epilogue in registers needs whole tiles and whole sums")

    def _verify_lhs(self, accesses: Accesses) -> None:
        if self.lhs is not LhsPacking.in_place:
            message = f"lhs = {self.lhs} packs the left operand; remove lhs_stride and lhs_run"
            require(self.lhs_stride is self.lhs_run is None, message)
            return
        lhs = contraction_of(accesses).lhs
        found = accesses.lhs_run(lhs, bf16 if self.INTERLEAVE == 2 else f32)
        if found is None:
            raise VerifyException("the left operand cannot be read in place; pack it")
        needs_run = found.length != accesses.domain["k"] or any(x.mask for x in loads_of(lhs))
        length = self.lhs_run or (None if needs_run else found.length)
        if (length, self.lhs_stride) != found:
            run = f", lhs_run = {found.length}" if needs_run else ", and no lhs_run"
            raise VerifyException(f"the left operand has lhs_stride = {found.stride}{run}")
        require(self.kc % (self.lhs_run or 1) == 0, "kc must be a multiple of lhs_run")


@dataclass(frozen=True)
class VnniGemm(PackedGemm):
    """As `packed_gemm`, by dot products of bfloat16 pairs. Both operands are read in place."""

    NAME = "vnni_gemm"
    INTERLEAVE = 2

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        run = self.lhs_run or accesses.domain["k"]
        is_paired = self.lhs_stride == 1 and run % 2 == 0 and self.kc % 2 == 0
        is_in_place = contraction_of(accesses).rhs.type == bf16 and not self.pack_rhs
        require(is_paired and is_in_place, "both operands must be pairs of bfloat16 in memory")


@dataclass(frozen=True)
class SwappedGemm(CpuSchedule):
    """For up to 32 rows and a transposed weight, which is read in place.

    The operands swap roles: an `mr` x `nr` tile holds `mr` columns, with `nr` rows in vectors.
    """

    NAME = "swapped_gemm"
    KIND = KernelKind.contraction
    IS_GENERAL = False
    mr: int
    nr: int

    BLOCK_COLUMNS: ClassVar[int] = 48
    """A multiple of every tile's height and every vector's lanes."""
    MOST_ROWS: ClassVar[int] = 32

    def cost(self, rows: int) -> float:
        """In rows. With one vector, each multiply-add has to wait for a load of its own."""
        return (rows + -rows % self.nr) * (1.2 if self.nr == self.lanes else 1)

    def takes(self, extents: Mapping[str, int]) -> bool:
        rows, is_wide = extents["m"], extents["n"] >= 2 * self.BLOCK_COLUMNS
        return is_wide and 0 < rows <= self.MOST_ROWS and self.cost(rows) <= 1.35 * rows

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        self._verify_tile(self.mr, self.nr)
        require(self.BLOCK_COLUMNS % self.mr == 0, f"mr must divide {self.BLOCK_COLUMNS}")
        depth, rhs = accesses.domain["k"], contraction_of(accesses).rhs
        fits = isinstance(depth, int) and depth > 0 and accesses.is_k_contiguous(rhs)
        require(fits, "the right operand must be float32, contiguous along a static k")


@dataclass(frozen=True)
class DotProduct(CpuSchedule):
    """For few rows or few columns: `mr` rows times four columns, with vectors along `k`."""

    NAME = "dot_product"
    KIND = KernelKind.contraction
    IS_GENERAL = False
    mr: int

    BLOCK_ROWS: ClassVar[int] = 36
    """A multiple of every tile's height."""
    TILE_COLUMNS: ClassVar[int] = 4

    def takes(self, extents: Mapping[str, int]) -> bool:
        is_thin = extents["m"] <= self.BLOCK_ROWS or extents["n"] <= self.TILE_COLUMNS
        return is_thin and extents["k"] >= 2 * self.lanes

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        self._verify_tile(self.mr)
        require(self.BLOCK_ROWS % self.mr == 0, f"mr must divide {self.BLOCK_ROWS}")


@dataclass(frozen=True)
class Gemv(CpuSchedule):
    """For up to four rows and a row-major matrix, of which `unroll` rows are read at a time."""

    NAME = "gemv"
    KIND = KernelKind.contraction
    IS_GENERAL = False
    unroll: int

    MOST_ROWS: ClassVar[int] = 4

    def takes(self, extents: Mapping[str, int]) -> bool:
        return 0 < extents["m"] <= self.MOST_ROWS

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        require(self.unroll <= 64, "unroll is at most 64")


@dataclass(frozen=True)
class PackedAttention(CpuSchedule):
    """An online softmax over packed blocks of keys and values.

    A register tile has `mr` queries, and `key_nr` scores or `value_nr` features.
    """

    NAME = "packed_attention"
    KIND = KernelKind.attention
    mr: int
    key_nr: int
    value_nr: int

    BLOCK_KEYS: ClassVar[int] = 384
    """A multiple of every tile's width."""

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        self._verify_tile(self.mr, self.key_nr, self.value_nr)


@dataclass(frozen=True)
class DecodeAttention(PackedAttention):
    """For one or two queries: keys and values are read in place, and scores are dot products."""

    NAME = "decode_attention"
    IS_GENERAL = False
    dot_mr: int

    MOST_QUERIES: ClassVar[int] = 2

    def takes(self, extents: Mapping[str, int]) -> bool:
        return extents["m"] <= self.MOST_QUERIES

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        self._verify_tile(self.dot_mr)
        # The heights of the dot products' tiles are those that all queries together are cut into.
        require(self.mr >= self.MOST_QUERIES, f"mr must be at least {self.MOST_QUERIES}")


@dataclass(frozen=True)
class PackedAttentionGradient(PackedAttention):
    """Works out a tile of weights again, and adds their product with a packed block to the sums.

    A register tile has `mr` rows, and `key_nr` weights or `value_nr` features.
    """

    NAME = "packed_attention_gradient"
    KIND = KernelKind.attention_gradient


def contraction_of(accesses: Accesses) -> ContractOp:
    return next(op for op in accesses.ops if isinstance(op, ContractOp))


CPU_SCHEDULES = (
    VectorLoop,
    VectorReduction,
    SlidingWindow,
    PackedGemm,
    VnniGemm,
    SwappedGemm,
    DotProduct,
    Gemv,
    PackedAttention,
    DecodeAttention,
    PackedAttentionGradient,
)
