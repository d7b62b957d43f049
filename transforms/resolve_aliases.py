"""Removes the copies that reads and assigns stand for, wherever nobody could tell.

A read's users may use the ref itself if nothing writes to it meanwhile. An assigned value's
producer may write straight into the ref if nobody still needs the old contents.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import kernel, task
from transroad.dialects.attributes import spec_of
from transroad.transforms.aliasing import storage
from transroad.transforms.driver import functions, users


@dataclass(frozen=True)
class ResolveAliases(ModulePass):
    """Lets kernels read and write refs in place."""

    name = "resolve-aliases"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            _Resolver(function.body.block, kernel.kernels(op)).run()


class _Resolver:
    def __init__(self, block: Block, kernels: dict[str, kernel.FuncOp]):
        self.block, self.kernels = block, kernels
        self.time = {op: position for position, op in enumerate(block.ops)}
        self.neighbours: dict[str | None, set[SSAValue]] = defaultdict(set)
        """The refs and arguments in each storage."""
        for value in (*block.args, *(result for op in block.ops for result in op.results)):
            if not isinstance(value.owner, task.AllocOp):
                self.neighbours[storage(value)].add(value)

    def run(self) -> None:
        for resolve in (self._read_in_place, self._write_in_place):
            for copy in [op for op in self.block.ops if isinstance(op, task.CopyOp)]:
                (source,), (destination,) = copy.reads, copy.writes
                if spec_of(source) == spec_of(destination):
                    resolve(copy, source, destination)

    def _read_in_place(self, copy: task.CopyOp, ref: SSAValue, value: SSAValue) -> None:
        if not _is_temporary(value) or isinstance(ref.owner, task.AllocOp):
            return
        if not self._is_touched(ref, self.time[copy], self._last_use(value) + 1, only_writes=True):
            self._merge(copy, value, ref)

    def _write_in_place(self, copy: task.CopyOp, value: SSAValue, ref: SSAValue) -> None:
        if not _is_temporary(value) or isinstance(ref.owner, task.AllocOp):
            return
        producer = min(users(value), key=self.time.__getitem__)
        start, end = self.time[producer], self.time[copy]
        if (
            isinstance(producer, task.LaunchOp)
            and self._may_overwrite(producer, value, ref)
            and not self._is_touched(ref, start, end, only_writes=False)
            and not self._is_touched(ref, end, self._last_use(value) + 1, only_writes=True)
        ):
            self._merge(copy, value, ref)

    def _last_use(self, value: SSAValue) -> int:
        return max(self.time[op] for op in users(value))

    def _is_touched(self, ref: SSAValue, start: int, end: int, only_writes: bool) -> bool:
        """Whether a task strictly between two times uses memory that `ref` may share."""
        return any(
            start < self.time[op] < end and (alias in op.writes or not only_writes)
            for alias in self.neighbours[storage(ref)]
            for op in _tasks(users(alias))
        )

    def _may_overwrite(self, launch: task.LaunchOp, value: SSAValue, ref: SSAValue) -> bool:
        """A kernel may write where it reads if each point loads only the element that it stores."""
        callee, aliases = self.kernels[launch.callee.string_value()], self.neighbours[storage(ref)]
        buffers = list(zip(launch.operands, callee.buffers, strict=True))
        stores = {x for tensor, b in buffers if tensor is value for x in _offsets(b)}
        shared = [(tensor, buffer) for tensor, buffer in buffers if tensor in aliases]
        return aliases.isdisjoint(launch.writes) and all(
            _is_same_ref(tensor, ref) and _offsets(buffer) == stores for tensor, buffer in shared
        )

    def _merge(self, copy: task.CopyOp, temporary: SSAValue, ref: SSAValue) -> None:
        self.block.erase_op(copy)
        alloc = temporary.owner
        assert isinstance(alloc, Operation)
        if isinstance(ref.owner, Operation) and self.time[ref.owner] > self.time[alloc]:
            self.block.insert_op_before(self.block.detach_op(ref.owner), alloc)
            self.time[ref.owner] = self.time[alloc]
        temporary.replace_all_uses_with(ref)
        self.block.erase_op(alloc)


def _is_temporary(value: SSAValue) -> bool:
    is_returned = any(isinstance(op, func.ReturnOp) for op in users(value))
    return isinstance(value.owner, task.AllocOp) and not is_returned


def _is_same_ref(a: SSAValue, b: SSAValue) -> bool:
    return a is b or (storage(a) is not None and storage(a) == storage(b))


def _tasks(ops: Iterable[Operation]) -> list[task.TaskOp]:
    return [op for op in ops if isinstance(op, task.TaskOp)]


def _offsets(buffer: SSAValue) -> set[object]:
    return {op.offset for op in users(buffer) if isinstance(op, kernel.AccessOp)}
