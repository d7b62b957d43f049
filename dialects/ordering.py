"""What streams, events and barriers promise about the order of tasks, and the proof that it is
enough.

A task that needs Python ends a segment, as a function's return does. It runs on stream 0, after all
that stands before it and before all that follows.
"""

from collections import defaultdict

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from transroad.dialects import ge, task
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import is_at_least

START = -1
"""The time of the function's start."""

Clock = dict[int, int]
"""For each stream, the time of its last task that is known to be done."""


def ends_segment(op: Operation) -> bool:
    return isinstance(op, task.TaskOp | func.ReturnOp) and not isinstance(op, task.LaunchOp)


def stream_of(op: Operation) -> int:
    stream = op.stream if isinstance(op, task.LaunchOp | task.EventOp) else None
    return 0 if stream is None else stream.value.data


def uses_streams(op: Operation) -> bool:
    return isinstance(op, task.EventOp) or stream_of(op) != 0


def joined(a: Clock, b: Clock) -> Clock:
    return b | {stream: max(time, b.get(stream, time)) for stream, time in a.items()}


class Order:
    """Which tasks are sure to be done when another starts. A time is a place in program order."""

    def __init__(self, block: Block):
        self.time: dict[Operation, int] = {}
        self.clock: dict[Operation, Clock] = {}
        streams: dict[int, Clock] = defaultdict(dict, {0: {0: START}})
        events: dict[int, Clock] = {}
        for time, op in enumerate(block.walk()):
            stream = stream_of(op)
            if isinstance(op, task.RecordOp):
                events[op.number] = streams[stream]
            elif isinstance(op, task.WaitOp):
                if op.number not in events:
                    message = f"task.wait: event {op.number} is not recorded earlier in its segment"
                    raise Error(message, where=where(op))
                streams[stream] = joined(streams[stream], events[op.number])
            elif isinstance(op, task.LaunchOp) or ends_segment(op):
                self.time[op], self.clock[op] = time, streams[stream]
                streams[stream] = streams[stream] | {stream: time}
                if ends_segment(op):
                    events.clear()

    def precedes(self, first: Operation, second: Operation) -> bool:
        return self.clock[second].get(stream_of(first), START) >= self.time[first]


def check_order(block: Block) -> None:
    """Raises an error unless events order every pair of tasks that must not overlap."""
    order, start = Order(block), START
    segment: dict[int, list[task.LaunchOp]] = defaultdict(list)
    for op, time in order.time.items():
        if order.clock[op].get(0, START - 1) < start:
            raise _unordered(op, "what comes before its segment")
        for launches in segment.values():
            for other in reversed(launches):
                if order.precedes(other, op):
                    break
                if not isinstance(op, task.LaunchOp) or conflict(other, op):
                    raise _unordered(op, f"{other.callee} on stream {stream_of(other)}")
        if isinstance(op, task.LaunchOp):
            segment[stream_of(op)].append(op)
        else:
            start = time
            segment.clear()


def check_barriers(segment: task.SegmentOp) -> None:
    """Raises an error unless the launches between two barriers may run side by side."""
    running: list[task.LaunchOp] = []
    for op in segment.body.ops:
        if isinstance(op, task.BarrierOp):
            running.clear()
        elif isinstance(op, task.LaunchOp):
            if other := next((x for x in running if not may_overlap(x, op)), None):
                message = f"task.launch: {op.callee} may not overlap {other.callee}"
                raise Error(message, where=where(op), hint="add a task.barrier before it")
            running.append(op)


def may_overlap(earlier: task.LaunchOp, later: task.LaunchOp) -> bool:
    """What follows a launch that can fail has to wait, since a fault must stop it."""
    return earlier.status is None and not conflict(earlier, later)


def _unordered(op: Operation, other: str) -> Error:
    message = f"{op.name} on stream {stream_of(op)} is not ordered after {other}"
    return Error(message, where=where(op), hint="add a task.record and a task.wait")


def conflict(a: task.TaskOp, b: task.TaskOp) -> bool:
    """Whether one may write what the other uses."""
    pairs = [(x, y) for one, two in ((a, b), (b, a)) for x in one.writes for y in two.operands]
    return any(_may_alias(x, y) for x, y in pairs)


def _may_alias(a: SSAValue, b: SSAValue) -> bool:
    if ge.storage_of(a) == ge.storage_of(b):
        return True
    spans = [x.owner.span for x in (a, b) if isinstance(x.owner, task.AllocOp) and x.owner.offset]
    if len(spans) < 2:
        return False
    (a_start, a_end), (b_start, b_end) = spans
    return not (is_at_least(a_start, b_end) or is_at_least(b_start, a_end))
