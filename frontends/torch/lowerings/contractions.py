"""Matrix products and attention."""

import math

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Operand, Value, is_number
from transroad.dialects.ge.experts import gather_matmul
from transroad.frontends.lowering import lowers
from transroad.frontends.torch import tf32
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.index import axes, var


def multiplied(x: Value, y: Value, dtype: DType) -> Value:
    if x.dtype not in ge.MATRIX_DTYPES:
        return compositions.sum_of_products(x, y).cast(dtype)
    return x.matmul(y, dtype, allows_tf32(x.dtype))


def _product(call: Call, x: Value, y: Value, dtype: DType) -> Value:
    if x.dtype is not y.dtype:  # tracing lets this pass, and PyTorch has the error for it
        raise Unsupported(f"it multiplies {x.dtype} by {y.dtype}")
    *batch, rows, columns = call.shape
    depth = x.shape[-1]
    x = call.aligned(x, (*batch, rows, depth))
    y = call.aligned(y, (*batch, depth, columns))
    if dtype is x.dtype in ge.MATRIX_DTYPES and x.rank == 3:
        if rows == 1 and (picked := _picked_matrices(y)):
            return gather_matmul(x, *picked, dtype, allows_tf32(dtype))
        if columns == 1 and (picked := _picked_matrices(x.T)):
            return gather_matmul(y.T, *picked, dtype, allows_tf32(dtype)).T
    return multiplied(x, y, dtype)


def _picked_matrices(x: Value) -> tuple[Value, Value] | None:
    """If `x` is `matrices[picks]`, those two. An expert's weights are then not copied."""
    op, is_transposed = x.ssa.owner, False
    while isinstance(op, ge.TransposeOp) and op.order == (0, 2, 1):
        op, is_transposed = op.source.owner, not is_transposed
    if not isinstance(op, ge.GatherOp) or op.at.data != (var("i0"), *axes(3)[1:]):
        return None
    matrices, spread = x.builder.wrap(op.source), op.indices[0].owner
    if matrices.shape[1:] != spec_of(op.result).shape[1:] or not isinstance(spread, ge.BroadcastOp):
        return None
    if spec_of(spread.source).shape != (x.shape[0], 1, 1):
        return None
    picks = x.builder.wrap(spread.source).reshape(x.shape[:1])
    checked = x.builder.index(matrices.shape[:1], var("d0")).gather(picks.shape, [picks])
    return matrices.T if is_transposed else matrices, checked


def allows_tf32(dtype: DType) -> bool:
    return dtype is DType.float32 and tf32.in_matmuls()


@lowers("mm", "bmm")
def matmul(call: Call, x: Value, y: Value) -> Value:
    return _product(call, x, y, call.dtype)


@lowers("addbmm")
def addbmm(call: Call, bias: Value, x: Value, y: Value, beta: Operand, alpha: Operand) -> Value:
    """One product, with the batch as a part of the sum."""
    (batch, rows, depth), columns = x.shape, y.shape[-1]
    x = x.transpose([1, 0, 2]).reshape([rows, batch * depth])
    return _add_product(call, bias, x, y.reshape([batch * depth, columns]), beta, alpha)


@lowers("addmm")
def addmm(call: Call, bias: Value, x: Value, y: Value, beta: Operand, alpha: Operand) -> Value:
    return _add_product(call, bias, x, y, beta, alpha)


def _add_product(
    call: Call, bias: Value, x: Value, y: Value, beta: Operand, alpha: Operand
) -> Value:
    wide = call.dtype.arithmetic

    def scaled(term: Value, factor: Operand) -> Value:
        return term if is_number(factor, 1) else term * call.tensor(factor, wide)

    if not isinstance(beta, int | float):
        raise Unsupported("beta is not a constant")
    result = scaled(_product(call, x, y, wide).named("matmul"), alpha)
    if beta != 0:  # Otherwise even a NaN in the bias is ignored.
        result = result + scaled(call.tensor(bias, wide), beta)
    return result.cast(call.dtype)


def _for_each_head(x: Value, query: Value) -> Value:
    """A group of query heads may share one key and one value."""
    *batch, heads, length, width = x.shape
    wanted = query.shape[-3]
    if heads == wanted:
        return x
    grouped = x.reshape([*batch, heads, 1, length, width])
    repeated = grouped.broadcast([*batch, heads, wanted // heads, length, width])
    return repeated.reshape([*batch, wanted, length, width])


def _over_groups(gradient: Value, like: Value) -> Value:
    """Sums the gradients from the query heads that share each head of `like`."""
    *batch, heads, length, width = like.shape
    if gradient.shape[-3] == heads:
        return gradient
    grouped = gradient.reshape([*batch, heads, gradient.shape[-3] // heads, length, width])
    return grouped.sum(-3).reshape(like.shape).cast(like.dtype)


def _aligned_with(
    call: Call, query: Value, key: Value, value: Value, bias: Value | None
) -> tuple[Value, Value, Value | None]:
    key = call.aligned(key, (*query.shape[:-3], *key.shape[-3:]))
    # A growing cache arrives with one symbol for the length of its keys and another for its values.
    value = call.aligned(value, (*key.shape[:-1], value.shape[-1]))
    bias = None if bias is None else call.aligned(bias, (*query.shape[:-1], key.shape[-2]))
    return key, value, bias


def _attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> tuple[Value, Value]:
    if dropout:
        raise Unsupported("attention with dropout is not supported")
    for x in (key, value, query):  # A kernel is built for one number and size of heads.
        _heads, depth = map(call.sizes.constant, x.shape[-3::2])

    key, value, bias = _aligned_with(call, query, key, value, bias)
    scale = 1 / math.sqrt(max(depth, 1)) if scale is None else scale
    is_plain = query.dtype not in ge.MATRIX_DTYPES
    result, log_sum_exp = (compositions.attention if is_plain else query.builder.attention)(
        query, _for_each_head(key, query), _for_each_head(value, query), bias, scale, causal
    )
    return result.named("attention"), log_sum_exp.named("log_sum_exp")


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    bias: Value | None,
    scale: float | None,
) -> tuple[Value, Value]:
    return _attention(call, query, key, value, bias, dropout, causal, scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def cpu_attention_backward(
    call: Call,
    dy: Value,
    query: Value,
    key: Value,
    value: Value,
    y: Value,
    log_sum_exp: Value,
    _dropout: float,
    causal: bool,
    bias: Value | None,
    scale: float | None,
) -> list[Value]:
    scale = 1 / math.sqrt(max(call.sizes.constant(query.shape[-1]), 1)) if scale is None else scale
    key, value, bias = _aligned_with(call, query, key, value, bias)
    dy, y = (call.aligned(x, (*query.shape[:-1], value.shape[-1])) for x in (dy, y))
    results = y, call.aligned(log_sum_exp, query.shape[:-1])
    operands = query, _for_each_head(key, query), _for_each_head(value, query)
    if query.dtype in ge.MATRIX_DTYPES:
        # Each query head gives its own gradient of a shared head, which is rounded after their sum.
        shared = query.dtype if key.shape[-3] == query.shape[-3] else DType.float32
        dq, dk, dv = compositions.attention_gradients(
            operands, results, dy, bias, scale, causal, (query.dtype, shared, shared)
        )
    else:
        dq, dk, dv = compositions.plain_attention_gradients(
            operands, results, dy, bias, scale, causal
        )
    return [dq, _over_groups(dk, key), _over_groups(dv, value)]


# The other results of CUDA's operators are in forms that only their own backward passes know.


@lowers("_scaled_dot_product_flash_attention")
def flash_attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    _debug_mask: bool,
    scale: float | None,
) -> Value:
    if causal and query.shape[-2] != key.shape[-2]:
        raise Unsupported("its causal mask is aligned with the last key")
    return _attention(call, query, key, value, None, dropout, causal, scale)[0]


@lowers("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    _log_sum_exp: bool,
    dropout: float,
    causal: bool,
    *rest: float | None,
) -> Value:
    return _attention(call, query, key, value, bias, dropout, causal, scale=rest[-1])[0]
