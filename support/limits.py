"""How large an input may be. Each limit lies far above real use, and docs/limits.md lists them."""

from transroad.support.errors import Error

NESTING = 64
"""Of brackets in IR."""
RANK = 64
ELEMENTS = 1 << 48
"""In a tensor. Offsets in bytes, and sums of thousands of them, then stay within 64 bits."""
TERMS = 4096
"""In an index expression, once it is multiplied out."""
TEXT_BYTES = 64 << 20
ONNX_BYTES = (2 << 30) - 1
"""Protobuf's own."""


def check(count: int, most: int, what: str, hint: str, where: str | None = None) -> None:
    if count > most:
        raise Error(f"more than {most:,} {what}, which is the limit", where=where, hint=hint)
