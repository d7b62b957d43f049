"""Ops that compute each element from the elements at the same index.

Operands have the result's shape, since broadcasting is an op of its own, and any layout. The
meaning is PyTorch's: NaN propagates, and narrow floats are computed in float32 and then rounded.
"""

from typing import ClassVar

from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from transroad.dialects.attributes import SizesAttr, spec_of, tensor_type
from transroad.dialects.syntax import Number, TypedOp, require
from transroad.support.dtypes import DType, convert
from transroad.support.index import Size
from transroad.support.layout import TensorSpec

ANY = frozenset(DType)
FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = ANY - FLOATS


class PureOp(TypedOp):
    """An op with one tensor as its result, and no effects."""

    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class ConstantOp(PureOp):
    """A tensor filled with one number. Weights are never constants: they stay outside the IR."""

    name = "ge.constant"
    SUBJECT: ClassVar[str | None] = "value"
    value: Number = prop_def(Number)  # type: ignore[assignment]

    @property
    def number(self) -> float:
        return convert(self.value.value.data, spec_of(self.result).dtype)

    def verify_(self) -> None:
        is_fraction = isinstance(self.value.value.data, float)
        require(spec_of(self.result).dtype.is_float or not is_fraction, "expected an integer")


@irdl_op_definition
class IndexOp(PureOp):
    """A tensor whose element at `(d0, d1, ...)` is an expression of that index and of the sizes."""

    name = "ge.index"
    SUBJECT: ClassVar[str | None] = "value"
    value = prop_def(SizesAttr)

    @property
    def expression(self) -> Size:
        return self.value.data[0]

    def verify_(self) -> None:
        require(len(self.value.data) == 1, "expected one expression")
        require(spec_of(self.result).dtype is DType.int64, "an index is an i64")


class ElementwiseOp(PureOp):
    """Elementwise, on operands of one shape and dtype."""

    ACCEPTS: ClassVar[frozenset[DType]] = ANY

    @property
    def dtype(self) -> DType:
        """The dtype that the op works on."""
        return spec_of(self.operands[-1]).dtype

    def signature(self) -> tuple[DType, ...]:
        """The dtypes of the operands and then of the result."""
        return (self.dtype,) * (len(self.operands) + 1)

    def verify_(self) -> None:
        specs = [spec_of(value) for value in (*self.operands, self.result)]
        found = ", ".join(map(str, specs))
        require(
            len({spec.shape for spec in specs}) == 1, f"shapes differ: {found}; broadcast first"
        )
        dtypes = tuple(spec.dtype for spec in specs)
        require(dtypes == self.signature(), f"dtypes do not go together: {found}; cast first")
        require(self.dtype in self.ACCEPTS, f"{self.dtype} is not supported; cast first")


class UnaryOp(ElementwiseOp):
    source = operand_def()


class MathOp(UnaryOp):
    """Elementwise, on floats."""

    ACCEPTS: ClassVar[frozenset[DType]] = FLOATS


class BinaryOp(ElementwiseOp):
    lhs = operand_def()
    rhs = operand_def()


class BitwiseOp(BinaryOp):
    """Elementwise, on integers or bools of one shape and dtype."""

    ACCEPTS: ClassVar[frozenset[DType]] = INTEGERS


class CompareOp(BinaryOp):
    """A comparison, whose result is bool. Swap the operands for "greater"."""

    def signature(self) -> tuple[DType, ...]:
        return self.dtype, self.dtype, DType.bool

    def verify_(self) -> None:
        if (result := spec_of(self.result)).dtype is not DType.bool:
            wanted = tensor_type(TensorSpec(DType.bool, result.shape))
            raise VerifyException(
                f"the result is bool; write `to {wanted}` after the operands' type"
            )
        super().verify_()


@irdl_op_definition
class CastOp(UnaryOp):
    """The same values in another dtype. Floats round to nearest, or towards zero to integers."""

    name = "ge.cast"

    def signature(self) -> tuple[DType, ...]:
        return self.dtype, spec_of(self.result).dtype


@irdl_op_definition
class RandomOp(UnaryOp):
    """A float32 from 0 up to 1 that looks random, and depends only on an int64 counter."""

    name = "ge.random"
    ACCEPTS: ClassVar[frozenset[DType]] = frozenset({DType.int64})
    ROUNDS: ClassVar[tuple[tuple[int, int], ...]] = ((16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1))
    """Each is `x = (x ^ x >> shift) * factor` on 32 bits. The counter's low half goes through them,
    is combined with the high half by `^`, and goes through again. The top 24 bits are the result.
    """

    def signature(self) -> tuple[DType, ...]:
        return self.dtype, DType.float32


@irdl_op_definition
class SelectOp(ElementwiseOp):
    """`if_true` where the bool `condition` holds, and `if_false` elsewhere."""

    name = "ge.select"
    condition = operand_def()
    if_true = operand_def()
    if_false = operand_def()

    def signature(self) -> tuple[DType, ...]:
        return DType.bool, self.dtype, self.dtype, self.dtype


@irdl_op_definition
class DivOp(BinaryOp):
    """Division. On integers it rounds towards zero, and a zero divisor is an error."""

    name = "ge.div"


@irdl_op_definition
class RemOp(BinaryOp):
    """What is left by a division that rounds towards zero: C's `%` and `fmod`."""

    name = "ge.rem"


@irdl_op_definition
class PowOp(BinaryOp):
    name = "ge.pow"
    ACCEPTS: ClassVar[frozenset[DType]] = FLOATS


@irdl_op_definition
class Atan2Op(BinaryOp):
    name = "ge.atan2"
    ACCEPTS: ClassVar[frozenset[DType]] = FLOATS


@irdl_op_definition
class RoundOp(MathOp):
    """The nearest integer; halves go to the even one."""

    name = "ge.round"


@irdl_op_definition
class AddOp(BinaryOp):
    name = "ge.add"


@irdl_op_definition
class SubOp(BinaryOp):
    name = "ge.sub"


@irdl_op_definition
class MulOp(BinaryOp):
    name = "ge.mul"


@irdl_op_definition
class MaximumOp(BinaryOp):
    name = "ge.maximum"


@irdl_op_definition
class MinimumOp(BinaryOp):
    name = "ge.minimum"


@irdl_op_definition
class AndOp(BitwiseOp):
    name = "ge.and"


@irdl_op_definition
class OrOp(BitwiseOp):
    name = "ge.or"


@irdl_op_definition
class XorOp(BitwiseOp):
    name = "ge.xor"


class ShiftOp(BinaryOp):
    """Shifts by `rhs` modulo 64. To the right, the sign fills the top."""

    ACCEPTS: ClassVar[frozenset[DType]] = frozenset({DType.int64})


@irdl_op_definition
class ShlOp(ShiftOp):
    name = "ge.shl"


@irdl_op_definition
class ShrOp(ShiftOp):
    name = "ge.shr"


@irdl_op_definition
class EqOp(CompareOp):
    name = "ge.eq"


@irdl_op_definition
class NeOp(CompareOp):
    name = "ge.ne"


@irdl_op_definition
class LtOp(CompareOp):
    name = "ge.lt"


@irdl_op_definition
class LeOp(CompareOp):
    name = "ge.le"


@irdl_op_definition
class NegOp(UnaryOp):
    name = "ge.neg"


@irdl_op_definition
class AbsOp(UnaryOp):
    name = "ge.abs"


@irdl_op_definition
class ExpOp(MathOp):
    name = "ge.exp"


@irdl_op_definition
class Expm1Op(MathOp):
    name = "ge.expm1"


@irdl_op_definition
class LogOp(MathOp):
    name = "ge.log"


@irdl_op_definition
class Log1pOp(MathOp):
    name = "ge.log1p"


@irdl_op_definition
class SqrtOp(MathOp):
    name = "ge.sqrt"


@irdl_op_definition
class RsqrtOp(MathOp):
    name = "ge.rsqrt"


@irdl_op_definition
class TanhOp(MathOp):
    name = "ge.tanh"


@irdl_op_definition
class ErfOp(MathOp):
    name = "ge.erf"


@irdl_op_definition
class SinOp(MathOp):
    name = "ge.sin"


@irdl_op_definition
class CosOp(MathOp):
    name = "ge.cos"


@irdl_op_definition
class FloorOp(MathOp):
    name = "ge.floor"


@irdl_op_definition
class CeilOp(MathOp):
    name = "ge.ceil"


@irdl_op_definition
class TruncOp(MathOp):
    name = "ge.trunc"
