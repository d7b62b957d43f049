"""Decides which roots share a kernel, and the order of kernels and effects.

A group has a domain, and each member has one element for each point of it (or for each row, after
a reduction). A root joins a group that it depends on if it needs, at each point, only the members'
elements at that same point, and if joining closes no cycle.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.syntax import stream_label
from transroad.support.index import Index, Shape, axes, by_axis, simplify, variables
from transroad.transforms.analysis.effects import effects_of, is_computed

MAX_MEMBERS = 64
"""Bounds the size of a kernel, and so the time to compile it."""


@dataclass(eq=False)
class OrderNode:
    """Something that runs: a group, or an op with effects."""

    op: Operation
    """The op itself, or the group's first."""
    before: dict[OrderNode, None] = field(default_factory=dict)
    after: list[OrderNode] = field(default_factory=list)

    def follow(self, steps: Iterable[OrderNode]) -> None:
        for step in steps:
            if step is not self and step not in self.before:
                self.before[step] = None
                step.after.append(self)

    def precedes_any(self, steps: set[OrderNode]) -> bool:
        seen, todo = set(), [self] if steps else []
        while todo:
            for step in todo.pop().after:
                if step in steps:
                    return True
                if step not in seen:
                    seen.add(step)
                    todo.append(step)
        return False


@dataclass(eq=False)
class FusionGroup(OrderNode):
    shape: Shape = ()
    """The domain, whose axes are `d0, d1, ...`."""
    reduced: frozenset[str] | None = None
    members: dict[SSAValue, Index] = field(default_factory=dict)
    """Each root, with the index of its element at a point of the domain."""
    sources: dict[ge.ReduceOp, Index] = field(default_factory=dict)
    """Likewise for what each reduction combines."""
    refusal: str | None = None
    """Why its first op joined none of the groups that it reads from."""

    @staticmethod
    def around(op: Operation) -> FusionGroup:
        """A group whose domain suits `op`."""
        covered = op.source if isinstance(op, ge.ReduceOp) else op.results[0]
        shape = spec_of(op.updates if isinstance(op, ge.ScatterOp) else covered).shape
        group = FusionGroup(op, shape=shape)
        group.add(op, group.simplified(axes(len(shape))))
        return group

    def simplified(self, index: Index) -> Index:
        extents = by_axis(self.shape)
        return tuple(simplify(coordinate, extents) for coordinate in index)

    def add(self, op: Operation, index: Index) -> None:
        if isinstance(op, ge.ReduceOp):
            self.sources[op] = index
            self.reduced = variables(*(index[axis] for axis in op.reduced)) & self.axes
            index = tuple(0 if axis in op.reduced else i for axis, i in enumerate(index))
        for result in op.results:
            self.members[result] = index[: spec_of(result).rank]

    @property
    def axes(self) -> frozenset[str]:
        return frozenset(name for name, size in by_axis(self.shape).items() if size != 1)

    def can_reduce(self, op: ge.ReduceOp, index: Index) -> bool:
        """Whether `op`, with its source at `index`, combines exactly the points of one row."""
        inner = variables(*(index[axis] for axis in op.reduced)) & self.axes
        outer = variables(*(i for axis, i in enumerate(index) if axis not in op.reduced))
        is_row = inner.isdisjoint(outer) and self.axes <= inner | outer
        is_open = not isinstance(self.op, ge.MatrixOp)
        return is_row and is_open and self.reduced in (None, inner)


class Grouping:
    def __init__(self, block: Block, roots: set[SSAValue]):
        self.roots = roots
        self._mixed: set[Operation] = set()
        """The ops that have a `ge.mix` inlined."""
        self.steps: dict[OrderNode, int] = {}
        """Each step, with its place in program order."""
        self.producer: dict[SSAValue, OrderNode] = {}
        self.stored: set[SSAValue] = set()
        """The roots that are used outside their group."""
        self._last_write: dict[ge.Storage, list[OrderNode]] = {}
        self._reads_since: dict[ge.Storage, list[OrderNode]] = {}
        self._last_effect: list[OrderNode] = []
        self._fence: list[OrderNode] = []
        """The latest, if any. What comes after it joins no earlier group."""
        for op in block.ops:
            inlined = (x.owner for x in op.operands if x not in roots)
            has_mix = bool(self._mixed) and not self._mixed.isdisjoint(inlined)
            if isinstance(op, ge.MixOp) or (has_mix and is_computed(op)):
                self._mixed.add(op)
            if not is_computed(op):
                self._add_effect(op)
            elif op.results[0] in roots:
                self._add_root(op)

    def schedule(self) -> list[OrderNode]:
        """Program order, except that a step brings forward what it needs."""
        done: dict[OrderNode, None] = {}
        todo = list(reversed(self.steps))
        while todo:
            waiting = [step for step in todo[-1].before if step not in done]
            if waiting:
                todo += reversed(waiting)
            else:
                done.setdefault(todo.pop())
        return list(done)

    def _add_effect(self, op: Operation) -> None:
        step = OrderNode(op)
        self.steps[step] = len(self.steps)
        effects = effects_of(op)
        for storage in effects.reads | effects.writes:
            step.follow(self._last_write.get(storage, ()))
        for storage in effects.writes:
            step.follow(self._reads_since.pop(storage, ()))
            self._last_write[storage] = [step]
        for storage in effects.reads:
            self._reads_since.setdefault(storage, []).append(step)
        if isinstance(op, ge.FenceOp):
            step.follow(self.steps)
            self._fence = [step]
        if effects.is_ordered:
            step.follow(self._last_effect)
            self._last_effect = [step]
        self._connect(op, step, op.operands)

    def _add_root(self, op: Operation) -> None:
        inputs = self._inputs(op)
        producers = list(dict.fromkeys(self.producer[v] for v in inputs if v in self.producer))
        refusals = []
        # Later groups are less likely to have others waiting for them.
        candidates = sorted(producers, key=self.steps.__getitem__, reverse=True)
        for group in dict.fromkeys([*candidates, *self._twins(op)]):
            if isinstance(group, FusionGroup):
                place = self._place(op, group)
                if not isinstance(place, str) and group.precedes_any(set(producers) - {group}):
                    place = "it also needs a kernel that has to run in between"
                if not isinstance(place, str):
                    group.add(op, place)
                    break
                refusals.append(f"{op.name} after {group.op.name}: {place}")
        else:
            group = FusionGroup.around(op)
            group.refusal = next(iter(refusals), None)
            self.steps[group] = len(self.steps)
        self._connect(op, group, inputs)

    def _twins(self, op: Operation) -> Iterator[OrderNode]:
        """The groups that reduce the same rows as `op`: a minimum and a maximum share one pass."""
        if isinstance(op, ge.ReduceOp):
            for other in (use.operation for use in op.source.uses):
                is_twin = isinstance(other, ge.ReduceOp) and other.reduced == op.reduced
                if is_twin and other.results[0] in self.producer:
                    yield self.producer[other.results[0]]

    def _connect(self, op: Operation, step: OrderNode, inputs: Iterable[SSAValue]) -> None:
        outside = [value for value in inputs if self.producer.get(value, step) is not step]
        step.follow(self.producer[value] for value in outside)
        self.stored.update(outside)
        self.producer.update(dict.fromkeys(op.results, step))

    def _is_inlined(self, value: SSAValue) -> bool:
        return is_computed(value.owner) and value not in self.roots

    def _inputs(self, op: Operation) -> list[SSAValue]:
        """The roots and stored values that `op` is computed from."""
        seen: dict[SSAValue, None] = {}
        todo = list(op.operands)
        while todo:
            if (value := todo.pop()) not in seen:
                seen[value] = None
                if self._is_inlined(value) and isinstance(value.owner, Operation):
                    todo += value.owner.operands
        return [value for value in seen if not self._is_inlined(value)]

    def _place(self, op: Operation, group: FusionGroup) -> Index | str:
        """The index at which `op`, or a reduction's source, is computed in `group`. Or why not."""
        if isinstance(op, ge.MatrixOp | ge.ScatterOp):
            return "it needs its operands whole, in memory"
        if isinstance(group.op, ge.ScatterOp):
            return "a scatter computes only some elements"
        if op in self._mixed or (group.op in self._mixed and isinstance(op, ge.ReduceOp)):
            return "a transform of Winograd's method works on whole tiles"
        if len(group.members) >= MAX_MEMBERS:
            return "that kernel is as large as one may be"
        if stream_label(op) != stream_label(group.op):
            return "they run on different streams"
        if any(group in fence.before for fence in self._fence):
            return "a fence lies between them"
        refusal = "it reads elements that the kernel computes at other points"
        for index in dict.fromkeys(self._guesses(op, group, set())):
            if isinstance(op, ge.ReduceOp) and not group.can_reduce(op, index):
                refusal = "that kernel does not work through the rows that it combines"
            elif self._agrees(op, index, group, set()):
                return index
        return refusal

    def _guesses(self, op: Operation, group: FusionGroup, seen: set[SSAValue]) -> Iterator[Index]:
        """Carries the members' indices forward to `op`, through ops that keep elements apart."""
        if isinstance(op, ge.ReduceOp):
            yield from (i for r, i in group.sources.items() if r.source is op.source)
        if isinstance(op, ge.BroadcastOp):
            shape = spec_of(op.result).shape
            yield from (i for r, i in group.sources.items() if spec_of(r.source).shape == shape)
        elif isinstance(op, ge.ElementwiseOp | ge.BijectiveViewOp | ge.ReduceOp):
            for value in op.operands:
                found: Iterable[Index] = ()
                if value in group.members:
                    found = [group.members[value]]
                elif self._is_inlined(value) and value not in seen:
                    assert isinstance(value.owner, Operation)
                    seen.add(value)
                    found = self._guesses(value.owner, group, seen)
                for index in found:
                    if isinstance(op, ge.BijectiveViewOp):
                        index = group.simplified(op.result_index(index))
                    yield index

    def _agrees(
        self, op: Operation, index: Index | None, group: FusionGroup, seen: set[object]
    ) -> bool:
        """Whether `op` at `index` reads members only where they are. None is an unknown index."""
        if index is not None and isinstance(op, ge.ViewOp):
            index = group.simplified(op.source_index(index))
        for value in op.operands:
            is_moved = isinstance(op, ge.ConcatOp | ge.WindowOp | ge.MixOp | ge.DecodeOp) or (
                isinstance(op, ge.GatherOp) and value is op.source
            )
            at = None if is_moved else index
            if value in group.members and at != group.members[value]:
                return False
            if self._is_inlined(value) and (value, at) not in seen:
                assert isinstance(value.owner, Operation)
                seen.add((value, at))
                if not self._agrees(value.owner, at, group, seen):
                    return False
        return True
