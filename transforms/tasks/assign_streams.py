"""Puts independent launches on separate streams, and orders them with as few events as will do."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge, task
from transroad.dialects.ordering import Clock, ends_segment, joined
from transroad.dialects.syntax import number, stream_label, where
from transroad.support.errors import Error
from transroad.transforms.tasks.blocks import flat_blocks


@dataclass(frozen=True)
class AssignStreams(ModulePass):
    """Puts independent launches on separate streams, with as few events as will do.

    Launches with one label share a stream, and no others use it.
    """

    name = "assign-streams"
    streams: int = 4
    """The most to use. When they run out, labels share."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.streams < 1:
            raise Error(f"assign-streams needs at least one stream, not {self.streams}")
        for block in flat_blocks(op, self.name):
            for inner in block.ops:
                if isinstance(inner, task.ArenaOp | task.EventOp):
                    message = f"{inner.name} shows that streams or memory are planned already"
                    raise Error(message, where=where(inner), hint="run assign-streams once, first")
            if self.streams > 1:
                _Scheduler(block, min(self.streams, task.MOST_NUMBERS["stream"])).run()


@dataclass(eq=False)
class _Placement:
    op: Operation | None
    """None is the function's start."""
    stream: int
    time: int
    clock: Clock
    """Includes the node itself."""
    event: int | None = None

    def is_known_to(self, clock: Clock) -> bool:
        return clock.get(self.stream, -1) >= self.time


class _Scheduler:
    def __init__(self, block: Block, limit: int):
        self.block, self.limit = block, limit
        self.labels: dict[str | None, int] = {}
        self.free: list[int] = []
        """The streams of launches that have no label."""
        self.events = self.time = 0
        self._begin_segment(_Placement(None, 0, 0, {0: 0}))

    def _begin_segment(self, start: _Placement) -> None:
        self.start, self.tails = start, {0: start}
        self.writer: dict[object, _Placement] = {}
        self.readers: dict[object, list[_Placement]] = defaultdict(list)

    def run(self) -> None:
        for op in list(self.block.ops):
            if ends_segment(op):
                self._begin_segment(self._place(op, 0, list(self.tails.values())))
            elif isinstance(op, task.LaunchOp):
                self._launch(op)

    def _launch(self, op: task.LaunchOp) -> None:
        reads, writes = ([ge.storage_of(x) for x in side] for side in (op.reads, op.writes))
        needed = [self.start, *(self.writer[x] for x in (*reads, *writes) if x in self.writer)]
        needed += [reader for x in writes for reader in self.readers.pop(x, ())]
        stream = self._choose(stream_label(op), needed)
        op.stream = number(stream) if stream else None  # type: ignore[assignment]
        node = self._place(op, stream, needed)
        self.writer.update(dict.fromkeys(writes, node))
        for storage in reads:
            self.readers[storage].append(node)

    def _choose(self, label: str | None, needed: Sequence[_Placement]) -> int:
        used = len(self.labels) + len(self.free)
        if label is not None:
            return self.labels.setdefault(label, used % self.limit)
        # A stream costs nothing if this launch has to wait for all that is on it anyway.
        tails = {stream: self.tails.get(stream, self.start) for stream in self.free}
        idle = [s for s, tail in tails.items() if any(tail.is_known_to(x.clock) for x in needed)]
        if idle:
            return max(idle, key=lambda stream: (tails[stream] in needed, tails[stream].time))
        if used < self.limit or not self.free:
            self.free.append(used % self.limit)
            return self.free[-1]
        return min(tails, key=lambda stream: tails[stream].time)

    def _place(self, op: Operation, stream: int, needed: Sequence[_Placement]) -> _Placement:
        """Latest first, since to wait for a launch is also to wait for all that it waited for."""
        clock = self.tails[stream].clock if stream in self.tails else {}
        for node in sorted(needed, key=lambda node: -node.time):
            if not node.is_known_to(clock):
                self._insert(task.WaitOp, self._event_after(node), stream, InsertPoint.before(op))
                clock = joined(clock, node.clock)
        self.time += 1
        self.tails[stream] = _Placement(op, stream, self.time, clock | {stream: self.time})
        return self.tails[stream]

    def _event_after(self, node: _Placement) -> int:
        if node.event is None:
            node.event, self.events = self.events, self.events + 1
            point = InsertPoint.after(node.op) if node.op else InsertPoint.at_start(self.block)
            self._insert(task.RecordOp, node.event, node.stream, point)
        return node.event

    @staticmethod
    def _insert(kind: type[task.EventOp], event: int, stream: int, point: InsertPoint) -> None:
        op = kind.of(event=number(event), stream=number(stream) if stream else None)
        Rewriter.insert_op(op, point)
