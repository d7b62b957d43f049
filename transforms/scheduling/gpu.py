"""Chooses the schedules of Triton kernels: tile sizes, warps and pipeline depths.

Choices are made for the hinted sizes and are correct for all, so a new shape needs no new build.
They follow from an H100's limits and the registers that the compiled code uses, not from timings.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import inf
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.kernel.access import codes_of, contiguous_axes
from transroad.dialects.kernel.gpu_schedules import (
    FP8_CAPABILITY,
    SHORTEST_BYTE_DOT,
    SHORTEST_DOT,
    DecodingMatmul,
    FlashAttention,
    FlashAttentionGradient,
    QuantizedMatmul,
    SerialScatter,
    TiledLoop,
    TiledMatmul,
    TiledReduction,
    TiledTranspose,
    grouped_codes,
    may_peel,
    may_round,
    strided_operands,
)
from transroad.support.encoding import CodeFormat
from transroad.support.errors import Error
from transroad.support.index import variables
from transroad.support.target import GpuTarget

WARP_ELEMENTS = 256
"""Eight elements a thread: one 128-bit access of a 16-bit type."""
LONGEST_RESIDENT_ROW = 8192
"""A longer row no longer fits in registers, and is read again for each dependent reduction."""
KEY_BLOCK = 64
"""The most keys that attention takes at a time."""
WIDEST_HEAD = 256
"""The most 16-bit features that one program sums. Each further block computes the scores again."""
PEELED_BLOCKS = 8
"""With so many blocks of keys, those that need no causal mask repay a pipeline of their own."""

BUSY = 0.7
"""The share of the processors that a larger tile must still occupy to be worth its reuse."""


class Matmul(NamedTuple):
    m: int
    n: int
    k_bytes: int
    warps: int
    stages: int
    least_k: int = 0
    spare_bytes: float = inf
    """For each result, what the epilogue can load beside the accumulators without a spill."""


class MatmulChoices(NamedTuple):
    """The tiles that suit a contraction, and what makes its schedule of one."""

    thin: Matmul
    thin_rows: int
    """The most rows that get the thin one."""
    others: tuple[Matmul, ...]
    schedule: Callable[[Matmul], TiledMatmul]


# From the largest to the smallest. `wgmma` needs 64 rows. The first fills a processor, so nothing
# overlaps its start and its end: only a long sum repays that.
MATMULS = (
    Matmul(128, 256, 128, warps=8, stages=4, least_k=1024, spare_bytes=2),
    Matmul(128, 128, 128, warps=8, stages=3),
    Matmul(64, 128, 128, warps=4, stages=4),
    Matmul(64, 64, 256, warps=4, stages=3),
    Matmul(64, 32, 256, warps=4, stages=4),
)
# An epilogue such as GELU takes about 160 registers and as long as a short sum. Three of these
# programs fit on a processor, so that one's epilogue overlaps another's loop.
# Beside a long sum it counts for little, and larger tiles load less.
MATMULS_WITH_MATH = (
    MATMULS[1]._replace(least_k=2048),
    Matmul(64, 128, 128, warps=4, stages=3),
    *MATMULS[-2:],
)
# One exponential, as in SiLU, is all that fits beside the largest tile's sums without a spill.
MATMULS_WITH_EXP = (MATMULS[0]._replace(least_k=2048), *MATMULS_WITH_MATH)
# Full float32 takes three TF32 products, whose split operands need registers too.
SPLIT_MATMULS = (
    Matmul(128, 64, 128, warps=8, stages=3),
    Matmul(64, 64, 128, warps=4, stages=3),
    Matmul(32, 32, 128, warps=4, stages=3),
)
# With a few rows the time goes to reading the weight: many narrow programs, with deep loads.
THIN_MATMUL = Matmul(16, 16, 256, warps=2, stages=5)
THIN_ROWS = 8

# With codes, `k_bytes` are those of the left operand.
DECODING_MATMULS = (
    Matmul(128, 128, 256, warps=8, stages=3),
    Matmul(64, 64, 256, warps=4, stages=3),
    Matmul(32, 64, 256, warps=4, stages=4),
)
# Without `wgmma`, both operands are in registers.
OLDER_DECODING_MATMULS = (Matmul(128, 128, 128, warps=8, stages=3), *DECODING_MATMULS[1:])
WGMMA_CAPABILITY = 90
THIN_DECODING_MATMUL = Matmul(16, 64, 512, warps=4, stages=4)
# Its depth is a group for each warp. All programs quantize the same rows, which a wide tile repays.
THIN_QUANTIZED_MATMUL = Matmul(16, 64, 0, warps=4, stages=4)
GROUP_TERMS = 64
"""The most terms that are rounded or scaled together. A longer group is taken in pieces."""


@dataclass(frozen=True)
class SelectGpuSchedules(ModulePass):
    """Gives each kernel its schedule for a GPU, unless it has one.

    A scatter also gets one for deterministic mode.
    """

    name = "select-gpu-schedules"
    processors: int = 132
    """How many streaming multiprocessors there are to fill."""
    capability: int = 90
    """The compute capability. From 89 on, fp8 codes are multiplied without being decoded."""

    @staticmethod
    def for_target(target: GpuTarget) -> "SelectGpuSchedules":
        return SelectGpuSchedules(target.processors, target.capability)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.processors < 1:
            raise Error(f"{self.name} needs at least one processor, not {self.processors}")
        for function in kernel.kernels(op).values():
            if not function.is_scheduled_for(kernel.GpuSchedule):
                function.schedules = self.select(function)

    def select(self, func: kernel.FuncOp) -> kernel.Schedules:
        match func.kind:
            case kernel.KernelKind.pointwise if any(x.combiner for x in func.colliding_stores()):
                # No atomic instruction multiplies, or keeps a NaN.
                return (replace(_serial_scatter(func), always=True),)
            case kernel.KernelKind.pointwise if func.colliding_stores():
                return _serial_scatter(func), _pointwise(func, self.processors)
            case kernel.KernelKind.pointwise:
                return (_pointwise(func, self.processors),)
            case kernel.KernelKind.reduction:
                return (_reduction(func, self.processors),)
            case kernel.KernelKind.contraction:
                tiles = self._tiles(func)
                return (tiles.schedule(_best_matmul(func, tiles, self.processors)),)
            case kernel.KernelKind.attention:
                return (_attention(func, self.processors),)
            case kernel.KernelKind.attention_gradient:
                return (_attention_gradient(func, self.processors),)

    def alternatives(self, func: kernel.FuncOp) -> list[kernel.Schedules]:
        """What is worth measuring against the choice of `select`."""
        if func.kind is not kernel.KernelKind.contraction:
            return []
        tiles = self._tiles(func)
        best = _best_matmul(func, tiles, self.processors)
        others = [tiles.schedule(x) for x in (tiles.thin, *reversed(tiles.others)) if x != best]
        return [(x,) for x in (*others, *self._persistent(func, tiles))]

    def _persistent(self, func: kernel.FuncOp, tiles: MatmulChoices) -> list[TiledMatmul]:
        """Large tiles that come by TMA, where each processor gets several."""
        if self.capability != WGMMA_CAPABILITY or not strided_operands(func.accesses()):
            return []
        large = (x for x in tiles.others if x.warps == MATMULS[0].warps)
        chosen = (x for x in large if func.hint("m", "n") > self.processors * x.m * x.n)
        return [
            replace(tiles.schedule(x), programs=self.processors, descriptors=True) for x in chosen
        ]

    def _tiles(self, func: kernel.FuncOp) -> MatmulChoices:
        return _code_tiles(func, self.capability) or _plain_tiles(func)


def _serial_scatter(func: kernel.FuncOp) -> SerialScatter:
    stores = func.colliding_stores()
    apart = [axis for axis in func.domain if all(func.separates(axis, op) for op in stores)]
    return SerialScatter(warps=1, parallel=tuple(apart))


def _pointwise(func: kernel.FuncOp, processors: int) -> TiledLoop | TiledTranspose:
    names = list(func.domain)
    if split := _transposed_at(func):
        columns = _fit(func.hint(*names[split:]), 1, 64)
        rows = _fit(func.hint(*names[:split]), 1, 2048 // columns)
        warps = _fit(rows * columns // WARP_ELEMENTS, 1, 4)
        return TiledTranspose(warps, split, rows, columns)
    block = _fit(func.hint(*names) // processors, WARP_ELEMENTS, 1024)
    return TiledLoop(block // WARP_ELEMENTS, block)


def _reduction(func: kernel.FuncOp, processors: int) -> TiledReduction:
    kept, reduced = _kept_as_read(func), func.axes_named("r")
    rows, length = func.hint(*kept), func.hint(*reduced)
    is_static = not variables(*(func.domain[axis] for axis in reduced))
    spare_rows = rows // (4 * processors)
    if 0 < _transposed_at(func) <= len(kept):  # neighbours in memory are in different rows
        # Short rows, such as a split product's parts, need more of them to fill a warp's loads.
        least = max(16, WARP_ELEMENTS // _fit(length, 1, WARP_ELEMENTS))
        height = _fit(rows, 1, _fit(spare_rows, least, 256))
        width = _fit(length, 1 if is_static else 16, 4096 // height)
    else:
        is_resident = is_static and length <= LONGEST_RESIDENT_ROW
        width = _fit(length, 1, LONGEST_RESIDENT_ROW) if is_resident else _fit(length, 32, 4096)
        height = _fit(spare_rows, 1, max(1024 // width, 1))
    # One warp reduces with shuffles alone, but it takes many rows to fill the GPU that way.
    area = height * width
    warps = 1 if spare_rows and area <= 1024 else _fit(area // WARP_ELEMENTS, 1, 16)
    return TiledReduction(warps, tuple(kept), height, width)


def _kept_as_read(func: kernel.FuncOp) -> list[str]:
    """A reduction reads more than it writes, so rows follow its loads where those agree."""
    kept, reduced = list(func.axes_named("d")), set(func.axes_named("r"))
    loads = [op for op in func.find(kernel.LoadOp) if reduced & variables(op.offset)]
    runs = [contiguous_axes(load, func.domain) for load in loads]
    return sorted(kept, key=lambda name: all(name in run for run in runs))


def _plain_tiles(func: kernel.FuncOp) -> MatmulChoices:
    """The tiles that suit its dtype and its epilogue."""
    (contract,) = func.find(kernel.ContractOp)
    schedule = partial(_matmul, func)
    if dtype_of(contract.lhs.type).itemsize == 4 and not contract.tf32:
        return MatmulChoices(THIN_MATMUL, THIN_MATMUL.m, SPLIT_MATMULS, schedule)
    math = [op.name for op in func.body.block.ops if op.dialect_name() == "math"]
    tiles = MATMULS_WITH_EXP if math == ["math.exp"] else MATMULS_WITH_MATH if math else MATMULS
    return MatmulChoices(THIN_MATMUL, THIN_ROWS, tiles, schedule)


def _code_tiles(func: kernel.FuncOp, capability: int) -> MatmulChoices | None:
    """None, unless the right operand is decoded with a scale for each group along `k`.

    How activations are rounded follows from the weight alone, and not from the tile.
    """
    accesses, (contract,) = func.accesses(), func.find(kernel.ContractOp)
    codes = codes_of(contract.rhs)
    # With more terms of fp8, which an H100 widens for an exact sum, registers would spill.
    is_long = codes and codes.format is not CodeFormat.fp8 and func.domain["k"] % GROUP_TERMS == 0
    lengths = GROUP_TERMS if is_long else SHORTEST_BYTE_DOT, SHORTEST_BYTE_DOT, SHORTEST_DOT
    if not (kc := next((n for n in lengths if grouped_codes(accesses, n)), None)):
        return None
    if kc >= SHORTEST_BYTE_DOT and may_round(accesses, has_fp8=capability >= FP8_CAPABILITY):
        # Two planes' sums beside the total leave as little room as float32's split operands do.
        thin = THIN_QUANTIZED_MATMUL
        return MatmulChoices(thin, thin.m, SPLIT_MATMULS, partial(_quantized_matmul, func, kc))
    thin = THIN_DECODING_MATMUL
    narrow = DECODING_MATMULS if capability >= WGMMA_CAPABILITY else OLDER_DECODING_MATMULS
    others = narrow if dtype_of(contract.lhs.type).itemsize == 2 else SPLIT_MATMULS
    return MatmulChoices(thin, thin.m, others, partial(_decoding_matmul, func, kc))


def _best_matmul(func: kernel.FuncOp, suitable: MatmulChoices, processors: int) -> Matmul:
    """The largest tile that fills the GPU and wastes little."""
    choices, (m, n, k) = suitable.others, map(func.hint, "mnk")
    if m <= suitable.thin_rows:
        return suitable.thin
    along, batch = func.accesses().along, func.hint(*func.axes_named("d"))
    tiles = [op.result for op in func.find(kernel.LoadOp) if along[op.result] >= {"m", "n"}]
    loaded_bytes = sum(dtype_of(value.type).itemsize for value in tiles)

    def area(tile: Matmul) -> int:
        return (m + -m % tile.m) * (n + -n % tile.n)

    def suits(tile: Matmul) -> bool:
        programs = batch * area(tile) // (tile.m * tile.n)
        is_tight = area(tile) <= 1.2 * area(choices[-1])
        is_apt = k >= tile.least_k and loaded_bytes <= tile.spare_bytes
        return programs >= BUSY * processors and is_tight and is_apt

    return next(filter(suits, choices), choices[-1])


def _matmul(func: kernel.FuncOp, tile: Matmul) -> TiledMatmul:
    (contract,) = func.find(kernel.ContractOp)
    shortest = SHORTEST_BYTE_DOT if contract.is_integer else SHORTEST_DOT
    depth = _fit(func.hint("k"), shortest, tile.k_bytes // dtype_of(contract.lhs.type).itemsize)
    return TiledMatmul(tile.warps, tile.stages, tile.m, tile.n, depth, _group_m(func, tile))


def _decoding_matmul(func: kernel.FuncOp, kc: int, tile: Matmul) -> DecodingMatmul:
    plain = _matmul(func, tile)
    return DecodingMatmul(**asdict(plain), kc=min(kc, plain.k))


def _quantized_matmul(func: kernel.FuncOp, kc: int, tile: Matmul) -> QuantizedMatmul:
    warps, groups = tile.warps, 1
    if tile is THIN_QUANTIZED_MATMUL:
        warps = groups = _fit(-(-func.hint("k") // kc), 1, tile.warps)
    group_m = _group_m(func, tile)
    return QuantizedMatmul(warps, tile.stages, tile.m, tile.n, groups * kc, group_m, kc=kc)


def _group_m(func: kernel.FuncOp, tile: Matmul) -> int | None:
    return 8 if func.hint("m") > 8 * tile.m and func.hint("n") >= 16 * tile.n else None


def _attention(func: kernel.FuncOp, processors: int) -> FlashAttention:
    (attend,) = func.find(kernel.AttendOp)
    is_narrow = dtype_of(attend.query.type).itemsize == 2
    m, n, k, j = map(func.hint, "mnkj")
    widest = WIDEST_HEAD if is_narrow and max(n, k) <= WIDEST_HEAD else 128 if is_narrow else 64
    is_plentiful = func.hint(*func.axes_named("d")) * (m // 128) >= 2 * processors
    queries = _fit(m, SHORTEST_DOT, 128 if is_narrow and is_plentiful else 64)
    # Rows of a bias that may be misaligned are loaded an element at a time, each to a register.
    has_rows = attend.bias is not None and func.accesses().along[attend.bias] >= {"m", "j"}
    is_misaligned = has_rows and func.domain["j"] % 8 != 0
    keys = KEY_BLOCK if is_narrow else KEY_BLOCK // 2
    keys //= 2 if is_misaligned and (is_narrow or k > widest) else 1
    keys //= 2 if widest > 128 and max(n, k) > 128 else 1  # the sums take half of the registers
    return FlashAttention(
        warps=max(queries // 16, 4),
        stages=3 if is_narrow else 2,
        m=queries,
        n=_fit(n, SHORTEST_DOT, widest),
        k=_fit(k, SHORTEST_DOT, widest),
        j=_fit(j, SHORTEST_DOT, keys),
        peeled=may_peel(func.accesses()) and min(m, j) >= PEELED_BLOCKS * KEY_BLOCK,
        last_first=attend.causal is not None and m > queries,
    )


def _attention_gradient(func: kernel.FuncOp, processors: int) -> FlashAttentionGradient:
    """Beside its sums a program holds two tiles, of weights and of slopes, so those are smaller."""
    (op,) = func.find(kernel.AttendGradientOp)
    is_narrow = dtype_of(op.own.type).itemsize == 2
    m, n, j = map(func.hint, "mnj")
    depth = max(func.hint(axis) for axis in "kv" if axis in func.domain)
    widest = 128 if is_narrow else 64
    is_plentiful = func.hint(*func.axes_named("d")) * (m // 128) >= 2 * processors
    rows = _fit(m, SHORTEST_DOT, 128 if is_narrow and is_plentiful else 64)
    if is_narrow:
        others = KEY_BLOCK if depth <= 64 and n <= 64 and op.bias is None else KEY_BLOCK // 2
    else:
        others = KEY_BLOCK // 2 if depth <= widest else SHORTEST_DOT
    return FlashAttentionGradient(
        warps=max(rows // 16, 4),
        stages=3 if is_narrow else 2,
        m=rows,
        n=_fit(n, SHORTEST_DOT, widest),
        k=_fit(depth, SHORTEST_DOT, widest),
        j=_fit(j, SHORTEST_DOT, others),
        peeled=may_peel(func.accesses()) and min(m, j) >= PEELED_BLOCKS * KEY_BLOCK,
        last_first=op.causal is not None and op.has_queries_as_rows and m > rows,
    )


def _transposed_at(func: kernel.FuncOp) -> int:
    """How many axes lead up to one that is contiguous for an access with strided later axes."""
    names = [name for name, extent in func.domain.items() if extent != 1]
    for access in func.find(kernel.AccessOp):
        mentioned = [name for name in names if name in variables(access.offset)]
        contiguous = contiguous_axes(access, func.domain)
        if contiguous and mentioned[-1] not in contiguous:
            return list(func.domain).index(contiguous[-1]) + 1
    return 0


def _fit(size: int, least: int, most: int) -> int:
    """The power of two that covers `size`, kept between two others."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)
