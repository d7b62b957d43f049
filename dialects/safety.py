"""Proves of hand-written kernels and tasks what our own passes see to as they make them.

The verifier leaves this out, since it is slow, and since part of it waits for a call's sizes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.kernel.bounds import check_bounds, places_stored
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import Size, evaluate, is_at_least
from transroad.support.layout import Strides


def make_safe(module: ModuleOp) -> None:
    """Raises an `Error` for a fault at the typical sizes, and adds guards for the others."""
    kernels, hints = kernel.kernels(module), ge.size_hints(module)
    for function in kernels.values():
        check_bounds(function, [*function.size_hints.values()])
        if function.size_hints:
            function.checked = UnitAttr()
    for op in module.walk():
        if isinstance(op, kernel.CallOp | task.LaunchOp):
            _check_launch(op, kernels[op.callee.root_reference.data], hints)
    for op in module.ops:
        if isinstance(op, func.FuncOp) and op.body.blocks:
            _check_written_first(op, kernels)
            _guard_arena(op, hints)


def _check_launch(
    op: kernel.CallOp | task.LaunchOp, callee: kernel.FuncOp, hints: Mapping[str, int]
) -> None:
    writes = op.writes if isinstance(op, task.LaunchOp) else op.outputs
    sizes = tuple(evaluate(size, hints) for size in (op.sizes.data if op.sizes else ()))
    for written, buffer in zip(writes, callee.outputs, strict=True):
        stores = [x for x in callee.find(kernel.StoreOp) if x.buffer is buffer]
        if not op.partial and not isinstance(spec_of(written).layout, Strides):
            elements = evaluate(spec_of(written).numel, hints)
            if any(x.accumulate for x in stores) or places_stored(callee, stores, sizes) < elements:
                message = f"{op.callee} leaves some of {_name(written)} as it was"
                hint = "store each element, or fill it first and mark the launch partial"
                raise Error(message, where=where(op), hint=hint)
        for read, source in zip(op.reads, callee.buffers, strict=False):
            if ge.storage_of(read) == ge.storage_of(written):
                loads = [x for x in callee.find(kernel.LoadOp) if x.buffer is source]
                if not all(callee.are_independent(a, b) for a in loads for b in stores):
                    message = f"in place, a point of {op.callee} may load what another stores"
                    raise Error(message, where=where(op), hint="write to a task.alloc, and copy")


def _accumulates(op: task.LaunchOp, kernels: Mapping[str, kernel.FuncOp]) -> bool:
    return any(x.accumulate for x in kernels[op.callee.root_reference.data].find(kernel.StoreOp))


def _check_written_first(function: func.FuncOp, kernels: Mapping[str, kernel.FuncOp]) -> None:
    """A branch, a loop or a partial launch is taken to write what it is given to write."""
    unwritten: set[SSAValue] = set()
    for op in function.body.walk():
        reads, writes = list(op.operands), list[SSAValue]()
        if isinstance(op, ge.AssignOp):
            reads, writes = [op.value], [op.ref]
        elif isinstance(op, task.TaskOp):
            adds = isinstance(op, task.LaunchOp) and _accumulates(op, kernels)
            reads, writes = reads if adds else list(op.reads), list(op.writes)
        if isinstance(op, task.AllocOp):
            unwritten |= {op.result} if spec_of(op.result).numel != 0 else set()
        elif value := next((x for x in reads if x in unwritten), None):
            message = f"{op.name} uses {_name(value)}, which nothing has written"
            raise Error(message, where=where(op), hint="write it first")
        unwritten.difference_update(writes)
    for value in function.body.block.last_op.operands if function.body.block.last_op else ():
        if isinstance(value.owner, task.AllocOp) and value.owner.offset:
            message = f"{_name(value)} is returned, but the next call uses the arena again"
            raise Error(message, where=where(value.owner), hint="remove its offset")


@dataclass(frozen=True)
class _Lifetime:
    alloc: task.AllocOp
    start: Size
    end: Size
    first: int
    last: int


def _guard_arena(function: func.FuncOp, hints: Mapping[str, int]) -> None:
    """Temporaries lie inside the arena, and those that are alive together lie apart."""
    ops = list(function.body.walk())
    room = next((op.size.data[0] for op in ops if isinstance(op, task.ArenaOp)), 0)
    lifetimes = list(_lifetimes(ops))
    needs: dict[Size, Operation] = {}
    for x in lifetimes:
        needs |= dict.fromkeys((x.start, room - x.end), x.alloc)
    for a, b in combinations(lifetimes, 2):
        if a.first <= b.last and b.first <= a.last and a.start != a.end and b.start != b.end:
            gap = max(b.start - a.end, a.start - b.end, key=lambda size: evaluate(size, hints))
            if evaluate(gap, hints) < 0:
                message = f"{_name(b.alloc.result)} overlaps {_name(a.alloc.result)} in the arena"
                raise Error(message, where=where(b.alloc), hint="move one, or run plan-memory")
            needs[gap] = b.alloc
    for need, alloc in needs.items():
        if not is_at_least(need, 0):
            requirement = ge.RequireOp.of(guards=SizesAttr((need,)))
            requirement.location = alloc.location
            function.body.block.insert_op_before(requirement, alloc)


def _lifetimes(ops: list[Operation]) -> Iterator[_Lifetime]:
    times = {op: time for time, op in enumerate(ops)}
    for op in ops:
        if isinstance(op, task.AllocOp) and op.offset and op.result.uses:
            uses, (start,) = [times[use.operation] for use in op.result.uses], op.offset.data
            yield _Lifetime(op, start, start + spec_of(op.result).nbytes, min(uses), max(uses))


def _name(value: SSAValue) -> str:
    return f"%{value.name_hint}" if value.name_hint else "a buffer"
