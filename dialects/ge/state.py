"""What a graph shares with the world: size symbols, variables, and calls into PyTorch."""

import re
from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr, SymbolRefAttr, TensorType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect, Pure, SymbolOpInterface

from transroad.dialects.attributes import RefType, SizesAttr, spec_of
from transroad.dialects.syntax import CompactOp, TypedOp, expect_types, require
from transroad.support.layout import Strides


@irdl_op_definition
class SymbolOp(CompactOp):
    """Declares a size that is known only at run time, with its range and a typical value."""

    name = "ge.symbol"
    SUBJECT: ClassVar[str | None] = "symbol"
    symbol = prop_def(StringAttr)
    least = opt_prop_def(IntegerAttr)
    most = opt_prop_def(IntegerAttr)
    typical = prop_def(IntegerAttr)

    @property
    def limits(self) -> tuple[int, int | None]:
        least = 0 if self.least is None else self.least.value.data
        return least, None if self.most is None else self.most.value.data

    def verify_(self) -> None:
        is_name = re.fullmatch(r"(?![di]\d+$|mod$|floordiv$)[A-Za-z_]\w*", self.symbol.data, re.A)
        require(is_name, "a symbol is an identifier, other than the index names d0, i0 and so on")
        (least, most), typical = self.limits, self.typical.value.data
        is_ordered = 0 <= least <= typical and (most is None or typical <= most)
        require(is_ordered, "expected 0 <= least <= typical <= most")


@irdl_op_definition
class RequireOp(CompactOp):
    """Refuses a call unless each of these sizes is non-negative."""

    name = "ge.require"
    SUBJECT: ClassVar[str | None] = "margins"
    margins = prop_def(SizesAttr)
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class VariableOp(IRDLOperation):
    """Declares named storage that outlives a call. Its contents are never part of the IR."""

    name = "ge.variable"
    sym_name = prop_def(StringAttr)
    type = prop_def(TensorType)
    traits = traits_def(SymbolOpInterface())

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        printer.print_attribute(self.type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name, attributes = parser.parse_symbol_name(), parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        properties = {"sym_name": name, "type": parser.parse_type()}
        return cls.create(properties=properties, attributes=attributes)

    def verify_(self) -> None:
        spec = spec_of(self.type)
        require(isinstance(spec.numel, int), "a variable's shape cannot depend on symbols")
        require(not isinstance(spec.layout, Strides), "only a caller's tensor has strides")


@irdl_op_definition
class RefOp(CompactOp):
    """A variable's storage."""

    name = "ge.ref"
    SUBJECT: ClassVar[str | None] = "variable"
    variable = prop_def(SymbolRefAttr)
    result = result_def(RefType)
    traits = traits_def(Pure())

    @property
    def variable_name(self) -> str:
        return self.variable.root_reference.data


@irdl_op_definition
class ReadOp(CompactOp):
    """The contents of a ref at this point of the program. Later writes do not change the value."""

    name = "ge.read"
    ref = operand_def(RefType)
    result = result_def(TensorType)
    traits = traits_def(MemoryReadEffect())

    def verify_(self) -> None:
        require(self.ref.type == RefType(self.result.type), f"the ref is {self.ref.type}")


@irdl_op_definition
class AssignOp(CompactOp):
    """Overwrites a ref's contents. The value may have any layout."""

    name = "ge.assign"
    ref = operand_def(RefType)
    value = operand_def(TensorType)
    traits = traits_def(MemoryWriteEffect())

    def print_types(self, printer: Printer) -> None:
        printer.print_string(" : ")
        printer.print_attribute(self.value.type)

    @classmethod
    def parse_types(cls, parser: Parser, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        parser.parse_punctuation(":")
        expect_types(parser, operands[1:], [parser.parse_type()])
        return ()

    def verify_(self) -> None:
        old, new = spec_of(self.ref), spec_of(self.value)
        require((old.dtype, old.shape) == (new.dtype, new.shape), f"cannot assign {new} to {old}")


@irdl_op_definition
class LibraryOp(TypedOp):
    """A PyTorch operator that has no lowering. It may draw random numbers, so order is kept.

    `arguments` is the JSON of a `LibraryCall`, which refers to the operands and to `sizes`.
    """

    name = "ge.library"
    SUBJECT: ClassVar[str | None] = "operator"
    operator = prop_def(StringAttr)
    arguments = prop_def(StringAttr)
    sizes = opt_prop_def(SizesAttr)
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        is_tiled = any(spec_of(value).is_tiled for value in (*self.inputs, *self.outputs))
        require(not is_tiled, "PyTorch cannot take a tiled tensor")


def symbols(module: ModuleOp) -> dict[str, SymbolOp]:
    return {op.symbol.data: op for op in module.ops if isinstance(op, SymbolOp)}


def typical_sizes(module: ModuleOp) -> dict[str, int]:
    return {name: op.typical.value.data for name, op in symbols(module).items()}


def declared_variables(module: ModuleOp) -> dict[str, VariableOp]:
    return {op.sym_name.data: op for op in module.ops if isinstance(op, VariableOp)}
