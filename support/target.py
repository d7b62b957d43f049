"""Targets describe themselves with a value. Passes and back ends read it, and never its name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import ClassVar, TypeVar

from transroad.support.errors import unknown

ALIGNMENT = 16
"""The bytes of a GPU's widest access. A kernel's fast variant needs buffers aligned to it."""


WORD_BYTES = 4
"""What a lane of a CPU's dot products takes from each operand."""


class ByteDots(StrEnum):
    """How a CPU multiplies bytes and adds them up."""

    madd = auto()
    """As pairs of 16 bits, by x86's `pmaddwd`, which cannot saturate on bytes."""
    vnni = auto()
    """Four unsigned by four signed, by x86's `vpdpbusd`."""
    sdot = auto()
    """Four signed by four signed, by NEON's `sdot`."""
    amx = auto()
    """Whole tiles, by x86's `tdpbssd`. Such a CPU has VNNI too."""


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    cpu: str
    features: str
    lanes: int
    """Float32 elements in a vector register."""
    registers: int
    cache_bytes: int
    """The level-2 cache of one core."""
    has_bf16_dots: bool = False
    """Whether one instruction multiplies pairs of bfloat16, and adds both to a float32."""
    byte_dots: ByteDots = ByteDots.madd
    cores: int = 2
    """The passes plan for so many, but any number of threads may run the code."""
    has_tensor_cores: ClassVar[bool] = False
    streams: ClassVar[int] = 1
    """Each kernel has all the cores, and with one stream memory is reused best."""
    overlap: ClassVar[int] = 8
    """How many independent kernels may share one barrier."""
    FEWEST_PIECES: ClassVar[int] = 16
    shortest_part: ClassVar[int | None] = None
    """None: a few columns or heads are work enough for the cores."""
    load_bytes: ClassVar[int | None] = None
    """None: its loads need no alignment, and its matmuls pack what they cannot read in place."""

    @property
    def swapped_rows(self) -> int | None:
        """The rows of a tile that reads a transposed weight faster than panels can be read."""
        return 2 * self.lanes if self.registers == 16 else None

    @property
    def pieces(self) -> int:
        """How many pieces of work a kernel should have."""
        return max(2 * self.cores, self.FEWEST_PIECES)

    @property
    def panel_width(self) -> int | None:
        """How many columns of a matmul's right operand it wants side by side."""
        return register_tile(self.registers)[1] * self.lanes


@dataclass(frozen=True)
class GpuTarget:
    capability: int
    shared_bytes: int
    """Shared memory that one program may use."""
    processors: int
    has_bf16_dots: ClassVar[bool] = False
    has_tensor_cores: ClassVar[bool] = True
    swapped_rows: ClassVar[int | None] = None
    streams: ClassVar[int] = 4
    overlap: ClassVar[int] = 1
    shortest_part: ClassVar[int | None] = 256
    """The fewest terms or keys that a program should take when a few rows' work is split."""
    load_bytes: ClassVar[int | None] = ALIGNMENT
    """The widest load, whose address must be a multiple of it."""

    @property
    def pieces(self) -> int:
        return 2 * self.processors

    @property
    def panel_width(self) -> int | None:
        """None: tensor cores take a matrix in its own layout."""
        return None

    @property
    def lanes(self) -> int:
        """Threads in a warp."""
        return 32


Target = CpuTarget | GpuTarget


def register_tile(registers: int) -> tuple[int, int]:
    """Rows and vectors of a matmul's accumulators. A row of operands needs the other registers."""
    vectors = registers // 8
    return (registers - vectors - 1) // vectors, vectors


def best_width(columns: int, lanes: int, widest: int) -> int:
    """The width of panel that wastes least on `columns`, given that narrow ones load more."""
    return min(range(widest, 0, -lanes), key=lambda w: -(-columns // w) * (w + lanes / 2))


AVX2 = CpuTarget("x86_64-unknown-linux-gnu", "x86-64-v3", "", 8, 16, 512 << 10)
AVX512 = CpuTarget("x86_64-unknown-linux-gnu", "x86-64-v4", "", 16, 32, 1 << 20)
AVX512_BF16 = replace(
    AVX512, features="+avx512bf16,+avx512vnni", has_bf16_dots=True, byte_dots=ByteDots.vnni
)
AMX = replace(
    AVX512_BF16, features=f"{AVX512_BF16.features},+amx-tile,+amx-int8", byte_dots=ByteDots.amx
)
NEON = CpuTarget("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32, 1 << 20)
NEON_DOTPROD = replace(NEON, features="+neon,+dotprod", byte_dots=ByteDots.sdot)
SM80 = GpuTarget(80, 163 << 10, 108)
SM90 = GpuTarget(90, 227 << 10, 132)

CPU_TARGETS = {
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_bf16": AVX512_BF16,
    "amx": AMX,
    "neon": NEON,
    "neon_dotprod": NEON_DOTPROD,
}
GPU_TARGETS = {"sm_80": SM80, "sm_90": SM90}
TARGETS: dict[str, Target] = {**CPU_TARGETS, **GPU_TARGETS}

T = TypeVar("T")


def named_target(name: str, targets: Mapping[str, T]) -> T:
    if name not in targets:
        raise unknown("target", name, targets)
    return targets[name]
