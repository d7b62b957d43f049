"""Softmax and its relatives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.support.dtypes import DType
from transroad.support.index import axes, product


def _softmax(x: Value, axis: int) -> Value:
    """ONNX's own tests expect float16 weights, and a total that is rounded where it fits."""
    if x.dtype is not DType.float16:
        return compositions.softmax(x, axis)
    wide = widened(x)
    weights = widened((wide - wide.max(axis)).map(ge.ExpOp).cast(x.dtype))
    total = weights.sum(axis)
    rounded = widened(total.cast(x.dtype))
    return (weights / (rounded < math.inf).select(rounded, total)).named("softmax")


def _log_total(shifted: Value, over: Sequence[int]) -> Value:
    """`log(sum(exp(shifted)))`, where the maximum is 0. Adding its 1 would round off the rest."""
    is_top = shifted.eq(0)
    rest = is_top.select(0, shifted.map(ge.ExpOp)).sum(over)
    return (rest + (is_top.cast(rest.dtype).sum(over) - 1)).map(ge.Log1pOp)


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = widened(x) - widened(x).max(axis)
    return (shifted - _log_total(shifted, [axis])).named("log_softmax")


@lowers("Log")
def logarithm(node: Node, x: Value) -> Value:
    """The logarithm of a softmax's total is computed as precisely as in LogSoftmax."""
    match _uncast(x.ssa):
        case ge.SumOp(source=terms, reduced=over) if isinstance(exp := _uncast(terms), ge.ExpOp):
            match exp.source.owner:
                case ge.SubOp(rhs=SSAValue(owner=ge.BroadcastOp(source=top))) as shift:
                    best = _uncast(top)
                    is_max = isinstance(best, ge.MaxOp) and best.reduced == over
                    if is_max and _uncast(best.operands[0]) is _uncast(shift.lhs):
                        shifted = widened(node.builder.wrap(exp.source))
                        return _log_total(shifted, over).cast(x.dtype)
    return x.map(ge.LogOp)


def _uncast(value: SSAValue) -> Any:
    """The op under any casts between floats, or the value itself if it is an input."""
    while (
        isinstance(op := value.owner, ge.CastOp)
        and op.dtype.is_float
        and spec_of(value).dtype.is_float
    ):
        value = op.source
    return op if isinstance(op, Operation) else value


@lowers("com.microsoft.BiasSoftmax")
def biased_softmax(node: Node, x: Value, bias: Value) -> Value:
    """The bias repeats along the last or else the first of the axes before `axis`."""
    axis = axis_of(node["axis"], x.rank)
    bias = bias.reshape([*[1] * (x.rank - bias.rank), *bias.shape])
    shape = list(x.shape)
    for outer in range(axis)[:: -1 if node["is_inner_broadcast"] else 1]:
        if not node.sizes.equal(bias.shape[outer], 1):
            break
        shape[outer] = 1
    scores = widened(x) + widened(node.fitted(bias, shape))
    rows = scores.reshape([*x.shape[:axis], product(x.shape[axis:])])
    return compositions.softmax(rows, axis).cast(x.dtype).reshape(x.shape)


def _hardmax(x: Value, axis: int) -> Value:
    first = compositions.arg_extreme(x, x.max(axis), [axis])
    return x.builder.index(x.shape, axes(x.rank)[axis]).eq(first)


def over_one_axis(name: str, formula: Callable[[Value, int], Value]) -> Lowering:
    def lower(node: Node, x: Value) -> Value:
        axis, rows = axis_of(node["axis"], x.rank), x
        if node.version < 13:  # all axes from that one on count as one
            rows = rows.reshape([*x.shape[:axis], product(x.shape[axis:])])
        return formula(rows, axis).cast(x.dtype).reshape(x.shape)

    return Lowering([name], lower)


SOFTMAXES = [
    over_one_axis("Softmax", _softmax),
    over_one_axis("LogSoftmax", _log_softmax),
    over_one_axis("Hardmax", _hardmax),
]
