"""Scalar code in `arith` and `math`, with the meaning that `ge` gives its elementwise ops."""

import math as python_math
import struct
from collections.abc import Callable, Hashable, Sequence

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, LocationAttr, UnknownLoc, f32, f64
from xdsl.ir import Block, Operation, SSAValue

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import spec_of
from transroad.dialects.kernel import scalar_type
from transroad.support.dtypes import DType, convert

_Maker = Callable[..., Operation]


def _compare(kind: Callable[[SSAValue, SSAValue, str], Operation], predicate: str) -> _Maker:
    return lambda lhs, rhs: kind(lhs, rhs, predicate)


_ON_FLOATS: dict[type[Operation], _Maker] = {
    ge.AddOp: arith.AddfOp,
    ge.SubOp: arith.SubfOp,
    ge.MulOp: arith.MulfOp,
    ge.DivOp: arith.DivfOp,
    ge.RemOp: lambda lhs, rhs: kernel.FmodOp.of([lhs, rhs], [lhs.type]),
    ge.PowOp: math.PowFOp,
    ge.Atan2Op: math.Atan2Op,
    ge.MaximumOp: arith.MaximumfOp,
    ge.MinimumOp: arith.MinimumfOp,
    ge.EqOp: _compare(arith.CmpfOp, "oeq"),
    ge.NeOp: _compare(arith.CmpfOp, "une"),
    ge.LtOp: _compare(arith.CmpfOp, "olt"),
    ge.LeOp: _compare(arith.CmpfOp, "ole"),
    ge.NegOp: arith.NegfOp,
    ge.AbsOp: math.AbsFOp,
    ge.ExpOp: math.ExpOp,
    ge.Expm1Op: math.ExpM1Op,
    ge.LogOp: math.LogOp,
    ge.Log1pOp: math.Log1pOp,
    ge.SqrtOp: math.SqrtOp,
    ge.RsqrtOp: math.RsqrtOp,
    ge.TanhOp: math.TanhOp,
    ge.ErfOp: math.ErfOp,
    ge.SinOp: math.SinOp,
    ge.CosOp: math.CosOp,
    ge.FloorOp: math.FloorOp,
    ge.CeilOp: math.CeilOp,
    ge.TruncOp: math.TruncOp,
    ge.RoundOp: math.RoundEvenOp,
}
_ON_INTEGERS: dict[type[Operation], _Maker] = {
    ge.AddOp: arith.AddiOp,
    ge.SubOp: arith.SubiOp,
    ge.MulOp: arith.MuliOp,
    ge.MaximumOp: arith.MaxSIOp,
    ge.MinimumOp: arith.MinSIOp,
    ge.AndOp: arith.AndIOp,
    ge.OrOp: arith.OrIOp,
    ge.XorOp: arith.XOrIOp,
    ge.ShlOp: arith.ShLIOp,
    ge.ShrOp: arith.ShRSIOp,
    ge.EqOp: _compare(arith.CmpiOp, "eq"),
    ge.NeOp: _compare(arith.CmpiOp, "ne"),
    ge.LtOp: _compare(arith.CmpiOp, "slt"),
    ge.LeOp: _compare(arith.CmpiOp, "sle"),
    ge.AbsOp: math.AbsIOp,
}


class ScalarBuilder:
    """Appends ops to a kernel's body, and never the same one twice."""

    def __init__(self) -> None:
        self.block = Block()
        self.location: LocationAttr = UnknownLoc()
        self._known: dict[Hashable, Operation] = {}

    def insert(self, op: Operation) -> Operation:
        key = op.name, tuple(op.operands), tuple(op.properties.items()), tuple(op.result_types)
        if key in self._known:
            op.drop_all_references()
        else:
            op.location, self._known[key] = self.location, op
            self.block.add_op(op)
        return self._known[key]

    def value(self, op: Operation) -> SSAValue:
        return self.insert(op).results[0]

    def constant(self, number: float, dtype: DType) -> SSAValue:
        if dtype is DType.float64:
            return self.value(arith.ConstantOp(FloatAttr(float(number), f64)))
        if dtype.is_float:
            single = self.value(arith.ConstantOp(FloatAttr(_single(number), f32)))
            return self.cast(single, DType.float32, dtype)
        signless = DType.int8 if dtype is DType.uint8 else dtype
        bits = IntegerAttr(int(convert(number, signless)), dtype.bits)
        return self.value(arith.ConstantOp(bits))

    def select(self, condition: SSAValue, if_true: SSAValue, if_false: SSAValue) -> SSAValue:
        return self.value(arith.SelectOp(condition, if_true, if_false))

    def cast(self, x: SSAValue, old: DType, new: DType) -> SSAValue:
        """As PyTorch casts: narrow floats by way of float32, and to narrow integers by wrapping."""
        if old is new:
            return x
        if DType.float32 not in (old, new) and any(t.is_float and t.bits == 16 for t in (old, new)):
            return self.cast(self.cast(x, old, DType.float32), DType.float32, new)
        if new is DType.bool:
            return self._apply(ge.NeOp, [x, self.constant(0, old)], old)
        if old.is_float and not new.is_float and new.bits < 32:
            return self.cast(self.cast(x, old, DType.int64), DType.int64, new)
        if old.bits == new.bits and not old.is_float and not new.is_float:
            return x
        return self.value(_converter(old, new)(x, scalar_type(new)))

    def elementwise(self, op: ge.ElementwiseOp, operands: Sequence[SSAValue]) -> SSAValue:
        dtype, result = op.dtype, spec_of(op.result).dtype
        if isinstance(op, ge.CastOp):
            return self.cast(operands[0], dtype, result)
        if isinstance(op, ge.RandomOp):
            return self._random(operands[0])
        if isinstance(op, ge.SelectOp):
            return self.select(*operands)
        if isinstance(op, ge.BitwiseOp):
            return self._apply(type(op), operands, dtype)
        wide = dtype.arithmetic
        value = self._apply(type(op), [self.cast(x, dtype, wide) for x in operands], wide)
        return value if isinstance(op, ge.CompareOp) else self.cast(value, wide, result)

    def weighted(self, terms: Sequence[tuple[int, SSAValue]]) -> SSAValue:
        """The sum of float32 values, each times its weight."""
        dtype, total = DType.float32, None
        for weight, x in sorted(terms, key=lambda term: term[0] < 0):
            factor = weight if total is None else abs(weight)
            x = (
                x
                if factor == 1
                else self._apply(ge.MulOp, [x, self.constant(factor, dtype)], dtype)
            )
            kind = ge.AddOp if weight > 0 else ge.SubOp
            total = x if total is None else self._apply(kind, [total, x], dtype)
        return self.constant(0, dtype) if total is None else total

    def _random(self, counter: SSAValue) -> SSAValue:
        word = DType.int32

        def shifted(x: SSAValue, count: int) -> SSAValue:
            signed = self.value(arith.ShRSIOp(x, self.constant(count, word)))
            return self._apply(ge.AndOp, [signed, self.constant((1 << 32 - count) - 1, word)], word)

        def mixed(x: SSAValue) -> SSAValue:
            for shift, factor in ge.RandomOp.ROUNDS:
                x = self._apply(ge.XorOp, [x, shifted(x, shift)], word)
                x = self._apply(ge.MulOp, [x, self.constant(factor, word)], word)
            return x

        upper = self.value(arith.ShRSIOp(counter, self.constant(32, DType.int64)))
        low, high = (self.cast(half, DType.int64, word) for half in (counter, upper))
        bits = shifted(mixed(self._apply(ge.XorOp, [mixed(low), high], word)), 8)
        factors = self.cast(bits, word, DType.float32), self.constant(2.0**-24, DType.float32)
        return self._apply(ge.MulOp, factors, DType.float32)

    def _apply(self, kind: type[Operation], operands: Sequence[SSAValue], dtype: DType) -> SSAValue:
        if dtype.is_float:
            return self.value(_ON_FLOATS[kind](*operands))
        if kind is ge.NegOp:
            return self._apply(ge.SubOp, [self.constant(0, dtype), *operands], dtype)
        if kind in (ge.DivOp, ge.RemOp):
            return self._divide(operands[0], operands[1], dtype, is_remainder=kind is ge.RemOp)
        if kind in (ge.ShlOp, ge.ShrOp):  # a longer shift would be poison
            count = self._apply(ge.AndOp, [operands[1], self.constant(63, dtype)], dtype)
            operands = [operands[0], count]
        return self.value(_ON_INTEGERS[kind](*operands))

    def _divide(self, lhs: SSAValue, rhs: SSAValue, dtype: DType, is_remainder: bool) -> SSAValue:
        """A CPU traps when it divides the least integer by -1, so it never sees that divisor."""
        negates = self._apply(ge.EqOp, [rhs, self.constant(-1, dtype)], dtype)
        divisor = self.select(negates, self.constant(1, dtype), rhs)
        if is_remainder:
            return self.value(arith.RemSIOp(lhs, divisor))
        negated = self._apply(ge.NegOp, [lhs], dtype)
        return self.select(negates, negated, self.value(arith.DivSIOp(lhs, divisor)))


def _converter(old: DType, new: DType) -> _Maker:
    if old.is_float and new.is_float:
        return arith.ExtFOp if new.bits > old.bits else arith.TruncFOp
    if old.is_float:
        return arith.FPToSIOp
    if new.is_float:
        return arith.SIToFPOp if old.is_signed else arith.UIToFPOp
    if new.bits < old.bits:
        return arith.TruncIOp
    return arith.ExtSIOp if old.is_signed else arith.ExtUIOp


def _single(number: float) -> float:
    """The nearest float32."""
    try:
        return float(struct.unpack("f", struct.pack("f", number))[0])
    except OverflowError:
        return python_math.copysign(python_math.inf, number)
