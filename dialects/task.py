"""The task dialect: what runs when, and in which memory.

Tensors have become storage. A function's tensor arguments can only be read; refs, which are
variables, mutated arguments and allocations, can also be written. A task lists its buffers as
`%read, ... -> %written, ...`. Tasks on one stream, which is 0 unless they name another, run in
program order. Events order those of different streams, as `dialects/ordering.py` defines.
"""

import sys
from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import (
    HasParent,
    MemoryAllocEffect,
    MemoryFreeEffect,
    MemoryReadEffect,
    MemoryWriteEffect,
    NoTerminator,
    RecursiveMemoryEffect,
)

from transroad.dialects.attributes import RefType, SizesAttr, spec_of
from transroad.dialects.syntax import CompactOp, RegionOp, number, ops_of, require
from transroad.dialects.traits import FixedLayouts
from transroad.support.dtypes import DType
from transroad.support.index import Size, is_nonnegative, round_up
from transroad.support.library_call import SEED_OPERATOR, SORT_OPERATOR

ALIGNMENT = 64

MOST_NUMBERS = {"stream": 64, "event": 1 << 20}


@irdl_op_definition
class ArenaOp(CompactOp):
    """How many bytes of working memory a call needs."""

    name = "task.arena"
    SUBJECT: ClassVar[str | None] = "size"
    size = prop_def(SizesAttr)
    traits = traits_def(MemoryAllocEffect())

    def verify_(self) -> None:
        require(len(self.size.data) == 1, "expected one size")


@irdl_op_definition
class AllocOp(CompactOp):
    """Storage at a byte `offset` in the arena, or without one, a new tensor on each call."""

    name = "task.alloc"
    offset = opt_prop_def(SizesAttr)
    result = result_def(RefType)
    traits = traits_def(MemoryAllocEffect())

    @property
    def size(self) -> Size:
        """The bytes that it takes in the arena."""
        return round_up(spec_of(self.result).nbytes, ALIGNMENT)

    @property
    def span(self) -> tuple[Size, Size]:
        assert self.offset is not None
        return self.offset.data[0], self.offset.data[0] + self.size

    def verify_(self) -> None:
        if self.offset:
            require(len(self.offset.data) == 1, "expected one offset")
            (start,) = self.offset.data
            is_negative = start < 0 if isinstance(start, int) else is_nonnegative(-1 - start)
            require(not is_negative, "an offset cannot be negative")


def is_fresh(buffer: SSAValue) -> bool:
    """Whether it is a new tensor on each call, which the call may free."""
    return isinstance(buffer.owner, AllocOp) and buffer.owner.offset is None


@irdl_op_definition
class StatusOp(CompactOp):
    """How many status words a call needs: one for each launch of a kernel that has checks."""

    name = "task.status"
    SUBJECT: ClassVar[str | None] = "words"
    words = prop_def(IntegerAttr)
    traits = traits_def(MemoryAllocEffect())


@irdl_op_definition
class DeallocOp(CompactOp):
    """Frees tensors that PyTorch or the host gave, right after a task that calls Python."""

    name = "task.dealloc"
    buffers = var_operand_def(RefType)
    traits = traits_def(MemoryFreeEffect())

    def verify_(self) -> None:
        follows_a_call = isinstance(self.prev_op, PythonCallOp | FenceTaskOp)
        require(follows_a_call, "it stands right after a task that calls Python")
        require(all(map(is_fresh, self.buffers)), "it frees only a task.alloc that has no offset")


class TaskOp(CompactOp):
    """Work for a stream: `%read, ... -> %written, ...`."""

    buffers = var_operand_def()
    read_count = prop_def(IntegerAttr)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    @classmethod
    def between(
        cls, reads: Sequence[SSAValue], writes: Sequence[SSAValue], **properties: Attribute | None
    ) -> Self:
        return cls.of([*reads, *writes], read_count=number(len(reads)), **properties)

    @property
    def reads(self) -> Sequence[SSAValue]:
        return self.operands[: self.read_count.value.data]

    @property
    def writes(self) -> Sequence[SSAValue]:
        return self.operands[self.read_count.value.data :]

    def verify_(self) -> None:
        is_storage = all(isinstance(buffer.type, RefType) for buffer in self.writes)
        require(is_storage, "only a ref can be written")


@irdl_op_definition
class LaunchOp(TaskOp):
    """Runs a generated kernel. A `partial` one keeps what it does not overwrite.

    A check that fails writes its number to the word `status`, which ends the call.
    """

    name = "task.launch"
    SUBJECT: ClassVar[str | None] = "callee"
    callee = prop_def(SymbolRefAttr)
    sizes = opt_prop_def(SizesAttr)
    partial = opt_prop_def(UnitAttr)
    status = opt_prop_def(IntegerAttr)
    stream = opt_prop_def(IntegerAttr)

    def verify_(self) -> None:
        super().verify_()
        _check_number(self.stream, "stream")


@irdl_op_definition
class LibraryCallOp(TaskOp):
    """Runs a PyTorch operator, as `ge.library` describes it."""

    name = "task.library"
    SUBJECT: ClassVar[str | None] = "operator"
    operator = prop_def(StringAttr)
    arguments = prop_def(StringAttr)
    sizes = opt_prop_def(SizesAttr)
    vendor = opt_prop_def(UnitAttr)

    @property
    def takes_any_values(self) -> bool:
        """Whether it is sure to run harmlessly on what a failed kernel has left."""
        return self.vendor is not None or self.operator.data in (SEED_OPERATOR, SORT_OPERATOR)

    @property
    def is_custom(self) -> bool:
        return not self.operator.data.startswith(("aten.", "prims."))


@irdl_op_definition
class HostCallOp(TaskOp):
    """Runs a function on the host, as `ge.host` describes it."""

    name = "task.host"
    SUBJECT: ClassVar[str | None] = "function"
    function = prop_def(StringAttr)
    sizes = opt_prop_def(SizesAttr)


@irdl_op_definition
class CollectiveOp(TaskOp):
    """Sums tensors over all ranks, as `ge.all_reduce` describes it.

    One that is `overlapped` goes on beside the tasks after it, until the next `task.fence`.
    """

    name = "task.all_reduce"
    SUBJECT: ClassVar[str | None] = "group"
    group = prop_def(StringAttr)
    declared = opt_prop_def(UnitAttr)
    overlapped = opt_prop_def(UnitAttr)

    @property
    def may_overlap(self) -> bool:
        """Whether a fence comes before any use of its sums."""
        users = {use.operation for buffer in self.writes for use in buffer.uses}
        op = self.next_op
        while op is not None and users.isdisjoint(op.walk()):
            if isinstance(op, FenceTaskOp):
                return True
            op = op.next_op
        return False

    def verify_(self) -> None:
        super().verify_()
        is_safe = not self.overlapped or self.may_overlap
        require(is_safe, "a task.fence must come before any use of overlapped sums")


@irdl_op_definition
class FenceTaskOp(TaskOp):
    """Ends the call if a kernel before it has found a fault. `final` is as for `ge.fence`."""

    name = "task.fence"
    final = opt_prop_def(UnitAttr)


@irdl_op_definition
class BindTaskOp(TaskOp):
    """Reads a size back for the calls after it, as `ge.bind` describes it."""

    name = "task.bind"
    SUBJECT: ClassVar[str | None] = "symbol"
    symbol = prop_def(StringAttr)


class ControlTaskOp(TaskOp):
    """Runs a later function of the module on its buffers, and with the symbols in `sizes`."""

    SUBJECT: ClassVar[str | None] = "callee"
    callee = prop_def(SymbolRefAttr)
    sizes = opt_prop_def(SizesAttr)
    traits = traits_def(FixedLayouts())

    @property
    def callees(self) -> list[str]:
        names = (x for x in self.properties.values() if isinstance(x, SymbolRefAttr))
        return [name.root_reference.data for name in names]

    @property
    def arguments(self) -> Sequence[SSAValue]:
        return self.operands

    @property
    def updated(self) -> Sequence[SSAValue]:
        """The buffers that it writes, and also reads."""
        return self.writes


@irdl_op_definition
class IfTaskOp(ControlTaskOp):
    """Runs `callee` on its other buffers if the first holds true, and `otherwise` if not.

    The first `outputs` that it writes are overwritten whole.
    """

    name = "task.if"
    otherwise = prop_def(SymbolRefAttr)
    outputs = prop_def(IntegerAttr)

    @property
    def arguments(self) -> Sequence[SSAValue]:
        return self.operands[1:]

    @property
    def updated(self) -> Sequence[SSAValue]:
        return self.writes[self.outputs.value.data :]

    def verify_(self) -> None:
        super().verify_()
        _check_flag(self.reads)


@irdl_op_definition
class WhileTaskOp(ControlTaskOp):
    """Runs `callee` for as long as the first buffer that it writes holds true."""

    name = "task.while"

    def verify_(self) -> None:
        super().verify_()
        _check_flag(self.writes)


@irdl_op_definition
class CallTaskOp(ControlTaskOp):
    """Runs `callee`, whose memory is planned for the sizes of that moment. Its results are new."""

    name = "task.call"
    outputs = var_result_def()


def _check_flag(buffers: Sequence[SSAValue]) -> None:
    is_flag = buffers and (spec_of(buffers[0]).dtype, spec_of(buffers[0]).shape) == (DType.bool, ())
    require(is_flag, "expected a scalar bool to decide")


PythonCallOp = LibraryCallOp | HostCallOp | CollectiveOp
"""Tasks that call Python, and whose results lie in memory that it allocates."""


@irdl_op_definition
class CopyOp(TaskOp):
    """Copies a tensor into storage of any layout."""

    name = "task.copy"

    def verify_(self) -> None:
        super().verify_()
        require(len(self.reads) == len(self.writes) == 1, "expected %source -> %destination")
        old, new = map(spec_of, self.operands)
        require((old.dtype, old.shape) == (new.dtype, new.shape), f"cannot copy {old} to {new}")


class EventOp(CompactOp):
    SUBJECT: ClassVar[str | None] = "event"
    event = prop_def(IntegerAttr)
    stream = opt_prop_def(IntegerAttr)
    traits = traits_def(MemoryWriteEffect())

    @property
    def number(self) -> int:
        return self.event.value.data

    def verify_(self) -> None:
        _check_number(self.event, "event")
        _check_number(self.stream, "stream")


@irdl_op_definition
class RecordOp(EventOp):
    """The event happens when all earlier tasks of this stream are done."""

    name = "task.record"


@irdl_op_definition
class WaitOp(EventOp):
    """Later tasks of this stream start only when the event has happened."""

    name = "task.wait"


@irdl_op_definition
class BarrierOp(CompactOp):
    """Later launches of an overlapped segment start only when all earlier ones are done."""

    name = "task.barrier"
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        parent = self.parent_op()
        require(
            isinstance(parent, SegmentOp) and parent.overlapped, "it needs an overlapped segment"
        )


@irdl_op_definition
class SegmentOp(RegionOp):
    """Launches and events that run with no Python: as one native call, or one CUDA graph.

    In one that is `overlapped`, all the launches between two barriers may run side by side.
    """

    name = "task.segment"
    overlapped = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect(), HasParent(func.FuncOp))

    def verify_(self) -> None:
        require(not self.body.block.args, "it has no arguments")
        for op in self.body.ops:
            require(isinstance(op, LaunchOp | EventOp | BarrierOp), f"it cannot hold {op.name}")


def _check_number(number: IntegerAttr | None, what: str) -> None:
    is_valid = number is None or 0 <= number.value.data < MOST_NUMBERS[what]
    require(is_valid, f"{what}s are numbered from 0 to {MOST_NUMBERS[what] - 1}")


TASK = Dialect("task", ops_of(sys.modules[__name__]))
