"""Elementwise operators."""

import math
import operator
from functools import reduce

from transroad.dialects import ge
from transroad.dialects.ge import compositions, formulas
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.dialects.ge.formulas import Formula, primitive
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.onnx.formats import Format
from transroad.frontends.onnx.lowerings.carried import Typed, carrier_of, converted, type_of, typed
from transroad.frontends.onnx.lowerings.creation import scalar_for
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.tensors import ElementType, any_type
from transroad.support.dtypes import DType
from transroad.support.errors import Error


def exact(name: str, formula: Formula) -> Lowering:
    """A formula on operands that broadcast, in their own dtype."""
    return Lowering([name], lambda node, *xs: formula(*node.broadcastable(*xs)))


def rounded(name: str, formula: Formula, *attributes: str) -> Lowering:
    """A formula on one tensor and some attributes, whose value is rounded once."""

    def lower(node: Node, x: Value) -> Value:
        return formula(widened(x), *(node[key] for key in attributes)).cast(x.dtype)

    return Lowering([name], lower)


def _over_all(kind: type[ge.ElementwiseOp]) -> Formula:
    return lambda *xs: reduce(primitive(kind), map(widened, xs)).cast(xs[0].dtype)


def softplus(x: Value) -> Value:
    return compositions.relu(x) + (-abs(x)).map(ge.ExpOp).map(ge.Log1pOp)


_PRIMITIVES: dict[str, type[ge.ElementwiseOp]] = {
    "Add": ge.AddOp,
    "Sub": ge.SubOp,
    "Mul": ge.MulOp,
    "Div": ge.DivOp,
    "Neg": ge.NegOp,
    "Abs": ge.AbsOp,
    "And": ge.AndOp,
    "Or": ge.OrOp,
    "Xor": ge.XorOp,
    "Exp": ge.ExpOp,
    "Expm1": ge.Expm1Op,
    "Log1p": ge.Log1pOp,
    "Sqrt": ge.SqrtOp,
    "Tanh": ge.TanhOp,
    "Erf": ge.ErfOp,
    "Sin": ge.SinOp,
    "Cos": ge.CosOp,
    "Floor": ge.FloorOp,
    "Ceil": ge.CeilOp,
    "Round": ge.RoundOp,
}
FORMULAS = [
    *(exact(name, primitive(kind)) for name, kind in _PRIMITIVES.items()),
    rounded("Tan", formulas.tan),
    rounded("Asin", formulas.asin),
    rounded("Acos", formulas.acos),
    rounded("Atan", formulas.atan),
    rounded("Sinh", formulas.sinh),
    rounded("Cosh", formulas.cosh),
    rounded("Asinh", formulas.asinh),
    rounded("Acosh", formulas.acosh),
    rounded("Atanh", formulas.atanh),
    rounded("Relu", compositions.relu),
    rounded("Sigmoid", compositions.sigmoid),
    rounded("Softplus", softplus),
    exact("Equal", Value.eq),
    exact("Less", operator.lt),
    exact("LessOrEqual", operator.le),
    exact("Greater", operator.gt),
    exact("GreaterOrEqual", operator.ge),
    exact("Not", operator.invert),
    exact("BitwiseNot", operator.invert),
    exact("BitwiseAnd", operator.and_),
    exact("BitwiseOr", operator.or_),
    exact("BitwiseXor", operator.xor),
    exact("Where", Value.select),
    exact("IsNaN", lambda x: x.ne(x)),
    exact("Sign", lambda x: x.ne(x).select(x, formulas.sign(x))),
    exact("Reciprocal", lambda x: 1 / x),
    exact("PRelu", lambda x, slope: (x < 0).select(x * slope, x)),
    exact("Max", _over_all(ge.MaximumOp)),
    exact("Min", _over_all(ge.MinimumOp)),
    exact("Sum", _over_all(ge.AddOp)),
    exact("Mean", lambda *xs: (reduce(operator.add, map(widened, xs)) / len(xs)).cast(xs[0].dtype)),
    rounded("Gelu", lambda x, form: compositions.gelu(x, form == "tanh"), "approximate"),
    rounded("LeakyRelu", lambda x, slope: (x < 0).select(x * slope, x), "alpha"),
    rounded("Elu", lambda x, alpha: (x < 0).select(x.map(ge.Expm1Op) * alpha, x), "alpha"),
]


@lowers("Identity", "OptionalGetElement")
def identity(node: Node, x: Value) -> Value:
    return x


def _cast(node: Node, x: Typed, type: ElementType) -> Typed:
    rounding = node.choice("round_mode", None, "up", "down", "nearest") or "up"
    return converted(x, type, node["saturate"] != 0, rounding)


@lowers("Cast")
def cast(node: Node, x: Typed) -> Typed:
    return _cast(node, x, any_type(node["to"]))


@lowers("CastLike")
def cast_like(node: Node, x: Typed, like: Typed) -> Typed:
    return _cast(node, x, type_of(like))


@lowers("BitCast")
def bit_cast(node: Node, x: Typed) -> Typed:
    old, new = type_of(x), any_type(node["to"])
    bits, carrier = carrier_of(x), new.carrier if isinstance(new, Format) else new
    is_same_size = old.bits == new.bits >= 8 or (old is DType.bool and new.bits == 8)
    if old != new and (bits.dtype.is_float or carrier.is_float or not is_same_size):
        raise Error(f"it cannot take the bits of {old} as {new}")
    return typed(bits.cast(carrier), new)


@lowers("Clip")
def clip(node: Node, x: Value, least: Value | None = None, most: Value | None = None) -> Value:
    ends = (None if end is None else scalar_for(x, end) for end in (least, most))
    return formulas.clamp(x, *ends)


@lowers("IsInf")
def is_infinite(node: Node, x: Value) -> Value:
    is_high = x.eq(math.inf) & int(node["detect_positive"])
    return is_high | (x.eq(-math.inf) & int(node["detect_negative"]))


@lowers("Mod")
def modulo(node: Node, x: Value, y: Value) -> Value:
    x, y = node.broadcastable(x, y)
    if node["fmod"]:
        return x.map(ge.RemOp, y)
    rest = compositions.remainder(x, y)
    return (
        rest.eq(0).select((y < 0).select(-abs(rest), abs(rest)), rest) if x.dtype.is_float else rest
    )


@lowers("BitShift")
def shift(node: Node, x: Value, count: Value) -> Value:
    is_left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return (formulas.shift_left if is_left else formulas.shift_right)(*node.broadcastable(x, count))


@lowers("Pow")
def power(node: Node, x: Value, y: Value) -> Value:
    x, y = node.broadcastable(x, y)
    if x.dtype.is_float or y.dtype.is_float:
        wide = x.dtype.arithmetic if x.dtype.is_float else DType.float64
        return x.cast(wide).map(ge.PowOp, y.cast(wide)).cast(x.dtype)
    y, square = y.cast(DType.int64), x
    result = node.builder.full([], 1, x.dtype)
    for bit in range(6):  # a greater exponent overflows, unless the base is 0, 1 or -1
        result = (y & 1 << bit).ne(0).select(result * square, result)
        square = square * square
    return (((y < 0) & abs(x).ne(1)) | ((y > 0) & x.eq(0))).select(0, result)


@lowers("Dropout")
def dropout(
    node: Node, x: Value, ratio: Value | None = None, is_training: Value | None = None
) -> list[Value]:
    if (
        is_training is not None
        and node.number(is_training)
        and (ratio is None or node.number(ratio))
    ):
        raise Error("it is in training mode")
    return [x, node.builder.full(x.shape, True, DType.bool)]
