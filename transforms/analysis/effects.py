"""Effects and liveness. An op with regions has those of all the ops inside it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import MemoryWriteEffect

from transroad.dialects import ge, task


@dataclass
class Effects:
    reads: set[ge.Storage] = field(default_factory=set)
    writes: set[ge.Storage] = field(default_factory=set)
    is_ordered: bool = False
    """Whether it writes or reaches outside the graph, and so keeps its place among such ops."""
    may_fail: bool = False
    """Whether it can fail on some data."""


def effects_of(op: Operation) -> Effects:
    effects = Effects()
    for inner in op.walk():
        if isinstance(inner, ge.ReadOp):
            effects.reads.add(ge.storage_of(inner.ref))
        elif isinstance(inner, ge.AssignOp):
            effects.writes.add(ge.storage_of(inner.ref))
        elif isinstance(inner, task.ControlTaskOp):
            effects.writes.update(map(ge.storage_of, inner.writes))
        effects.is_ordered |= inner.has_trait(MemoryWriteEffect) or isinstance(inner, func.ReturnOp)
        effects.may_fail |= may_fail(inner)
    return effects


def may_fail(op: Operation) -> bool:
    """By itself: an index may be out of range, a divisor zero, and Python may raise.

    A region checks its sizes only when it runs, and Ctrl-C stops a loop.
    """
    if isinstance(op, ge.DivOp | ge.RemOp):
        is_nonzero = isinstance(op.rhs.owner, ge.ConstantOp) and op.rhs.owner.number != 0
        return not op.dtype.is_float and not is_nonzero
    if isinstance(op, ge.IndexedMoveOp):
        return bool(op.indices)
    opaque = ge.LibraryOp | ge.HostOp | ge.LayerCallOp | ge.CompositeOp
    return isinstance(op, opaque | ge.BindOp | ge.ControlOp)


def is_computed(op: Operation | Block) -> bool:
    """Whether a kernel produces this op's results. All other values are in memory already."""
    return isinstance(op, ge.PureOp | ge.AttentionOp)


def live_ins(op: Operation) -> list[SSAValue]:
    """The values that must exist when it runs: its operands, and those that its regions capture."""
    if not op.regions:
        return list(op.operands)
    used = dict.fromkeys(value for inner in op.walk() for value in inner.operands)
    return [value for value in used if not op.is_ancestor(value.owner)]


def with_dependencies(ops: Iterable[Operation]) -> set[Operation]:
    """These ops, and all that their live-in values come from."""
    found, todo = set(), list(ops)
    while todo:
        if (op := todo.pop()) not in found:
            found.add(op)
            todo += [x.owner for x in live_ins(op) if isinstance(x.owner, Operation)]
    return found


def users(value: SSAValue) -> list[Operation]:
    return list(dict.fromkeys(use.operation for use in value.uses))


def functions(module: ModuleOp) -> Iterator[func.FuncOp]:
    """The functions that have a body."""
    return (op for op in list(module.ops) if isinstance(op, func.FuncOp) and op.body.blocks)


def blocks(module: ModuleOp) -> list[Block]:
    """Those of all functions, and of the branches and loops in them."""
    return [block for function in functions(module) for block in function.walk_blocks()]
