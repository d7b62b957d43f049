"""Chooses the schedules of native kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import isqrt, prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, bf16, f32
from xdsl.passes import ModulePass

from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.kernel.access import Accesses, Codes, codes_of
from transroad.dialects.kernel.cpu_schedules import (
    DecodeAttention,
    PackedAttention,
    PackedAttentionGradient,
    SlidingWindow,
    VectorLoop,
    VectorReduction,
)
from transroad.support.errors import Error, unknown
from transroad.support.index import evaluate, product, terms, variables
from transroad.support.target import ByteDots, CpuTarget, best_width, register_tile
from transroad.transforms.scheduling.code_gemm import CodeGemmSelector
from transroad.transforms.scheduling.gemm import BLOCKINGS, GemmSelector, dot_product_rows

BLOCK_COLUMNS = 1024
"""Longer rows are cut into blocks, so that threads can share even one row."""

SHORT_SUM = 128
"""A lane that may add up more float32 terms than this does so in float64."""

FEW_TERMS = 32
"""To combine the lanes of so short a row would cost more than its terms."""

MOST_UNROLLED, FEWEST_ITEMS, SHORT_BODY = 4, 16, 40
"""Vectors across rows go side by side, so that their sums overlap and share addresses."""


@dataclass(frozen=True)
class SelectCpuSchedules(ModulePass):
    """Gives each kernel its schedules for a CPU, unless it has some.

    One with symbolic sizes gets a schedule for each range of shapes, so that none compiles late.
    """

    name = "select-cpu-schedules"
    lanes: int = 16
    """Float32 elements in a vector register."""
    registers: int = 32
    """How many of those there are."""
    cache_bytes: int = 1 << 20
    """The level-2 cache of one core."""
    bf16_dots: bool = False
    """Whether the target has dot products of bfloat16."""
    byte_dots: str = "madd"
    """How it multiplies bytes: `madd`, `vnni`, `sdot` or `amx`."""

    @staticmethod
    def for_target(target: CpuTarget) -> "SelectCpuSchedules":
        return SelectCpuSchedules(
            target.lanes,
            target.registers,
            target.cache_bytes,
            target.has_bf16_dots,
            target.byte_dots.value,
        )

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.lanes not in (4, 8, 16) or self.registers not in (16, 32) or self.cache_bytes < 8:
            hint = "give 4, 8 or 16 lanes, 16 or 32 registers, and a cache"
            raise Error(f"{self.name} knows no such CPU", hint=hint)
        if self.byte_dots not in ByteDots.__members__:
            raise unknown("kind of dot product", self.byte_dots, ByteDots.__members__)
        for function in kernel.kernels(op).values():
            if not function.is_scheduled_for(kernel.CpuSchedule):
                function.schedules = self.select(function)

    def select(self, function: kernel.FuncOp) -> kernel.Schedules:
        accesses = function.accesses()
        match function.kind:
            case kernel.KernelKind.pointwise:
                return (self._pointwise(function, accesses),)
            case kernel.KernelKind.reduction:
                return (self._reduction(function, accesses),)
            case kernel.KernelKind.contraction:
                return _needed(function, *self._contraction(function))
            case kernel.KernelKind.attention:
                return _needed(function, *self._attention(function, accesses))
            case kernel.KernelKind.attention_gradient:
                return (PackedAttentionGradient(*self._attention_tile(function)),)

    def alternatives(self, function: kernel.FuncOp) -> list[kernel.Schedules]:
        """What is worth measuring against the choice of `select`."""
        if function.kind is not kernel.KernelKind.contraction or _codes(function):
            return []
        selector = self._gemm(function)
        return [(selector.packed(blocking),) for blocking in BLOCKINGS[1:]]

    def _contraction(self, function: kernel.FuncOp) -> list[kernel.Schedule]:
        if not (codes := _codes(function)):
            return [*self._gemm(function).schedules()]
        dots = ByteDots(self.byte_dots)
        selector = CodeGemmSelector(function, codes, self.lanes, self.registers, dots)
        schedules: list[kernel.Schedule] = [*selector.schedules()]
        if not any(schedule.is_general for schedule in schedules):
            schedules.append(self._gemm(function).packed(BLOCKINGS[0]))
        return schedules

    def _gemm(self, function: kernel.FuncOp) -> GemmSelector:
        return GemmSelector(function, self.lanes, self.registers, self.cache_bytes, self.bf16_dots)

    def _pointwise(self, function: kernel.FuncOp, accesses: Accesses) -> VectorLoop:
        if len(function.domain) < 2:
            return VectorLoop(self.lanes, BLOCK_COLUMNS)
        *outer, last = function.domain
        loads = (op.result for op in function.find(kernel.LoadOp))
        if (
            VectorLoop.can_interleave(accesses)
            and function.hint(outer[-1]) >= self.lanes
            and all(accesses.is_vectorizable(x, outer[-1], self.lanes) for x in loads)
        ):
            return VectorLoop(self.lanes, BLOCK_COLUMNS, interleaved=True)
        strided = [
            op
            for op in function.find(kernel.LoadOp)
            if op.result.type in (f32, bf16)
            and not accesses.is_vectorizable(op.result, last, self.lanes)
        ]
        gains = {
            axis: sum(accesses.is_contiguous(op, axis, self.lanes) for op in strided)
            for axis in outer
            if function.hint(axis) >= self.lanes // 2
        }
        if not any(gains.values()):
            return VectorLoop(self.lanes, BLOCK_COLUMNS)
        return VectorLoop(self.lanes, 4 * self.lanes, transposed=max(gains, key=gains.__getitem__))

    def _reduction(self, function: kernel.FuncOp, accesses: Accesses) -> kernel.Schedule:
        """Vectors run along the row, or across rows if memory does."""
        kept, reduced = function.axes_named("d"), function.axes_named("r")
        moving = [x for x in function.find(kernel.AccessOp) if variables(x.offset) & {*reduced}]
        gathers = [x for x in function.find(kernel.LoadOp) if x.indices and x not in moving]
        gathers = [x for x in gathers if accesses.along[x.result] & {*reduced}]

        def gain(axis: str) -> tuple[int, int]:
            contiguous = sum(accesses.is_contiguous(x, axis, self.lanes) for x in moving + gathers)
            uniform = sum(axis not in variables(op.offset) for op in moving)
            return contiguous * min(function.hint(axis), 4), uniform if contiguous else 0

        axis = max([*reversed(reduced), *reversed(kept)], key=gain)
        count = product(function.domain[name] for name in reduced)
        is_few = isinstance(count, int) and count <= FEW_TERMS
        if is_few and kept and function.hint(kept[-1]) >= self.lanes and gain(kept[-1])[0] == 0:
            is_shared = all(kept[-1] not in variables(op.offset) for op in moving)
            axis = kept[-1] if is_shared else axis  # as in a scan, whose rows share their terms
        sharing_lanes = 1 if axis in kept else self.lanes
        is_short = isinstance(count, int) and count <= SHORT_SUM * sharing_lanes
        unroll = self._unrolling(function, axis) if axis in kept else 1
        plain = VectorReduction(self.lanes, axis, unroll, wide_sums=not is_short)
        jammed = self._jammed(function, accesses, plain, moving)
        return jammed or self._sliding(function, accesses, moving) or plain

    def _sliding(
        self,
        function: kernel.FuncOp,
        accesses: Accesses,
        moving: Sequence[kernel.AccessOp],
    ) -> SlidingWindow | None:
        """A tile's sums and the loads that they share fill the registers."""
        if not SlidingWindow.suits(accesses) or len(function.body.block.ops) > SHORT_BODY:
            return None
        kept, (_, *more) = function.axes_named("d"), function.find(kernel.RowReduceOp)
        spread = [op for op in moving if not accesses.is_contiguous(op, kept[-1], self.lanes)]
        is_grouped = bool(spread) and SlidingWindow.has_groups(accesses)
        if more or len(spread) > is_grouped or any(kept[-1] in variables(x.offset) for x in spread):
            return None
        if is_grouped and not any(
            terms(x.offset).get((kept[-2],)) == function.domain[kept[-1]] for x in accesses.stores
        ):
            return None
        slide = kept[-2 - is_grouped]
        taps = _overlapping_axis(function, moving, slide)
        length, most = max(function.hint(slide), 1), self.registers // 4
        even = [n for n in range(most, most // 2, -1) if length % n == 0]
        return SlidingWindow(
            self.lanes, even[0] if even else -(-length // -(-length // most)), taps, is_grouped
        )

    def _jammed(
        self,
        function: kernel.FuncOp,
        accesses: Accesses,
        plain: VectorReduction,
        moving: Sequence[kernel.AccessOp],
    ) -> VectorReduction | None:
        """For the products that no GEMM takes: each load serves a whole axis of the result."""
        reduction, *more = function.find(kernel.RowReduceOp)
        is_product = not more and len(moving) == 2 and reduction.result.type != f32
        if (
            not is_product
            or len(function.body.block.ops) > SHORT_BODY
            or not plain.can_jam(accesses)
        ):
            return None
        used = [variables(op.offset) for op in moving]
        shared = [x for x in function.axes_named("d") if (x in used[0]) != (x in used[1])]
        jam = tuple(x for x in shared if x != plain.axis and function.hint(x) >= 4)
        jam = jam[-1:] if plain.axis[0] == "d" else jam[-2:]
        vectors = self.registers * 3 // 4 * 32 // max(dtype_of(reduction.result.type).bits, 32)
        unroll = 2 if plain.unroll % 2 == 0 and vectors >= 12 else 1
        rows = min(isqrt(vectors) if len(jam) == 2 else vectors // unroll, 6)
        return replace(plain, unroll=unroll, jam=jam, jam_rows=rows) if jam else None

    def _unrolling(self, function: kernel.FuncOp, axis: str) -> int:
        if len(function.body.block.ops) > SHORT_BODY:
            return 1
        rows = prod(map(function.hint, function.axes_named("d")))
        for unroll in range(MOST_UNROLLED, 1, -1):
            width = unroll * self.lanes
            if function.domain[axis] % width == 0 and rows // width >= FEWEST_ITEMS:
                return unroll
        extent = function.domain[axis]  # a short row is one strip, whose last vector is masked
        is_short = isinstance(extent, int) and 0 < extent <= 2 * MOST_UNROLLED * self.lanes
        if is_short and extent % self.lanes and rows // function.hint(axis) >= FEWEST_ITEMS:
            return -(-function.hint(axis) // self.lanes)
        return 1

    def _attention(self, function: kernel.FuncOp, accesses: Accesses) -> Iterator[kernel.Schedule]:
        (op,) = function.find(kernel.AttendOp)
        tile = self._attention_tile(function)
        if all(accesses.is_vectorizable(x, "k", self.lanes) for x in (op.query, op.key)):
            yield DecodeAttention(*tile, dot_mr=dot_product_rows(self.registers))
        yield PackedAttention(*tile)

    def _attention_tile(self, function: kernel.FuncOp) -> tuple[int, int, int, int]:
        rows, vectors = register_tile(self.registers)
        widths = [best_width(function.hint(x), self.lanes, vectors * self.lanes) for x in "jn"]
        return self.lanes, rows, widths[0], widths[1]


def _overlapping_axis(function: kernel.FuncOp, loads: Sequence[kernel.AccessOp], slide: str) -> str:
    """The axis of terms along which a load moves most nearly as it does along `slide`."""
    strides = max((terms(op.offset) for op in loads), key=lambda x: (slide,) in x, default={})
    step = abs(strides.get((slide,), 0))
    return min(function.axes_named("r"), key=lambda axis: abs(abs(strides.get((axis,), 0)) - step))


def _codes(function: kernel.FuncOp) -> Codes | None:
    (op,) = function.find(kernel.ContractOp)
    return codes_of(op.rhs)


def _needed(function: kernel.FuncOp, *preferred: kernel.Schedule) -> kernel.Schedules:
    """Those that the hinted shape, a small one or a large one would use. The last takes any."""
    *special, general = preferred
    probes = [function.size_hints, *(dict.fromkeys(function.size_hints, n) for n in (1, 1024))]
    shapes = [{axis: evaluate(n, sizes) for axis, n in function.domain.items()} for sizes in probes]
    needed = [schedule for schedule in special if any(map(schedule.takes, shapes))]
    if function.size_hints:
        return *needed, general
    return (needed[0] if needed else general,)
