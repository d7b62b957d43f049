"""Branches and loops. A region sees the values and refs that are defined before its op."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.traits import IsTerminator, MemoryWriteEffect, Pure, RecursiveMemoryEffect

from transroad.dialects.attributes import bracketed, spec_of
from transroad.dialects.syntax import CompactOp, RegionOp, expect_types, require
from transroad.support.dtypes import DType
from transroad.support.layout import TensorSpec

_CONDITION = TensorSpec(DType.bool, ())


@irdl_op_definition
class YieldOp(CompactOp):
    """Ends a region, and gives its values to the op around it. They may have any layout."""

    name = "ge.yield"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator(), Pure())

    @classmethod
    def parse_types(cls, parser: Parser, operands: Sequence[SSAValue]) -> Sequence[Attribute]:
        """As in MLIR, the values' types may follow."""
        if types := super().parse_types(parser, operands):
            expect_types(parser, operands, types)
        return ()

    def verify_(self) -> None:
        parent = self.parent_op()
        require(parent is None or parent.dialect_name() == "ge", "it ends only a ge op's region")


class ControlOp(RegionOp):
    """An op that decides which of its regions run, and how often."""

    outputs = var_result_def(TensorType)
    traits = traits_def(RecursiveMemoryEffect())


@irdl_op_definition
class IfOp(ControlOp):
    """Runs its first region if the scalar bool `condition` holds, and otherwise the other.

    The one that does not run has no effect, and cannot fail.
    """

    name = "ge.if"
    KEYWORDS: ClassVar[tuple[str, ...]] = ("", "else")
    condition = operand_def(TensorType)
    if_true = region_def("single_block")
    if_false = region_def("single_block")

    def verify_(self) -> None:
        require_alike([self.condition], [_CONDITION], "the condition")
        for region in self.regions:
            require(not region.block.args, "a branch has no arguments")
            require_alike(yielded(region), self.outputs, "what a branch yields")


@irdl_op_definition
class WhileOp(ControlOp):
    """Runs `body` for as long as `test` yields true, which may be never.

    Both regions take the loop-carried values. Those start as the operands, become what `body`
    yields, and end as the results. `test` writes nothing.
    """

    name = "ge.while"
    KEYWORDS: ClassVar[tuple[str, ...]] = ("", "do")
    initial = var_operand_def(TensorType)
    test = region_def("single_block")
    body = region_def("single_block")

    def verify_(self) -> None:
        require_alike(self.initial, self.outputs, "the operands")
        for region in self.regions:
            is_tensor = (isinstance(x.type, TensorType) for x in region.block.args)
            require(all(is_tensor), "a loop carries only tensors")
            require_alike(region.block.args, self.outputs, "a region's arguments")
        require_alike(yielded(self.test), [_CONDITION], "what the test yields")
        require_alike(yielded(self.body), self.outputs, "what the body yields")
        for op in self.test.walk():
            require(not op.has_trait(MemoryWriteEffect), f"{op.name} cannot be in the test")


def yielded(region: Region) -> Sequence[SSAValue]:
    end = region.block.last_op
    require(isinstance(end, YieldOp), "a region ends with ge.yield")
    assert isinstance(end, YieldOp)
    return end.values


def require_alike(
    values: Sequence[SSAValue], like: Sequence[SSAValue | Attribute | TensorSpec], what: str
) -> None:
    """In dtype and shape."""
    found = [spec_of(x).laid_out(None) for x in values]
    wanted = [(x if isinstance(x, TensorSpec) else spec_of(x)).laid_out(None) for x in like]
    require(found == wanted, f"{what} must be {bracketed(wanted)}, not {bracketed(found)}")
