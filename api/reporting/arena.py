"""A picture of the arena: each temporary as a box, from its first task to its last."""

from collections.abc import Mapping

from xdsl.dialects import func

from transroad.dialects import task
from transroad.dialects.attributes import spec_of
from transroad.reporting.markup import Markup, in_bytes, joined, tag
from transroad.support.index import evaluate

COLOURS = 5


def arena(function: func.FuncOp, sizes: Mapping[str, int]) -> Markup | None:
    """None if the function has no temporaries."""
    ops = function.body.block.ops
    times = {op: time for time, op in enumerate(x for x in ops if isinstance(x, task.TaskOp))}
    boxes, top = [], 0
    for op in ops:
        if isinstance(op, task.AllocOp) and op.offset is not None and op.result.uses:
            uses = [times[use.operation] for use in op.result.uses if use.operation in times]
            start, end = (evaluate(x, sizes) for x in op.span)
            first, last, top = min(uses), max(uses), max(top, end)
            label = f"{op.result.name_hint or 'temporary'}: {spec_of(op.result)}"
            label += f", {in_bytes(end - start)}, tasks {first + 1} to {last + 1}"
            boxes.append((label, first, last - first + 1, start, end))
    if not top:
        return None
    shapes = (
        tag(
            "rect",
            tag("title", label),
            x=first,
            width=span,
            y=f"{100 * (1 - end / top):.3f}",
            height=f"{100 * (end - start) / top:.3f}",
            class_=f"c{i % COLOURS}",
        )
        for i, (label, first, span, start, end) in enumerate(boxes)
    )
    view = {"viewBox": f"0 0 {len(times)} 100", "preserveAspectRatio": "none", "role": "img"}
    caption = f"{len(times)} tasks from left to right, and {in_bytes(top)} from bottom to top."
    return joined(
        [tag("svg", *shapes, **view, aria_label=caption), tag("p", caption, class_="note")]
    )
