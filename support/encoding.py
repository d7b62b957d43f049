"""Encodings: a variable as narrow codes, with a scale for each group of them."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from transroad.support.dtypes import DType
from transroad.support.index import Shape, Size, ceil_div, product, round_up
from transroad.support.layout import TensorSpec

CODE_ALIGNMENT = 32
"""Rows of codes are padded to a multiple of this, so that kernels need no masks."""


class CodeFormat(StrEnum):
    """What a byte of codes holds. Of two 4-bit codes, the first is in the low half."""

    int8 = auto()
    uint8 = auto()
    int4 = auto()
    uint4 = auto()
    fp8 = auto()
    """E4M3, whose greatest value is 448."""

    @property
    def bits(self) -> int:
        return 4 if self in (CodeFormat.int4, CodeFormat.uint4) else 8

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def is_signed_integer(self) -> bool:
        return self in (CodeFormat.int8, CodeFormat.int4)

    @property
    def dtype(self) -> DType:
        return DType.int8 if self is CodeFormat.int8 else DType.uint8


PRECISIONS = {"int8": CodeFormat.int8, "int4": CodeFormat.uint4, "fp8": CodeFormat.fp8}
"""The values of the option `precision` that quantize, and their codes."""


class PartSpecs(NamedTuple):
    codes: TensorSpec
    scales: TensorSpec


def part_names(variable: str) -> list[str]:
    """Those of the variables that hold its codes and its scales."""
    return [f"{variable}:{part}" for part in PartSpecs._fields]


@dataclass(frozen=True)
class Encoding:
    """The variable's axes are put in `order`, and the last `summed` of them merged into rows.

    Each `group` of elements along a row shares a bfloat16 scale.
    """

    format: CodeFormat
    order: tuple[int, ...]
    summed: int
    group: int

    @property
    def precision(self) -> str:
        return next(name for name, format in PRECISIONS.items() if format is self.format)

    @property
    def zero_point(self) -> int:
        return 8 if self.format is CodeFormat.uint4 else 0

    @property
    def keeps_rows(self) -> bool:
        """Whether each index of the variable's first axis has codes and scales of its own."""
        return self.order[0] == 0

    def fits(self, declared: TensorSpec) -> bool:
        is_order = sorted(self.order) == list(range(declared.rank))
        has_rows = is_order and 0 < self.summed < declared.rank and 0 not in declared.shape
        is_known = self.format in PRECISIONS.values() and declared.dtype.arithmetic is DType.float32
        return has_rows and is_known and self.group > 0 and self.group % CODE_ALIGNMENT == 0

    def ordered(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.order)

    def row_shape(self, shape: Shape) -> tuple[Shape, Size]:
        """The axes that count rows, and the length of a row."""
        ordered = self.ordered(shape)
        return ordered[: -self.summed], product(ordered[-self.summed :])

    def parts(self, shape: Shape) -> PartSpecs:
        outer, length = self.row_shape(shape)
        codes = round_up(length, self.group) // self.format.per_byte
        return PartSpecs(
            TensorSpec(self.format.dtype, (*outer, codes)),
            TensorSpec(DType.bfloat16, (*outer, ceil_div(length, self.group))),
        )

    def __str__(self) -> str:
        return f"{self.precision} in groups of {self.group}"
