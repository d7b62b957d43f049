"""Lets a kernel store over an input that nothing needs any more, as a residual's sum can."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from transroad.dialects import kernel, task
from transroad.dialects.attributes import spec_of
from transroad.transforms.analysis.effects import users
from transroad.transforms.tasks.blocks import flat_blocks

_KINDS = kernel.KernelKind.pointwise, kernel.KernelKind.reduction, kernel.KernelKind.contraction
"""In attention, other rows load a row's bias or query again."""


@dataclass(frozen=True)
class ReuseInputs(ModulePass):
    """Gives a launch's result the memory of a temporary that it is the last to read.

    It does so if each point stores just where it has loaded. A store then finds its cache line at
    hand, and fetches no other from memory.
    """

    name = "reuse-inputs"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels = kernel.kernels(op)
        for block in flat_blocks(op, self.name):
            times = {x: time for time, x in enumerate(block.ops)}
            for launch in (x for x in times if isinstance(x, task.LaunchOp) and not x.partial):
                callee = kernels[launch.callee.root_reference.data]
                for result in launch.writes:
                    if spare := _spare_input(launch, callee, result, times):
                        assert isinstance(result.owner, Operation)
                        result.replace_all_uses_with(spare)
                        Rewriter.erase_op(result.owner)
                        callee.in_place = UnitAttr()


def _spare_input(
    launch: task.LaunchOp, callee: kernel.FuncOp, result: SSAValue, times: Mapping[Operation, int]
) -> SSAValue | None:
    if not _is_kernels_own(result) or result in launch.reads:
        return None
    if min(map(times.__getitem__, users(result))) < times[launch]:
        return None
    stores = _accesses(launch, callee, result)
    if callee.kind not in _KINDS or len(stores) != 1:
        return None
    for read in launch.reads:
        is_alike = spec_of(read) == spec_of(result) and read not in launch.writes
        if is_alike and _is_kernels_own(read):
            is_last = max(map(times.__getitem__, users(read))) == times[launch]
            loads = _accesses(launch, callee, read)
            if is_last and all(_is_same_place(callee, a, b) for a in loads for b in stores):
                return read
    return None


def _is_kernels_own(value: SSAValue) -> bool:
    """Whether it is a temporary that has no place yet, and that only launches use."""
    return task.is_fresh(value) and all(isinstance(op, task.LaunchOp) for op in users(value))


def _accesses(launch: task.LaunchOp, callee: kernel.FuncOp, tensor: SSAValue) -> list[Operation]:
    pairs = zip(launch.operands, callee.buffers, strict=True)
    return [op for operand, buffer in pairs if operand is tensor for op in users(buffer)]


def _is_same_place(callee: kernel.FuncOp, load: Operation, store: Operation) -> bool:
    assert isinstance(load, kernel.LoadOp) and isinstance(store, kernel.StoreOp)
    return load.offset == store.offset and callee.are_independent(load, store)
