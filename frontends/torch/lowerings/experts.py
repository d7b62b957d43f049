"""Mixtures of experts, in the forms that transformers gives them."""

from transroad.dialects import ge
from transroad.dialects.ge import experts
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.lowerings.contractions import allows_tf32
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.index import Size


@lowers("transformers.grouped_mm_fallback", "_grouped_mm")
def grouped_matmul(
    call: Call, x: Value, y: Value, ends: Value | None, bias: Value | None = None, *_: object
) -> Value:
    if bias is not None or x.dtype not in ge.MATRIX_DTYPES or {y.dtype, call.dtype} != {x.dtype}:
        raise Unsupported("it has a bias, or other dtypes than a matmul")
    match x.rank, y.rank, ends:
        case 3, 3, None:
            return x.matmul(y, tf32=allows_tf32(x.dtype))
        case 2, 3, Value():
            return _product(x, y, ends)
        case 2, 2, Value():
            return _gradient(x.T, y, ends)
    raise Unsupported("its groups are columns")


@lowers("transformers.grouped_mm_fallback_backward")
def grouped_backward(call: Call, x: Value, matrices: Value, ends: Value, dy: Value) -> list[Value]:
    if x.dtype not in ge.MATRIX_DTYPES:
        raise Unsupported(f"it multiplies {x.dtype}")
    return [_product(dy, matrices.T, ends), _gradient(x, dy, ends)]


def _groups(ends: Value, rows: Size) -> tuple[Value, Value]:
    """Each row's expert, and whether it has one."""
    (total,), found = ends.shape, experts.experts_of_rows(ends, rows)
    return found.map(ge.MinimumOp, total - 1), (found < total).reshape([rows, 1])


def _product(x: Value, matrices: Value, ends: Value) -> Value:
    picks, is_used = _groups(ends, x.shape[0])
    return is_used.select(experts.by_expert(x, matrices, picks, allows_tf32(x.dtype)), 0)


def _gradient(x: Value, dy: Value, ends: Value) -> Value:
    picks, is_used = _groups(ends, x.shape[0])
    x, dy = is_used.select(x, 0), is_used.select(dy, 0)
    return experts.outer_sums(x, dy, picks, ends.shape[0], allows_tf32(x.dtype))


@lowers("histc")
def histogram(call: Call, x: Value, bins: Size, low: float, high: float) -> Value:
    """Routers count their experts' tokens with it."""
    is_given = all(isinstance(end, int | float) for end in (low, high)) and low < high
    if not is_given or x.dtype in (DType.float16, DType.bfloat16):
        raise Unsupported("its range depends on data, or its bins on 16-bit rounding")
    flat = widened(x.reshape([x.spec.numel]))
    flat = flat if x.dtype.is_float else flat.cast(DType.int64)
    is_inside = (flat >= low) & (flat <= high)
    places = ((is_inside.select(flat, low) - low) * bins / (high - low)).cast(DType.int64)
    zeros = call.builder.full([bins], 0, DType.int64)
    counts = zeros.scatter(is_inside.cast(DType.int64), [places.map(ge.MinimumOp, bins - 1)], True)
    return counts.cast(call.dtype)
