"""Chooses the tiles of a GPU's products of matrices, by timings on an H100."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from math import inf
from typing import NamedTuple

from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.kernel.access import codes_of, contiguous_axes, is_gelu_curve, loads_of
from transroad.dialects.kernel.gpu_schedules import (
    FP8_CAPABILITY,
    SHORTEST_BYTE_DOT,
    SHORTEST_DOT,
    THREAD_TERMS,
    DecodingMatmul,
    GpuSchedule,
    QuantizedMatmul,
    TiledDecodingGemv,
    TiledGemv,
    TiledMatmul,
    grouped_codes,
    may_round,
    strided_operands,
)
from transroad.support.encoding import CodeFormat


class Matmul(NamedTuple):
    m: int
    n: int
    k_bytes: int
    warps: int
    stages: int
    least_k: int = 0
    spare_bytes: float = inf
    """For each result, what the epilogue can load beside the accumulators without a spill."""
    waves: float = 0.7
    """How many programs there must be for each processor."""


class MatmulChoices(NamedTuple):
    """The tiles that suit a contraction, and what makes its schedule of one."""

    thin: Matmul
    others: tuple[Matmul, ...]
    schedule: Callable[[Matmul], TiledMatmul]


# From the largest to the smallest. `wgmma` needs 64 rows. The first fills a processor, so nothing
# overlaps its start and its end: only a long sum repays that. Four warps are faster than eight
# while their registers last. A short sum is bound by memory, and needs more programs in flight.
MATMULS = (
    Matmul(128, 256, 128, warps=8, stages=4, least_k=2048, spare_bytes=2, waves=3.5),
    Matmul(128, 128, 128, warps=4, stages=3, least_k=256, spare_bytes=2),
    Matmul(128, 128, 128, warps=8, stages=3, least_k=256),
    Matmul(64, 128, 128, warps=4, stages=3),
    Matmul(128, 64, 128, warps=4, stages=3, waves=2),
    Matmul(64, 64, 256, warps=4, stages=3),
    Matmul(128, 32, 128, warps=4, stages=3, waves=2),
    Matmul(64, 32, 256, warps=4, stages=4),
)
# Any other function than an activation's takes about 160 registers. Beside a long sum it counts
# for little, and larger tiles load less.
MATMULS_WITH_MATH = (MATMULS[2]._replace(least_k=2048), *MATMULS[3:])
LONG_SUM = 1024
"""From here on, one persistent program with a deep pipeline beats two that share a processor."""
# Full float32 takes three TF32 products, whose split operands need registers too.
SPLIT_MATMULS = (
    Matmul(128, 64, 128, warps=8, stages=3),
    Matmul(64, 64, 128, warps=4, stages=3),
    Matmul(32, 32, 128, warps=4, stages=3),
)
# With a few rows the time goes to reading the weight: many narrow programs, with deep loads.
THIN_MATMUL = Matmul(16, 16, 256, warps=2, stages=5)
GEMV_COLUMNS, GEMV_TERMS = 4, 2048
"""The tile of one row's product."""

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


def matmul_schedules(func: kernel.FuncOp, processors: int, capability: int) -> list[GpuSchedule]:
    """The best, and then those that are worth measuring against it."""
    tiles = _code_tiles(func, capability) or _plain_tiles(func)
    best = _best_matmul(func, tiles, processors)
    schedules: list[GpuSchedule] = [*_gemv(func, tiles.schedule(tiles.thin))]
    for tile in (best, tiles.thin, *reversed(tiles.others)):
        if capability == WGMMA_CAPABILITY:
            schedules += _persistent(func, tiles.schedule(tile), processors)
        schedules.append(tiles.schedule(tile))
    return [*dict.fromkeys(schedules)]


def _gemv(func: kernel.FuncOp, thin: TiledMatmul) -> Iterator[TiledGemv]:
    """For one row, if the weight is read along the sum. It stands in for the `thin` tile."""
    (contract,) = func.find(kernel.ContractOp)
    if func.domain["m"] != 1 or contract.is_integer:
        return
    depth = fit(func.hint("k"), THREAD_TERMS, GEMV_TERMS)
    columns = fit(func.hint("n"), 1, max(GEMV_COLUMNS, 1024 // depth))
    warps = fit(columns * depth // 256, 1, 4)
    is_along_k = all("k" in contiguous_axes(x, func.domain) for x in loads_of(contract.rhs))
    if isinstance(thin, DecodingMatmul):
        yield TiledDecodingGemv(warps, columns, depth, thin.kc)
    elif is_along_k and not codes_of(contract.rhs):
        yield TiledGemv(warps, columns, depth)


def _persistent(func: kernel.FuncOp, tiled: TiledMatmul, processors: int) -> Iterator[TiledMatmul]:
    """Large tiles that come by TMA, where each processor gets several."""
    is_large = min(tiled.m, tiled.n) >= 128
    has_many = func.hint("m", "n") > 2 * processors * tiled.m * tiled.n
    if not (is_large and has_many and strided_operands(func.accesses())):
        return
    if tiled.n > 128:
        yield replace(tiled, stages=3, programs=processors, descriptors=True)
    elif func.hint("k") >= LONG_SUM or tiled.warps > 4:
        yield replace(tiled, stages=5, programs=processors, descriptors=True)
    else:
        yield replace(tiled, programs=2 * processors, descriptors=True)


def _plain_tiles(func: kernel.FuncOp) -> MatmulChoices:
    """The tiles that suit its dtype and its epilogue."""
    (contract,) = func.find(kernel.ContractOp)
    schedule = partial(_matmul, func)
    if dtype_of(contract.lhs.type).itemsize == 4 and not contract.tf32:
        return MatmulChoices(THIN_MATMUL, SPLIT_MATMULS, schedule)
    math = [op for op in func.body.block.ops if op.dialect_name() == "math"]
    is_light = len(math) <= 1 and all(op.name == "math.exp" or is_gelu_curve(op) for op in math)
    tiles = MATMULS if is_light else MATMULS_WITH_MATH
    return MatmulChoices(THIN_MATMUL, tiles, schedule)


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
        return MatmulChoices(thin, SPLIT_MATMULS, partial(_quantized_matmul, func, kc))
    thin = THIN_DECODING_MATMUL
    narrow = DECODING_MATMULS if capability >= WGMMA_CAPABILITY else OLDER_DECODING_MATMULS
    others = narrow if dtype_of(contract.lhs.type).itemsize == 2 else SPLIT_MATMULS
    return MatmulChoices(thin, others, partial(_decoding_matmul, func, kc))


def _best_matmul(func: kernel.FuncOp, suitable: MatmulChoices, processors: int) -> Matmul:
    """The largest tile that fills the GPU and wastes little."""
    choices, (m, n, k) = suitable.others, map(func.hint, "mnk")
    if m <= suitable.thin.m:
        return suitable.thin
    along, batch = func.accesses().along, func.hint(*func.axes_named("d"))
    tiles = [op.result for op in func.find(kernel.LoadOp) if along[op.result] >= {"m", "n"}]
    loaded_bytes = sum(dtype_of(value.type).itemsize for value in tiles)

    def area(tile: Matmul) -> int:
        return (m + -m % tile.m) * (n + -n % tile.n)

    def programs(tile: Matmul) -> int:
        return batch * area(tile) // (tile.m * tile.n)

    def suits(tile: Matmul) -> bool:
        is_tight = area(tile) <= 1.2 * area(choices[-1])
        is_apt = k >= tile.least_k and loaded_bytes <= tile.spare_bytes
        return programs(tile) >= tile.waves * processors and is_tight and is_apt

    best = next(filter(suits, choices), choices[-1])
    # A program that has a processor to itself has only its own loads to hide their latency.
    return best._replace(stages=max(best.stages, 4)) if programs(best) <= processors else best


def _matmul(func: kernel.FuncOp, tile: Matmul) -> TiledMatmul:
    (contract,) = func.find(kernel.ContractOp)
    shortest = SHORTEST_BYTE_DOT if contract.is_integer else SHORTEST_DOT
    depth = fit(func.hint("k"), shortest, tile.k_bytes // dtype_of(contract.lhs.type).itemsize)
    terms, stages = func.hint("k"), tile.stages
    if terms > depth >= 64 and -terms % depth >= max(depth // 2, terms // 10):  # much is padding
        depth, stages = depth // 2, stages + 1
    return TiledMatmul(tile.warps, stages, tile.m, tile.n, depth, _group_m(func, tile))


def _decoding_matmul(func: kernel.FuncOp, kc: int, tile: Matmul) -> DecodingMatmul:
    plain = _matmul(func, tile)
    plain = replace(plain, k=max(plain.k, SHORTEST_BYTE_DOT))
    return DecodingMatmul(**asdict(plain), kc=min(kc, plain.k))


def _quantized_matmul(func: kernel.FuncOp, kc: int, tile: Matmul) -> QuantizedMatmul:
    warps, groups = tile.warps, 1
    if tile is THIN_QUANTIZED_MATMUL:
        warps = groups = fit(-(-func.hint("k") // kc), 1, tile.warps)
    group_m = _group_m(func, tile)
    return QuantizedMatmul(warps, tile.stages, tile.m, tile.n, groups * kc, group_m, kc=kc)


def _group_m(func: kernel.FuncOp, tile: Matmul) -> int | None:
    return 8 if func.hint("m") > 8 * tile.m and func.hint("n") >= 16 * tile.n else None


def fit(size: int, least: int, most: int) -> int:
    """The power of two that covers `size`, kept between two others."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)
