"""Evaluates a kernel's body at a point of its domain, or at a vector of neighbouring points."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import groupby

from xdsl.dialects.builtin import i8
from xdsl.ir import Operation, SSAValue

from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.bytes import ByteLanes
from transroad.codegen.native.llvm.scalar_ops import (
    COMBINERS,
    Combiner,
    from_memory,
    memory_type,
    scalar_op,
    to_memory,
    widened,
)
from transroad.codegen.native.llvm.values import I32, Register, shaped
from transroad.dialects import kernel
from transroad.dialects.kernel.access import LANE, producers
from transroad.support.index import Size, substitute


def _both(a: Register | None, b: Register | None) -> Register | None:
    return a & b if a and b else a or b


class Point:
    """Some axes have positions. One that includes `LANE` makes values along that axis vectors."""

    def __init__(
        self,
        code: Code,
        function: kernel.FuncOp,
        status: Register | None,
        values: Mapping[SSAValue, Register],
        position: Mapping[str, Size],
        mask: Register | None = None,
    ):
        self.code, self.function, self.status = code, function, status
        self.position, self.mask = position, mask
        self.values = dict(values)
        """What is known here: the buffers, and all that has been evaluated."""

    def at(self, mask: Register | None = None, /, **position: Size) -> Point:
        """This point with more axes fixed. `mask` gives the lanes that lie inside the domain."""
        position = {**self.position, **position}
        mask = _both(self.mask, mask)
        return Point(self.code, self.function, self.status, self.values, position, mask)

    def given(self, value: SSAValue, result: Register) -> Point:
        self.values[value] = result
        return self

    def get(self, value: SSAValue) -> Register:
        todo = [value]
        while todo:
            op = todo[-1].owner
            if todo[-1] in self.values:
                todo.pop()
            elif isinstance(op, Operation):
                missing = [operand for operand in op.operands if operand not in self.values]
                todo += missing
                if not missing:
                    self.values[todo.pop()] = self._evaluate(op)
        return self.values[value]

    def floats(self, value: SSAValue) -> Register:
        """A full vector of float32, with zeros outside the domain."""
        vector = widened(self.get(value)).spread(self.code.lanes)
        return self.mask.select(vector, 0.0) if self.mask else vector

    def hoist(self, values: Iterable[SSAValue], along: Mapping[SSAValue, frozenset[str]]) -> None:
        """Evaluates here the parts of `values` that the loops to come do not change."""
        for op in producers(values):
            if along[op.results[0]] <= self.position.keys():
                self.get(op.results[0])

    def store(self, stores: Sequence[kernel.StoreOp]) -> None:
        """Loads all that is needed first, so that an output may be an input."""
        for operand in (operand for op in stores for operand in op.operands):
            self.get(operand)
        for op in stores:
            value = to_memory(self.values[op.value], op.value.type)
            apart = None if op.accumulate or op.mask else self._bytes_apart(op)
            if apart and apart.store(value.spread(self.code.lanes)):
                continue
            address, lanes, mask = self._access(op)
            if op.accumulate:
                combine = COMBINERS[op.combiner.data if op.combiner else "sum"]
                self._combine(combine, address, value.spread(lanes), mask)
                continue
            if value.lanes and not lanes:  # an offset leaves out an axis of size 1
                value = value.lane(0)
            if mask and not mask.lanes:  # a branch is much cheaper than a masked store
                with self.code.when(mask):
                    address.store(value.spread(lanes))
            else:
                address.store(value.spread(lanes), mask)

    def _combine(
        self, combine: Combiner, address: Register, value: Register, mask: Register | None
    ) -> None:
        """Lanes that may share a place take turns. No two items share one."""
        if not address.lanes:
            with self.code.when(mask) if mask and not mask.lanes else nullcontext():
                mask = mask if mask and mask.lanes else None
                address.store(combine(address.load(value.type, mask), value), mask)
            return
        for lane in range(address.lanes):
            own = mask and mask.spread(address.lanes).lane(lane)
            self._combine(combine, address.lane(lane), value.lane(lane), own)

    def address(self, load: SSAValue) -> tuple[Register, Register | None]:
        """Where `load` reads at this point, and whether it does."""
        assert isinstance(load.owner, kernel.LoadOp)
        for operand in load.owner.inputs:
            self.get(operand)
        address, _, mask = self._access(load.owner)
        return address, mask

    def place_of(self, op: kernel.AccessOp) -> Register:
        """The address of one that has no mask and no loaded index."""
        return self._access(op)[0]

    def prefetch(self, value: SSAValue) -> None:
        for op in producers([value]):
            if isinstance(op, kernel.LoadOp) and not op.mask and self.values.keys() >= {*op.inputs}:
                address, _, _ = self._access(op)
                if not address.lanes:
                    address.prefetch()

    def _expressions(self, op: kernel.IndexedOp) -> list[Size]:
        loaded = {name: self.code.name(self.values[x]) for name, x in op.indices.items()}
        names = {**self.position, **loaded}
        return [substitute(expression, names, self.code.extents) for expression in op.expressions]

    def _own_mask(self, op: kernel.IndexedOp) -> Register | None:
        return None if op.mask is None else self.values[op.mask]

    def _access(self, op: kernel.AccessOp) -> tuple[Register, int | None, Register | None]:
        """The address, the number of lanes, and the mask."""
        (offset,), mask, code = self._expressions(op), self._own_mask(op), self.code
        assert isinstance(op.buffer.type, kernel.BufferType)
        buffer, element = self.values[op.buffer], memory_type(op.buffer.type.element)
        adds = isinstance(op, kernel.StoreOp) and op.accumulate  # then every lane counts
        if code.is_uniform(offset) and not (mask and mask.lanes) and not adds:
            return buffer.offset(code.index(offset), element), None, mask
        if code.is_uniform(first := offset - LANE):
            address = buffer.offset(code.index(first), element)
        else:
            address = buffer.offset(code.index(offset).spread(code.lanes), element)
        return address, code.lanes, _both(mask, self.mask)

    def _bytes_apart(self, op: kernel.AccessOp) -> ByteLanes | None:
        """For a whole vector of bytes that are not adjacent."""
        assert isinstance(op.buffer.type, kernel.BufferType)
        own_mask = self._own_mask(op)
        if op.buffer.type.element != i8 or self.mask or (own_mask and own_mask.lanes):
            return None
        (offset,) = self._expressions(op)
        if self.code.is_uniform(offset - LANE):
            return None
        return ByteLanes.of(self.code, self.values[op.buffer], offset)

    def _load(self, op: kernel.LoadOp) -> Register:
        code, element = self.code, memory_type(op.result.type)
        (offset,) = self._expressions(op)
        if code.is_uniform(first := offset + LANE - (code.lanes - 1)):  # it runs backwards
            backwards, mask = range(code.lanes)[::-1], _both(self._own_mask(op), self.mask)
            mask = mask and mask.spread(code.lanes).shuffle(backwards)
            address = self.values[op.buffer].offset(code.index(first), element)
            return address.load(shaped(element, code.lanes), mask).shuffle(backwards)
        if repeated := self._load_repeated(op, offset):
            return repeated
        address, lanes, mask = self._access(op)
        if (own := self._own_mask(op)) and not own.lanes and not address.lanes:
            # To read zeros elsewhere costs one scalar move, where a masked load needs a mask.
            address, mask = own.select(address, code.zeros()), self.mask if lanes else None
        return address.load(shaped(element, lanes), mask)

    def _load_repeated(self, op: kernel.LoadOp, offset: Size) -> Register | None:
        """Where runs of lanes have one offset, as a group's filters do, each is one broadcast."""
        code, element, own = self.code, memory_type(op.result.type), self._own_mask(op)
        if code.is_uniform(offset) or code.is_uniform(offset - LANE) or (own and own.lanes):
            return None
        offsets = [substitute(offset, {str(LANE): lane}) for lane in range(code.lanes)]
        runs = [next(lanes) for _, lanes in groupby(range(code.lanes), offsets.__getitem__)]
        if len(runs) > code.lanes // 2 or not all(map(code.is_uniform, offsets)):
            return None
        result = None
        for first in runs:
            address = self.values[op.buffer].offset(code.index(offsets[first]), element)
            if mask := _both(own, self.mask and self.mask.lane(first)):
                address = mask.select(address, code.zeros())
            run = address.load(element).spread(code.lanes)
            picks = [lane + code.lanes * (lane >= first) for lane in range(code.lanes)]
            result = result.shuffle(picks, run) if result else run
        return result

    def _evaluate(self, op: Operation) -> Register:
        if isinstance(op, kernel.LoadOp):
            assert isinstance(op.buffer.type, kernel.BufferType)
            span, apart = op.buffer.type.span.data[0], self._bytes_apart(op)
            if apart and (loaded := apart.load(span, self._own_mask(op))):
                return loaded
            return from_memory(self._load(op), op.result.type)
        if not isinstance(op, kernel.IndexedOp):
            return scalar_op(self.code, op, [self.values[operand] for operand in op.operands])
        value, *end = map(self.code.index, self._expressions(op))
        mask = self._own_mask(op)
        if isinstance(op, kernel.ApplyOp):
            return mask.select(value, 0) if mask else value
        inside = value.compare("<", end[0], unsigned=True)
        if isinstance(op, kernel.CheckOp):
            self._report(op, ~inside & mask if mask else ~inside)
        return inside & mask if mask else inside

    def _report(self, op: kernel.CheckOp, fails: Register) -> None:
        assert self.status is not None
        with self.code.when((fails & self.mask if self.mask else fails).any()):
            ordinal = self.function.find(kernel.CheckOp).index(op) + 1
            # The first fault is kept: the zero that stands in for its result may cause others.
            with self.code.when(self.status.load(I32).compare("==", 0)):
                self.status.store(self.code.number(ordinal, I32))
