"""Buffers, and the ops that a kernel's body has beside those of `arith` and `math`."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

from xdsl.dialects.builtin import (
    StringAttr,
    UnitAttr,
    f32,
    i1,
    i8,
    i32,
    i64,
)
from xdsl.ir import (
    Attribute,
    ParametrizedAttribute,
    SSAValue,
    TypeAttribute,
)
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    opt_result_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.traits import (
    MemoryReadEffect,
    MemoryWriteEffect,
    Pure,
)

from transroad.dialects.attributes import (
    ELEMENT_TYPES,
    SizesAttr,
    bracketed,
    dtype_of,
    parse_bracketed,
    parse_size,
)
from transroad.dialects.ge.contractions import ATTENTION_OPERANDS
from transroad.dialects.ge.movement import check_combiner
from transroad.dialects.ge.quantization import code_format
from transroad.dialects.syntax import CompactOp, Number, TypedOp, require
from transroad.support.dtypes import DType
from transroad.support.encoding import CodeFormat
from transroad.support.index import Size, substitute
from transroad.support.layout import TensorSpec


def scalar_type(dtype: DType) -> Attribute:
    """Integers have no sign in `arith`: its ops say how they read them."""
    return ELEMENT_TYPES[DType.int8 if dtype is DType.uint8 else dtype]


class Panels(NamedTuple):
    """A packed `[K, N]` matrix: `[N / width, K / interleave, width, interleave]` in memory."""

    width: int
    interleave: int = 1


@irdl_attr_definition
class BufferType(ParametrizedAttribute, TypeAttribute):
    """Flat memory: an element type and how many elements there are.

    `panels [64]`, or `[64, 2]` with pairs of rows interleaved, says that a contraction's right
    operand, or its codes, are packed in it.
    The verifier proves that from the offsets of its loads.
    """

    name = "kernel.buffer"
    element: Attribute
    span: SizesAttr
    packing: SizesAttr

    @staticmethod
    def of(spec: TensorSpec) -> "BufferType":
        return BufferType(scalar_type(spec.dtype), SizesAttr((spec.span,)), SizesAttr(()))

    @property
    def panels(self) -> Panels | None:
        numbers = [n for n in self.packing.data if isinstance(n, int)]
        return Panels(*numbers) if numbers else None

    def in_panels(self, panels: Panels) -> "BufferType":
        numbers = tuple(panels) if panels.interleave > 1 else (panels.width,)
        return BufferType(self.element, self.span, SizesAttr(numbers))

    def with_sizes(self, sizes: Mapping[str, Size]) -> "BufferType":
        span = SizesAttr((substitute(self.span.data[0], sizes),))
        return BufferType(self.element, span, self.packing)

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        with parser.in_angle_brackets():
            element = parser.parse_type()
            parser.parse_punctuation(",")
            span, packing = parse_size(parser), tuple[int, ...]()
            if parser.parse_optional_punctuation(","):
                parser.parse_keyword("panels")
                packing = parse_bracketed(parser, parser.parse_integer)
                if len(packing) not in (1, 2) or min(packing) < 1:
                    parser.raise_error("expected a width, and perhaps how many rows interleave")
            return element, SizesAttr((span,)), SizesAttr(packing)

    def print_parameters(self, printer: Printer) -> None:
        packing = f", panels {bracketed(self.packing.data)}" if self.packing.data else ""
        printer.print_string(f"<{self.element}, {self.span.data[0]}{packing}>")


class IndexedOp(CompactOp):
    """In the expressions `at` of any op, `i0, i1, ...` stand for its `inputs` of type i64.

    An input of type i1 is a mask: where it is false, the op does nothing and gives zero.
    """

    at = prop_def(SizesAttr)
    EXPRESSIONS: ClassVar[int] = 1
    FIXED_OPERANDS: ClassVar[int] = 0

    @property
    def expressions(self) -> tuple[Size, ...]:
        return self.at.data

    @property
    def indices(self) -> dict[str, SSAValue]:
        found = (value for value in self.operands[self.FIXED_OPERANDS :] if value.type == i64)
        return {f"i{position}": value for position, value in enumerate(found)}

    @property
    def mask(self) -> SSAValue | None:
        return next((v for v in self.operands[self.FIXED_OPERANDS :] if v.type == i1), None)

    def verify_(self) -> None:
        require(len(self.at.data) == self.EXPRESSIONS, f"expected {self.EXPRESSIONS} expressions")
        known = self.FIXED_OPERANDS + len(self.indices) + (self.mask is not None)
        require(len(self.operands) == known, "expected i64 indices and at most one i1 mask")


@irdl_op_definition
class ApplyOp(IndexedOp):
    """The value of an index expression."""

    name = "kernel.index"
    inputs = var_operand_def()
    result = result_def(i64)
    traits = traits_def(Pure())


@irdl_op_definition
class WithinOp(IndexedOp):
    """With `at [x, end]`, whether `0 <= x < end`."""

    name = "kernel.within"
    EXPRESSIONS: ClassVar[int] = 2
    inputs = var_operand_def()
    result = result_def(i1)
    traits = traits_def(Pure())


@irdl_op_definition
class CheckOp(IndexedOp):
    """As `kernel.within`, but an `x` outside makes the call fail with this kind of `fault`."""

    name = "kernel.check"
    EXPRESSIONS: ClassVar[int] = 2
    SUBJECT: ClassVar[str | None] = "fault"
    fault = prop_def(StringAttr)
    inputs = var_operand_def()
    result = result_def(i1)
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        super().verify_()
        require(self.fault.data in ("index", "division"), 'a fault is "index" or "division"')


class AccessOp(IndexedOp):
    # xDSL puts inherited operands last, so each subclass repeats this one.
    buffer = operand_def(BufferType)

    @property
    def offset(self) -> Size:
        return self.at.data[0]

    def verify_(self) -> None:
        super().verify_()
        assert isinstance(self.buffer.type, BufferType)
        element = self.buffer.type.element
        moved = self.results[0] if self.results else self.operands[1]
        require(moved.type == element, f"the buffer holds {element}")


@irdl_op_definition
class LoadOp(AccessOp):
    """The element of a buffer at an offset."""

    name = "kernel.load"
    FIXED_OPERANDS: ClassVar[int] = 1
    buffer = operand_def(BufferType)
    inputs = var_operand_def()
    result = result_def()
    traits = traits_def(MemoryReadEffect())


@irdl_op_definition
class StoreOp(AccessOp):
    """With `accumulate` it adds to what is there, and several points may add to one place.

    A `combiner` takes the place of the sum, as in `ge.scatter`.
    """

    name = "kernel.store"
    FIXED_OPERANDS: ClassVar[int] = 2
    buffer = operand_def(BufferType)
    value = operand_def()
    inputs = var_operand_def()
    accumulate = opt_prop_def(UnitAttr)
    combiner = opt_prop_def(StringAttr)
    traits = traits_def(MemoryWriteEffect())

    def verify_(self) -> None:
        super().verify_()
        check_combiner(self.combiner, self.accumulate)


@irdl_op_definition
class FmodOp(TypedOp):
    """C's `fmod`, which xDSL's `arith` lacks."""

    name = "kernel.fmod"
    lhs = operand_def()
    rhs = operand_def()
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class DecodeCodeOp(TypedOp):
    """One element of `ge.decode`. With 4-bit codes, `half` is 0 or 1 for the byte's low or high."""

    name = "kernel.decode"
    byte = operand_def(i8)
    scale = operand_def(f32)
    zero_point = operand_def(f32)
    half = opt_operand_def(i64)
    result = result_def(f32)
    format_name = prop_def(StringAttr, prop_name="format")
    rounds_activations = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    @property
    def format(self) -> CodeFormat:
        return code_format(self.format_name)

    def verify_(self) -> None:
        is_halved = self.format.per_byte == 2
        require((self.half is not None) == is_halved, "just a 4-bit code has a half")


@irdl_op_definition
class RowReduceOp(TypedOp):
    """The sum, product, max or min of a value over the axes `r0, r1, ...`. NaN propagates."""

    name = "kernel.reduce"
    SUBJECT: ClassVar[str | None] = "combiner"
    combiner = prop_def(StringAttr)
    source = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        is_known = self.combiner.data in ("sum", "product", "max", "min")
        require(is_known, 'expected "sum", "product", "max" or "min"')
        require(self.source.type == self.result.type, "cannot change the type")


@irdl_op_definition
class ContractOp(TypedOp):
    """The sum over `k` of `lhs * rhs`: of floats in f32, and of signed i8 in i32."""

    name = "kernel.contract"
    lhs = operand_def()
    rhs = operand_def()
    result = result_def()
    tf32 = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    @property
    def operand_axes(self) -> tuple[str, ...]:
        return "mk", "kn"

    @property
    def is_integer(self) -> bool:
        return bool(self.result.type == i32)

    def verify_(self) -> None:
        if self.is_integer:
            require(self.lhs.type == self.rhs.type == i8, "an i32 is the product of two i8")
        else:
            are_floats = all(dtype_of(x.type).is_float for x in self.operands)
            require(are_floats and self.result.type == f32, "expected floats, and then f32")


@irdl_op_definition
class AttendOp(TypedOp):
    """One element of `ge.attention`."""

    name = "kernel.attend"
    query = operand_def()
    key = operand_def()
    value = operand_def()
    bias = opt_operand_def()
    result = result_def(f32)
    log_sum_exp = opt_result_def(f32)
    scale = prop_def(Number)
    causal = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    @property
    def factor(self) -> float:
        assert isinstance(self.scale, Number)
        return float(self.scale.value.data)

    @property
    def operand_axes(self) -> tuple[str, ...]:
        return "mk", "jk", "jn", "mj"


class Slopes(NamedTuple):
    """The gradient of a weight is the sum over `v` of `lhs * rhs`, less `drift`."""

    lhs: SSAValue
    rhs: SSAValue
    drift: SSAValue


@irdl_op_definition
class AttendGradientOp(TypedOp):
    """The sum over `j` of a weight times `terms`: an element of `ge.attention_gradient`, unscaled.

    The weight is `exp(scale * (own . other) + bias - log_sum_exp)`. For `"query"`, `m` counts the
    queries and `j` the keys, and otherwise they swap. But for `"value"`, three operands come before
    any bias, `lhs`, `rhs` and `drift`, and the weight is multiplied by `lhs . rhs - drift`.
    """

    name = "kernel.attend_gradient"
    SUBJECT: ClassVar[str | None] = "wanted"
    wanted = prop_def(StringAttr)
    own = operand_def()
    other = operand_def()
    terms = operand_def()
    log_sum_exp = operand_def(f32)
    more = var_operand_def()
    result = result_def(f32)
    scale = prop_def(Number)
    causal = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    @property
    def factor(self) -> float:
        assert isinstance(self.scale, Number)
        return float(self.scale.value.data)

    @property
    def has_queries_as_rows(self) -> bool:
        return self.wanted.data == "query"

    @property
    def slopes(self) -> Slopes | None:
        return None if self.wanted.data == "value" else Slopes(*self.more[:3])

    @property
    def bias(self) -> SSAValue | None:
        return self.more[-1] if len(self.more) in (1, 4) else None

    @property
    def operand_axes(self) -> tuple[str, ...]:
        return ("mk", "jk", "jn", "mj", *(("mv", "jv", "mj") if self.slopes else ()), "mj")

    def verify_(self) -> None:
        require(self.wanted.data in ATTENTION_OPERANDS, 'expected "query", "key" or "value"')
        count = 4 if self.wanted.data == "value" else 7
        require(len(self.operands) - count in (0, 1), f"expected {count} operands, and any bias")
        require(all(dtype_of(x.type).is_float for x in self.operands), "expected floats")


MatrixOp = ContractOp | AttendOp | AttendGradientOp
"""The ops that multiply matrices."""
