"""Chooses how to sort: by ranking, by first ruling out most of a row, or by PyTorch's sort."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.compositions import along, argsort
from transroad.support.dtypes import DType
from transroad.support.index import axes, ceil_div, evaluate
from transroad.transforms.driver import apply_patterns

LONGEST_RANKED = 128
"""Ranking compares every pair in a row."""
SHORTEST_PRUNED, PRUNING_GAIN = 32, 8
"""Pruning pays if a row is longer than this, and so many times as long as what is wanted."""


@dataclass(frozen=True)
class ExpandSorts(ModulePass):
    """Makes kernels of a `ge.argsort` of short rows, or of one that wants few of their elements.

    What is left sorts whole rows. It becomes a call of PyTorch's sort.
    """

    name = "expand-sorts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(isinstance(inner, ge.ArgsortOp) for inner in op.walk()):
            apply_patterns(op, [_SortExpander(ge.size_hints(op)).expand])


@dataclass(frozen=True)
class _SortExpander:
    size_hints: Mapping[str, int]

    def expand(self, op: ge.ArgsortOp, build: Builder) -> Value | None:
        x, descending = build.wrap(op.source), op.descending is not None
        length, count = x.shape[-1], spec_of(op.result).shape[-1]
        typical = evaluate(length, self.size_hints)
        if 0 in spec_of(op.result).shape:
            return build.full(spec_of(op.result).shape, 0, DType.int64)
        if isinstance(count, int) and typical > max(SHORTEST_PRUNED, PRUNING_GAIN * count):
            if not isinstance(length, int):
                build.insert(ge.RequireOp.of(guards=SizesAttr((length - count,))))
            return _pruned(x, count, descending, block=1 << round(math.log2(typical / count) / 2))
        if isinstance(length, int) and length <= LONGEST_RANKED:
            return _ranked(x, descending).narrow(-1, 0, count)
        return None if count == length else argsort(x, -1, descending).narrow(-1, 0, count)


def _ranked(x: Value, descending: bool) -> Value:
    (*batch, length), (*_, i, j) = x.shape, axes(x.rank + 1)
    own, other = x.reshape([*batch, length, 1]), x.reshape([*batch, 1, length])

    def precedes(a: Value, b: Value) -> Value:
        a, b = (b, a) if descending else (a, b)
        return (a < b) | (a.eq(a) & b.ne(b)) if x.dtype.is_float else a < b

    is_earlier = x.builder.index([*batch, length, length], i - j) > 0
    is_ahead = is_earlier.select(~precedes(own, other), precedes(other, own))
    ranks = is_ahead.cast(DType.int32).sum(-1).reshape(x.shape)
    positions = x.builder.index(x.shape, i)
    return positions.scatter(positions, along(x, -1, ranks))


def _pruned(x: Value, count: int, descending: bool, block: int) -> Value:
    """The first `count` elements lie in the `count` blocks whose own first elements come first."""
    (*batch, length), (*at, i, j) = x.shape, axes(x.rank + 1)
    number = ceil_div(length, block) + (0 if isinstance(length, int) else count)
    last = x.dtype.limits[0] if descending else math.nan if x.dtype.is_float else x.dtype.limits[1]
    blocks = x.window([*batch, number, block], [*at, i * block + j], last)
    firsts = blocks.max(-1) if descending else _least(blocks)
    chosen = argsort(firsts.reshape([*batch, number]), -1, descending, count)
    # In their first order, so that equal elements stay in theirs.
    chosen = chosen.gather(chosen.shape, along(chosen, -1, argsort(chosen, -1, False)))
    candidates = blocks.gather([*batch, count, block], [*at, chosen.reshape([*batch, count, 1]), j])
    best = argsort(candidates.reshape([*batch, count * block]), -1, descending, count)
    starts = chosen.gather(best.shape, along(chosen, -1, best / block)) * block
    return starts + best.map(ge.RemOp, block)


def _least(x: Value) -> Value:
    """NaN only if all are."""
    if not x.dtype.is_float:
        return x.min(-1)
    is_number = x.eq(x)
    return is_number.max(-1).select(is_number.select(x, math.inf).min(-1), math.nan)
