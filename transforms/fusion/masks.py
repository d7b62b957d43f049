"""Finds the masks that attention's kernels compute for themselves.

Stored, a mask takes memory for each pair of a query and a key, which nothing else in attention
does. Most are a few comparisons of positions, and of what is known of each query or each key.
"""

from xdsl.ir import Block, Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of

SHORT_SIDE = 128
"""A mask with so few queries or keys is about as large as one head. Layers share a stored one."""

MOST_OPS = 12
"""Each score costs a hundred multiply-adds or more, beside which this much arithmetic is little."""

_Cheap = (
    ge.CompareOp
    | ge.BitwiseOp
    | ge.SelectOp
    | ge.CastOp
    | ge.AddOp
    | ge.SubOp
    | ge.MulOp
    | ge.MaximumOp
    | ge.MinimumOp
    | ge.NegOp
    | ge.AbsOp
)


def computed_masks(block: Block) -> set[Operation]:
    """The ops that are repeated wherever they are used, though they are not free."""
    found: set[Operation] = set()
    for op in block.ops:
        if isinstance(op, ge.AttentionOp | ge.AttentionGradientOp) and op.bias:
            found |= _arithmetic_of(op.bias)
    return found


def _is_quadratic(value: SSAValue) -> bool:
    sides = spec_of(value).shape[-2:]
    return len(sides) == 2 and not any(isinstance(n, int) and n <= SHORT_SIDE for n in sides)


def _arithmetic_of(bias: SSAValue) -> set[Operation]:
    """What gives `bias` from rows and columns. None of it, if it is dear or reads a matrix."""
    found: set[Operation] = set()
    todo = [bias]
    while todo:
        op = (value := todo.pop()).owner
        if op in found or not _is_quadratic(value) or isinstance(op, ge.ConstantOp | ge.IndexOp):
            continue
        if isinstance(op, _Cheap) and len(found) < MOST_OPS:
            found.add(op)
        elif not isinstance(op, ge.ViewOp):
            return set()
        todo += op.operands
    return found
