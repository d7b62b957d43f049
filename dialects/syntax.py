"""One custom syntax for nearly all ops: `name %operands keyword value ... : types`.

Each property is written as its name and then its value, in the order the op declares them.
"""

import math
import re
from collections.abc import Container, Iterable, Sequence
from types import ModuleType
from typing import ClassVar, Self

from xdsl.dialects.builtin import (
    ArrayAttr,
    CallSiteLoc,
    FileLineColLoc,
    FloatAttr,
    FusedLoc,
    IntegerAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    UnitAttr,
    UnknownLoc,
    f64,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation, OptionalDef, PropertyDef
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from transroad.dialects.attributes import SizesAttr, bracketed, parse_bracketed, parse_size

Number = FloatAttr | IntegerAttr
READS = "read_count"
"""An op with this property is written `%read, ... -> %written, ...`."""

STREAM = "ge.stream"
"""An attribute with a label. Ops with one label run on one stream, and fuse with no others."""

_REMARK = "remark: "
_RESULTS = re.compile(r"%[\w$.:-]+(\s*,\s*%[\w$.:-]+)*\s*=")


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def ops_of(*modules: ModuleType) -> list[type[Operation]]:
    """The ops that Python modules define, so that a dialect needs no second list of them."""
    return [
        kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, Operation)
        if kind.__module__ == module.__name__ and "name" in vars(kind)
    ]


def where(op: Operation) -> str | None:
    """The source line that `op` came from."""
    return show_location(op.location)


def show_location(location: Attribute) -> str | None:
    """Inside a library, the user's call comes first."""
    if isinstance(location, CallSiteLoc):
        return f"{show_location(location.caller)} (in {show_location(location.callee)})"
    if isinstance(location, NameLoc):
        return show_location(location.location)
    if isinstance(location, FusedLoc):
        return next(filter(None, map(show_location, _fused(location))), None)
    if not isinstance(location, FileLineColLoc):
        return None
    numbers = (f":{x.data}" for x in (location.line, location.column) if x.data)
    return location.filename.data + "".join(numbers)


def merged_location(ops: Iterable[Operation], remark: str | None = None) -> FusedLoc:
    """The location of what does the work of `ops`, which remembers their kinds."""
    parts: list[Attribute] = [*dict.fromkeys(NameLoc(StringAttr(x.name), x.location) for x in ops)]
    parts += [NameLoc(StringAttr(_REMARK + remark), UnknownLoc())] if remark else []
    return FusedLoc(ArrayAttr(parts), NoneAttr())


def source_ops(op: Operation) -> list[str]:
    """The kinds of op that went into a `merged_location`."""
    return [name for name in _merged_names(op) if not name.startswith(_REMARK)]


def remark_of(op: Operation) -> str | None:
    return next((x.removeprefix(_REMARK) for x in _merged_names(op) if x.startswith(_REMARK)), None)


def _merged_names(op: Operation) -> list[str]:
    parts = _fused(op.location) if isinstance(op.location, FusedLoc) else ()
    return list(dict.fromkeys(part.desc.data for part in parts if isinstance(part, NameLoc)))


def _fused(location: FusedLoc) -> Sequence[Attribute]:
    return location.locations.data if isinstance(location.locations, ArrayAttr) else ()


def stream_label(op: Operation) -> str | None:
    label = op.attributes.get(STREAM)
    return label.data if isinstance(label, StringAttr) else None


def set_hint(value: SSAValue, name: str | None) -> None:
    """Name `value` in printed IR after any text, such as a user's name for a parameter."""
    words = re.sub(r"^[\d_]+|(_\d*)+$", "", re.sub(r"\W+", "_", name or "", flags=re.ASCII))
    tail = words if len(words) <= 40 else words[-41:].split("_", 1)[-1]
    value.name_hint = tail.lstrip("_0123456789") or None


def number(value: float) -> Number:
    return FloatAttr(value, f64) if isinstance(value, float) else IntegerAttr(int(value), i64)


def parse_number(parser: Parser) -> Number:
    sign = -1 if parser.parse_optional_punctuation("-") else 1
    if word := parser.parse_optional_keyword_in(("inf", "nan")):
        return number(sign * float(word))
    value = sign * parser.parse_number(allow_boolean=True)
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        parser.raise_error(f"{value} does not fit in 64 bits")
    return number(value)


def show_number(value: float) -> str:
    text = repr(value)
    needs_point = isinstance(value, float) and math.isfinite(value) and "." not in text
    return text.replace("e", ".0e") if needs_point else text


def _print_property(printer: Printer, value: Attribute) -> None:
    if isinstance(value, SizesAttr):
        printer.print_string(bracketed(value.data))
    elif isinstance(value, Number):
        printer.print_string(show_number(value.value.data))
    else:
        printer.print_attribute(value)


def _parse_property(parser: Parser, definition: PropertyDef) -> Attribute:
    kinds = definition.constr.get_bases() or set()
    if UnitAttr in kinds:
        return UnitAttr()
    if SizesAttr in kinds:
        return SizesAttr(parse_bracketed(parser, lambda: parse_size(parser)))
    if kinds & {FloatAttr, IntegerAttr}:
        return parse_number(parser)
    if StringAttr in kinds:
        return StringAttr(parser.parse_str_literal())
    if SymbolRefAttr in kinds:
        return SymbolRefAttr(parser.parse_symbol_name())
    return parser.parse_attribute()


def property_form(definition: PropertyDef) -> str:
    """How a value of this property is written."""
    kinds = definition.constr.get_bases() or set()
    forms = {UnitAttr: "", SizesAttr: "[size, ...]", StringAttr: '"text"', SymbolRefAttr: "@name"}
    forms |= {FloatAttr: "number", IntegerAttr: "integer", TensorType: "type"}
    return next((form for kind, form in forms.items() if kind in kinds), "attribute")


def _parse_operands(parser: Parser) -> list[SSAValue]:
    """Values that are defined already, so that the text need not repeat their types."""
    if _RESULTS.match(parser.lexer.input.content, parser.pos):  # of the next op
        return []
    names = parser.parse_optional_undelimited_comma_separated_list(
        parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
    )
    operands = []
    for name in names or ():
        defined = parser.ssa_values.get(name.operand_name, ())
        if name.index >= len(defined):
            parser.raise_error(f"%{name.operand_name} is used before it is defined", name.span)
        operands.append(defined[name.index])
    return operands


class CompactOp(IRDLOperation):
    """An op in the shared syntax. By default its types are those of its results."""

    SUBJECT: ClassVar[str | None] = None
    """The property, if any, that comes first and without its name, as `@w` in `ge.ref @w`."""

    @classmethod
    def of(
        cls,
        operands: Sequence[SSAValue] = (),
        results: Sequence[Attribute] = (),
        /,
        **properties: Attribute | None,
    ) -> Self:
        present = {name: value for name, value in properties.items() if value is not None}
        return cls.create(operands=operands, result_types=results, properties=present)

    def print(self, printer: Printer) -> None:
        if self.SUBJECT:
            printer.print_string(" ")
            _print_property(printer, self.properties[self.SUBJECT])
        split = self.properties.get(READS)
        count = split.value.data if isinstance(split, IntegerAttr) else len(self.operands)
        for lead, operands in ((" ", self.operands[:count]), (" -> ", self.operands[count:])):
            if operands:
                printer.print_string(lead)
                printer.print_list(operands, printer.print_ssa_value)
        self.print_properties(printer, skipped=(self.SUBJECT, READS))
        printer.print_op_attributes(self.attributes)
        self.print_types(printer)

    def print_properties(self, printer: Printer, skipped: Container[str | None]) -> None:
        for name in self.get_irdl_definition().properties:
            if name not in skipped and (value := self.properties.get(name)) is not None:
                printer.print_string(f" {name}")
                if not isinstance(value, UnitAttr):
                    printer.print_string(" ")
                    _print_property(printer, value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        definition = cls.get_irdl_definition()
        properties = cls.parse_subject(parser)
        operands = _parse_operands(parser) if definition.operands else []
        if READS in definition.properties:
            properties[READS] = number(len(operands))
            if parser.parse_optional_punctuation("->"):
                operands += _parse_operands(parser)
        cls.parse_properties(parser, properties)
        attributes = parser.parse_optional_attr_dict()
        results = cls.parse_types(parser, operands)
        return cls.create(
            operands=operands, result_types=results, properties=properties, attributes=attributes
        )

    @classmethod
    def parse_subject(cls, parser: Parser) -> dict[str, Attribute]:
        if cls.SUBJECT is None:
            return {}
        definition = cls.get_irdl_definition().properties[cls.SUBJECT]
        return {cls.SUBJECT: _parse_property(parser, definition)}

    @classmethod
    def parse_properties(cls, parser: Parser, properties: dict[str, Attribute]) -> None:
        """Adds those that `properties` lacks."""
        for name, definition in cls.get_irdl_definition().properties.items():
            is_optional = isinstance(definition, OptionalDef)
            keyword = parser.parse_optional_keyword if is_optional else parser.parse_keyword
            if name not in properties and keyword(name):
                properties[name] = _parse_property(parser, definition)

    def print_types(self, printer: Printer) -> None:
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)

    @classmethod
    def parse_types(cls, parser: Parser, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        if not parser.parse_optional_punctuation(":"):
            return ()
        return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)


def expect_types(parser: Parser, operands: Sequence[SSAValue], types: Sequence[Attribute]) -> None:
    """Check the operand types that the text states against the real ones."""
    actual = [operand.type for operand in operands]
    if actual != list(types):
        parser.raise_error(f"the operands are {bracketed(actual)}, not {bracketed(types)}")


class TypedOp(CompactOp):
    """An op that also shows its operands' types: `: T`, `: T to U`, or `: (T, U) -> V`."""

    def print_types(self, printer: Printer) -> None:
        printer.print_string(" : ")
        if len(self.results) == 1 and set(self.operand_types) <= set(self.result_types):
            printer.print_attribute(self.result_types[0])
        elif len(self.results) == len(self.operands) == 1:
            types = (*self.operand_types, *self.result_types)
            printer.print_list(types, printer.print_attribute, " to ")
        else:
            printer.print_function_type(self.operand_types, self.result_types)

    @classmethod
    def parse_types(cls, parser: Parser, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        parser.parse_punctuation(":")
        if (signature := parser.parse_optional_function_type()) is not None:
            expect_types(parser, operands, signature.inputs.data)
            return signature.outputs.data
        first = parser.parse_type()
        expect_types(parser, operands, [first] * len(operands))
        return [parser.parse_type() if parser.parse_optional_keyword("to") else first]


class RegionOp(CompactOp):
    """An op whose regions follow its types. Its attributes come last, after their keyword."""

    KEYWORDS: ClassVar[tuple[str, ...]] = ("",)
    """The word before each region."""

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_ssa_value)
        self.print_properties(printer, skipped=())
        self.print_types(printer)
        for keyword, region in zip(self.KEYWORDS, self.regions, strict=True):
            printer.print_string(f" {keyword} " if keyword else " ")
            printer.print_region(region, print_empty_block=False)
        printer.print_op_attributes(self.attributes, print_keyword=True)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands, properties = _parse_operands(parser), dict[str, Attribute]()
        cls.parse_properties(parser, properties)
        results, regions = cls.parse_types(parser, operands), []
        for keyword in cls.KEYWORDS:
            if keyword:
                parser.parse_keyword(keyword)
            regions.append(parse_body(parser))
        attributes = parser.parse_optional_attr_dict_with_keyword()
        return cls.create(
            operands=operands,
            result_types=results,
            properties=properties,
            attributes=attributes.data if attributes else {},
            regions=regions,
        )


def parse_body(parser: Parser) -> Region:
    region = parser.parse_region()
    if not region.blocks:
        region.add_block(Block())
    return region


class SymbolNames:
    """Hands out names that no symbol of a module has."""

    def __init__(self, module: Operation):
        names = (op.properties.get("sym_name") for op in module.regions[0].ops)
        self._taken = {name.data for name in names if isinstance(name, StringAttr)}

    def free(self, stem: str) -> str:
        name, count = stem, 1
        while name in self._taken:
            name, count = f"{stem}_{count}", count + 1
        return name

    def claim(self, stem: str) -> str:
        self._taken.add(name := self.free(stem))
        return name
