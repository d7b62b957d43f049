"""What training needs beside arithmetic: gradients, collectives, and a fence before writes."""

from typing import ClassVar

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, StringAttr, SymbolRefAttr, TensorType, UnitAttr
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import HasParent, MemoryWriteEffect

from transroad.dialects.attributes import spec_of
from transroad.dialects.syntax import CompactOp, TypedOp, require
from transroad.dialects.traits import FixedLayouts
from transroad.support.dtypes import DType


@irdl_op_definition
class GradientOp(CompactOp):
    """Hands a variable's gradient to the optimizer, whose update takes this op's place.

    With `rows`, it is sparse: `value[i]` belongs to row `rows[i]`, and repeats add up.
    """

    name = "ge.gradient"
    SUBJECT: ClassVar[str | None] = "variable"
    variable = prop_def(SymbolRefAttr)
    value = operand_def(TensorType)
    rows = opt_operand_def(TensorType)
    traits = traits_def(MemoryWriteEffect(), HasParent(func.FuncOp))

    @property
    def variable_name(self) -> str:
        return self.variable.root_reference.data

    def verify_(self) -> None:
        if self.rows is not None:
            rows, value = spec_of(self.rows), spec_of(self.value)
            fits = value.rank and (rows.dtype, rows.shape) == (DType.int64, value.shape[:1])
            require(fits, f"expected an int64 for each row of {value}, not {rows}")


@irdl_op_definition
class ReplicatedOp(TypedOp):
    """The mean of a value over the `ranks` of a `group`, which each run this graph on a batch.

    The engine's partition hook decides how that is done. With `declared`, the value is
    exchanged in its declared layout, as it must be if the ranks store their variables differently.
    """

    name = "ge.replicated"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    group = prop_def(StringAttr)
    ranks = prop_def(IntegerAttr)
    declared = opt_prop_def(UnitAttr)
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        old, new = spec_of(self.source), spec_of(self.result)
        require(old.laid_out(None) == new and new.dtype.is_float, f"cannot turn {old} into {new}")
        require(self.ranks.value.data > 0, "a group has at least one rank")


@irdl_op_definition
class AllReduceOp(TypedOp):
    """The sums of some tensors over all ranks, in one exchange. `group` names a host function.

    It adds up elements in the order of memory, so every rank must have the same layouts.
    """

    name = "ge.all_reduce"
    SUBJECT: ClassVar[str | None] = "group"
    group = prop_def(StringAttr)
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    declared = opt_prop_def(UnitAttr)
    """No pass may change its layouts."""
    traits = traits_def(MemoryWriteEffect(), FixedLayouts())

    def verify_(self) -> None:
        require(self.inputs.types == self.outputs.types, "each result has its operand's type")
        require(len({spec_of(x).dtype for x in self.inputs}) == 1, "expected tensors of one dtype")


@irdl_op_definition
class OptimizationBarrierOp(CompactOp):
    """Its operand. No pass looks through it, so what is computed again from it stays separate."""

    name = "ge.optimization_barrier"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(MemoryWriteEffect(), FixedLayouts())

    def verify_(self) -> None:
        require(self.source.type == self.result.type, "the result has its operand's type")


@irdl_op_definition
class FenceOp(CompactOp):
    """A ref that is assigned after it is written only once all before it is done, with no fault.

    Its operands are values that are computed only for the checks that this takes. After a `final`
    one, checks only repeat earlier ones, so a GPU asserts them and the host does not wait.
    """

    name = "ge.fence"
    checked = var_operand_def(TensorType)
    final = opt_prop_def(UnitAttr)
    traits = traits_def(MemoryWriteEffect(), HasParent(func.FuncOp))
