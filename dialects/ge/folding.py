"""Evaluates `ge` ops at compile time.

`fold` gives all of a result at once, as one number or one index expression, for all sizes.
`ElementFolder` gives a small tensor element by element, and may add guards on sizes to do so.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any

from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.dtypes import DType, convert
from transroad.support.errors import Error
from transroad.support.index import (
    Expr,
    Size,
    axes,
    by_axis,
    is_nonnegative,
    simplify,
    substitute,
    terms,
)
from transroad.support.shape_env import ShapeEnv

MOST_ELEMENTS = 4096
"""Of a tensor that is folded by element, and of each one that it is reduced from."""

_LARGEST_COEFFICIENT = 1 << 24
"""Index expressions do not wrap as int64 does, so they take only numbers far from its limits."""

_ARITHMETIC: Mapping[type[Operation], Callable[..., Any]] = {
    ge.AddOp: operator.add,
    ge.SubOp: operator.sub,
    ge.MulOp: operator.mul,
    ge.NegOp: operator.neg,
    ge.CastOp: lambda x: x,
}
"""The ops that work on index expressions as they do on numbers."""

_COMBINED_BY: Mapping[type[Operation], type[Operation]] = {
    ge.SumOp: ge.AddOp,
    ge.ProductOp: ge.MulOp,
    ge.MaxOp: ge.MaximumOp,
    ge.MinOp: ge.MinimumOp,
}


def constant(value: SSAValue) -> float | None:
    """The number in each of its elements, if it is a `ge.constant`."""
    return value.owner.number if isinstance(value.owner, ge.ConstantOp) else None


def index_expression(value: SSAValue) -> Size | None:
    """Its elements in terms of their position, if it is a `ge.index` or an int64 constant."""
    if isinstance(value.owner, ge.IndexOp):
        return value.owner.expression
    number = constant(value)
    return int(number) if number is not None and spec_of(value).dtype is DType.int64 else None


def fold(op: ge.PureOp) -> Expr | float | None:
    """The elements of its result, if its operands' own ops give them."""
    if isinstance(op, ge.ConstantOp | ge.TransdataOp):
        return None
    if 0 in spec_of(op.result).shape:
        return 0
    match op:
        case ge.ReduceOp() | ge.MatmulOp() if 0 in spec_of(op.operands[0]).shape:
            return _identity(op)
        case ge.WindowOp() if 0 in spec_of(op.source).shape:
            return op.number
        case ge.ViewOp():
            return _fold_view(op)
        case ge.CastOp():
            return _fold_cast(op)
        case ge.AddOp() | ge.SubOp() | ge.MulOp():
            return _fold_index_arithmetic(op)
        case ge.LtOp() | ge.LeOp():
            return _fold_comparison(op)
    return None


def _identity(op: ge.ReduceOp | ge.MatmulOp) -> float:
    """What it makes of no elements."""
    least, most = spec_of(op.result).dtype.limits
    match op:
        case ge.ProductOp():
            return 1
        case ge.MaxOp():
            return least
        case ge.MinOp():
            return most
    return 0


def _fold_view(op: ge.ViewOp) -> Expr | float | None:
    if (number := constant(op.source)) is not None:
        return number
    if (expression := index_expression(op.source)) is None:
        return None
    spec = spec_of(op.result)
    source_index = by_axis(op.source_index(axes(spec.rank)))
    return simplify(substitute(expression, source_index), by_axis(spec.shape))


def _fold_cast(op: ge.CastOp) -> float | None:
    """Only small whole numbers, which every dtype holds exactly."""
    number = constant(op.source)
    if number is not None and number in range(128) and math.copysign(1, number) > 0:
        return number
    return None


def _fold_index_arithmetic(op: ge.AddOp | ge.SubOp | ge.MulOp) -> Size | None:
    lhs, rhs = map(index_expression, op.operands)
    if lhs is None or rhs is None:
        return None
    result: Size = _ARITHMETIC[type(op)](lhs, rhs)
    for factors, coefficient in terms(result).items():
        if len(factors) > 2 or abs(coefficient) > _LARGEST_COEFFICIENT:
            return None
    return simplify(result, by_axis(spec_of(op.result).shape))


def _fold_comparison(op: ge.LtOp | ge.LeOp) -> bool | None:
    lhs, rhs = map(index_expression, op.operands)
    if lhs is None or rhs is None:
        return None
    slack = _slack(type(op), lhs, rhs)
    extents = by_axis(spec_of(op.result).shape)
    if is_nonnegative(slack, extents):
        return True
    if is_nonnegative(-1 - slack, extents):
        return False
    return None


def _slack(comparison: type[Operation], lhs: Size, rhs: Size) -> Size:
    """It is non-negative just where the comparison is true."""
    return rhs - lhs - 1 if comparison is ge.LtOp else rhs - lhs


class NotFoldable(Error):
    def __init__(self) -> None:
        message = "it needs a number while it is traced, which the graph computes from data"
        super().__init__(message, hint="split the model there, or pass that value as an input")


class ElementFolder:
    """Follows operands as far as it must. An element is a number, or an expression of sizes."""

    def __init__(self, sizes: ShapeEnv, contents: Callable[[SSAValue], Any]):
        """`contents` gives an argument of the function as a NumPy array."""
        self._sizes = sizes
        self._contents = contents
        self._found: dict[tuple[SSAValue, tuple[int, ...]], Any] = {}

    def elements(self, value: SSAValue) -> list[Any]:
        """In row-major order."""
        try:
            return [self._element(value, index) for index in self._indices(spec_of(value).shape)]
        except RecursionError:
            raise NotFoldable from None

    def _indices(self, shape: Sequence[Size]) -> list[tuple[int, ...]]:
        extents = [self._sizes.constant(size) for size in shape]
        if math.prod(extents) > MOST_ELEMENTS:
            raise NotFoldable
        return list(itertools.product(*map(range, extents)))

    def _element(self, value: SSAValue, at: Sequence[Size]) -> Any:
        index = tuple(map(self._sizes.constant, at))
        if (value, index) not in self._found:
            self._found[value, index] = self._compute(value, index)
        return self._found[value, index]

    def _compute(self, value: SSAValue, index: tuple[int, ...]) -> Any:
        dtype = spec_of(value).dtype
        match op := value.owner:
            case ge.ConstantOp():
                return _rounded(op.number, dtype)
            case ge.IndexOp():
                return substitute(op.expression, by_axis(index))
            case ge.ViewOp():
                return self._element(op.source, op.source_index(index))
            case ge.ConcatOp():
                return self._concatenated(op, index)
            case ge.GatherOp() | ge.WindowOp():
                return self._gathered(op, index)
            case ge.SelectOp():
                is_true = self._element(op.condition, index)
                return self._element(op.if_true if is_true else op.if_false, index)
            case ge.ReduceOp():
                return self._reduced(op, index, dtype)
            case ge.ElementwiseOp() if type(op) in _number_functions():
                return self._apply(type(op), [self._element(x, index) for x in op.operands], dtype)
            case Operation():
                raise NotFoldable
        return _rounded(self._contents(value)[index], dtype)

    def _concatenated(self, op: ge.ConcatOp, index: tuple[int, ...]) -> Any:
        at: list[Size] = list(index)
        for part in op.parts:
            length = spec_of(part).shape[op.axis]
            if self._sizes.holds(length - 1 - at[op.axis]):
                return self._element(part, at)
            at[op.axis] -= length
        raise NotFoldable

    def _gathered(self, op: ge.GatherOp | ge.WindowOp, index: tuple[int, ...]) -> Any:
        picked = [self._element(x, index) for x in op.operands[1:]]
        at = [substitute(x, by_axis(index) | by_axis(picked, "i")) for x in op.at.data]
        pairs = zip(at, spec_of(op.source).shape, strict=True)
        if all(self._sizes.holds(i) and self._sizes.holds(n - 1 - i) for i, n in pairs):
            return self._element(op.source, at)
        if isinstance(op, ge.WindowOp):
            return op.number
        raise Error(f"the index {at} lies outside {spec_of(op.source)}")

    def _reduced(self, op: ge.ReduceOp, index: tuple[int, ...], dtype: DType) -> Any:
        shape = spec_of(op.source).shape
        offsets = self._indices([n if axis in op.reduced else 1 for axis, n in enumerate(shape)])
        if not offsets:
            return _identity(op)
        parts = [self._element(op.source, list(map(operator.add, index, x))) for x in offsets]
        return reduce(lambda a, b: self._apply(_COMBINED_BY[type(op)], [a, b], dtype), parts)

    def _apply(self, kind: type[Operation], operands: Sequence[Any], dtype: DType) -> Any:
        if not dtype.is_float and not any(isinstance(x, float) for x in operands):
            result = self._on_sizes(kind, operands, dtype)
            if result is not None:
                return result if isinstance(result, Expr) else convert(result, dtype)
        numbers = [self._sizes.constant(x) if isinstance(x, Expr) else x for x in operands]
        return _on_numbers(kind, numbers, dtype)

    def _on_sizes(self, kind: type[Operation], operands: Sequence[Size], dtype: DType) -> Any:
        """None if the op takes only numbers."""
        sizes = self._sizes
        a, b = operands[0], operands[-1]
        match kind:
            case _ if kind in _ARITHMETIC and dtype.bits >= 32:
                return _ARITHMETIC[kind](*operands)
            case ge.DivOp | ge.RemOp:
                quotient, remainder = self._divided(a, b)
                return quotient if kind is ge.DivOp else remainder
            case ge.AbsOp:
                return sizes.maximum(a, -a)
            case ge.MaximumOp:
                return sizes.maximum(a, b)
            case ge.MinimumOp:
                return sizes.minimum(a, b)
            case ge.EqOp:
                return sizes.equal(a, b)
            case ge.NeOp:
                return not sizes.equal(a, b)
            case ge.LtOp | ge.LeOp:
                return sizes.holds(_slack(kind, a, b))
        return None

    def _divided(self, a: Size, b: Size) -> tuple[Size, Size]:
        """The ops round towards zero, and index expressions round down."""
        if self._sizes.equal(b, 0):
            raise Error("an integer is divided by zero")
        a_sign = 1 if self._sizes.holds(a) else -1
        b_sign = 1 if self._sizes.holds(b) else -1
        top, bottom = a_sign * a, b_sign * b
        return a_sign * b_sign * (top // bottom), a_sign * (top % bottom)


# NumPy is imported on first use, since no pass needs it and `transroad-opt` should start quickly.


@cache
def _number_functions() -> Mapping[type[Operation], Callable[..., Any]]:
    import numpy as np

    return {
        **_ARITHMETIC,
        ge.DivOp: operator.truediv,
        ge.RemOp: np.fmod,
        ge.PowOp: np.power,
        ge.MaximumOp: np.maximum,
        ge.MinimumOp: np.minimum,
        ge.AndOp: operator.and_,
        ge.OrOp: operator.or_,
        ge.XorOp: operator.xor,
        ge.ShlOp: lambda x, count: x << (count & 63),
        ge.ShrOp: lambda x, count: x >> (count & 63),
        ge.EqOp: operator.eq,
        ge.NeOp: operator.ne,
        ge.LtOp: operator.lt,
        ge.LeOp: operator.le,
        ge.AbsOp: abs,
        ge.SqrtOp: np.sqrt,
        ge.ExpOp: np.exp,
        ge.LogOp: np.log,
        ge.FloorOp: np.floor,
        ge.CeilOp: np.ceil,
        ge.TruncOp: np.trunc,
        ge.RoundOp: np.rint,
    }


def _on_numbers(kind: type[Operation], numbers: Sequence[Any], dtype: DType) -> float:
    """NumPy's floats give infinities and NaNs where Python's raise."""
    import numpy as np

    operands = [np.float64(x) if isinstance(x, float) else x for x in numbers]
    with np.errstate(all="ignore"):
        return _rounded(_number_functions()[kind](*operands), dtype)


def _rounded(number: Any, dtype: DType) -> float:
    import numpy as np

    if not dtype.is_float:
        if not math.isfinite(number):
            raise NotFoldable
        return convert(number, dtype)
    with np.errstate(over="ignore"):
        if dtype is not DType.bfloat16:
            return float(np.dtype(dtype.name).type(float(number)))
        single = np.float32(float(number))
    if np.isnan(single):
        return math.nan
    # NumPy has no bfloat16. It is the upper half of a float32, rounded to nearest even.
    bits = int(single.view(np.uint32))
    bits += 0x7FFF + (bits >> 16 & 1)
    return float(np.uint32(bits & 0xFFFF0000).view(np.float32))
