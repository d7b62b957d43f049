"""The data that a graph needs beside its weights. A Session takes it out before any pass."""

import struct
from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, TensorType
from xdsl.ir import Attribute, Data
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, opt_prop_def, prop_def, traits_def
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent

from transroad.dialects.attributes import bracketed, parse_bracketed, spec_of
from transroad.dialects.syntax import CompactOp, parse_number, require, show_number
from transroad.support.dtypes import DType

LONGEST_LIST = 256
_CODES = {
    DType.bool: "?",
    DType.uint8: "B",
    DType.int8: "b",
    DType.int16: "h",
    DType.int32: "i",
    DType.int64: "q",
    DType.float16: "e",
    DType.bfloat16: "f",
    DType.float32: "f",
    DType.float64: "d",
}
"""Those of `struct`, which has no bfloat16."""


@irdl_attr_definition
class ElementsAttr(Data[bytes]):
    """`<"0x0000803f">`: a tensor's bytes, row-major and little-endian."""

    name = "ge.elements"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> bytes:
        with parser.in_angle_brackets():
            return bytes.fromhex(parser.parse_str_literal().removeprefix("0x"))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f'<"0x{self.data.hex()}">')


class DataOp(CompactOp):
    """The elements are a flat list of numbers, or `#ge.elements`. Without any, they are zeros."""

    type = prop_def(TensorType)
    elements = opt_prop_def(ElementsAttr)
    traits = traits_def(HasParent(ModuleOp))

    def print(self, printer: Printer) -> None:
        assert self.SUBJECT is not None
        printer.print_string(f" {self.properties[self.SUBJECT]} : {self.type}")
        if self.elements is not None:
            dtype, data = spec_of(self.type).dtype, self.elements.data
            is_short = len(data) <= LONGEST_LIST * dtype.itemsize
            shown = bracketed(_numbers(data, dtype)) if is_short else self.elements
            printer.print_string(f" = {shown}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties = cls.parse_subject(parser)
        parser.parse_punctuation(":")
        properties["type"] = type = parser.parse_type()
        if parser.parse_optional_punctuation("="):
            properties["elements"] = _parse_elements(parser, spec_of(type).dtype)
        return cls.create(properties=properties)

    def verify_(self) -> None:
        spec = spec_of(self.type)
        require(spec.is_static and spec.layout is None, "expected a row-major tensor of fixed size")
        if self.elements is not None:
            count = len(self.elements.data) / spec.dtype.itemsize
            require(count == spec.numel, f"{spec} has {spec.numel} elements, not {count:g}")


@irdl_op_definition
class InitializerOp(DataOp):
    """Makes a variable a buffer that is not persistent, and gives its first value."""

    name = "ge.initializer"
    SYNTAX: ClassVar[str] = "@name : type (= elements)?"
    SUBJECT: ClassVar[str | None] = "variable"
    variable = prop_def(SymbolRefAttr)

    @property
    def variable_name(self) -> str:
        return self.variable.root_reference.data


@irdl_op_definition
class LiteralOp(DataOp):
    """The value of the input of this name, which callers leave out. Such inputs come last."""

    name = "ge.literal"
    SYNTAX: ClassVar[str] = '"text" : type (= elements)?'
    SUBJECT: ClassVar[str | None] = "input"
    input = prop_def(StringAttr)


def _parse_elements(parser: Parser, dtype: DType) -> Attribute:
    if parser.lexer.input.content[parser.pos : parser.pos + 1] != "[":
        return parser.parse_attribute()
    numbers = parse_bracketed(parser, lambda: parse_number(parser).value.data)
    try:
        return ElementsAttr(b"".join(_bytes(number, dtype) for number in numbers))
    except struct.error as error:
        parser.raise_error(f"an element is no {dtype}: {error}")


def _bytes(number: float, dtype: DType) -> bytes:
    packed = struct.pack(f"<{_CODES[dtype]}", number)
    if dtype is not DType.bfloat16:
        return packed
    bits = int.from_bytes(packed, "little")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to_bytes(2, "little")


def _numbers(data: bytes, dtype: DType) -> Sequence[str]:
    if dtype is DType.bfloat16:
        data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    numbers = [x for (x,) in struct.iter_unpack(f"<{_CODES[dtype]}", data)]
    if not dtype.is_float:
        return [str(int(x)) for x in numbers]
    # Nine digits tell any two float32 apart.
    return [show_number(x if dtype is DType.float64 else float(f"{x:.9g}")) for x in numbers]
