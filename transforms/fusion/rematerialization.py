"""Finds the values that are better computed again than kept from a forward pass to a backward one.

Such are a SiLU's sigmoid and a norm's unscaled result: the backward pass reads their source anyway.
"""

from collections.abc import Iterator

from xdsl.ir import Block, Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.syntax import stream_label
from transroad.transforms.analysis.effects import is_computed, may_fail

LONG_LIFE = 4
"""A value is kept for long if so many products of matrices run before its last use."""

MOST_OPS = 8
"""About as much arithmetic as it takes time to store a value and to load it again."""


def rematerialize(block: Block, roots: set[SSAValue], demanded: set[SSAValue]) -> None:
    """Takes those values out of `roots`. The `demanded` ones must be in memory."""
    times, now = dict[Operation, int](), 0
    for op in block.ops:
        times[op] = now = now + isinstance(op, ge.MatrixOp)

    def last_use(value: SSAValue) -> int:
        return max((times.get(user, now) for user in _users(value)), default=0)

    for op in block.ops:
        if not isinstance(op, ge.ElementwiseOp) or op.result not in roots or op.result in demanded:
            continue
        end = last_use(op.result)
        if end - times[op] >= LONG_LIFE and all(_reads_once(x, op) for x in _users(op.result)):
            source = _only_source(op, roots)
            if source is not None and last_use(source) >= end:
                roots.remove(op.result)


def _users(value: SSAValue) -> Iterator[Operation]:
    """Also those of its reshapes and transposes."""
    for use in value.uses:
        if isinstance(use.operation, ge.ReshapeOp | ge.TransposeOp):
            yield from _users(use.operation.result)
        else:
            yield use.operation


def _reads_once(user: Operation, op: Operation) -> bool:
    is_pointwise = isinstance(user, ge.ElementwiseOp | ge.ReduceOp)
    return is_pointwise and stream_label(user) == stream_label(op)


def _only_source(op: ge.ElementwiseOp, roots: set[SSAValue]) -> SSAValue | None:
    """The one tensor of its size in memory that `op` follows from, if it does so cheaply."""
    sources: set[SSAValue] = set()
    arithmetic: set[Operation] = set()
    todo: list[Operation] = [op]
    while todo:
        if isinstance(inner := todo.pop(), ge.ElementwiseOp):
            arithmetic.add(inner)
            if len(arithmetic) > MOST_OPS or may_fail(inner) or isinstance(inner, ge.RandomOp):
                return None
        for value in inner.operands:
            if value in roots or not is_computed(value.owner):
                sources.add(value)
            elif isinstance(value.owner, ge.ElementwiseOp | ge.ReshapeOp | ge.TransposeOp):
                todo.append(value.owner)
            elif not isinstance(value.owner, ge.BroadcastOp | ge.ConstantOp):
                return None
    return sources.pop() if len(sources) == 1 else None
