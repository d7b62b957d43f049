"""Removes copies, by giving a temporary the storage of what it is copied from or to.

That is safe if every read would still find the contents that it finds now. Variables share no
memory with each other, and the runtime sees to it that a mutated argument shares none either.
"""

from collections import defaultdict
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import RefType, spec_of
from transroad.support.index import is_nonnegative, substitute, var, variables
from transroad.transforms.driver import functions, users


@dataclass(frozen=True)
class ResolveAliases(ModulePass):
    """Removes the copies that no read could miss, so that kernels read and write refs in place."""

    name = "resolve-aliases"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            block = function.body.block
            _share_refs(block)
            resolver = _Resolver(block, kernel.kernels(op))
            copies = [x for x in block.ops if isinstance(x, task.CopyOp)]
            # Reads first, since only then does a kernel show that it reads where it is to write.
            for copy in sorted(copies, key=lambda copy: _is_temporary(copy.reads[0])):
                resolver.resolve(copy)
            for launch in (x for x in block.ops if isinstance(x, task.LaunchOp)):
                if not set(launch.reads).isdisjoint(launch.writes):
                    resolver.kernels[launch.callee.root_reference.data].in_place = UnitAttr()


def _share_refs(block: Block) -> None:
    """One ref for each variable, before all else."""
    refs: dict[str, list[ge.RefOp]] = defaultdict(list)
    for op in block.ops:
        if isinstance(op, ge.RefOp):
            refs[op.variable_name].append(op)
    for first, *others in reversed(refs.values()):
        for other in others:
            other.result.replace_all_uses_with(first.result)
            block.erase_op(other)
        block.detach_op(first)
        assert block.first_op is not None
        block.insert_op_before(first, block.first_op)


def _is_temporary(value: SSAValue) -> bool:
    is_returned = any(isinstance(op, func.ReturnOp) for op in users(value))
    return isinstance(value.owner, task.AllocOp) and not is_returned


class _Resolver:
    def __init__(self, block: Block, kernels: dict[str, kernel.FuncOp]):
        self.block, self.kernels = block, kernels
        self.time = {op: position for position, op in enumerate(block.ops)}
        self.fences = [time for op, time in self.time.items() if isinstance(op, task.FaultCheckOp)]

    def resolve(self, copy: task.CopyOp) -> None:
        (source,), (destination,) = copy.reads, copy.writes
        if source is not destination:
            temporary, kept = sorted((source, destination), key=_is_temporary, reverse=True)
            is_alike = _is_temporary(temporary) and spec_of(source) == spec_of(destination)
            if not is_alike or not self._may_share(temporary, kept, copy):
                return
            self._merge(temporary, kept)
        self.block.erase_op(copy)

    def _may_share(self, temporary: SSAValue, kept: SSAValue, copy: task.CopyOp) -> bool:
        """Runs through the tasks, naming contents after the task that wrote them."""
        pair = {temporary, kept}
        apart: dict[SSAValue, object] = {temporary: None, kept: "initial"}
        shared: object = "initial"
        tasks = {op for value in pair for op in users(value) if isinstance(op, task.TaskOp)}
        assigns = (op for op in tasks if isinstance(op, task.CopyOp) and kept in op.writes)
        assigned = max(map(self.time.__getitem__, (copy, *assigns)))
        for op in sorted(tasks, key=self.time.__getitem__):
            reads, writes = pair.intersection(op.reads), pair.intersection(op.writes)
            needed = reads | writes if isinstance(op, task.LaunchOp) and op.partial else reads
            if any(apart[value] is not shared for value in needed) or len(writes) > 1:
                return False
            if writes and isinstance(op, task.CopyOp) and reads:
                apart[next(iter(writes))] = shared
            elif writes:
                is_early = any(self.time[op] < fence < assigned for fence in self.fences)
                if is_early and not isinstance(kept.owner, task.AllocOp):
                    return False
                if not self._may_write(op, kept, reads, writes):
                    return False
                apart[next(iter(writes))] = shared = op
        return _is_temporary(kept) or apart[kept] is shared

    def _may_write(
        self, op: task.TaskOp, kept: SSAValue, reads: set[SSAValue], writes: set[SSAValue]
    ) -> bool:
        if not isinstance(kept.type, RefType):
            return False
        if isinstance(op, task.PythonCallOp):  # it brings memory of its own
            return isinstance(kept.owner, task.AllocOp) and not reads and self._is_first(op, kept)
        if not isinstance(op, task.LaunchOp) or not reads:
            return True
        callee = self.kernels[op.callee.root_reference.data]
        pairs = zip(op.operands, callee.buffers, strict=True)
        accesses = [
            x for tensor, buffer in pairs if tensor in reads | writes for x in users(buffer)
        ]
        stores = [x for x in accesses if isinstance(x, kernel.StoreOp)]
        loads = [x for x in accesses if isinstance(x, kernel.LoadOp)]
        return all(_is_harmless(callee, load, store) for load in loads for store in stores)

    def _is_first(self, op: Operation, value: SSAValue) -> bool:
        return all(self.time[op] <= self.time[other] for other in users(value))

    def _merge(self, temporary: SSAValue, kept: SSAValue) -> None:
        alloc = temporary.owner
        assert isinstance(alloc, Operation)
        if isinstance(kept.owner, Operation) and self.time[kept.owner] > self.time[alloc]:
            self.block.insert_op_before(self.block.detach_op(kept.owner), alloc)
            self.time[kept.owner] = self.time[alloc]
        temporary.replace_all_uses_with(kept)
        self.block.erase_op(alloc)


def _is_harmless(function: kernel.FuncOp, load: kernel.LoadOp, store: kernel.StoreOp) -> bool:
    """Whether no point of the domain loads what another one stores."""
    if load.indices or store.indices or store.accumulate:
        return False
    if load.offset == store.offset:
        # Along an axis that it omits, other programs store what this one may still have to load.
        parallel = (x for x, extent in function.domain.items() if x[0] in "dmn" and extent != 1)
        return variables(store.offset).issuperset(parallel)
    twins = {axis: f"other_{axis}" for axis in function.domain}
    extents = function.domain | {twins[axis]: size for axis, size in function.domain.items()}
    gap = load.offset - substitute(store.offset, {axis: var(x) for axis, x in twins.items()})
    return is_nonnegative(gap - 1, extents) or is_nonnegative(-gap - 1, extents)
