"""Works out the elements of small tensors while a graph is traced, such as those of a shape.

It evaluates the `ge` ops that were built for them, so an operator needs only its lowering.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx.helper import tensor_dtype_to_np_dtype
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.frontends.onnx.tensors import CODES
from transroad.support.dtypes import DType, convert
from transroad.support.errors import Error
from transroad.support.index import Expr, Size, by_axis, substitute
from transroad.support.shape_env import Sizes

MOST_ELEMENTS = 4096
"""Of a tensor that decides a shape, and of each one that it is reduced from."""

_ON_NUMBERS: Mapping[type[Operation], Callable[..., Any]] = {
    ge.AddOp: operator.add,
    ge.SubOp: operator.sub,
    ge.MulOp: operator.mul,
    ge.DivOp: operator.truediv,
    ge.RemOp: np.fmod,
    ge.PowOp: np.power,
    ge.MaximumOp: np.maximum,
    ge.MinimumOp: np.minimum,
    ge.AndOp: operator.and_,
    ge.OrOp: operator.or_,
    ge.XorOp: operator.xor,
    ge.EqOp: operator.eq,
    ge.NeOp: operator.ne,
    ge.LtOp: operator.lt,
    ge.LeOp: operator.le,
    ge.NegOp: operator.neg,
    ge.AbsOp: abs,
    ge.SqrtOp: np.sqrt,
    ge.ExpOp: np.exp,
    ge.LogOp: np.log,
    ge.FloorOp: np.floor,
    ge.CeilOp: np.ceil,
    ge.TruncOp: np.trunc,
    ge.RoundOp: np.rint,
    ge.CastOp: lambda x: x,
}
_COMBINED_BY: Mapping[type[Operation], type[Operation]] = {
    ge.SumOp: ge.AddOp,
    ge.ProductOp: ge.MulOp,
    ge.MaxOp: ge.MaximumOp,
    ge.MinOp: ge.MinimumOp,
}


class NotKnown(Error):
    def __init__(self) -> None:
        message = "a shape or a branch depends on data that the graph computes"
        super().__init__(message, hint="split the model there, or pass that value as an input")


class Known:
    """An element is a number or, for an integer, an expression of the sizes."""

    def __init__(self, sizes: Sizes, contents: Callable[[SSAValue], NDArray[Any]]):
        """`contents` gives those of an argument of the function."""
        self._sizes, self._contents = sizes, contents
        self._found: dict[tuple[SSAValue, tuple[int, ...]], Any] = {}

    def elements(self, value: SSAValue) -> list[Any]:
        """In row-major order."""
        try:
            return [self._element(value, index) for index in self._indices(spec_of(value).shape)]
        except RecursionError:
            raise NotKnown from None

    def _indices(self, shape: Sequence[Size]) -> list[tuple[int, ...]]:
        extents = [*map(self._sizes.constant, shape)]
        if reduce(operator.mul, extents, 1) > MOST_ELEMENTS:
            raise NotKnown
        return [*itertools.product(*map(range, extents))]

    def _element(self, value: SSAValue, at: Sequence[Size]) -> Any:
        index = tuple(map(self._sizes.constant, at))
        if (value, index) not in self._found:
            self._found[value, index] = self._compute(value, index)
        return self._found[value, index]

    def _compute(self, value: SSAValue, index: tuple[int, ...]) -> Any:
        op, dtype, sizes = value.owner, spec_of(value).dtype, self._sizes
        match op:
            case ge.ConstantOp():
                return _rounded(op.number, dtype)
            case ge.IndexOp():
                return substitute(op.expression, by_axis(index))
            case ge.ViewOp():
                return self._element(op.source, op.source_index(index))
            case ge.ConcatOp():
                at: list[Size] = [*index]
                for part in op.parts:
                    if sizes.holds((length := spec_of(part).shape[op.axis]) - 1 - at[op.axis]):
                        return self._element(part, at)
                    at[op.axis] -= length
            case ge.GatherOp() | ge.WindowOp():
                picked = [self._element(x, index) for x in op.operands[1:]]
                at = [substitute(x, by_axis(index) | by_axis(picked, "i")) for x in op.at.data]
                pairs = zip(at, spec_of(op.source).shape, strict=True)
                if all(sizes.holds(i) and sizes.holds(n - 1 - i) for i, n in pairs):
                    return self._element(op.source, at)
                if isinstance(op, ge.WindowOp):
                    return op.number
                raise Error(f"the index {at} lies outside {spec_of(op.source)}")
            case ge.SelectOp():
                is_true = self._element(op.condition, index)
                return self._element(op.if_true if is_true else op.if_false, index)
            case ge.ReduceOp():
                shape = spec_of(op.source).shape
                offsets = self._indices([n if a in op.reduced else 1 for a, n in enumerate(shape)])
                parts = [self._element(op.source, [*map(operator.add, index, x)]) for x in offsets]
                if parts:
                    return reduce(lambda *xs: self._apply(_COMBINED_BY[type(op)], xs, dtype), parts)
                if isinstance(op, ge.SumOp | ge.ProductOp):
                    return int(isinstance(op, ge.ProductOp))
            case ge.ElementwiseOp() if type(op) in _ON_NUMBERS:
                return self._apply(type(op), [self._element(x, index) for x in op.operands], dtype)
        if isinstance(op, Operation):
            raise NotKnown
        return _rounded(self._contents(value)[index], dtype)

    def _apply(self, kind: type[Operation], operands: Sequence[Any], dtype: DType) -> Any:
        if not any(isinstance(x, float) for x in operands) and not dtype.is_float:
            result = self._on_integers(kind, operands, dtype)
            if result is not None:
                return result if isinstance(result, Expr) else convert(result, dtype)
        numbers = [self._sizes.constant(x) if isinstance(x, Expr) else x for x in operands]
        with np.errstate(all="ignore"):
            widened = (np.float64(x) if isinstance(x, float) else x for x in numbers)
            return _rounded(_ON_NUMBERS[kind](*widened), dtype)

    def _on_integers(self, kind: type[Operation], operands: Sequence[Size], dtype: DType) -> Any:
        """None where the sizes have to be constants."""
        sizes, a, b = self._sizes, operands[0], operands[-1]
        match kind:
            case ge.AddOp | ge.SubOp | ge.MulOp | ge.NegOp | ge.CastOp if dtype.bits >= 32:
                return _ON_NUMBERS[kind](*operands)
            case ge.DivOp | ge.RemOp:
                if sizes.equal(b, 0):
                    raise Error("an integer is divided by zero")
                up, down = (1 if sizes.holds(x) else -1 for x in (a, b))
                top, bottom = up * a, down * b
                return up * down * (top // bottom) if kind is ge.DivOp else up * (top % bottom)
            case ge.MaximumOp | ge.AbsOp:
                return sizes.maximum(a, -a if kind is ge.AbsOp else b)
            case ge.MinimumOp:
                return sizes.minimum(a, b)
            case ge.EqOp | ge.NeOp:
                return sizes.equal(a, b) == (kind is ge.EqOp)
            case ge.LtOp | ge.LeOp:
                return sizes.holds(b - a - (kind is ge.LtOp))
        return None


def _rounded(number: Any, dtype: DType) -> float:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return float(tensor_dtype_to_np_dtype(CODES[dtype]).type(float(number)))
    if not np.isfinite(float(number)):
        raise NotKnown
    return convert(number, dtype)
