"""Facts about how a module uses its variables."""

from collections.abc import Container

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from transroad.dialects import ge
from transroad.dialects.stages import assigned_variables
from transroad.dialects.verify import sizes_of
from transroad.transforms.analysis.effects import may_fail


def read_only_variables(module: ModuleOp) -> set[str]:
    """Those that are neither assigned nor trained, from which others may be derived."""
    untrained = {name for name, op in ge.declared_variables(module).items() if not op.trained}
    return untrained - assigned_variables(module)


def is_whole(access: ge.ReadOp | ge.AssignOp) -> bool:
    return not isinstance(access.ref.owner, ge.RowsOp)


def from_variables(function: func.FuncOp, names: Container[str]) -> set[SSAValue]:
    """The values that depend on some of these variables, and on no input or symbol.

    They can be computed ahead of a call. So one that may fail counts only if it always runs.
    Decoding does not count, since its result is what an encoding saves the memory of.
    A read through `ge.rows` counts once `expand-rows` has made it a read of the whole.
    """
    found: set[SSAValue] = set()
    constant: set[SSAValue] = set()
    for op in function.walk():
        if isinstance(op, ge.ReadOp) and is_whole(op) and ge.variable_of(op.ref) in names:
            found.add(op.result)
        elif (
            isinstance(op, ge.PureOp)
            and not isinstance(op, ge.DecodeOp)
            and all(operand in found or operand in constant for operand in op.operands)
            and all(isinstance(size, int) for size in sizes_of(op))
            and (op.parent_op() is function or not may_fail(op))
        ):
            (constant if found.isdisjoint(op.operands) else found).add(op.result)
    return found
