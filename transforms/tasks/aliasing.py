"""Whether two buffers can be one, with every read still finding what it finds now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from transroad.dialects import kernel, task
from transroad.dialects.attributes import RefType
from transroad.transforms.analysis.effects import users


def is_temporary(value: SSAValue) -> bool:
    is_returned = any(isinstance(op, func.ReturnOp) for op in users(value))
    return isinstance(value.owner, task.AllocOp) and not is_returned


@dataclass
class AliasAnalysis:
    times: dict[Operation, int]
    """Each op's place in its function."""
    fences: Sequence[task.FenceTaskOp]
    kernels: Mapping[str, kernel.FuncOp]

    def may_share(self, temporary: SSAValue, kept: SSAValue, copy: task.CopyOp) -> bool:
        """Runs through the tasks that use either buffer, as if the two were one memory.

        A buffer is *current* while that memory holds what the buffer alone would hold. A write to
        one leaves only that one current, a copy between the two makes both so, and a task may read
        only what is current.
        """
        pair, current = {temporary, kept}, {kept}
        tasks = {op for value in pair for op in users(value) if isinstance(op, task.TaskOp)}
        assigns = [op for op in tasks if isinstance(op, task.CopyOp) and kept in op.writes]
        last_assign = max([copy, *assigns], key=self.times.__getitem__)
        for op in sorted(tasks, key=self.times.__getitem__):
            reads, writes = pair.intersection(op.reads), pair.intersection(op.writes)
            needed = reads | pair.intersection(_updated(op))
            if not needed <= current or len(writes) > 1:
                return False
            if writes and reads and isinstance(op, task.CopyOp):
                current |= writes
            elif writes:
                if self._is_seen_too_early(op, kept, last_assign):
                    return False
                if not self._may_write(op, kept, reads, writes):
                    return False
                current = writes
        return is_temporary(kept) or kept in current

    def _is_seen_too_early(self, write: Operation, kept: SSAValue, assign: Operation) -> bool:
        """A variable or an argument that is assigned after a fence must not change before it."""
        if isinstance(kept.owner, task.AllocOp):
            return False
        fences = (self.times[x] for x in self.fences if x.parent is write.parent)
        return any(self.times[write] < fence < self.times[assign] for fence in fences)

    def _may_write(
        self, op: task.TaskOp, kept: SSAValue, reads: set[SSAValue], writes: set[SSAValue]
    ) -> bool:
        """Whether `op` can write to the shared memory, which it may be reading too."""
        if not isinstance(kept.type, RefType):  # a caller's tensor that is only to be read
            return False
        if isinstance(op, task.PythonCallOp):  # it brings memory of its own
            is_first = all(self.times[op] <= self.times[other] for other in users(kept))
            return isinstance(kept.owner, task.AllocOp) and not reads and is_first
        if isinstance(op, task.ControlTaskOp):
            return not reads
        if not isinstance(op, task.LaunchOp) or not reads:
            return True
        callee = self.kernels[op.callee.root_reference.data]
        pairs = zip(op.operands, callee.buffers, strict=True)
        buffers = [buffer for tensor, buffer in pairs if tensor in reads | writes]
        accesses = [access for buffer in buffers for access in users(buffer)]
        stores = [x for x in accesses if isinstance(x, kernel.StoreOp)]
        loads = [x for x in accesses if isinstance(x, kernel.LoadOp)]
        return all(callee.are_independent(load, store) for load in loads for store in stores)


def _updated(op: task.TaskOp) -> Sequence[SSAValue]:
    """The buffers that it writes, and whose old contents matter."""
    if isinstance(op, task.ControlTaskOp):
        return op.updated
    return op.writes if isinstance(op, task.LaunchOp) and op.partial else ()
