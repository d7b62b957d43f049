"""Inline PTX. Only compiled kernels have it: the interpreter gets the same result without."""

import struct

from transroad.support.encoding import CodeFormat

WAIT = "tl.extra.cuda.gdc_wait()"
"""Until the kernels before this one have ended, and their writes can be seen."""
CAPABILITY = 90
"""The first GPUs that have all of these instructions."""


def decodes(format: CodeFormat, zero_point: float | None) -> bool:
    """Whether each code less the zero point is exact in bfloat16."""
    codes = range(1 << (format.bits - format.is_signed_integer))
    return format is not CodeFormat.fp8 and zero_point in codes


def decode_to_bfloat16(format: CodeFormat, zero_point: int, codes: str, scales: str) -> str:
    """A tuple of float32 tiles, one for each code in a byte, that are rounded to bfloat16.

    `scales` are float32 that hold bfloat16, a product of which rounds as a cast would.
    """
    results = 4 * format.per_byte
    word, *factors = (f"${results + position}" for position in range(5))
    bias = format.is_signed_integer << (format.bits - 1)  # flipping the sign bit adds it
    steps = _nibbles if format.per_byte == 2 else _bytes
    lines = ["{ .reg .b32 x, y, zero;", *steps(word, factors, bias, bias + zero_point), "}"]
    constraints = ",".join(["=r"] * results + ["r"] * 5)
    types = "tl.float32, " * format.per_byte
    arguments = f'"{" ".join(lines)}", "{constraints}", [{codes}, {scales}], ({types})'
    return f"tl.inline_asm_elementwise({arguments}, is_pure=True, pack=4)"


def _nibbles(word: str, scales: list[str], bias: int, zero: int) -> list[str]:
    """Two at a time go into the low bits of 128, whose last place in bfloat16 is worth 1."""
    both = 0x10001
    lines = [f"mov.b32 zero, {(0x4300 + zero) * both:#x};"]
    for nibble, first in enumerate((0, 4, 1, 5)):
        lines += [
            f"shr.u32 x, {word}, {4 * nibble};",
            f"lop3.b32 x, x, {15 * both:#x}, {(0x4300 + bias) * both:#x}, 0x6a;",  # (a & b) ^ c
            "sub.rn.bf16x2 x, x, zero;",
            f"prmt.b32 y, {scales[first % 4]}, {scales[first % 4 + 2]}, 0x7632;",
            "mul.rn.bf16x2 x, x, y;",
            f"shl.b32 ${first}, x, 16;",
            f"and.b32 ${first + 2}, x, 0xffff0000;",
        ]
    return lines


def _bytes(word: str, scales: list[str], bias: int, zero: int) -> list[str]:
    """Each goes into the low bits of 2 ** 23. A small integer's float32 is also its bfloat16."""
    offset = struct.pack(">f", 2.0**23 + zero).hex()
    lines = []
    for byte, scale in enumerate(scales):
        lines += [
            f"xor.b32 x, {word}, {bias * 0x01010101:#x};",
            f"prmt.b32 x, x, 0x4b000000, 0x744{byte};",
            f"sub.rn.f32 x, x, 0f{offset};",
            f"mul.rn.bf16x2 ${byte}, x, {scale};",
        ]
    return lines
