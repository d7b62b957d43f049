"""The schedules of native matmuls whose right operand is bytes: codes, or integers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import i8

from transroad.dialects.kernel.access import Accesses, Codes, codes_of
from transroad.dialects.kernel.body import ApplyOp, Panels
from transroad.dialects.kernel.cpu_schedules import CpuSchedule, contraction_of
from transroad.dialects.kernel.schedule import KernelKind
from transroad.dialects.syntax import require
from transroad.support.encoding import CodeFormat
from transroad.support.index import Size, round_up, var
from transroad.support.target import WORD_BYTES, ByteDots

STEP_TERMS = (64, 32, 16)
"""What `kc` may be."""
AMX_ROWS, AMX_TERMS = 16, 64
AMX_FEWEST_ROWS = 7
"""Vectors are faster for fewer, and give the same bits."""


@dataclass(frozen=True, kw_only=True)
class CodeGemm(CpuSchedule):
    """An `mr` x `nr` register tile, over panels in which four bytes of each column share a word.

    With `pack_rhs`, each call packs them.
    """

    KIND = KernelKind.contraction
    mr: int
    nr: int
    pack_rhs: bool = False

    def padded_depth(self, depth: Size) -> Size:
        """How many terms it reads. The left operand is zero in those that do not exist."""
        raise NotImplementedError

    def can_read_in_place(self, accesses: Accesses) -> bool:
        rhs, depth = contraction_of(accesses).rhs, self.padded_depth(accesses.domain["k"])
        return accesses.is_in_panels(rhs, Panels(self.nr, WORD_BYTES), depth)

    def _verify_codes(self, accesses: Accesses) -> Codes:
        codes = codes_of(contraction_of(accesses).rhs)
        require(codes, "the right operand must be i8, or decoded")
        assert codes is not None
        is_readable = self.pack_rhs or self.can_read_in_place(accesses)
        require(is_readable, f"the codes are not in panels [{self.nr}, 4]; add pack_rhs")
        return codes


@dataclass(frozen=True, kw_only=True)
class DotGemm(CodeGemm):
    """By dot products of bytes. `dots` is `madd`, `vnni`, `sdot`, or `amx` for 16 rows at once."""

    dots: ByteDots

    @property
    def is_general(self) -> bool:
        return self.dots is not ByteDots.amx

    def takes(self, extents: Mapping[str, int]) -> bool:
        return self.is_general or extents["m"] >= AMX_FEWEST_ROWS

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        if self.dots is ByteDots.amx:
            require((self.lanes, self.mr) == (16, AMX_ROWS), "amx takes 16 lanes and 16 rows")
        self._verify_tile(1 if self.dots is ByteDots.amx else self.mr, self.nr)


@dataclass(frozen=True, kw_only=True)
class IntegerGemm(DotGemm):
    """The exact product of two int8 matrices, in an `mr` x `nr` register tile.

    `dots` is `madd`, `vnni`, `sdot`, or `amx` for 16 rows at once. The right operand is read as
    panels in which four bytes of each column share a word. With `pack_rhs`, each call packs them.
    """

    NAME = "integer_gemm"

    def padded_depth(self, depth: Size) -> Size:
        return round_up(depth, AMX_TERMS if self.dots is ByteDots.amx else WORD_BYTES)

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        require(contraction_of(accesses).rhs.type == i8, "the operands must be i8")
        self._verify_codes(accesses)


@dataclass(frozen=True, kw_only=True)
class QuantizedGemm(DotGemm):
    """As `integer_gemm`, for floats times integer codes that may round activations.

    Each `kc` terms of a row are quantized to int8, and their sum is scaled in float32. Where such
    a group has an outlier, what rounding left of it is quantized and multiplied too.
    """

    NAME = "quantized_gemm"
    kc: int

    def padded_depth(self, depth: Size) -> Size:
        return round_up(depth, self.kc)

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        codes = _verify_groups(self, accesses, self.kc)
        is_allowed = codes.decode is not None and codes.decode.rounds_activations
        require(is_allowed, "the decode does not let activations be rounded")
        require(codes.format is not CodeFormat.fp8, "the codes must be integers")


@dataclass(frozen=True, kw_only=True)
class DecodingGemv(CodeGemm):
    """For a few rows of floats, which are not rounded: codes are decoded in registers.

    They are read as for `integer_gemm`, and each sum of `kc` terms is scaled.
    """

    NAME = "decoding_gemv"
    IS_GENERAL = False
    kc: int

    MOST_ROWS: ClassVar[int] = 12

    def padded_depth(self, depth: Size) -> Size:
        return round_up(depth, self.kc)

    def takes(self, extents: Mapping[str, int]) -> bool:
        return extents["m"] <= self.MOST_ROWS

    def verify(self, accesses: Accesses) -> None:
        super().verify(accesses)
        self._verify_tile(self.mr, self.nr)
        _verify_groups(self, accesses, self.kc)


def shares_scales(accesses: Accesses, codes: Codes, kc: int) -> bool:
    """Whether each `kc` terms have one scale and one zero point, and start with a whole byte."""
    if (decode := codes.decode) is None or not isinstance(accesses.domain["k"], int):
        return False
    is_shared = all(accesses.is_uniform(x, "k", kc) for x in (decode.scale, decode.zero_point))
    if decode.half is None:
        return is_shared
    half = decode.half.owner
    is_alternating = isinstance(half, ApplyOp) and half.expressions == (var("k") % 2,)
    return is_shared and is_alternating and accesses.is_uniform(codes.bytes, "k", 2)


def _verify_groups(schedule: CodeGemm, accesses: Accesses, kc: int) -> Codes:
    require(kc in STEP_TERMS, f"kc is one of {STEP_TERMS}")
    codes = schedule._verify_codes(accesses)
    require(shares_scales(accesses, codes, kc), f"the scales must stay the same for {kc} terms")
    return codes


CODE_SCHEDULES = (IntegerGemm, QuantizedGemm, DecodingGemv)
