"""Traits beside xDSL's own, which say what passes may not change."""

from xdsl.dialects import func
from xdsl.ir import Operation
from xdsl.traits import OpTrait


class FixedLayouts(OpTrait):
    """To this op, its operands' layouts are more than a matter of speed."""


def has_fixed_layouts(op: Operation) -> bool:
    return isinstance(op, func.ReturnOp) or op.has_trait(FixedLayouts)
