"""Quantized tensors: how a variable is encoded, and the op that decodes."""

from typing import ClassVar

from xdsl.dialects.builtin import (
    IntegerAttr,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    UnitAttr,
)
from xdsl.ir import Data
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    traits_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import HasParent

from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.contractions import MATRIX_DTYPES
from transroad.dialects.ge.elementwise import PureOp
from transroad.dialects.records import parse_fields, show_record
from transroad.dialects.syntax import CompactOp, require
from transroad.support.encoding import CodeFormat, Encoding
from transroad.support.index import ceil_div, is_nonnegative


@irdl_attr_definition
class EncodingAttr(Data[Encoding]):
    """`<format = int8, order = [0, 1], summed = 1, group = 64>`.

    The variable's axes are put in `order`, and the last `summed` of them merged into rows. Each
    `group` of elements along a row shares a scale.
    """

    name = "ge.encoding"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Encoding:
        return parse_fields(parser, Encoding)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(show_record("", self.data))


@irdl_op_definition
class EncodedOp(CompactOp):
    """Records what the variables `@"w:codes"` and `@"w:scales"` encode, for whoever fills them."""

    name = "ge.encoded"
    SUBJECT: ClassVar[str | None] = "variable"
    variable = prop_def(SymbolRefAttr)
    declared = prop_def(TensorType)
    encoding = prop_def(EncodingAttr)
    no_master = opt_prop_def(UnitAttr)
    traits = traits_def(HasParent(ModuleOp))

    def verify_(self) -> None:
        spec = spec_of(self.declared)
        require(spec.is_static and self.encoding.data.fits(spec), f"{spec} cannot be so encoded")


def encoded_variables(module: ModuleOp) -> dict[str, EncodedOp]:
    return {op.variable.root_reference.data: op for op in module.ops if isinstance(op, EncodedOp)}


def code_format(name: StringAttr) -> CodeFormat:
    require(name.data in CodeFormat.__members__, f"a format is one of {', '.join(CodeFormat)}")
    return CodeFormat(name.data)


@irdl_op_definition
class DecodeOp(PureOp):
    """`(code - zero point) * scale` in float32, with one of each for a `group` along the last axis.

    The `format` is `int8`, `uint8`, `int4`, `uint4` or `fp8`, which is E4M3 without its NaN. Two
    4-bit codes share a byte, the first in the low half. Rows of codes may be longer than needed.

    No pass hoists it, and it is fused into its users' loads. With `rounds_activations`, a matmul
    that sums along its last axis may quantize each row of the other operand.
    """

    name = "ge.decode"
    codes = operand_def()
    scales = operand_def()
    zero_points = operand_def()
    format_name = prop_def(StringAttr, prop_name="format")
    group = prop_def(IntegerAttr)
    rounds_activations = opt_prop_def(UnitAttr)

    @property
    def format(self) -> CodeFormat:
        return code_format(self.format_name)

    def verify_(self) -> None:
        codes, scales, zero_points, result = map(spec_of, (*self.operands, self.result))
        format, group = self.format, self.group.value.data
        require(result.rank and result.dtype in MATRIX_DTYPES, "it gives rows of f32, bf16 or f16")
        require(group > 0, "a group has at least one element")
        *outer, length = result.shape
        fits = (codes.dtype, codes.rank) == (format.dtype, result.rank)
        fits = fits and list(codes.shape[:-1]) == outer
        needed = ceil_div(length, format.per_byte)
        wanted = f"{format.dtype}{[*outer, needed]}"
        require(fits and is_nonnegative(codes.shape[-1] - needed), f"expected codes of {wanted}")
        groups = (*outer, ceil_div(length, group))
        fits = scales.shape == zero_points.shape == groups and scales.dtype in MATRIX_DTYPES
        require(fits, f"expected float scales, and zero points, of the shape {list(groups)}")
