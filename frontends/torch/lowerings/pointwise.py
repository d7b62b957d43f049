"""Elementwise operators, with PyTorch's type promotion."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import map_arg

from transroad.dialects import ge
from transroad.dialects.ge import compositions, formulas
from transroad.dialects.ge.builder import Operand, Value, is_number
from transroad.dialects.ge.compositions import widened
from transroad.dialects.ge.formulas import Formula, primitive
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.frontends.torch.specs import element_type
from transroad.support.dtypes import DType

_STAND_INS = {torch.SymBool: True, torch.SymInt: 1, torch.SymFloat: 1.0}


def _promoted(call: Call, operand: Operand) -> Value:
    """`operand` in the dtype that the result is computed in. Scalars are not rounded on the way."""
    if isinstance(operand, Value) and operand.rank:
        return widened(call.tensor(operand, call.dtype))
    return call.tensor(operand, call.dtype.arithmetic if call.dtype.is_float else call.dtype)


def arithmetic(*operators: str) -> Callable[[Formula], Lowering]:
    """Declares a formula over promoted operands, whose value is rounded to the result's dtype."""

    def declare(formula: Formula) -> Lowering:
        def lower(call: Call, *arguments: Any) -> Value:
            operands = [x if isinstance(x, str | None) else _promoted(call, x) for x in arguments]
            return formula(*operands).cast(call.dtype)

        return Lowering(operators, lower)

    return declare


def _overloads(name: str) -> tuple[str, str]:
    return f"{name}.Tensor", f"{name}.Scalar"


def _rounding(kind: type[ge.ElementwiseOp]) -> Formula:
    return lambda x: x.map(kind) if x.dtype.is_float else x


def _logarithm(base: float) -> Formula:
    """Goes through float64, so that powers of the base come out whole."""

    def formula(x: Value) -> Value:
        if x.dtype is DType.float64:
            raise Unsupported("there is no wider float to compute it in")
        return x.cast(DType.float64).map(ge.LogOp) / math.log(base)

    return formula


FORMULAS = [
    arithmetic("abs")(abs),
    arithmetic("neg")(operator.neg),
    arithmetic("exp")(primitive(ge.ExpOp)),
    arithmetic("expm1")(primitive(ge.Expm1Op)),
    arithmetic("exp2")(lambda x: x.builder.apply(ge.PowOp, 2, x)),
    arithmetic("log")(primitive(ge.LogOp)),
    arithmetic("log1p")(primitive(ge.Log1pOp)),
    arithmetic("log2")(_logarithm(2)),
    arithmetic("log10")(_logarithm(10)),
    arithmetic("sqrt")(primitive(ge.SqrtOp)),
    arithmetic("rsqrt")(primitive(ge.RsqrtOp)),
    arithmetic("reciprocal")(lambda x: 1 / x),
    arithmetic("sin")(primitive(ge.SinOp)),
    arithmetic("cos")(primitive(ge.CosOp)),
    arithmetic("tan")(formulas.tan),
    arithmetic("asin")(formulas.asin),
    arithmetic("acos")(formulas.acos),
    arithmetic("atan")(formulas.atan),
    arithmetic("atan2")(primitive(ge.Atan2Op)),
    arithmetic("tanh")(primitive(ge.TanhOp)),
    arithmetic("sinh")(formulas.sinh),
    arithmetic("cosh")(formulas.cosh),
    arithmetic("asinh")(formulas.asinh),
    arithmetic("acosh")(formulas.acosh),
    arithmetic("atanh")(formulas.atanh),
    arithmetic("sign")(formulas.sign),
    arithmetic("clamp", "clamp.Tensor", "hardtanh")(formulas.clamp),
    arithmetic("erf")(primitive(ge.ErfOp)),
    arithmetic("floor")(_rounding(ge.FloorOp)),
    arithmetic("ceil")(_rounding(ge.CeilOp)),
    arithmetic("trunc")(_rounding(ge.TruncOp)),
    arithmetic("round")(_rounding(ge.RoundOp)),
    arithmetic("relu")(compositions.relu),
    arithmetic("sigmoid")(compositions.sigmoid),
    arithmetic("gelu")(lambda x, approximate: compositions.gelu(x, approximate == "tanh")),
    arithmetic("leaky_relu")(lambda x, slope: (x > 0).select(x, x * slope)),
    arithmetic("maximum")(primitive(ge.MaximumOp)),
    arithmetic("minimum")(primitive(ge.MinimumOp)),
    arithmetic("fmax")(lambda x, y: (y.ne(y) | (x > y)).select(x, y)),
    arithmetic("fmin")(lambda x, y: (y.ne(y) | (x < y)).select(x, y)),
    arithmetic("prims.fma")(lambda x, y, z: x * y + z),
    arithmetic("bitwise_not")(operator.invert),
    arithmetic(*_overloads("bitwise_and"), "bitwise_and.Scalar_Tensor")(operator.and_),
    arithmetic(*_overloads("bitwise_or"), "bitwise_or.Scalar_Tensor")(operator.or_),
    arithmetic(*_overloads("bitwise_xor"), "bitwise_xor.Scalar_Tensor")(operator.xor),
    arithmetic(*_overloads("div"), *_overloads("true_divide"))(operator.truediv),
    arithmetic(*_overloads("fmod"))(primitive(ge.RemOp)),
    arithmetic(*_overloads("remainder"), "remainder.Scalar_Tensor")(compositions.remainder),
]


@arithmetic(*_overloads("mul"))
def mul(x: Value, y: Value) -> Value:
    return x & y if x.dtype is DType.bool else x * y


def _scaled_sum(call: Call, combine: Formula, x: Operand, y: Operand, alpha: Operand) -> Value:
    x, y = _promoted(call, x), _promoted(call, y)
    if call.dtype is DType.bool:
        return x | (y if is_number(alpha, 1) else y & _promoted(call, alpha))
    return combine(x, y if is_number(alpha, 1) else y * _promoted(call, alpha)).cast(call.dtype)


@lowers(*_overloads("add"))
def add(call: Call, x: Operand, y: Operand, alpha: Operand) -> Value:
    return _scaled_sum(call, operator.add, x, y, alpha)


@lowers(*_overloads("sub"))
def sub(call: Call, x: Operand, y: Operand, alpha: Operand) -> Value:
    return _scaled_sum(call, operator.sub, x, y, alpha)


@lowers("div.Tensor_mode", "div.Scalar_mode")
def div(call: Call, top: Operand, bottom: Operand, rounding: str | None) -> Value:
    if rounding and call.dtype.is_float and call.dtype.bits == 16:
        raise Unsupported("PyTorch rounds a 16-bit quotient on the way, in some cases")
    x, y = _promoted(call, top), _promoted(call, bottom)
    if rounding == "floor":
        return compositions.floor_divide(x, y).cast(call.dtype)
    return ((x / y).map(ge.TruncOp) if rounding and x.dtype.is_float else x / y).cast(call.dtype)


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def power(call: Call, base: Operand, exponent: Operand) -> Value:
    x = _promoted(call, base)
    is_float = call.dtype.is_float
    number = None if isinstance(exponent, Value) else exponent
    match number:
        case 0:
            result = call.tensor(1, x.dtype)
        case 0.5 | -0.5:
            result = x.map(ge.SqrtOp if number == 0.5 else ge.RsqrtOp)
        case -1 | -2 if is_float:
            result = 1 / (x if number == -1 else x * x)
        case int() | float() if number in (1, 2, 3) or (number > 0 and not is_float):
            result = formulas.whole_power(x, int(number))
        case _ if is_float:
            result = x.map(ge.PowOp, _promoted(call, exponent))
        case _:
            raise Unsupported("an integer is raised to a power that is not a constant")
    return result.cast(call.dtype)


def _shifts(side: str) -> list[str]:
    overloads = "Tensor", "Tensor_Scalar", "Scalar_Tensor"
    return [*_overloads(f"__{side[0]}shift__"), *(f"bitwise_{side}_shift.{x}" for x in overloads)]


SHIFTS = [
    arithmetic(*_shifts("left"))(formulas.shift_left),
    arithmetic(*_shifts("right"))(formulas.shift_right),
]


@arithmetic("hypot")
def hypot(x: Value, y: Value) -> Value:
    long = abs(x).map(ge.MaximumOp, abs(y))
    short = abs(x).map(ge.MinimumOp, abs(y))
    ratio = long.eq(0).select(0, short / long)
    is_infinite = abs(x).eq(math.inf) | abs(y).eq(math.inf)
    return is_infinite.select(math.inf, long * (1 + ratio * ratio).map(ge.SqrtOp))


@lowers("round.decimals")
def round_decimals(call: Call, x: Value, decimals: int) -> Value:
    x, scale = widened(x), 10.0 ** abs(decimals)
    if decimals < 0:
        return ((x / scale).map(ge.RoundOp) * scale).cast(call.dtype)
    return ((x * scale).map(ge.RoundOp) / scale).cast(call.dtype)


@arithmetic("elu")
def elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return (x > 0).select(x, (x * input_scale).map(ge.Expm1Op) * alpha) * scale


@lowers("where.self")
def where(call: Call, condition: Value, x: Operand, y: Operand) -> Value:
    return condition.cast(DType.bool).select(call.tensor(x, call.dtype), call.tensor(y, call.dtype))


def common_dtype(call: Call) -> DType:
    """What the first two arguments are promoted to."""
    traced: Any = map_arg(call.node.args[:2], example)
    return element_type(torch.result_type(*(_STAND_INS.get(type(a), a) for a in traced)))


def _comparison(name: str, compare: Formula) -> Lowering:
    def lower(call: Call, x: Operand, y: Operand) -> Value:
        dtype = common_dtype(call)
        return compare(call.tensor(x, dtype), call.tensor(y, dtype))

    return Lowering(_overloads(name), lower)


PREDICATES = [
    _comparison("eq", Value.eq),
    _comparison("ne", Value.ne),
    _comparison("lt", operator.lt),
    _comparison("le", operator.le),
    _comparison("gt", operator.gt),
    _comparison("ge", operator.ge),
    # These give truth values, and so their operands are promoted to truth values.
    arithmetic("logical_and")(operator.and_),
    arithmetic("logical_or")(operator.or_),
    arithmetic("logical_xor")(operator.xor),
    arithmetic("logical_not")(operator.invert),
]


@lowers("isnan")
def isnan(call: Call, x: Value) -> Value:
    return x.ne(x)


@lowers("isinf")
def isinf(call: Call, x: Value) -> Value:
    return abs(x).eq(math.inf) if x.dtype.is_float else call.tensor(False, DType.bool)
