"""What a graph shares with the world: size symbols, and calls into PyTorch."""

import re
from contextlib import suppress
from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr, TensorType, UnitAttr
from xdsl.ir import Operation
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import MemoryWriteEffect

from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.syntax import CompactOp, TypedOp, require
from transroad.dialects.traits import FixedLayouts
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.library_call import LibraryCall, Reference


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
class BindOp(CompactOp):
    """Gives a symbol the value of an int64 scalar: a size that data decides.

    Only later ops of its block may mention the symbol. A value outside its range is an error.
    """

    name = "ge.bind"
    SUBJECT: ClassVar[str | None] = "symbol"
    symbol = prop_def(StringAttr)
    value = operand_def(TensorType)
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        spec = spec_of(self.value)
        require((spec.dtype, spec.shape) == (DType.int64, ()), f"expected int64[], not {spec}")


@irdl_op_definition
class RequireOp(CompactOp):
    """Refuses a call unless each of these sizes is non-negative."""

    name = "ge.require"
    SUBJECT: ClassVar[str | None] = "guards"
    guards = prop_def(SizesAttr)
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class LibraryOp(TypedOp):
    """A PyTorch operator that has no lowering. It may draw random numbers, so order is kept.

    `arguments` is the JSON of a `LibraryCall`, which refers to the operands and to `sizes`.
    A `vendor` one is a product that a pass has given to the vendor's library, and no fallback.
    """

    name = "ge.library"
    SUBJECT: ClassVar[str | None] = "operator"
    operator = prop_def(StringAttr)
    arguments = prop_def(StringAttr)
    sizes = opt_prop_def(SizesAttr)
    vendor = opt_prop_def(UnitAttr)
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    traits = traits_def(MemoryWriteEffect(), FixedLayouts())

    def verify_(self) -> None:
        is_tiled = any(spec_of(value).is_tiled for value in (*self.inputs, *self.outputs))
        require(not is_tiled, "PyTorch cannot take a tiled tensor")
        with suppress(Error):  # passes never read the arguments, so only a build refuses bad JSON
            LibraryCall.from_json(self.arguments.data).bind(self._verify_reference)

    def _verify_reference(self, reference: Reference) -> None:
        if isinstance(position := reference.key, int):
            sizes = self.sizes.data if self.sizes else ()
            count = len(self.inputs if reference.kind == "tensor" else sizes)
            message = f"the arguments name {reference.kind} {position}, but it has {count}"
            require(-count <= position < count, message)


@irdl_op_definition
class HostOp(TypedOp):
    """Calls a function that the engine was given by name: a dump, or another engine's part."""

    name = "ge.host"
    SUBJECT: ClassVar[str | None] = "function"
    function = prop_def(StringAttr)
    sizes = opt_prop_def(SizesAttr)
    """The symbols whose values it needs."""
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    traits = traits_def(MemoryWriteEffect(), FixedLayouts())


def symbols(module: ModuleOp) -> dict[str, SymbolOp]:
    return {op.symbol.data: op for op in module.ops if isinstance(op, SymbolOp)}


def bound_symbols(op: Operation) -> set[str]:
    """Those that data decides."""
    return {x.symbol.data for x in op.walk() if isinstance(x, BindOp)}


def input_hints(module: ModuleOp) -> dict[str, int]:
    """The size hints of the symbols that a call gives."""
    bound = bound_symbols(module)
    return {name: hint for name, hint in size_hints(module).items() if name not in bound}


def size_hints(module: ModuleOp) -> dict[str, int]:
    return {name: op.typical.value.data for name, op in symbols(module).items()}
