"""A picture of the arena: each temporary as a box, from its first task to its last."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.dialects import func

from transroad.dialects import task
from transroad.dialects.attributes import spec_of
from transroad.support.index import evaluate


@dataclass(frozen=True)
class ArenaBox:
    label: str
    first_task: int
    last_task: int
    start: int
    """In bytes, as `end` is."""
    end: int


@dataclass(frozen=True)
class ArenaPicture:
    boxes: list[ArenaBox]
    tasks: int
    nbytes: int


def picture_of(function: func.FuncOp, sizes: Mapping[str, int]) -> ArenaPicture:
    ops = list(function.body.walk())
    tasks = (op for op in ops if isinstance(op, task.TaskOp))
    positions = {op: position for position, op in enumerate(tasks)}
    boxes = []
    for op in ops:
        if isinstance(op, task.AllocOp) and op.offset is not None and op.result.uses:
            users = [use.operation for use in op.result.uses]
            times = [positions[user] for user in users if user in positions]
            start, end = (evaluate(size, sizes) for size in op.span)
            label = f"{op.result.name_hint or 'temporary'}: {spec_of(op.result)}"
            boxes.append(ArenaBox(label, min(times), max(times), start, end))
    return ArenaPicture(boxes, len(positions), max((box.end for box in boxes), default=0))
