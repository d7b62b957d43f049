"""A launch seen as rows, of which a strip can be computed by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from transroad.dialects import kernel, task
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.kernel.bounds import Interval, interval_of
from transroad.support.index import Size, evaluate, substitute, unflatten, var, variables
from transroad.support.utils.lazy import cached_property

START, BASE = var("s0"), var("s1")
"""A strip's first row, and the offset at which the strip that it reads begins."""


@dataclass(frozen=True)
class Rows:
    """The rows are a contraction's `m`, or else the leading axes as one."""

    launch: task.LaunchOp
    callee: kernel.FuncOp

    @staticmethod
    def of(launch: task.LaunchOp, callee: kernel.FuncOp) -> "Rows | None":
        """None unless its sizes are known, it has one result and it cannot fail."""
        is_plain = len(launch.writes) == 1 and not launch.partial and not callee.size_hints
        if (
            not is_plain
            or callee.schedules
            or any(x.indices for x in callee.find(kernel.IndexedOp))
        ):
            return None
        if callee.find(kernel.CheckOp) or "j" in callee.domain or 0 in callee.domain.values():
            return None
        return rows if (rows := Rows(launch, callee)).axes else None

    @cached_property
    def axes(self) -> list[str]:
        """Two kept axes stay, for a schedule's vectors and tiles."""
        kept = self.callee.axes_named("d")
        return ["m"] if "m" in self.callee.domain else kept[:-2] or kept[:1]

    @cached_property
    def extents(self) -> dict[str, int]:
        return {axis: evaluate(extent, {}) for axis, extent in self.callee.domain.items()}

    @property
    def count(self) -> int:
        return prod(self.extents[axis] for axis in self.axes)

    @property
    def result(self) -> SSAValue:
        return self.launch.writes[0]

    @cached_property
    def stride(self) -> int | None:
        """How many elements each row stores, if they are one run and the rows follow each other."""
        stride, rest = divmod(evaluate(spec_of(self.result).span, {}), self.count)
        for store in self.callee.find(kernel.StoreOp):
            inner = self._at(store.offset, row := var(self.axes[0])) - stride * row
            low, high = interval_of(inner, self._box(0, 0))
            if rest or str(row) in variables(inner) or low < 0 or high >= stride:
                return None
        return stride

    def needs(self, producer: "Rows", start: int, count: int) -> Interval:
        """The rows of `producer` that a strip loads. What lies outside them all is masked."""
        assert producer.stride
        box, row = self._box(start, start + count - 1), var(self.axes[0])
        spans = [interval_of(self._at(x.offset, row), box) for x in self._loads(producer.result)]
        ends = min(x.low for x in spans), max(x.high for x in spans)
        return Interval(*(min(max(end // producer.stride, 0), producer.count - 1) for end in ends))

    def shared_bytes(self) -> int:
        """Of the inputs that every strip reads whole, such as weights."""
        offsets = {x: [op.offset for op in self._loads(x)] for x in self.launch.reads}
        shared = [x for x, own in offsets.items() if variables(*own).isdisjoint(self.axes)]
        return sum(evaluate(spec_of(x).nbytes, {}) for x in shared)

    def strip(
        self, count: int, lengths: dict[SSAValue, int], first: Sequence[int]
    ) -> kernel.FuncOp:
        """A kernel for `count` rows. The tensors that have `lengths` hold only a strip.

        `first` are the sizes of its first launch.
        """
        function, row = self.callee.clone(), var(self.axes[0])
        tensors = dict(zip(function.buffers, self.launch.operands, strict=True))
        for op in function.find(kernel.IndexedOp):
            is_local = isinstance(op, kernel.AccessOp) and tensors[op.buffer] in lengths
            if is_local and isinstance(op, kernel.StoreOp):
                op.at = SizesAttr((self._at(op.offset, row),))
            else:
                moved = (self._at(x, row + START) for x in op.expressions)
                op.at = SizesAttr(tuple(x - BASE if is_local else x for x in moved))
        for buffer, tensor in tensors.items():
            if tensor in lengths:
                assert isinstance(buffer.type, kernel.BufferType)
                span = SizesAttr((lengths[tensor],))
                type = kernel.BufferType(buffer.type.element, span, SizesAttr(()))
                Rewriter.replace_value_with_new_type(buffer, type)
        kept = {x: n for x, n in self.callee.domain.items() if x not in self.axes[1:]}
        name, reads = function.sym_name.data, len(self.launch.reads)
        body = function.detach_region(0)
        made = kernel.FuncOp.of(name, function.kind, kept | {str(row): count}, first, reads, body)
        made.location = function.location
        return made

    def _at(self, expression: Size, row: Size) -> Size:
        index = unflatten(row, tuple(self.extents[axis] for axis in self.axes))
        return substitute(expression, dict(zip(self.axes, index, strict=True)))

    def _box(self, first: int, last: int) -> dict[str, Interval]:
        box = {axis: Interval(0, extent - 1) for axis, extent in self.extents.items()}
        return box | {self.axes[0]: Interval(first, last)}

    def _loads(self, tensor: SSAValue) -> list[kernel.LoadOp]:
        tensors = dict(zip(self.callee.buffers, self.launch.operands, strict=True))
        return [op for op in self.callee.find(kernel.LoadOp) if tensors[op.buffer] is tensor]
