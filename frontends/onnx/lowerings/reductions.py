"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.support.dtypes import DType
from transroad.support.index import axes

Formula = Callable[[Value, Sequence[int]], Value]


def _kept(node: Node, x: Value, over: Sequence[int]) -> Value:
    if node["keepdims"]:
        return x
    return x.reshape([n for axis, n in enumerate(x.shape) if axis not in over])


def reduction(name: str, formula: Formula, needs_float: bool = False) -> Lowering:
    def lower(node: Node, x: Value, given: Value | None = None) -> Value:
        over = node.axes(x.rank, given) or ([] if node["noop_with_empty_axes"] else range(x.rank))
        wide = x.cast(DType.float64) if needs_float and not x.dtype.is_float else widened(x)
        return _kept(node, formula(wide, over).cast(x.dtype), over)

    return Lowering([f"Reduce{name}"], lower)


def _log_sum_exp(x: Value, over: Sequence[int]) -> Value:
    top = x.max(over)
    top = (abs(top) < math.inf).select(top, 0)
    return (x - top).map(ge.ExpOp).sum(over).map(ge.LogOp) + top


REDUCTIONS = [
    reduction("Sum", Value.sum),
    reduction("Max", Value.max),
    reduction("Min", Value.min),
    reduction("Prod", lambda x, over: x.reduce(ge.ProductOp, over)),
    reduction("Mean", compositions.mean, needs_float=True),
    reduction("L1", lambda x, over: abs(x).sum(over)),
    reduction("SumSquare", lambda x, over: (x * x).sum(over)),
    reduction("L2", lambda x, over: (x * x).sum(over).map(ge.SqrtOp), needs_float=True),
    reduction("LogSum", lambda x, over: x.sum(over).map(ge.LogOp), needs_float=True),
    reduction("LogSumExp", _log_sum_exp, needs_float=True),
]


def _flipped(x: Value, axis: int) -> Value:
    return x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)


@lowers("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Value) -> Value:
    axis = axis_of(node["axis"], x.rank)
    is_last = node["select_last_index"]
    x = _flipped(x, axis) if is_last else x
    best = x.max(axis) if node.proto.op_type == "ArgMax" else x.min(axis)
    found = compositions.arg_extreme(x, best, [axis])
    return _kept(node, -found + (x.shape[axis] - 1) if is_last else found, [axis])


@lowers("CumSum", "CumProd")
def scan(node: Node, x: Value, given: Value) -> Value:
    axis = axis_of(node.number(given), x.rank)
    is_sum = node.proto.op_type == "CumSum"
    terms = _flipped(widened(x), axis) if node["reverse"] else widened(x)
    if node["exclusive"]:
        earlier = [i - (a == axis) for a, i in enumerate(axes(x.rank))]
        terms = terms.window(x.shape, earlier, not is_sum)
    totals = compositions.scan(terms, ge.SumOp if is_sum else ge.ProductOp, axis).cast(x.dtype)
    return _flipped(totals, axis) if node["reverse"] else totals
