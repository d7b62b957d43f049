"""Tile sizes, warps and pipeline depths: every choice that is only a matter of speed.

Choices are made for the typical sizes and are correct for all, so a new shape needs no new build.
They follow from an H100's limits and the registers that the compiled code uses, not from timings.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from transroad.codegen.triton.axes import Axis, Grid, contiguous_axes
from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.support.index import Size, divide, evaluate, product, substitute, var, variables
from transroad.support.target import GpuTarget

WARP_THREADS = 32
WARP_ELEMENTS = 256
"""Eight elements a thread: one 128-bit access of a 16-bit type."""
LONGEST_RESIDENT_ROW = 8192
"""A longer row no longer fits in registers, and is read again for each dependent reduction."""
SHORTEST_DOT = 16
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
MATMULS_WITH_MATH = (Matmul(64, 128, 128, warps=4, stages=3), *MATMULS[-2:])
# Full float32 takes three TF32 products, whose split operands need registers too.
SPLIT_MATMULS = (
    Matmul(128, 64, 128, warps=8, stages=3),
    Matmul(64, 64, 128, warps=4, stages=3),
    Matmul(32, 32, 128, warps=4, stages=3),
)
# With a few rows the time goes to reading the weight: many narrow programs, with deep loads.
THIN_MATMUL = Matmul(16, 16, 256, warps=2, stages=5)
THIN_ROWS = 8
CHOICES = len(MATMULS) + 1
"""For the tuner: the model's matmul, and then the others from the smallest up."""


def schedule(func: kernel.FuncOp, target: GpuTarget) -> Grid:
    choose = {
        "pointwise": _pointwise,
        "reduction": _reduction,
        "contraction": _contraction,
        "attention": _attention,
    }
    return choose[func.kind.data](func, target)


def deterministic(func: kernel.FuncOp) -> Grid:
    """For a scatter. Points that may meet at one place take turns in one thread, in order."""
    stores = func.colliding_stores()
    apart = [axis for axis in func.domain if all(_separates(func, axis, op) for op in stores)]
    steps = Axis("step", _parts(func, [x for x in func.domain if x not in apart]), 1, True)
    return Grid((steps, Axis("i", _parts(func, apart), WARP_THREADS)), warps=1)


def _separates(func: kernel.FuncOp, axis: str, store: kernel.StoreOp) -> bool:
    """Whether the place that a point stores to tells its position along `axis`."""
    extents, offset = dict(func.domain), store.offset
    for check in func.find(kernel.CheckOp):  # a store is masked unless its indices pass
        index, end = check.expressions
        for name, value in store.indices.items():
            if any(value is x and index == var(own) for own, x in check.indices.items()):
                extents[name] = end
    if not variables(offset) <= {*extents, *func.size_hints}:
        return False
    stride = substitute(offset, {axis: var(axis) + 1}) - offset
    if stride == 0 or not variables(stride) <= func.size_hints.keys() or 0 in extents.values():
        return False
    position, _ = divide(offset, stride, extents)
    return divide(position, extents[axis], extents)[1] == var(axis)


def _pointwise(func: kernel.FuncOp, target: GpuTarget) -> Grid:
    names = list(func.domain)
    if split := _transposed_at(func):
        rows, columns = _parts(func, names[:split]), _parts(func, names[split:])
        width = _fit(_hint(func, columns), 1, 64)
        height = _fit(_hint(func, rows), 1, 2048 // width)
        axes = Axis("row", rows, height), Axis("column", columns, width)
        return Grid(axes, warps=_fit(height * width // WARP_ELEMENTS, 1, 4))
    block = _fit(_hint(func, func.domain) // target.processors, WARP_ELEMENTS, 1024)
    return Grid((Axis("i", func.domain, block),), warps=block // WARP_ELEMENTS)


def _reduction(func: kernel.FuncOp, target: GpuTarget) -> Grid:
    kept, reduced = _parts(func, _kept_as_read(func)), _parts(func, func.axes_named("r"))
    rows, length = _hint(func, kept), _hint(func, reduced)
    is_static = not variables(*reduced.values())
    spare_rows = rows // (4 * target.processors)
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
    return Grid((Axis("row", kept, height), Axis("r", reduced, width, is_serial=True)), warps)


def _kept_as_read(func: kernel.FuncOp) -> list[str]:
    """A reduction reads more than it writes, so rows follow its loads where those agree."""
    kept, reduced = list(func.axes_named("d")), set(func.axes_named("r"))
    loads = [op for op in func.find(kernel.LoadOp) if reduced & variables(op.offset)]
    runs = [contiguous_axes(load, func.domain) for load in loads]
    return sorted(kept, key=lambda name: all(name in run for run in runs))


def _contraction(func: kernel.FuncOp, target: GpuTarget) -> Grid:
    (contract,) = func.find(kernel.ContractOp)
    itemsize = dtype_of(contract.lhs.type).itemsize
    batch = _parts(func, func.axes_named("d"))
    m, n, k = (_hint(func, _parts(func, axis)) for axis in "mnk")
    is_split = itemsize == 4 and not contract.tf32
    has_math = any(op.dialect_name() == "math" for op in func.body.block.ops)
    choices = SPLIT_MATMULS if is_split else MATMULS_WITH_MATH if has_math else MATMULS
    along = func.dependence()
    tiles = [op.result for op in func.find(kernel.LoadOp) if along[op.result] >= {"m", "n"}]
    loaded_bytes = sum(dtype_of(value.type).itemsize for value in tiles)

    def area(tile: Matmul) -> int:
        return (m + -m % tile.m) * (n + -n % tile.n)

    def suits(tile: Matmul) -> bool:
        programs = _hint(func, batch) * area(tile) // (tile.m * tile.n)
        is_tight = area(tile) <= 1.2 * area(choices[-1])
        is_apt = k >= tile.least_k and loaded_bytes <= tile.spare_bytes
        return programs >= BUSY * target.processors and is_tight and is_apt

    is_thin = m <= (THIN_MATMUL.m if is_split else THIN_ROWS)
    tile = THIN_MATMUL if is_thin else next(filter(suits, choices), choices[-1])
    if func.choice:
        others = [x for x in (*choices, THIN_MATMUL) if x != tile]
        tile = others[-func.choice % len(others)]
    axes = (
        Axis("batch", batch, None),
        Axis("m", _parts(func, "m"), tile.m),
        Axis("n", _parts(func, "n"), tile.n),
        Axis("k", _parts(func, "k"), _fit(k, SHORTEST_DOT, tile.k_bytes // itemsize), True),
    )
    is_large = m > 8 * tile.m and n >= 16 * tile.n
    return Grid(axes, tile.warps, tile.stages, band=8 if is_large else 1)


def _attention(func: kernel.FuncOp, target: GpuTarget) -> Grid:
    (attend,) = func.find(kernel.AttendOp)
    is_narrow = dtype_of(attend.query.type).itemsize == 2
    batch = _parts(func, func.axes_named("d"))
    m, n, k, j = (_hint(func, _parts(func, axis)) for axis in "mnkj")
    widest = 128 if is_narrow else 64
    is_plentiful = _hint(func, batch) * (m // 128) >= 2 * target.processors
    queries = _fit(m, SHORTEST_DOT, 128 if is_narrow and is_plentiful else 64)
    # Rows of a bias that may be misaligned are loaded an element at a time, each to a register.
    has_rows = attend.bias is not None and func.dependence()[attend.bias] >= {"m", "j"}
    keys = 64 if is_narrow and not (has_rows and func.domain["j"] % 8 != 0) else 32
    axes = (
        Axis("batch", batch, None),
        Axis("m", _parts(func, "m"), queries),
        Axis("n", _parts(func, "n"), _fit(n, SHORTEST_DOT, widest)),
        Axis("k", _parts(func, "k"), _fit(k, SHORTEST_DOT, widest), is_serial=True),
        Axis("j", _parts(func, "j"), _fit(j, SHORTEST_DOT, keys), is_serial=True),
    )
    return Grid(axes, warps=max(queries // 16, 4), stages=3 if is_narrow else 2)


def _transposed_at(func: kernel.FuncOp) -> int:
    """How many axes lead up to one that is contiguous for an access with strided later axes."""
    names = [name for name, extent in func.domain.items() if extent != 1]
    for access in func.find(kernel.AccessOp):
        mentioned = [name for name in names if name in variables(access.offset)]
        contiguous = contiguous_axes(access, func.domain)
        if contiguous and mentioned[-1] not in contiguous:
            return list(func.domain).index(contiguous[-1]) + 1
    return 0


def _parts(func: kernel.FuncOp, names: Sequence[str]) -> dict[str, Size]:
    return {name: func.domain[name] for name in names}


def _hint(func: kernel.FuncOp, parts: Mapping[str, Size]) -> int:
    return evaluate(product(parts.values()), func.size_hints)


def _fit(size: int, least: int, most: int) -> int:
    """The power of two that covers `size`, kept between two others."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)
