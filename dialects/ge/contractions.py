"""Ops that combine many elements into one: reductions, matmul and attention."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    opt_result_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure

from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.ge.elementwise import PureOp
from transroad.dialects.ge.movement import integers
from transroad.dialects.syntax import Number, TypedOp, require
from transroad.support.dtypes import DType
from transroad.support.index import Shape, Size

MATRIX_DTYPES = (DType.float32, DType.bfloat16, DType.float16)
"""What matmul and attention take. They accumulate in float32."""

ATTENTION_OPERANDS = ("query", "key", "value")


class ReduceOp(PureOp):
    """Combines the elements along `axes`, which stay in the result with size 1."""

    source = operand_def()
    axes = prop_def(SizesAttr)

    @property
    def reduced(self) -> tuple[int, ...]:
        return integers(self.axes)

    def verify_(self) -> None:
        old, new = spec_of(self.source), spec_of(self.result)
        valid = tuple(axis for axis in range(old.rank) if axis in self.reduced)
        require(self.reduced == valid, f"{list(self.reduced)} are not ascending axes of {old}")
        shape = tuple(1 if axis in valid else size for axis, size in enumerate(old.shape))
        require((new.dtype, new.shape) == (old.dtype, shape), f"expected {old.dtype}{list(shape)}")


@irdl_op_definition
class SumOp(ReduceOp):
    name = "ge.sum"


@irdl_op_definition
class ProductOp(ReduceOp):
    name = "ge.product"


@irdl_op_definition
class MaxOp(ReduceOp):
    name = "ge.max"


@irdl_op_definition
class MinOp(ReduceOp):
    name = "ge.min"


@irdl_op_definition
class MixOp(PureOp):
    """Multiplies one axis by a small matrix of integers, whose `weights` go row by row.

    Terms with a weight of zero are left out. These are the steps of Winograd's method.
    """

    name = "ge.mix"
    source = operand_def()
    axes = prop_def(SizesAttr)
    weights = prop_def(SizesAttr)

    @property
    def axis(self) -> int:
        return integers(self.axes)[0]

    @property
    def rows(self) -> list[tuple[int, ...]]:
        weights, width = integers(self.weights), spec_of(self.source).shape[self.axis]
        assert isinstance(width, int)
        return [weights[start : start + width] for start in range(0, len(weights), width)]

    def verify_(self) -> None:
        old, new = spec_of(self.source), spec_of(self.result)
        require(len(self.axes.data) == 1 and 0 <= self.axis < old.rank, "expected one valid axis")
        require(old.dtype is new.dtype is DType.float32, "expected f32 twice")
        width, count = old.shape[self.axis], len(integers(self.weights))
        is_whole = isinstance(width, int) and width and count and count % width == 0
        require(is_whole, f"{count} weights are not rows of {width}")
        shape = (*old.shape[: self.axis], count // width, *old.shape[self.axis + 1 :])
        require(new.shape == shape, f"the result is {new.dtype}{list(shape)}, not {new}")


@irdl_op_definition
class MatmulOp(PureOp):
    """`[..., M, K] x [..., K, N] -> [..., M, N]`, in the operands' dtype or in float32.

    Two matrices of int8 give their exact product in int32.

    With `tf32`, a target may round float32 operands to ten bits of significand. The option
    `precision` leaves one alone that has `keeps_precision`.
    """

    name = "ge.matmul"
    lhs = operand_def()
    rhs = operand_def()
    tf32 = opt_prop_def(UnitAttr)
    keeps_precision = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        a, b, c = map(spec_of, (self.lhs, self.rhs, self.result))
        fits = a.rank == b.rank >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        require(fits, f"cannot multiply {a} by {b}")
        is_known = a.dtype is b.dtype and a.dtype in (*MATRIX_DTYPES, DType.int8)
        require(is_known, "expected f32, bf16, f16 or i8 twice")
        shape = (*a.shape[:-1], b.shape[-1])
        dtypes = (a.dtype, DType.float32) if a.dtype.is_float else (DType.int32,)
        is_right = c.shape == shape and c.dtype in dtypes
        require(is_right, f"the product is {dtypes[0]}{list(shape)}, not {c}")


@irdl_op_definition
class GatherMatmulOp(PureOp):
    """`result[b] = lhs[b] @ rhs[picks[b]]`, of floats and with the rules of `ge.matmul`.

    A pick outside `rhs` counts as the nearest one inside.
    """

    name = "ge.gather_matmul"
    lhs = operand_def()
    rhs = operand_def()
    picks = operand_def()
    tf32 = opt_prop_def(UnitAttr)

    def guards(self) -> list[Size]:
        return [spec_of(self.rhs).shape[0] - 1]

    def verify_(self) -> None:
        a, b = spec_of(self.lhs), spec_of(self.rhs)
        fits = a.rank == b.rank == 3 and a.shape[2] == b.shape[1] and b.shape[0] != 0
        require(fits and a.dtype is b.dtype in MATRIX_DTYPES, f"cannot multiply {a} by {b}")
        _verify_role("picks", self.picks, [DType.int64], a.shape[:1])
        _verify_role("result", self.result, [a.dtype, DType.float32], (*a.shape[:2], b.shape[2]))


ContractionOp = MatmulOp | GatherMatmulOp


@irdl_op_definition
class AttentionOp(TypedOp):
    """`softmax(scale * query @ key.T + bias) @ value`, over the last two axes.

    With `causal`, query `i` sees the keys up to `i`. A query that sees no key gives zeros. The
    second result, which a backward pass needs, is each row's log-sum-exp. A score of plus infinity
    makes both NaN. A key that is hidden may be skipped, so a NaN there need not spread.
    """

    name = "ge.attention"
    query = operand_def()
    key = operand_def()
    value = operand_def()
    bias = opt_operand_def()
    result = result_def()
    log_sum_exp = opt_result_def()
    scale: Number = prop_def(Number)  # type: ignore[assignment]
    causal = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        _verify_heads(self.query, self.key, self.value, self.bias)
        q, v = spec_of(self.query), spec_of(self.value)
        _verify_role("result", self.result, [q.dtype], (*q.shape[:-1], v.shape[-1]))
        _verify_role("log-sum-exp", self.log_sum_exp, [DType.float32], q.shape[:-1])


@irdl_op_definition
class AttentionGradientOp(PureOp):
    """The gradient of the `"query"`, `"key"` or `"value"` of `ge.attention`, in its dtype or f32.

    `slope` is the gradient of attention's result, and `drift` each row's sum of their product. The
    weights are worked out again from `log_sum_exp`. A hidden pair of a query and a key may be
    skipped, so a NaN there need not spread.
    """

    name = "ge.attention_gradient"
    SUBJECT: ClassVar[str | None] = "wanted"
    wanted = prop_def(StringAttr)
    query = operand_def()
    key = operand_def()
    value = operand_def()
    slope = operand_def()
    log_sum_exp = operand_def()
    drift = operand_def()
    bias = opt_operand_def()
    scale: Number = prop_def(Number)  # type: ignore[assignment]
    causal = opt_prop_def(UnitAttr)

    def verify_(self) -> None:
        require(self.wanted.data in ATTENTION_OPERANDS, 'expected "query", "key" or "value"')
        _verify_heads(self.query, self.key, self.value, self.bias)
        q, v = spec_of(self.query), spec_of(self.value)
        _verify_role("slope", self.slope, [q.dtype], (*q.shape[:-1], v.shape[-1]))
        _verify_role("log-sum-exp", self.log_sum_exp, [DType.float32], q.shape[:-1])
        _verify_role("drift", self.drift, [DType.float32], q.shape[:-1])
        like = spec_of(self.operands[ATTENTION_OPERANDS.index(self.wanted.data)])
        _verify_role("result", self.result, [q.dtype, DType.float32], like.shape)


MatrixOp = ContractionOp | AttentionOp | AttentionGradientOp
"""The ops that multiply matrices, and so read each element of those many times."""


def _verify_heads(query: SSAValue, key: SSAValue, value: SSAValue, bias: SSAValue | None) -> None:
    q, k, v = specs = [spec_of(operand) for operand in (query, key, value)]
    fits = q.rank == k.rank >= 2 and k.shape[:-1] == v.shape[:-1]
    fits = fits and (q.shape[:-2], q.shape[-1]) == (k.shape[:-2], k.shape[-1])
    require(fits, f"query {q}, key {k} and value {v} do not go together")
    require({spec.dtype for spec in specs} <= {q.dtype} & {*MATRIX_DTYPES}, "unsupported dtypes")
    _verify_role("bias", bias, MATRIX_DTYPES, (*q.shape[:-1], k.shape[-2]))


def _verify_role(role: str, value: SSAValue | None, dtypes: Sequence[DType], shape: Shape) -> None:
    if value is not None:
        spec = spec_of(value)
        is_right = spec.shape == shape and spec.dtype in dtypes
        require(is_right, f"the {role} must be {dtypes[0]}{list(shape)}, not {spec}")
