"""Proves that tasks read only memory that earlier ones have written whole."""

from collections.abc import Sequence
from typing import TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import spec_of
from transroad.dialects.kernel.coverage import Stores, stores_all, stores_in_order
from transroad.dialects.stages import entry_points
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import by_axis, evaluate, variables

Unwritten: TypeAlias = dict[SSAValue, list[Stores]]
"""Buffers that are not known to be written whole, with the partial launches that they have met."""


def check_written_first(module: ModuleOp) -> None:
    """A launch that is not partial must be known to write its outputs whole."""
    analysis = _Analysis(module)
    for function in entry_points(module):
        analysis.left_unwritten(function.sym_name.data, frozenset())


def name_of(value: SSAValue) -> str:
    return f"%{value.name_hint}" if value.name_hint else "a buffer"


class _Analysis:
    def __init__(self, module: ModuleOp):
        self._kernels = kernel.kernels(module)
        self._functions = {x.sym_name.data: x for x in module.ops if isinstance(x, func.FuncOp)}
        self._known: dict[tuple[str, frozenset[int]], set[int]] = {}

    def left_unwritten(self, name: str, positions: frozenset[int]) -> set[int]:
        """Which of the arguments that a function gets unwritten are still so after it."""
        if (name, positions) not in self._known:
            function = self._functions[name]
            unwritten: Unwritten = {function.args[position]: [] for position in positions}
            for op in function.body.walk():
                self._follow(op, unwritten)
            left = {x.index for x in function.args if not _is_whole(x, unwritten)}
            self._known[name, positions] = left
        return self._known[name, positions]

    def _follow(self, op: Operation, unwritten: Unwritten) -> None:
        match op:
            case task.AllocOp() if spec_of(op.result).numel != 0:
                unwritten[op.result] = []
            case task.ControlTaskOp():
                self._follow_callees(op, unwritten)
            case task.LaunchOp() if op.partial:
                self._follow_partial(op, unwritten)
            case task.TaskOp():
                _access(op, op.reads, op.writes, unwritten)
            case ge.AssignOp():
                _access(op, [op.value], [op.ref], unwritten)
            case _:
                _access(op, op.operands, (), unwritten)

    def _follow_callees(self, op: task.ControlTaskOp, unwritten: Unwritten) -> None:
        is_loop = isinstance(op, task.WhileTaskOp)
        flags = op.writes[:1] if is_loop else op.operands[: isinstance(op, task.IfTaskOp)]
        _access(op, flags, (), unwritten)
        positions = frozenset(
            at for at, x in enumerate(op.arguments) if not _is_whole(x, unwritten)
        )
        left = {at for name in op.callees for at in self.left_unwritten(name, positions)}
        if not is_loop:  # whose body may never run
            _access(op, (), [op.arguments[at] for at in positions - left], unwritten)

    def _follow_partial(self, op: task.LaunchOp, unwritten: Unwritten) -> None:
        """Launches whose sizes are known may write a tensor between them, as strips do."""
        callee, sizes = (
            self._kernels[op.callee.root_reference.data],
            op.sizes.data if op.sizes else (),
        )
        adds = any(x.accumulate for x in callee.find(kernel.StoreOp))
        _access(op, op.operands if adds else op.reads, (), unwritten)
        for value, buffer in zip(op.writes, callee.outputs, strict=True):
            if stores_in_order(callee, buffer, by_axis(sizes, "s")):
                unwritten.pop(value, None)
            elif value in unwritten and spec_of(value).is_static and not variables(*sizes):
                unwritten[value].append(Stores(callee, buffer, [evaluate(x, {}) for x in sizes]))


def _access(
    op: Operation, reads: Sequence[SSAValue], writes: Sequence[SSAValue], unwritten: Unwritten
) -> None:
    for value in reads:
        if not _is_whole(value, unwritten):
            message = f"{op.name} uses {name_of(value)}, which nothing is known to write whole"
            hint = "write it whole first: partial launches add up only where their sizes are fixed"
            raise Error(message, where=where(op), hint=hint)
    for value in writes:
        unwritten.pop(value, None)


def _is_whole(value: SSAValue, unwritten: Unwritten) -> bool:
    if unwritten.get(value) and stores_all(spec_of(value), {}, unwritten[value]):
        del unwritten[value]
    return value not in unwritten
