"""Proves of hand-written kernels and tasks what our own passes see to as they make them.

The verifier leaves this out, since it is slow, and since part of it waits for a call's sizes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.initialization import check_written_first, name_of
from transroad.dialects.kernel.bounds import check_bounds
from transroad.dialects.kernel.coverage import Stores, elements_of, stores_all, stores_in_order
from transroad.dialects.kernel.guards import bounds_guards
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import Size, by_axis, evaluate, is_at_least, substitute, variables
from transroad.support.layout import Strides, TensorSpec

Launch: TypeAlias = kernel.CallOp | task.LaunchOp


def make_safe(module: ModuleOp) -> None:
    """Raises an `Error` for a fault at the typical sizes, and leaves the others to be checked."""
    kernels, hints = kernel.kernels(module), ge.size_hints(module)
    for function in kernels.values():
        check_bounds(function, [*function.size_hints.values()])
        if function.size_hints:
            function.checked = UnitAttr()
    for op in module.walk():
        if isinstance(op, Launch):
            check_launch(op, callee := kernels[op.callee.root_reference.data], hints)
            _check_in_place(op, callee)
    check_written_first(module)
    for op in module.ops:
        if isinstance(op, func.FuncOp) and op.body.blocks:
            _guard_arena(op, hints)


def check_launch(op: Launch, callee: kernel.FuncOp, symbols: Mapping[str, int]) -> None:
    """At these sizes it stays in bounds, and unless it is partial it writes its outputs whole."""
    sizes = [evaluate(size, symbols) for size in _sizes(op)]
    specs = _with_gaps(op, callee).items()
    elements = {x: elements_of(spec, symbols) for x, spec in specs if evaluate(spec.numel, symbols)}
    check_bounds(callee, sizes, elements)
    for written, buffer in zip(_writes(op), callee.outputs, strict=True):
        stores = [Stores(callee, buffer, sizes)]
        if not op.partial and not stores_all(spec_of(written), symbols, stores):
            at = f" at the sizes {by_axis(sizes, 's')}" if sizes else ""
            message = f"{op.callee} may leave some of {name_of(written)} as it was{at}"
            hint = "store each element, or fill it first and mark the launch partial"
            raise Error(message, where=where(op), hint=hint)


def guards_of(op: task.LaunchOp, callee: kernel.FuncOp, hints: Mapping[str, int]) -> list[Size]:
    """Where none is negative, `check_launch` would pass. If need be, only typical sizes do."""
    sizes = by_axis(_sizes(op), "s")
    is_whole = op.partial or all(stores_in_order(callee, x, sizes) for x in callee.outputs)
    if is_whole and not _with_gaps(op, callee) and (own := bounds_guards(callee)) is not None:
        guards = [*sizes.values(), *(substitute(x, sizes) for x in own)]
        if all(evaluate(x, hints) >= 0 for x in guards):
            return [x for x in guards if variables(x) and not is_at_least(x, 0)]
    changes = (x - evaluate(x, hints) for x in sizes.values())
    return [sign * x for x in changes if x != 0 for sign in (1, -1)]


def _sizes(op: Launch) -> Sequence[Size]:
    return op.sizes.data if op.sizes else ()


def _writes(op: Launch) -> Sequence[SSAValue]:
    return op.writes if isinstance(op, task.LaunchOp) else op.outputs


def _with_gaps(op: Launch, callee: kernel.FuncOp) -> dict[SSAValue, TensorSpec]:
    """The buffers whose tensors may have padding, or strides that skip memory."""
    specs = zip(callee.buffers, map(spec_of, (*op.reads, *_writes(op))), strict=True)
    return {buffer: spec for buffer, spec in specs if not _is_dense(spec)}


def _is_dense(spec: TensorSpec) -> bool:
    if not isinstance(spec.layout, Strides):
        return not spec.is_padded
    moving = [
        (stride, n)
        for stride, n in zip(spec.strides, spec.shape, strict=True)
        if stride != 0 and n != 1
    ]
    length: Size = 1
    while step := next((x for x in moving if x[0] == length), None):
        moving.remove(step)
        length *= step[1]
    return not moving


def _check_in_place(op: Launch, callee: kernel.FuncOp) -> None:
    for written, buffer in zip(_writes(op), callee.outputs, strict=True):
        stores = [x for x in callee.find(kernel.StoreOp) if x.buffer is buffer]
        for read, source in zip(op.reads, callee.buffers, strict=False):
            if ge.storage_of(read) == ge.storage_of(written):
                loads = [x for x in callee.find(kernel.LoadOp) if x.buffer is source]
                if not all(callee.are_independent(a, b) for a in loads for b in stores):
                    message = f"in place, a point of {op.callee} may load what another stores"
                    raise Error(message, where=where(op), hint="write to a task.alloc, and copy")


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
    last = function.body.block.last_op
    for value in last.operands if last else ():
        if isinstance(value.owner, task.AllocOp) and value.owner.offset:
            message = f"{name_of(value)} is returned, but the next call uses the arena again"
            raise Error(message, where=where(value.owner), hint="remove its offset")
    needs: dict[Size, Operation] = {}
    for x in lifetimes:
        needs |= dict.fromkeys((x.start, room - x.end), x.alloc)
    for a, b in combinations(lifetimes, 2):
        if a.first <= b.last and b.first <= a.last and a.start != a.end and b.start != b.end:
            gap = max(b.start - a.end, a.start - b.end, key=lambda size: evaluate(size, hints))
            if evaluate(gap, hints) < 0:
                message = (
                    f"{name_of(b.alloc.result)} overlaps {name_of(a.alloc.result)} in the arena"
                )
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
