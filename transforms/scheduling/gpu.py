"""Chooses the schedules of Triton kernels: tile sizes, warps and pipeline depths.

Choices are made for the hinted sizes and are correct for all, so a new shape needs no new build.
They follow from timings on an H100, and from the registers that the compiled code uses.
"""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.kernel.access import contiguous_axes
from transroad.dialects.kernel.gpu_schedules import (
    MOST_UNROLLED,
    SHORTEST_DOT,
    FlashAttention,
    FlashAttentionGradient,
    SerialScatter,
    TiledLoop,
    TiledReduction,
    TiledTranspose,
    may_peel,
)
from transroad.support.errors import Error
from transroad.support.index import variables
from transroad.support.target import GpuTarget
from transroad.transforms.scheduling.gpu_matmuls import fit, matmul_schedules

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
                return (self._matmuls(func)[0],)
            case kernel.KernelKind.attention:
                return (_attention(func, self.processors),)
            case kernel.KernelKind.attention_gradient:
                return (_attention_gradient(func),)

    def alternatives(self, func: kernel.FuncOp) -> list[kernel.Schedules]:
        """What is worth measuring against the choice of `select`."""
        if func.kind is not kernel.KernelKind.contraction:
            return []
        return [(x,) for x in self._matmuls(func)[1:]]

    def _matmuls(self, func: kernel.FuncOp) -> list[kernel.GpuSchedule]:
        return matmul_schedules(func, self.processors, self.capability)


def _serial_scatter(func: kernel.FuncOp) -> SerialScatter:
    stores = func.colliding_stores()
    apart = [axis for axis in func.domain if all(func.separates(axis, op) for op in stores)]
    return SerialScatter(warps=1, parallel=tuple(apart))


def _pointwise(func: kernel.FuncOp, processors: int) -> TiledLoop | TiledTranspose:
    names = list(func.domain)
    if split := _transposed_at(func):
        columns = fit(func.hint(*names[split:]), 1, 64)
        rows = fit(func.hint(*names[:split]), 1, 2048 // columns)
        warps = fit(rows * columns // WARP_ELEMENTS, 1, 4)
        return TiledTranspose(warps, split, rows, columns)
    block = fit(func.hint(*names) // processors, WARP_ELEMENTS, 1024)
    return TiledLoop(block // WARP_ELEMENTS, block)


def _reduction(func: kernel.FuncOp, processors: int) -> TiledReduction:
    kept, reduced = _kept_as_read(func), func.axes_named("r")
    rows, length = func.hint(*kept), func.hint(*reduced)
    is_static = not variables(*(func.domain[axis] for axis in reduced))
    spare_rows = rows // (4 * processors)
    is_strided = 0 < _transposed_at(func) <= len(kept)  # neighbours in memory are in different rows
    is_short = is_static and 0 < length <= MOST_UNROLLED
    is_window = is_static and len(reduced) > 1 and (is_short or is_strided)
    enough = processors * (2048 if not is_window else 32 if is_short else 256)
    if (is_strided or is_window) and rows >= enough:
        # Threads that share a row meet in shared memory, which costs more than a short sum does.
        return TiledReduction(1, tuple(kept), WARP_ELEMENTS, 1, unrolled=is_short)
    if is_strided:
        # Short rows, such as a split product's parts, need more of them to fill a warp's loads.
        least = max(32 if rows >= 16 * processors else 16, WARP_ELEMENTS // fit(length, 1, 256))
        height = fit(rows, 1, fit(spare_rows, least, max(least, 64)))
        width = fit(length, 1 if is_static else 16, (4096 if length > 64 else 1024) // height)
    else:
        is_resident = is_static and length <= LONGEST_RESIDENT_ROW
        width = fit(length, 1, LONGEST_RESIDENT_ROW) if is_resident else fit(length, 32, 4096)
        height = fit(spare_rows, 1, max(1024 // width, 1))
    # One warp reduces with shuffles alone, but it takes many rows to fill the GPU that way.
    area = height * width
    most_warps = 4 if is_strided and length <= 4 * width else 16
    warps = 1 if spare_rows and area <= 1024 else fit(area // WARP_ELEMENTS, 1, most_warps)
    return TiledReduction(warps, tuple(kept), height, width)


def _kept_as_read(func: kernel.FuncOp) -> list[str]:
    """A reduction reads more than it writes, so rows follow its loads where those agree."""
    kept, reduced = list(func.axes_named("d")), set(func.axes_named("r"))
    loads = [op for op in func.find(kernel.LoadOp) if reduced & variables(op.offset)]
    runs = [contiguous_axes(load, func.domain) for load in loads]
    return sorted(kept, key=lambda name: all(name in run for run in runs))


def _attention(func: kernel.FuncOp, processors: int) -> FlashAttention:
    (attend,) = func.find(kernel.AttendOp)
    is_narrow = dtype_of(attend.query.type).itemsize == 2
    m, n, k, j = map(func.hint, "mnkj")
    widest = WIDEST_HEAD if is_narrow and max(n, k) <= WIDEST_HEAD else 128 if is_narrow else 64
    is_plentiful = func.hint(*func.axes_named("d")) * (m // 128) >= 2 * processors
    queries = fit(m, SHORTEST_DOT, 128 if is_narrow and is_plentiful and n > 64 else 64)
    # Rows of a bias that may be misaligned are loaded an element at a time, each to a register.
    has_rows = attend.bias is not None and func.accesses().along[attend.bias] >= {"m", "j"}
    is_misaligned = has_rows and func.domain["j"] % 8 != 0
    keys = KEY_BLOCK if is_narrow else KEY_BLOCK // 2
    keys //= 2 if is_misaligned and (is_narrow or k > widest) else 1
    keys //= 2 if widest > 128 and max(n, k) > 128 else 1  # the sums take half of the registers
    keys = min(keys, KEY_BLOCK // 2) if is_plentiful and j <= 4 * KEY_BLOCK else keys
    return FlashAttention(
        warps=max(queries // 16, 4),
        stages=3 if is_narrow else 2,
        m=queries,
        n=fit(n, SHORTEST_DOT, widest),
        k=fit(k, SHORTEST_DOT, widest),
        j=fit(j, SHORTEST_DOT, keys),
        peeled=may_peel(func.accesses()) and min(m, j) >= PEELED_BLOCKS * KEY_BLOCK,
        last_first=attend.causal is not None and m > queries,
    )


def _attention_gradient(func: kernel.FuncOp) -> FlashAttentionGradient:
    """Beside its sums a program holds two tiles, of weights and of slopes, so those are smaller."""
    (op,) = func.find(kernel.AttendGradientOp)
    is_narrow = dtype_of(op.own.type).itemsize == 2
    m, n, j = map(func.hint, "mnj")
    depth = max(func.hint(axis) for axis in "kv" if axis in func.domain)
    widest = 128 if is_narrow else 64
    rows = fit(m, SHORTEST_DOT, 64)
    if is_narrow:
        others = KEY_BLOCK if depth <= widest and op.bias is None else KEY_BLOCK // 2
    else:
        others = KEY_BLOCK // 2 if depth <= widest else SHORTEST_DOT
    return FlashAttentionGradient(
        warps=4,
        stages=2,
        m=rows,
        n=fit(n, SHORTEST_DOT, widest),
        k=fit(depth, SHORTEST_DOT, widest),
        j=fit(j, SHORTEST_DOT, others),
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
