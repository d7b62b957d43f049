"""Numbers that follow from sizes, such as `n ** -0.5`, in a graph with no glue to compute them."""

from functools import reduce

from torch import SymBool, SymFloat, SymInt

from transroad.dialects import ge
from transroad.dialects.ge.builder import Builder, Value
from transroad.frontends.torch.internals import expression_of, hint_of
from transroad.frontends.torch.sizes import Symbolic, SympyShapeEnv
from transroad.support.dtypes import DType
from transroad.support.index import Size

_BINARY_OPS = {
    "Add": ge.AddOp,
    "Mul": ge.MulOp,
    "IntTrueDiv": ge.DivOp,
    "FloatTrueDiv": ge.DivOp,
    "Pow": ge.PowOp,
    "FloatPow": ge.PowOp,
    "Max": ge.MaximumOp,
    "Min": ge.MinimumOp,
}
"""By the names of SymPy's classes and PyTorch's."""


def compute_number(
    build: Builder, sizes: SympyShapeEnv, number: SymBool | SymFloat | SymInt
) -> Value | Size:
    """A truth value becomes a guard, a float a 0-d tensor, and an integer an index expression."""
    expression = expression_of(number)
    if isinstance(number, SymBool):
        is_true = bool(hint_of(number))
        sizes.guard_on(expression if is_true else ~expression)
        return is_true
    if isinstance(number, SymFloat):
        return _float(build, sizes, expression)
    return sizes.translate_or_specialise(expression)


def _float(build: Builder, sizes: SympyShapeEnv, expression: Symbolic) -> Value:
    if expression.is_integer:
        return build.full([], sizes.translate_or_specialise(expression), DType.float64)
    kind = type(expression).__name__
    operands = (_float(build, sizes, x) for x in expression.args)
    if kind in _BINARY_OPS:
        return reduce(lambda a, b: a.map(_BINARY_OPS[kind], b), operands)
    if kind == "ToFloat":
        return next(operands)
    if kind == "OpaqueUnaryFn_sqrt":
        return next(operands).map(ge.SqrtOp)
    return build.full([], float(sizes.specialise(expression)), DType.float64)
