"""Facts about how a module uses its variables."""

from collections.abc import Container

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from transroad.dialects import ge
from transroad.dialects.verify import sizes_of


def assigned_variables(module: ModuleOp) -> set[str]:
    names = (ge.variable_of(op.ref) for op in module.walk() if isinstance(op, ge.AssignOp))
    return {name for name in names if name is not None}


def steady_variables(module: ModuleOp) -> set[str]:
    """Those from which others may be derived."""
    declared = ge.declared_variables(module).items()
    return {name for name, x in declared if not (x.refresh or x.trained)} - assigned_variables(
        module
    )


def from_variables(block: Block, names: Container[str]) -> set[SSAValue]:
    """The values that depend on some of these variables, and on no input or symbol."""
    found: set[SSAValue] = set()
    constant: set[SSAValue] = set()
    for op in block.ops:
        if isinstance(op, ge.ReadOp) and ge.variable_of(op.ref) in names:
            found.add(op.result)
        elif (
            isinstance(op, ge.PureOp)
            and all(operand in found or operand in constant for operand in op.operands)
            and all(isinstance(size, int) for size in sizes_of(op))
        ):
            (constant if found.isdisjoint(op.operands) else found).add(op.result)
    return found
