"""Finds the norms, GELUs, attention and quantized weights that are written out as their parts."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge import compositions, formulas
from transroad.dialects.ge.builder import Builder, Value
from transroad.transforms.driver import apply_patterns
from transroad.transforms.simplification import recover_decode
from transroad.transforms.simplification.canonicalize import Canonicalize
from transroad.transforms.simplification.folding import constant
from transroad.transforms.simplification.recover_attention import recover_attention


def multiply_out_power(op: ge.PowOp, build: Builder) -> Value | None:
    """The square of a variance, and the cube in GELU's approximation."""
    if (exponent := constant(op.rhs)) not in (2, 3):
        return None
    assert exponent is not None
    base = compositions.widened(build.wrap(op.lhs))
    return formulas.whole_power(base, int(exponent)).cast(op.dtype)


def recover_norm(op: ge.DivOp, build: Builder) -> Value | None:
    """To divide a row by its deviation is to multiply it by one reciprocal."""
    match op.rhs.owner:
        case ge.BroadcastOp(source=SSAValue(owner=ge.SqrtOp(source=variance))):
            if op.dtype.bits > 16 and _is_row_statistic(variance):
                return (build.wrap(op.lhs) * build.wrap(variance).map(ge.RsqrtOp)).named("norm")
    return None


def _is_row_statistic(value: SSAValue, depth: int = 4) -> bool:
    if isinstance(op := value.owner, ge.AddOp | ge.DivOp | ge.MulOp | ge.CastOp) and depth:
        return any(_is_row_statistic(x, depth - 1) for x in op.operands)
    return isinstance(op, ge.SumOp)


def recover_gelu(op: ge.MulOp, build: Builder) -> Value | None:
    """`x`, `1 + erf(x / sqrt(2))` and `0.5`, multiplied in any order."""
    if op.dtype.bits <= 16:
        return None
    for inner, outer in (op.operands, op.operands[::-1]):
        if isinstance(inner.owner, ge.MulOp):
            factors = [x for x in (*inner.owner.operands, outer) if constant(x) != 0.5]
            for x, curve in (factors, factors[::-1]) if len(factors) == 2 else ():
                if _is_curve_of(curve, x):
                    return compositions.gelu(build.wrap(x))
    return None


def _is_curve_of(curve: SSAValue, x: SSAValue) -> bool:
    """Whether it is `1 + erf(x / sqrt(2))`."""
    if not isinstance(add := curve.owner, ge.AddOp):
        return False
    for erf, one in (add.operands, add.operands[::-1]):
        match erf.owner:
            case ge.ErfOp(source=SSAValue(owner=ge.DivOp(lhs=top, rhs=root))) if top is x:
                precision = 2.0 ** (1 - spec_of(x).dtype.digits)
                is_root = math.isclose(constant(root) or 0, math.sqrt(2), rel_tol=precision)
                return is_root and constant(one) == 1
    return False


@dataclass(frozen=True)
class Recover(ModulePass):
    """Rewrites decomposed layer norm, GELU and attention into the forms that run fastest.

    A query whose products are all minus infinity then gives zeros, as in PyTorch's attention.
    The dequantization of an int8 or uint8 weight becomes a `ge.decode`.
    """

    name = "recover"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        patterns = multiply_out_power, recover_norm, recover_gelu, recover_attention
        if apply_patterns(op, [*patterns, *recover_decode.PATTERNS]):
            Canonicalize().apply(ctx, op)
