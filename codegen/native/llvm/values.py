"""LLVM values with Python's operators. Scalars and numbers spread over the lanes of a vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
PTR, VOID = ir.PointerType(), ir.VoidType()

Operand: TypeAlias = "Register | float"


def shaped(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def _mangled(type: ir.Type) -> str:
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{_mangled(type.element)}"
    return "p0" if type == PTR else "f16" if type == F16 else str(type.intrinsic_name)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: Register) -> Register:
    """Calls an intrinsic or a C function, which is declared on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return Register(builder, builder.call(function, [argument.raw for argument in arguments]))


@dataclass(frozen=True, eq=False)
class Register:
    builder: ir.IRBuilder
    raw: ir.Register

    @property
    def type(self) -> ir.Type:
        return self.raw.type

    @property
    def lanes(self) -> int | None:
        return int(self.type.count) if isinstance(self.type, ir.VectorType) else None

    @property
    def element(self) -> ir.Type:
        return self.type.element if self.lanes else self.type

    @property
    def is_float(self) -> bool:
        return self.element in (F16, F32, F64)

    def _new(self, raw: ir.Register) -> Register:
        return Register(self.builder, raw)

    def number(self, value: float | Sequence[int], type: ir.Type | None = None) -> Register:
        return self._new(ir.Constant(type or self.element, value))

    def spread(self, lanes: int | None) -> Register:
        if lanes is None or self.lanes:
            return self
        type = ir.VectorType(self.type, lanes)
        if isinstance(self.raw, ir.Constant):
            return self._new(ir.Constant(type, self.raw))
        first = self.builder.insert_element(ir.Constant(type, ir.Undefined), self.raw, I32(0))
        return self._new(first).shuffle([0] * lanes)

    def matched(self, *others: Operand) -> list[Register]:
        """This value and the others, all with the same number of lanes."""
        values = [self, *(x if isinstance(x, Register) else self.number(x) for x in others)]
        lanes = next((value.lanes for value in values if value.lanes), None)
        return [value.spread(lanes) for value in values]

    def shuffle(self, picks: Sequence[int], other: Register | None = None) -> Register:
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return self._new(self.builder.shuffle_vector(self.raw, (other or self).raw, mask))

    def lane(self, position: int) -> Register:
        return self._new(self.builder.extract_element(self.raw, I32(position)))

    def with_lane(self, position: int, scalar: Register) -> Register:
        return self._new(self.builder.insert_element(self.raw, scalar.raw, I32(position)))

    def apply(self, instruction: str, other: Operand) -> Register:
        operands = (value.raw for value in self.matched(other))
        return self._new(getattr(self.builder, instruction)(*operands))

    def intrinsic(self, name: str, *others: Operand) -> Register:
        values = self.matched(*others)
        type = values[0].type
        return call(self.builder, f"llvm.{name}.{_mangled(type)}", type, *values)

    def cast(self, instruction: str, element: ir.Type) -> Register:
        if instruction == "fptosi":
            return self.truncated(element)
        return self._new(getattr(self.builder, instruction)(self.raw, shaped(element, self.lanes)))

    def truncated(self, element: ir.Type, is_in_range: bool = False) -> Register:
        """A float as an integer. It saturates, and a NaN gives 0.

        So does `llvm.fptosi.sat`, but on x86 that branches for each lane.
        """
        x, end = self.cast("fpext", F32) if self.element == F16 else self, 1 << element.width - 1
        # Where this is poison, it is not selected.
        result = self._new(self.builder.fptosi(x.raw, shaped(element, self.lanes)))
        if not is_in_range:
            result = x.compare(">=", float(end)).select(result.number(end - 1), result)
            result = x.compare("<", float(-end)).select(result.number(-end), result)
        return x.compare("==", x).select(result, 0)

    def viewed(self, element: ir.Type) -> Register:
        """The bits of a vector of integers, as more or fewer lanes."""
        assert self.lanes is not None
        lanes = self.lanes * self.element.width // element.width
        return self._new(self.builder.bitcast(self.raw, ir.VectorType(element, lanes)))

    def reduced(self, combiner: str) -> Register:
        """Over all lanes, by one of LLVM's `vector.reduce` intrinsics for integers."""
        name = f"llvm.vector.reduce.{combiner}.{_mangled(self.type)}"
        return call(self.builder, name, self.element, self)

    def compare(self, relation: str, other: Operand, unsigned: bool = False) -> Register:
        """As in C, only `!=` holds for NaN."""
        kind = "icmp_unsigned" if unsigned else "icmp_signed"
        if self.is_float:
            kind = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        operands = (value.raw for value in self.matched(other))
        return self._new(getattr(self.builder, kind)(relation, *operands))

    def select(self, if_true: Operand, if_false: Operand) -> Register:
        like = if_true if isinstance(if_true, Register) else if_false
        assert isinstance(like, Register)
        _, *values = like.matched(self, if_true, if_false)
        return self._new(self.builder.select(*(value.raw for value in values)))

    def any(self) -> Register:
        return self.reduced("or") if self.lanes else self

    def fma(self, factor: Operand, addend: Operand) -> Register:
        return self.intrinsic("fmuladd", factor, addend)

    def at_least(self, least: Operand) -> Register:
        """One instruction, which keeps a NaN of this value and ignores one of `least`."""
        return (self < least).select(least, self)

    def at_most(self, most: Operand) -> Register:
        return (self > most).select(most, self)

    def __add__(self, other: Operand) -> Register:
        return self.apply("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Register:
        return self.apply("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Register:
        return self.apply("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Register:
        return self.apply("fdiv" if self.is_float else "sdiv", other)

    def __rsub__(self, other: float) -> Register:
        return self.number(other) - self

    def __rtruediv__(self, other: float) -> Register:
        return self.number(other) / self

    def __neg__(self) -> Register:
        return self._new(self.builder.fneg(self.raw)) if self.is_float else self.number(0) - self

    def __abs__(self) -> Register:
        return self.intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def __and__(self, other: Operand) -> Register:
        return self.apply("and_", other)

    def __or__(self, other: Operand) -> Register:
        return self.apply("or_", other)

    def __invert__(self) -> Register:
        return self.apply("xor", -1)

    def __lshift__(self, other: Operand) -> Register:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Register:
        return self.apply("ashr", other)

    def __lt__(self, other: Operand) -> Register:
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> Register:
        return self.compare(">", other)

    def offset(self, count: Register, element: ir.Type) -> Register:
        """This pointer, `count` elements on. With a vector of counts, a vector of pointers."""
        address = self.builder.gep(self.raw, [count.raw], source_etype=element)
        address.type = shaped(PTR, count.lanes)
        return self._new(address)

    def load(self, type: ir.Type, mask: Register | None = None) -> Register:
        """What this pointer, or vector of pointers, points at; zero where `mask` is false."""
        if mask is None and not self.lanes:
            return self._new(self.builder.load(self.raw, typ=type, align=1))
        if not isinstance(type, ir.VectorType):
            return self.load(shaped(type, 1), mask).lane(0)
        mask = (mask or self.number(1, I1)).spread(type.count)
        if type.element in (I64, F64) and not self.lanes:
            # Such a vector takes two registers. For AVX2, LLVM 22 loads one of them with no mask
            # if it can tell that its mask is all false.
            mask |= self._unknown_false()
        kind = "gather" if self.lanes else "load"
        name = f"llvm.masked.{kind}.{_mangled(type)}.{_mangled(self.type)}"
        zero = self._new(ir.Constant(type, None))
        return call(self.builder, name, type, self, self.number(1, I32), mask, zero)

    def store(self, value: Register, mask: Register | None = None) -> None:
        if mask is None and not self.lanes:
            self.builder.store(value.raw, self.raw, align=1)
            return
        value = value.spread(self.lanes or 1)
        mask = (mask or self.number(1, I1)).spread(value.lanes)
        if not value.is_float and not self.lanes:
            # For AVX-512, LLVM 22 merges a truncation into the store, and forgets it again if the
            # mask has just one lane. So the value must not come straight from one.
            value = value.apply("xor", self._unknown_false().cast("sext", value.element))
        kind = "scatter" if self.lanes else "store"
        name = f"llvm.masked.{kind}.{_mangled(value.type)}.{_mangled(self.type)}"
        call(self.builder, name, VOID, value, self, self.number(1, I32), mask)

    def copy(self, source: Register, count: Register) -> None:
        """So many bytes to where this pointer points."""
        is_volatile = self.number(0, I1)
        call(self.builder, "llvm.memcpy.p0.p0.i64", VOID, self, source, count, is_volatile)

    def _unknown_false(self) -> Register:
        """A test of this pointer that never holds, though LLVM cannot know that."""
        return self.cast("ptrtoint", I64).compare("==", -(1 << 63))

    def prefetch(self) -> None:
        for_reading, to_level_2, is_data = (self.number(n, I32) for n in (0, 2, 1))
        call(self.builder, "llvm.prefetch.p0", VOID, self, for_reading, to_level_2, is_data)
