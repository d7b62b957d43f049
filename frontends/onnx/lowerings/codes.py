"""Codes in the forms that kernels want: packed into bytes, and signed."""

from dataclasses import dataclass

from transroad.dialects.ge.builder import Value
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes, ceil_div

BYTES = DType.int8, DType.uint8
FLIP = 128
"""A uint8 code less this is an int8."""


@dataclass(frozen=True, eq=False)
class Unpacked(Value):
    """Codes of so many `bits`, each in an int8 or a uint8 of its own."""

    bits: int
    packed: Value | None = None
    """The bytes that hold each of its rows, if it was read from such."""


@dataclass(frozen=True, eq=False)
class Flipped(Value):
    """uint8 codes that are computed as int8, which products take. No kernel need flip them."""

    signed: Value


def bits_of(codes: Value) -> int:
    return codes.bits if isinstance(codes, Unpacked) else codes.dtype.bits


def flipped(signed: Value) -> Flipped:
    return Flipped(signed.builder, (signed.cast(DType.uint8) ^ FLIP).ssa, signed)


def as_signed(codes: Value) -> Value:
    if isinstance(codes, Flipped):
        return codes.signed
    return (codes ^ FLIP).cast(DType.int8) if codes.dtype is DType.uint8 else codes


def unpack(packed: Value, bits: int, length: Size, dtype: DType = DType.uint8) -> Unpacked:
    """The first `length` codes of each row of bytes. A byte's first code is in its low bits."""
    *outer, width = packed.shape
    count, wide = 8 // bits, packed.cast(DType.int32).reshape([*outer, width, 1])
    place = packed.builder.index([count], axes(1)[0])
    codes = wide
    for position in range(1, count):
        codes = place.eq(position).select(wide / (1 << position * bits), codes)
    codes = codes & (1 << bits) - 1
    if dtype.is_signed:
        sign = 1 << bits - 1
        codes = (codes ^ sign) - sign
    codes = codes.cast(dtype).reshape([*outer, width * count]).narrow(-1, 0, length)
    return Unpacked(codes.builder, codes.ssa, bits, packed)


def pack_pairs(codes: Value) -> Value:
    """Rows of codes of at most 4 bits, with two in each byte."""
    (*outer, length), (*row, place) = codes.shape, axes(codes.rank)
    halves = codes.cast(DType.uint8) & 15
    if length % 2 != 0:
        halves = halves.window([*outer, length + 1], [*row, place])
    low, high = (halves.narrow(-1, first, ceil_div(length, 2), 2) for first in (0, 1))
    return low + high * 16
