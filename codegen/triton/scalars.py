"""Triton's spelling of types, constants and the ops of `arith` and `math`."""

import math
import struct
from collections.abc import Sequence
from types import MappingProxyType

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, IntegerType, f32, f64, i1
from xdsl.ir import Attribute, Operation

from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.kernel.access import is_gelu_curve
from transroad.dialects.syntax import where
from transroad.support.dtypes import DType, convert
from transroad.support.encoding import CodeFormat
from transroad.support.errors import Error

_OPERATORS = MappingProxyType(
    {
        "arith.addf": "+",
        "arith.subf": "-",
        "arith.mulf": "*",
        "arith.divf": "/",
        "arith.addi": "+",
        "arith.subi": "-",
        "arith.muli": "*",
        "arith.shli": "<<",
        "arith.shrsi": ">>",
        "arith.andi": "&",
        "arith.ori": "|",
        "arith.xori": "^",
    }
)
_COMPARISONS = MappingProxyType(
    {"oeq": "==", "une": "!=", "olt": "<", "ole": "<=", "ogt": ">", "oge": ">="}
    | {"eq": "==", "ne": "!=", "slt": "<", "sle": "<=", "sgt": ">", "sge": ">="}
)
_FUNCTIONS = MappingProxyType(
    {
        "arith.maximumf": "maximum",
        "arith.minimumf": "minimum",
        "arith.divsi": "trunc_div",
        "arith.remsi": "trunc_mod",
        "arith.maxsi": "tl.maximum",
        "arith.minsi": "tl.minimum",
        "arith.select": "tl.where",
        "math.absf": "tl.abs",
        "math.absi": "tl.abs",
        "math.ceil": "tl.ceil",
        "math.cos": "tl.cos",
        "math.erf": "tl.erf",
        "math.exp": "tl.exp",
        "math.expm1": "libdevice.expm1",
        "math.floor": "tl.floor",
        "math.log": "tl.log",
        "math.log1p": "libdevice.log1p",
        "math.powf": "libdevice.pow",
        "math.atan2": "libdevice.atan2",
        "math.roundeven": "libdevice.rint",
        "math.rsqrt": "tl.rsqrt",
        "math.sin": "tl.sin",
        "math.sqrt": "tl.sqrt",
        "math.tanh": "libdevice.tanh",
        "math.trunc": "libdevice.trunc",
        "kernel.fmod": "libdevice.fmod",
    }
)
_GELU_CURVES = MappingProxyType({"math.erf": "gelu_erf", "math.tanh": "gelu_tanh"})
_STEPS = ("math.floor", "math.ceil", "math.trunc", "math.roundeven", "arith.fptosi")


def triton_type(type: Attribute) -> str:
    return "tl.int1" if type == i1 else f"tl.{dtype_of(type)}"


def number(op: arith.ConstantOp) -> float:
    assert isinstance(op.value, FloatAttr | IntegerAttr)
    return convert(op.value.value.data, dtype_of(op.result.type))


def literal(value: float, type: Attribute) -> str:
    """The shortest Python text that gives `value` in `type`."""
    if not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, float) and type != f64:
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return repr(next((x for x in shorter if _single(x) == value), value))
    return repr(value)


def constant(value: float, type: Attribute) -> str:
    if value == 0 and math.copysign(1, value) < 0:  # Triton reads every zero as +0
        return f"(tl.full((), 0.0, tl.float32) * -1.0).to({triton_type(type)})"
    if dtype_of(type) is DType.bfloat16:  # the interpreter has no such literals
        return f"{constant(value, f32)}.to(tl.bfloat16)"
    return f"tl.full((), {literal(value, type)}, {triton_type(type)})"


def inline_literal(op: Operation, position: int) -> str | None:
    """An operand as a bare literal, where Triton is sure to give it the other operand's type."""
    owners = [operand.owner for operand in op.operands]
    owner = owners[position]
    if not isinstance(owner, arith.ConstantOp) or _operator(op) is None or _is_exact_division(op):
        return None
    if owner.result.type == i1 or all(isinstance(other, arith.ConstantOp) for other in owners):
        return None
    value = number(owner)
    if value == 0 and math.copysign(1, value) < 0:
        return None
    # A comparison first gives the literal a type of its own, from its magnitude.
    is_plain = owner.result.type != f64 and (value == 0 or 1e-30 < abs(value) < 1 << 31)
    return literal(value, owner.result.type) if is_plain else None


def spell(op: Operation, operands: Sequence[str]) -> str:
    type = op.results[0].type
    match op:
        case arith.ConstantOp():
            return constant(number(op), type)
        case kernel.DecodeCodeOp():
            byte, scale, zero_point, *half = operands
            return f"({code_value(op.format, byte, *half)} - {zero_point}) * {scale}"
        case arith.NegfOp():
            return f"{operands[0]} * -1.0"  # -x is 0 - x, which is wrong at zero
        case arith.TruncIOp() if type == i1:
            return f"({operands[0]} & 1) != 0"
        case arith.ExtSIOp() | arith.SIToFPOp() if op.operands[0].type == i1:
            return f"tl.where({operands[0]}, -1, 0).to({triton_type(type)})"
        case arith.ExtUIOp() | arith.UIToFPOp() if (source := op.operands[0].type) != i1:
            assert isinstance(source, IntegerType)
            return f"{operands[0]}.to(tl.uint{source.bitwidth}).to({triton_type(type)})"
        case arith.ExtFOp() | arith.TruncFOp() | arith.FPToSIOp() | arith.TruncIOp():
            return f"{operands[0]}.to({triton_type(type)})"
        case arith.ExtSIOp() | arith.SIToFPOp() | arith.ExtUIOp() | arith.UIToFPOp():
            return f"{operands[0]}.to({triton_type(type)})"
    if is_gelu_curve(op):
        return f"{_GELU_CURVES[op.name]}({operands[0]})"
    if _is_exact_division(op):
        return f"tl.div_rn({', '.join(operands)})"
    if op.name == "math.sqrt" and type == f32:
        return f"tl.sqrt_rn({operands[0]})"
    if operator := _operator(op):
        return f" {operator} ".join(operands)
    if op.name in _FUNCTIONS:
        return f"{_FUNCTIONS[op.name]}({', '.join(operands)})"
    what = f"{op.name} {_predicate(op) or ''}".strip()
    hint = f"use casts, ordered comparisons and {', '.join([*_OPERATORS, *_FUNCTIONS])}"
    raise Error(f"the Triton back end has no spelling for {what}", where=where(op), hint=hint)


def code_value(format: CodeFormat, byte: str, half: str = "0") -> str:
    """A code as a float32."""
    if format is CodeFormat.fp8:
        return f"decode_fp8({byte})"
    if format is CodeFormat.int8:
        return f"{byte}.to(tl.float32)"
    bits = f"({byte}.to(tl.int32) & 255)"
    if format.per_byte == 2:
        bits = f"(tl.where({half} == 0, {bits}, {bits} >> 4) & 15)"
    return f"{f'(({bits} ^ 8) - 8)' if format.is_signed_integer else bits}.to(tl.float32)"


def _operator(op: Operation) -> str | None:
    predicate = _predicate(op)
    return _COMPARISONS.get(predicate) if predicate else _OPERATORS.get(op.name)


def _predicate(op: Operation) -> str | None:
    if isinstance(op, arith.CmpfOp):
        return arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data]
    if isinstance(op, arith.CmpiOp):
        return arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data]
    return None


def _is_exact_division(op: Operation) -> bool:
    """Triton's `/` may be two units off in the last place, which rounding would make a whole 1.

    Nor would the mean of equal numbers be that number, or their variance zero.
    """
    if not isinstance(op, arith.DivfOp) or op.result.type != f32 or op.parent is None:
        return False
    is_by_count = isinstance(op.rhs.owner, arith.ConstantOp | arith.SIToFPOp)
    return is_by_count or any(other.name in _STEPS for other in op.parent.ops)


def _single(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return math.inf
