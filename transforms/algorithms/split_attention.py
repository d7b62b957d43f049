"""Shares out a decoding step's attention: each key is read once, and every processor has work."""

from dataclasses import dataclass
from math import inf

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes, evaluate, product, substitute, var, variables
from transroad.transforms.analysis.weights import under_views
from transroad.transforms.driver import apply_patterns_once, merge_equal_ops
from transroad.transforms.scheduling.gpu import KEY_BLOCK

FEW_QUERIES = 16
MANY_KEYS = 1024
"""Keys that are worth a second kernel."""


@dataclass(frozen=True)
class SplitAttention(ModulePass):
    """Attends to each part of the keys alone, and weighs the results by their log-sum-exps.

    It does so where keys are many, and queries and heads are few. Before that, heads with few
    queries that share their keys and values become the rows of one head. Only GPUs ask for it.
    """

    name = "split-attention"
    pieces: int = 16
    """How many pieces of work keep the target busy."""
    shortest_part: int | None = None
    """The fewest keys in a part. Without it, nothing changes."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        size_hints = ge.size_hints(op)

        def split(op: ge.AttentionOp, build: Builder) -> list[Value] | None:
            length = self._part_length(op, size_hints)
            return _in_parts(op, build, length) if length else None

        if self.shortest_part:
            apply_patterns_once(op, [join_heads])
        if apply_patterns_once(op, [split]):
            merge_equal_ops(op)  # layers that share a mask look through it once

    def _part_length(self, op: ge.AttentionOp, size_hints: dict[str, int]) -> int | None:
        *batch, queries, _ = (evaluate(size, size_hints) for size in spec_of(op.query).shape)
        keys, heads = evaluate(spec_of(op.key).shape[-2], size_hints), evaluate(product(batch), {})
        # Under `causal`, few queries see as few keys.
        if not self.shortest_part or op.causal or queries > FEW_QUERIES or keys < MANY_KEYS:
            return None
        parts = min(self.pieces // max(heads, 1), keys // self.shortest_part)
        return KEY_BLOCK * -(-keys // (parts * KEY_BLOCK)) if parts > 1 else None


def join_heads(op: ge.AttentionOp, build: Builder) -> list[Value] | None:
    """Grouped queries: a tile has room for a group's, which then make one pass over the keys."""
    query, key, value, *biases = map(build.wrap, op.operands)
    if op.causal or query.rank < 3:
        return None
    *batch, heads, queries, _ = query.shape
    if not isinstance(heads, int) or not isinstance(queries, int) or not heads * queries:
        return None
    sizes = (n for n in range(FEW_QUERIES // queries, 1, -1) if heads % n == 0)
    if not (group := next((n for n in sizes if _repeats(key, n) and _repeats(value, n)), None)):
        return None
    rows = [*batch, heads // group, group * queries]
    query, *biases = (x.reshape([*rows, x.shape[-1]]) for x in (query, *biases))
    key, value = (x.narrow(-3, 0, heads // group, group) for x in (key, value))
    bias = biases[0] if biases else None
    joined = build.attention(query, key, value, bias, op.scale.value.data, causal=False)
    joined[0].named(op.result.name_hint)
    return [x.reshape(spec_of(old).shape) for x, old in zip(joined, op.results, strict=False)]


def _repeats(x: Value, group: int) -> bool:
    """Whether each `group` heads in a row are views of one."""
    head = axes(x.rank)[-3]
    members = {str(head): head * group + var("member")}
    place = (substitute(i, members, {"member": group}) for i in under_views(x.ssa).place)
    return "member" not in variables(*place)


def _in_parts(op: ge.AttentionOp, build: Builder, length: int) -> list[Value]:
    query, key, value, *biases = map(build.wrap, op.operands)
    *batch, queries, depth = query.shape
    keys, at = key.shape[-2], len(batch)
    # A symbol may be 0, and there must still be a part to take the maximum of.
    parts = -(-keys // length) if isinstance(keys, int) else keys // length + 1
    query = query.reshape([*batch, 1, queries, depth]).broadcast([*batch, parts, queries, depth])
    key, value = (_cut(x, at, parts, length, 0) for x in (key, value))
    bias = None
    if biases:
        bias = _cut(biases[0], at + 1, parts, length, -inf).transpose([*range(at), -2, -3, -1])
    elif parts * length != keys:
        part, _, place = axes(3)
        is_key = build.index([parts, 1, length], part * length + place - keys) < 0
        bias = is_key.select(build.full([], 0, DType.float32), -inf)
    partial, logs = build.attention(query, key, value, bias, op.scale.value.data, causal=False)
    logs = logs.reshape([*logs.shape, 1])
    if bias is not None:
        # A part that shows no key reports 0. To add -inf, and not to select it, keeps NaN.
        is_fully_masked = bias.max(-1).eq(-inf)
        logs += is_fully_masked.select(-inf, build.full([], 0, DType.float32))
    return _combined(op, partial.named("partial"), logs)


def _cut(x: Value, axis: int, parts: Size, length: int, fill: float) -> Value:
    """`x` with `axis` as two, and `fill` past its end."""
    shape = [*x.shape[:axis], parts, length, *x.shape[axis + 1 :]]
    if parts * length == x.shape[axis]:
        return x.reshape(shape)
    index = axes(len(shape))
    at = [*index[:axis], index[axis] * length + index[axis + 1], *index[axis + 2 :]]
    return x.window(shape, at, fill)


def _combined(op: ge.AttentionOp, partial: Value, logs: Value) -> list[Value]:
    """The results of `op`, from those of its parts."""
    # With each feature's weights worked out anew, all three reductions are one kernel.
    weights, total, _ = _weights(logs.broadcast(partial.shape))
    mixed = (weights * partial.cast(DType.float32)).sum(-3) / total
    results = [mixed.reshape(spec_of(op.result).shape).cast(partial.dtype)]
    if op.log_sum_exp:
        _, total, shift = _weights(logs)
        results.append((shift + total.map(ge.LogOp)).reshape(spec_of(op.log_sum_exp).shape))
    return results


def _weights(logs: Value) -> tuple[Value, Value, Value]:
    """`exp(logs - shift)`, its sum and the shift. Those are 1 and 0 where no part shows a key."""
    peak = logs.max(-3)
    shift = peak.eq(-inf).select(0, peak)
    weights = (logs - shift).map(ge.ExpOp)
    total = weights.sum(-3)
    return weights, total.eq(0).select(1, total), shift
