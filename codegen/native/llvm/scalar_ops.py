"""`arith` and `math` ops in LLVM, on scalars and vectors alike.

In a register a bfloat16 is a float32 whose low half is zero, and a bool is one bit.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType

from llvmlite import ir
from xdsl.dialects import arith, math
from xdsl.dialects.builtin import FloatAttr, IntegerType, bf16, f16, f32, f64, i1
from xdsl.ir import Attribute, Operation, SSAValue

from transroad.codegen.native.llvm import vector_math, wide_math
from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import F16, F32, F64, I1, I8, I16, I32, Register
from transroad.codegen.native.llvm.vector_math import elementary
from transroad.codegen.native.llvm.wide_math import in_float64
from transroad.dialects import kernel
from transroad.dialects.syntax import where
from transroad.support.encoding import CodeFormat
from transroad.support.errors import Error

_FLOATS: dict[Attribute, ir.Type] = {f16: F16, bf16: F32, f32: F32, f64: F64}


def register_type(type: Attribute) -> ir.Type:
    return ir.IntType(type.bitwidth) if isinstance(type, IntegerType) else _FLOATS[type]


def memory_type(type: Attribute) -> ir.Type:
    return I16 if type == bf16 else I8 if type == i1 else register_type(type)


def from_memory(value: Register, type: Attribute) -> Register:
    if type == bf16:
        return (value.cast("zext", I32) << 16).cast("bitcast", F32)
    return value.compare("!=", 0) if type == i1 else value


def to_memory(value: Register, type: Attribute) -> Register:
    if type == bf16:
        return (value.cast("bitcast", I32) >> 16).cast("trunc", I16)
    return value.cast("zext", I8) if type == i1 else value


def widened(value: Register) -> Register:
    """A narrow float as a float32."""
    return value.cast("fpext", F32) if value.element == F16 else value


def _round_to_bf16(value: Register) -> Register:
    bits = value.cast("bitcast", I32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).cast("bitcast", F32)
    return value.compare("!=", value).select(float("nan"), rounded)


def _is_plain_bound(x: Register) -> bool:
    """Whether it is a constant, and no NaN or zero. To clamp by such takes x86 one instruction."""
    number = x.raw.constant if isinstance(x.raw, ir.Constant) else None
    return isinstance(number, float) and abs(number) > 0


def maximum(a: Register, b: Register) -> Register:
    if _is_plain_bound(b):
        return (a < b).select(b, a)
    return ((a > b) | a.compare("!=", a)).select(a, b)


def minimum(a: Register, b: Register) -> Register:
    if _is_plain_bound(b):
        return (a > b).select(b, a)
    return ((a < b) | a.compare("!=", a)).select(a, b)


Combiner = Callable[[Register, Register], Register]
COMBINERS: Mapping[str, Combiner] = MappingProxyType(
    {"sum": operator.add, "product": operator.mul, "max": maximum, "min": minimum}
)


def _intrinsic(name: str) -> Callable[[Register], Register]:
    return partial(Register.intrinsic, name=name)


def _instruction(name: str) -> Callable[[Register, Register], Register]:
    return lambda a, b: a.apply(name, b)


def _harmless(divisor: Register) -> Register:
    """1 for the two divisors at which a CPU may trap, which a hand-written kernel might have."""
    return (divisor + 1).compare("<=", 1, unsigned=True).select(1, divisor)


_FUNCTIONS: dict[type[Operation], Callable[..., Register]] = {
    **dict.fromkeys((arith.AddfOp, arith.AddiOp), operator.add),
    **dict.fromkeys((arith.SubfOp, arith.SubiOp), operator.sub),
    **dict.fromkeys((arith.MulfOp, arith.MuliOp), operator.mul),
    **dict.fromkeys((arith.MaximumfOp, arith.MaxSIOp), maximum),
    **dict.fromkeys((arith.MinimumfOp, arith.MinSIOp), minimum),
    **dict.fromkeys((math.AbsFOp, math.AbsIOp), abs),
    arith.NegfOp: operator.neg,
    arith.DivfOp: operator.truediv,
    arith.DivSIOp: lambda a, b: b.compare("==", -1).select(a * b, a / _harmless(b)),
    arith.RemSIOp: lambda a, b: a.apply("srem", _harmless(b)),
    arith.ShLIOp: operator.lshift,
    arith.ShRSIOp: operator.rshift,
    arith.AndIOp: operator.and_,
    arith.OrIOp: operator.or_,
    arith.XOrIOp: _instruction("xor"),
    arith.SelectOp: Register.select,
    math.SqrtOp: _intrinsic("sqrt"),
    math.RsqrtOp: lambda x: 1.0 / x.intrinsic("sqrt"),
    math.FloorOp: _intrinsic("floor"),
    math.CeilOp: _intrinsic("ceil"),
    math.TruncOp: _intrinsic("trunc"),
    math.RoundEvenOp: _intrinsic("rint"),
    math.ExpOp: elementary(vector_math.exp),
    math.ExpM1Op: elementary(vector_math.expm1),
    math.LogOp: vector_math.log,
    math.Log1pOp: elementary(vector_math.log1p),
    math.TanhOp: elementary(vector_math.tanh),
    math.ErfOp: elementary(vector_math.erf),
}
_WIDE_FUNCTIONS: dict[type[Operation], Callable[..., Register]] = {
    math.SinOp: in_float64("sin", wide_math.sin),
    math.CosOp: in_float64("cos", wide_math.cos),
    math.Atan2Op: in_float64("atan2", wide_math.atan2),
    kernel.FmodOp: in_float64("fmod", wide_math.fmod),
}
_CASTS: dict[type[Operation], str] = {
    arith.ExtFOp: "fpext",
    arith.TruncFOp: "fptrunc",
    arith.SIToFPOp: "sitofp",
    arith.UIToFPOp: "uitofp",
    arith.ExtSIOp: "sext",
    arith.ExtUIOp: "zext",
    arith.TruncIOp: "trunc",
}
_RELATIONS = {"oeq": "==", "une": "!=", "olt": "<", "ole": "<=", "ogt": ">", "oge": ">="}
_RELATIONS |= {"eq": "==", "ne": "!=", "slt": "<", "sle": "<=", "sgt": ">", "sge": ">="}


def _power(code: Code, base: Register, exponent: Register) -> Register:
    """An ONNX model has even the exponent of a square as a variable, so that is looked at first."""
    if base.element == F32 and getattr(base.raw, "constant", None) == 2.0:
        return vector_math.exp2(exponent)
    is_square = exponent.compare("==", 2.0)
    result = code.local(is_square.select(base * base, base * base * base))
    with code.when((~is_square & exponent.compare("!=", 3.0)).any()):
        result.set(in_float64("pow", wide_math.power)(code, base, exponent))
    return result.get()


def code_value(word: Register, position: Register | int, format: CodeFormat) -> Register:
    """The code at this `position` in each i32, counted from the low end, as a float32."""
    top = word << (32 - format.bits) - position * format.bits
    if format is CodeFormat.fp8:  # its exponent and significand go where a float32 has them
        return ((top >> 4) & -0x78100000).cast("bitcast", F32) * 2.0**120
    shift = "ashr" if format.is_signed_integer else "lshr"
    return top.apply(shift, 32 - format.bits).cast("sitofp", F32)


def _decode(op: kernel.DecodeCodeOp, operands: Sequence[Register]) -> Register:
    byte, scale, zero_point, *half = operands
    position = half[0].cast("trunc", I32) if half else 0
    return (code_value(byte.cast("zext", I32), position, op.format) - zero_point) * scale


def _is_clamped(value: SSAValue, end: int) -> bool:
    """Whether it is `min(max(x, a), b)`, with constants whose magnitudes are below `end`."""
    match value.owner:
        case arith.MinimumfOp(lhs=SSAValue(owner=arith.MaximumfOp(rhs=low)), rhs=high):
            bounds = (
                x.owner.value if isinstance(x.owner, arith.ConstantOp) else None
                for x in (low, high)
            )
            return all(isinstance(x, FloatAttr) and abs(x.value.data) < end for x in bounds)
    return False


def scalar_op(code: Code, op: Operation, operands: Sequence[Register]) -> Register:
    result = op.result_types[0]
    if type(op) in _FUNCTIONS:
        return _FUNCTIONS[type(op)](*operands)
    if type(op) in _WIDE_FUNCTIONS:
        return _WIDE_FUNCTIONS[type(op)](code, *operands)
    if isinstance(op, kernel.DecodeCodeOp):
        return _decode(op, operands)
    if isinstance(op, math.PowFOp):
        return _power(code, *operands)
    if isinstance(op, arith.ConstantOp):
        number, element = op.value.value.data, register_type(result)  # type: ignore[union-attr]
        return code.number(number != 0 if element == I1 else number, element)
    if isinstance(op, arith.FPToSIOp):
        element = register_type(result)
        return operands[0].truncated(element, _is_clamped(op.input, 1 << element.width - 1))
    if type(op) in _CASTS:
        value = operands[0].cast(_CASTS[type(op)], register_type(result))
        return _round_to_bf16(value) if result == bf16 else value
    if isinstance(op, arith.CmpfOp | arith.CmpiOp):
        is_float = isinstance(op, arith.CmpfOp)
        names = arith.CMPF_COMPARISON_OPERATIONS if is_float else arith.CMPI_COMPARISON_OPERATIONS
        if relation := _RELATIONS.get(names[op.predicate.value.data]):
            return operands[0].compare(relation, operands[1])
    hint = "a kernel may use the ops and predicates that the fuse pass emits"
    raise Error(f"this {op.name} has no native code", where=where(op), hint=hint)
