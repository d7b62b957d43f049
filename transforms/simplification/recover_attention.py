"""Finds `softmax(scale * query @ key.T + bias) @ value` among matmuls and reductions."""

import math
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.support.dtypes import DType
from transroad.transforms.simplification.folding import constant

DEEPEST_HEAD = 256
"""An attention kernel keeps a row of this many in its registers."""


@dataclass
class _Scores:
    """`product * scale * factors + biases`."""

    product: ge.MatmulOp
    scale: float = 1.0
    factors: list[tuple[type[ge.BinaryOp], SSAValue]] = field(default_factory=list)
    biases: list[SSAValue] = field(default_factory=list)


def recover_attention(op: ge.MatmulOp, build: Builder) -> Value | None:
    weights, fill = _under_nan_guard(_under_reshapes(op.lhs))
    logits = _softmax_of(weights) if spec_of(op.lhs).dtype is DType.float32 else None
    if logits is None or (scores := _scores_of(logits)) is None:
        return None
    shape, value = spec_of(logits).shape, build.wrap(op.rhs)
    query, key = (_unscaled(x, scores, build) for x in scores.product.operands)
    depths = query.shape[-1], value.shape[-1]
    if not all(isinstance(n, int) and 0 < n <= DEEPEST_HEAD for n in depths) or 0 in shape:
        return None
    query, key, value = (x.reshape([*shape[:-2], *x.shape[-2:]]) for x in (query, key, value))
    for kind, factor in scores.factors:
        query = query.map(kind, build.wrap(factor).reshape([]))
    bias = None
    for term in scores.biases:
        small = build.wrap(_under_broadcast(term))
        bias = bias + small if bias is not None else small
    # This comes first, so that the choice between the two is the epilogue of attention's kernel.
    filled = _filled(fill, value) if fill is not None else None
    result = build.attention(query, key.T, value, bias, scores.scale, False)[0].named("attention")
    # The op gives zeros to a query that sees no key, where a softmax gives NaN.
    is_fully_masked = bias.max(-1).eq(-math.inf) if bias is not None else None
    if filled is not None:
        is_nan = (
            result.ne(result) | is_fully_masked
            if is_fully_masked is not None
            else result.ne(result)
        )
        result = is_nan.select(filled, result)
    elif is_fully_masked is not None:
        result = is_fully_masked.select(math.nan, result)
    return result.reshape(spec_of(op.result).shape)


def _filled(fill: SSAValue, value: Value) -> Value:
    """The result of a query whose weights are all `fill`."""
    weight = value.builder.wrap(fill).reshape([]) if (x := constant(fill)) is None else x
    return (value * weight).sum(-2)


def _has_users(value: SSAValue, count: int = 1) -> bool:
    return len({use.operation for use in value.uses}) == count


def _under_reshapes(value: SSAValue) -> SSAValue:
    """Those that only regroup the batch."""
    while isinstance(op := value.owner, ge.ReshapeOp) and _has_users(value):
        if spec_of(op.source).shape[-2:] != spec_of(value).shape[-2:]:
            break
        value = op.source
    return value


def _under_broadcast(value: SSAValue) -> SSAValue:
    return value.owner.source if isinstance(value.owner, ge.BroadcastOp) else value


def _under_nan_guard(value: SSAValue) -> tuple[SSAValue | None, SSAValue | None]:
    """Exporters write `where(isnan(weights), 0, weights)`. Gives the weights and the 0."""
    if not _has_users(value):
        return None, None
    match value.owner:
        case ge.SelectOp(condition=SSAValue(owner=ge.NeOp() as test), if_false=weights) as select:
            fill = _under_broadcast(select.if_true)
            is_number = constant(fill) is not None or spec_of(fill).numel == 1
            is_nan_guard = test.lhs is test.rhs is weights and _has_users(weights, 2)
            return weights if is_nan_guard and is_number else None, fill
    return value, None


def _softmax_of(weights: SSAValue | None) -> SSAValue | None:
    """The operand of a softmax over the last axis, if nothing else uses its parts."""
    if weights is None or not isinstance(op := weights.owner, ge.MulOp | ge.DivOp):
        return None
    total = _under_broadcast(op.rhs).owner
    if isinstance(op, ge.MulOp):
        total = total.rhs.owner if isinstance(total, ge.DivOp) and constant(total.lhs) == 1 else op
    match op.lhs.owner:
        case ge.ExpOp(source=SSAValue(owner=ge.SubOp(lhs=logits, rhs=top))):
            best, last = _under_broadcast(top).owner, (spec_of(logits).rank - 1,)
            is_sum = isinstance(total, ge.SumOp) and (total.source, total.reduced) == (op.lhs, last)
            is_max = isinstance(best, ge.MaxOp) and (best.source, best.reduced) == (logits, last)
            if is_sum and is_max and _has_users(op.lhs, 2) and _has_users(logits, 2):
                return logits
    return None


def _scores_of(value: SSAValue, is_top: bool = True) -> _Scores | None:
    if not (is_top or _has_users(value)):
        return None
    match op := value.owner:
        case ge.MatmulOp() if spec_of(op.lhs).dtype is DType.float32:
            return _Scores(op)
        case ge.ReshapeOp() if spec_of(op.source).shape[-2:] == spec_of(value).shape[-2:]:
            scores = _scores_of(op.source, False)
            return scores if scores and not scores.biases else None
        case ge.AddOp():
            for inner, bias in (op.operands, op.operands[::-1]):
                if inner is not bias and (scores := _scores_of(inner, False)):
                    scores.biases.append(bias)
                    return scores
        case ge.MulOp() | ge.DivOp():
            for inner, factor in _factorings(op):
                scores = _scores_of(inner, False)
                if scores and not scores.biases and _absorb_factor(scores, type(op), factor):
                    return scores
    return None


def _factorings(op: ge.BinaryOp) -> list[tuple[SSAValue, SSAValue]]:
    return [(op.lhs, op.rhs), (op.rhs, op.lhs)][: 1 + isinstance(op, ge.MulOp)]


def _absorb_factor(scores: _Scores, kind: type[ge.BinaryOp], factor: SSAValue) -> bool:
    """Moves a factor that is one number into `scores`."""
    if (number := constant(factor)) is not None:
        if is_plain := 0 < number < math.inf:
            scores.scale *= number if kind is ge.MulOp else 1 / number
        return is_plain
    if is_one := spec_of(factor := _under_broadcast(factor)).numel == 1:
        scores.factors.append((kind, factor))
    return is_one


def _unscaled(value: SSAValue, scores: _Scores, build: Builder) -> Value:
    if isinstance(op := value.owner, ge.MulOp | ge.DivOp):
        for inner, factor in _factorings(op):
            if _absorb_factor(scores, type(op), factor):
                return build.wrap(inner)
    return build.wrap(value)
