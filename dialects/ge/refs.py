"""Variables, and refs: the storage that a graph can read and assign."""

from collections.abc import Sequence
from typing import ClassVar, Self, TypeAlias

from xdsl.dialects.builtin import (
    ArrayAttr,
    ModuleOp,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    UnitAttr,
)
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import (
    IsolatedFromAbove,
    MemoryReadEffect,
    MemoryWriteEffect,
    Pure,
    SymbolOpInterface,
)
from xdsl.utils.exceptions import VerifyException

from transroad.dialects.attributes import RefType, RoadAttr, SizesAttr, spec_of
from transroad.dialects.ge.control import require_alike, yielded
from transroad.dialects.ge.quantization import EncodingAttr
from transroad.dialects.syntax import CompactOp, expect_types, parse_body, require
from transroad.support.encoding import PRECISIONS
from transroad.support.index import Size, is_nonnegative
from transroad.support.layout import Strides, TensorSpec
from transroad.support.road import Road, stored_form

Storage: TypeAlias = str | SSAValue
"""A variable's name, or else an argument or an allocation."""


class StorageOp(CompactOp):
    """Declares named storage that outlives a call. Its contents are never part of the IR."""

    sym_name = prop_def(StringAttr)
    type = prop_def(TensorType)

    @property
    def stored(self) -> TensorSpec:
        """The form that it has in memory, and that refs to it have."""
        return spec_of(self.type)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        printer.print_string(f" : {self.type}")
        self.print_properties(printer, skipped=("sym_name", "type"))
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region)
        printer.print_op_attributes(self.attributes)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {"sym_name": parser.parse_symbol_name()}
        parser.parse_punctuation(":")
        properties["type"] = parser.parse_type()
        cls.parse_properties(parser, properties)
        regions = [parse_body(parser) for _ in cls.get_irdl_definition().regions]
        attributes = parser.parse_optional_attr_dict()
        return cls.create(properties=properties, attributes=attributes, regions=regions)

    def verify_(self) -> None:
        declared = spec_of(self.type)
        require(isinstance(declared.numel, int), "a variable's shape cannot depend on symbols")
        require(not isinstance(declared.layout, Strides), "only a caller's tensor has strides")


@irdl_op_definition
class VariableOp(StorageOp):
    """Declares named storage that outlives a call. Its contents are never part of the IR.

    Some properties are constraints, which the passes are given:

    - `held` is the road that the data is on now, and `fixed` forbids another.
    - One that is `tied` to another is a second name for it. A Session sets this itself, and
      refuses IR that has it.
    - A `trained` one is written about as often as this graph runs, so little is derived from it.
    - `precision` is how its matmuls, convolutions and lookups are to see it. With `preset`, it may
      be left wider.
    - `encoding` says that it is quantized already. `assign-encodings` gives others theirs. With
      `no_master`, its codes and scales are the only copy.

    The others are the plan that `fuse-variables` makes:

    - `road` is the one to store it on. Refs then have the type that it ends in.
    - `wanted` says that this graph gains by that road, and `rejected` lists the other roads that
      some reader prefers.
    """

    name = "ge.variable"
    SYNTAX: ClassVar[str] = "@name : type (property value?) ..."
    held = opt_prop_def(RoadAttr)
    fixed = opt_prop_def(UnitAttr)
    tied = opt_prop_def(SymbolRefAttr)
    trained = opt_prop_def(UnitAttr)
    precision = opt_prop_def(StringAttr)
    preset = opt_prop_def(UnitAttr)
    encoding = opt_prop_def(EncodingAttr)
    no_master = opt_prop_def(UnitAttr)
    road = opt_prop_def(RoadAttr)
    wanted = opt_prop_def(UnitAttr)
    rejected = opt_prop_def(ArrayAttr[RoadAttr])
    traits = traits_def(SymbolOpInterface())

    @property
    def steps(self) -> Road:
        return self.road.data if self.road else ()

    @property
    def stored(self) -> TensorSpec:
        return stored_form(spec_of(self.type), self.steps)

    def verify_(self) -> None:
        declared = spec_of(self.type)
        for road in (self.held.data if self.held else (), self.steps):
            for old, step in zip((declared, *(x.result for x in road)), road, strict=False):
                if not step.follows(old):
                    raise VerifyException(f"{step} cannot follow {old}")
        known = ("bf16", *PRECISIONS)
        is_known = self.precision is None or self.precision.data in known
        require(is_known, f"a precision is one of {', '.join(known)}")
        if self.encoding is not None:
            require(self.encoding.data.fits(declared), f"{declared} cannot have this encoding")
        super().verify_()


@irdl_op_definition
class DerivedOp(StorageOp):
    """A variable that holds what its region `refresh` computes from the variables `sources`.

    The store runs that region again when a source may have been written, but only between calls.
    So a function that assigns a source must assign it too, with what `refresh` would give, and no
    other function may.
    """

    name = "ge.derived"
    SYNTAX: ClassVar[str] = "@name : type sources [@name, ...] { ... }"
    sources = prop_def(ArrayAttr[SymbolRefAttr])
    refresh = region_def("single_block")
    traits = traits_def(SymbolOpInterface(), IsolatedFromAbove())

    @property
    def source_names(self) -> list[str]:
        return [source.root_reference.data for source in self.sources]

    def verify_(self) -> None:
        super().verify_()
        require_alike(yielded(self.refresh), [self.type], "what it yields")
        for op in self.refresh.ops:
            is_pure = op.has_trait(Pure) and not isinstance(op, RefOp)
            require(is_pure, f"a refresh only computes, unlike {op.name}")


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
class RowsOp(CompactOp):
    """Some rows of a ref, from `start` on, as a ref that shares their storage."""

    name = "ge.rows"
    ref = operand_def(RefType)
    start = prop_def(SizesAttr)
    result = result_def(RefType)
    traits = traits_def(Pure())

    def guards(self) -> list[Size]:
        """Sizes that are all non-negative if the rows exist."""
        (start,), count = self.start.data, spec_of(self.result).shape[0]
        return [start, count, spec_of(self.ref).shape[0] - start - count]

    def verify_(self) -> None:
        old, new = spec_of(self.ref), spec_of(self.result)
        fits = (old.dtype, old.rank, old.shape[1:]) == (new.dtype, new.rank, new.shape[1:])
        require(fits and old.rank and len(self.start.data) == 1, f"{new} are not rows of {old}")
        is_outside = any(is_nonnegative(-1 - guard) for guard in self.guards())
        require(not is_outside, f"{new} from row {self.start.data[0]} reach outside {old}")


@irdl_op_definition
class ReadOp(CompactOp):
    """The contents of a ref at this point of the program. Later writes do not change the value."""

    name = "ge.read"
    ref = operand_def(RefType)
    result = result_def(TensorType)
    traits = traits_def(MemoryReadEffect())

    def verify_(self) -> None:
        if self.ref.type != RefType(self.result.type):
            raise VerifyException(f"the ref is {self.ref.type}")


@irdl_op_definition
class AssignOp(CompactOp):
    """Overwrites a ref's contents. The value may have any layout."""

    name = "ge.assign"
    SYNTAX: ClassVar[str] = "%ref, %value : type"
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


def declared_variables(module: ModuleOp) -> dict[str, VariableOp]:
    return {op.sym_name.data: op for op in module.ops if isinstance(op, VariableOp)}


def derived_variables(module: ModuleOp) -> dict[str, DerivedOp]:
    return {op.sym_name.data: op for op in module.ops if isinstance(op, DerivedOp)}


def stored_forms(module: ModuleOp) -> dict[str, TensorSpec]:
    """Of all that a ref can name: variables, and derived ones."""
    return {op.sym_name.data: op.stored for op in module.ops if isinstance(op, StorageOp)}


def storage_of(ref: SSAValue) -> Storage:
    """Equal for any two refs that may overlap."""
    while isinstance(ref.owner, RowsOp):
        ref = ref.owner.ref
    return variable_of(ref) or ref


def variable_of(ref: SSAValue) -> str | None:
    """The variable that `ref` lies in, or None for an argument."""
    while isinstance(ref.owner, RowsOp):
        ref = ref.owner.ref
    return ref.owner.variable_name if isinstance(ref.owner, RefOp) else None
