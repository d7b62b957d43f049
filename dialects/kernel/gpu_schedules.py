"""The schedules of Triton kernels: the sides of a program's tile, its warps and its stages."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from xdsl.dialects.builtin import bf16, f16, f32
from xdsl.ir import SSAValue

from transroad.dialects.kernel.access import Accesses, Codes, codes_of, producers
from transroad.dialects.kernel.body import AttendGradientOp, AttendOp, CheckOp, IndexedOp, LoadOp
from transroad.dialects.kernel.code_schedules import shares_scales
from transroad.dialects.kernel.cpu_schedules import contraction_of
from transroad.dialects.kernel.schedule import KernelKind, Schedule
from transroad.dialects.syntax import require
from transroad.support.encoding import CodeFormat
from transroad.support.index import ceil_div, product, terms, var
from transroad.support.target import ALIGNMENT

WARP_THREADS = 32
SHORTEST_DOT = 16
"""The least side that `tl.dot` takes."""
SHORTEST_BYTE_DOT = 32
"""The fewest terms that it takes of int8 or fp8."""
LONGEST_ROUNDED_SUM = 512
"""A sum of this many products of int8 is still exact as a float32."""
FP8_CAPABILITY = 89
"""The first GPUs that have fp8."""
LONGEST_BOX = 256
"""The longest side of a tile that a tensor descriptor loads."""
THREAD_TERMS = 8
"""What one thread of a GEMV decodes together: a word of 4-bit codes."""
MOST_UNROLLED = 32
MOST_WARPS, MOST_STAGES, MOST_ELEMENTS = 32, 8, 1 << 20


@dataclass(frozen=True)
class GpuSchedule(Schedule):
    warps: int

    def _verify_tile(self, *sides: int, least: int = 1) -> None:
        is_even = all(n > 0 and n.bit_count() == 1 for n in (self.warps, *sides))
        require(is_even, "warps and the sides of a tile are powers of two")
        require(min(sides) >= least, f"the sides of this tile are at least {least}")
        is_small = self.warps <= MOST_WARPS and prod(sorted(sides)[-2:]) <= MOST_ELEMENTS
        require(is_small, "there are too many warps, or the tile is too large")


@dataclass(frozen=True)
class TiledLoop(GpuSchedule):
    """Each program takes a `block` of the flattened domain."""

    NAME = "tiled_loop"
    KIND = KernelKind.pointwise
    block: int

    def verify(self, accesses: Accesses) -> None:
        self._verify_tile(self.block)


@dataclass(frozen=True)
class TiledTranspose(GpuSchedule):
    """Each program takes `rows` of the first `row_axes` axes, and `columns` of the others."""

    NAME = "tiled_transpose"
    KIND = KernelKind.pointwise
    row_axes: int
    rows: int
    columns: int

    def verify(self, accesses: Accesses) -> None:
        self._verify_tile(self.rows, self.columns)
        require(0 <= self.row_axes <= len(accesses.domain), "there are fewer axes")


@dataclass(frozen=True)
class SerialScatter(GpuSchedule):
    """Only the axes `parallel` are spread over threads, so points that collide take turns.

    Unless it has `always`, a launch uses it just under `torch.use_deterministic_algorithms(True)`.
    """

    NAME = "serial_scatter"
    KIND = KernelKind.pointwise
    parallel: tuple[str, ...]
    always: bool = False

    @property
    def is_general(self) -> bool:
        return self.always

    def verify(self, accesses: Accesses) -> None:
        require(self.warps == 1, "it has one warp")
        known = tuple(axis for axis in accesses.domain if axis in self.parallel)
        require(self.parallel == known, "expected some of the kernel's axes, in order")


@dataclass(frozen=True)
class TiledReduction(GpuSchedule):
    """Each program takes `rows` of the kept axes in this `order`, `columns` terms at a time.

    With one column, a thread has whole rows to itself. If it is `unrolled`, the loop over a fixed
    number of terms is written out, so that the taps of a window become constants.
    """

    NAME = "tiled_reduction"
    KIND = KernelKind.reduction
    order: tuple[str, ...]
    rows: int
    columns: int
    unrolled: bool = False

    def verify(self, accesses: Accesses) -> None:
        self._verify_tile(self.rows, self.columns)
        if self.unrolled:
            length = product(n for axis, n in accesses.domain.items() if axis[0] == "r")
            is_short = isinstance(length, int) and length <= MOST_UNROLLED * self.columns
            require(is_short, f"only a fixed loop of at most {MOST_UNROLLED} steps is unrolled")
        kept = [axis for axis in accesses.domain if axis[0] == "d"]
        require(sorted(self.order) == sorted(kept), "expected an order of the kept axes")


@dataclass(frozen=True)
class TiledMatmul(GpuSchedule):
    """Each program sums an `m` x `n` tile, `k` terms at a time, with `stages` loads in flight.

    `group_m` blocks of rows advance together over the columns, to share them in the cache.

    With `programs`, the grid is persistent: at most so many are launched, and each takes one tile
    after another. With `descriptors` too, aligned 16-bit matrices are loaded through tensor
    descriptors, which is TMA on sm_90.
    """

    NAME = "tiled_matmul"
    KIND = KernelKind.contraction
    stages: int
    m: int
    n: int
    k: int
    group_m: int | None = None
    programs: int | None = None
    descriptors: bool = False

    def verify(self, accesses: Accesses) -> None:
        self._verify_tile(self.m, self.n, self.k, least=SHORTEST_DOT)
        require(0 < self.stages <= MOST_STAGES, f"there are 1 to {MOST_STAGES} stages")
        if self.group_m is not None:
            blocks = ceil_div(accesses.domain["m"], self.m), ceil_div(accesses.domain["n"], self.n)
            require(0 < self.group_m < 1 << 16 and 1 not in blocks, "there is nothing to group")
        if contraction_of(accesses).is_integer:
            _verify_byte_dot(self.k)
        require(
            self.programs is None or 0 < self.programs < 1 << 16, "expected 1 to 65535 programs"
        )
        if self.descriptors:
            require(self.programs, "descriptors need a persistent grid")
            is_small = max(self.m, self.n, self.k) <= LONGEST_BOX
            require(is_small, f"with descriptors, the sides of a tile are at most {LONGEST_BOX}")
            require(strided_operands(accesses), "descriptors take aligned 16-bit matrices")


@dataclass(frozen=True)
class TiledGemv(GpuSchedule):
    """Each program sums `n` columns of one row, `k` terms at a time, with no tensor cores.

    No load goes through shared memory, so all those of a step are in flight together.
    """

    NAME = "tiled_gemv"
    KIND = KernelKind.contraction
    n: int
    k: int

    def verify(self, accesses: Accesses) -> None:
        self._verify_tile(self.n, self.k)
        require(not contraction_of(accesses).is_integer, "it takes floats")


class StridedMatrix(NamedTuple):
    buffer: SSAValue
    axes: tuple[str, str]
    """The second is contiguous."""
    start: int
    stride: int


def strided_operands(accesses: Accesses) -> tuple[StridedMatrix, StridedMatrix] | None:
    """Both operands of a contraction, if tensor descriptors can describe them."""
    op, depth = contraction_of(accesses), accesses.domain["k"]
    lhs, rhs = _strided(accesses, op.lhs, "m"), _strided(accesses, op.rhs, "n")
    # A descriptor has no empty axis, and an empty `m` or `n` launches nothing.
    return (lhs, rhs) if lhs and rhs and isinstance(depth, int) and depth else None


def _strided(accesses: Accesses, operand: SSAValue, axis: str) -> StridedMatrix | None:
    load = operand.owner
    if not isinstance(load, LoadOp) or load.inputs or operand.type not in (bf16, f16):
        return None
    for outer, inner in (axis, "k"), ("k", axis):
        stride, length = terms(load.offset).get((outer,), 0), accesses.domain[inner]
        start = load.offset - stride * var(outer) - var(inner)
        if isinstance(start, int) and isinstance(length, int) and 0 < length <= stride:
            is_aligned = start % ALIGNMENT == stride % ALIGNMENT == 0
            return StridedMatrix(load.buffer, (outer, inner), start, stride) if is_aligned else None
    return None


@dataclass(frozen=True, kw_only=True)
class CodeMatmul(TiledMatmul):
    """For a right operand that is decoded along `k`, with one scale for each `kc` terms."""

    kc: int

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        self._verify_tile(self.kc, least=SHORTEST_DOT)
        require(self.kc <= self.k, "kc is at most k")
        _verify_groups(accesses, self.kc)
        # Triton can sum fewer of 4 bits wrongly (triton-lang/triton#11691).
        require(self.k >= SHORTEST_BYTE_DOT, f"with codes, k is at least {SHORTEST_BYTE_DOT}")


@dataclass(frozen=True, kw_only=True)
class DecodingMatmul(CodeMatmul):
    """As `tiled_matmul`, for codes that are decoded in registers. Activations are not rounded.

    Each `kc` terms share a scale and a zero point, which are loaded once.
    """

    NAME = "decoding_matmul"


@dataclass(frozen=True)
class TiledDecodingGemv(TiledGemv):
    """As `tiled_gemv`, for codes that are decoded in registers, eight terms at a time.

    Each `kc` terms share a scale and a zero point. Activations are not rounded.
    """

    NAME = "tiled_decoding_gemv"
    kc: int

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        self._verify_tile(self.k, self.kc, least=THREAD_TERMS)
        _verify_groups(accesses, self.kc)


@dataclass(frozen=True, kw_only=True)
class QuantizedMatmul(CodeMatmul):
    """As `decoding_matmul`, but by dots of int8 or fp8, for float32 that may be rounded.

    Each `kc` terms of a row are quantized, and so is what rounding left of them. Both are
    multiplied by the codes, and their sums are scaled in float32. With `k` over `kc`, a tile is a
    batch of such dots, which its warps share out.
    """

    NAME = "quantized_matmul"

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        _verify_byte_dot(self.kc)
        require(self.kc <= LONGEST_ROUNDED_SUM, f"kc is at most {LONGEST_ROUNDED_SUM}")
        require(may_round(accesses), "it takes float32, and a decode that rounds activations")


def grouped_codes(accesses: Accesses, kc: int) -> Codes | None:
    """The right operand, if it can be loaded as tiles of bytes and a scale for each `kc` terms."""
    codes = codes_of(contraction_of(accesses).rhs)
    if not codes or not codes.decode or not shares_scales(accesses, codes, kc):
        return None
    ops = producers([codes.bytes, codes.decode.scale, codes.decode.zero_point])
    is_plain = all(isinstance(x, LoadOp) and not x.inputs for x in ops if isinstance(x, IndexedOp))
    return codes if is_plain and accesses.domain["k"] != 0 else None


def may_round(accesses: Accesses, has_fp8: bool = True) -> bool:
    """Whether the left operand may be quantized as the codes are."""
    contract = contraction_of(accesses)
    codes = codes_of(contract.rhs)
    if not codes or not codes.decode or not codes.decode.rounds_activations:
        return False
    is_single = contract.lhs.type == contract.rhs.type == f32
    return is_single and (has_fp8 or codes.format is not CodeFormat.fp8)


def _verify_groups(accesses: Accesses, kc: int) -> None:
    message = f"the right operand must be decoded from plain loads, {kc} terms to a scale"
    require(grouped_codes(accesses, kc), message)


def _verify_byte_dot(terms: int) -> None:
    require(terms >= SHORTEST_BYTE_DOT, f"a dot of 8 bits takes at least {SHORTEST_BYTE_DOT} terms")


@dataclass(frozen=True)
class FlashAttention(GpuSchedule):
    """An online softmax. Each program has `m` queries and `n` features, and takes `j` keys at a
    time, in `k` features at a time.

    If it is `peeled`, the blocks on the diagonal have a loop of their own, and only that applies
    the causal mask. With `last_first`, a head's last rows start first, since they see most keys.
    """

    NAME = "flash_attention"
    KIND = KernelKind.attention
    stages: int
    m: int
    n: int
    k: int
    j: int
    peeled: bool = False
    last_first: bool = False

    def verify(self, accesses: Accesses) -> None:
        self._verify_tile(self.m, self.n, self.k, self.j, least=SHORTEST_DOT)
        require(0 < self.stages <= MOST_STAGES, f"there are 1 to {MOST_STAGES} stages")
        require(not self.peeled or may_peel(accesses), "only causal attention with no checks peels")


def may_peel(accesses: Accesses) -> bool:
    """A check is made in just one loop, which may then have no steps."""
    is_causal = any(isinstance(x, AttendOp | AttendGradientOp) and x.causal for x in accesses.ops)
    return is_causal and not any(isinstance(op, CheckOp) for op in accesses.ops)


@dataclass(frozen=True)
class FlashAttentionGradient(FlashAttention):
    """Each program sums an `m` x `n` tile, and works out `j` weights of each row at a time.

    Their products take `k` features at a time, of queries and keys or of values.
    """

    NAME = "flash_attention_gradient"
    KIND = KernelKind.attention_gradient


GPU_SCHEDULES = (
    TiledLoop,
    TiledTranspose,
    SerialScatter,
    TiledReduction,
    TiledMatmul,
    TiledGemv,
    DecodingMatmul,
    TiledDecodingGemv,
    QuantizedMatmul,
    FlashAttention,
    FlashAttentionGradient,
)
