"""Operators that write elements at places that tensors give."""

from collections.abc import Sequence

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Operand, Value, is_number
from transroad.dialects.ge.compositions import scattered, widened
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.index import Size

_REDUCTIONS: dict[str, bool | str] = {"add": True, "sum": True, "mean": True}
_REDUCTIONS |= {"multiply": "product", "prod": "product", "amax": "max", "max": "max"}
_REDUCTIONS |= {"amin": "min", "min": "min"}


def _updates(x: Value, indices: Value, source: Operand) -> Value:
    """An element of `source` for each index."""
    if not isinstance(source, Value):
        return x.builder.full(indices.shape, source, x.dtype)
    if source.rank:
        source = source.slice([0] * source.rank, indices.shape, [1] * source.rank)
    return source.cast(x.dtype).broadcast(indices.shape)


def _scatter(
    call: Call, x: Value, axis: int, indices: Value, source: Operand, add: bool | str
) -> Value:
    if 0 in indices.shape:
        return x
    if isinstance(add, str) and call.specs.device.type == "cuda":
        raise Unsupported("PyTorch's atomics are faster than taking turns")
    x, indices = (v.reshape(v.shape or [1]) for v in (x, indices))
    at = compositions.along(x, axis, indices)
    return scattered(x, _updates(x, indices, source), at, add).reshape(call.shape)


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(
    call: Call, x: Value, axis: int, indices: Value, source: Operand, reduce: str | None = None
) -> Value:
    return _scatter(call, x, axis, indices, source, _REDUCTIONS[reduce] if reduce else False)


@lowers("scatter_add")
def scatter_add(call: Call, x: Value, axis: int, indices: Value, source: Value) -> Value:
    return _scatter(call, x, axis, indices, source, True)


@lowers("scatter_reduce.two")
def scatter_reduce(
    call: Call, x: Value, axis: int, indices: Value, source: Value, reduce: str, with_x: bool
) -> Value:
    accumulate, (least, most) = _REDUCTIONS[reduce], x.dtype.limits
    neutral = {"product": 1, "max": least, "min": most}.get(str(accumulate), 0)
    start = x if with_x else _scatter(call, x, axis, indices, neutral, False)
    total = _scatter(call, start, axis, indices, source, accumulate)
    if reduce != "mean":
        return total
    count = _scatter(call, call.tensor(int(with_x), DType.int64), axis, indices, 1, True)
    count = count.map(ge.MaximumOp, 1)
    if x.dtype.is_float:
        return (widened(total) / count.cast(x.dtype.arithmetic)).cast(x.dtype)
    return compositions.floor_divide(total.cast(DType.int64), count).cast(x.dtype)


def _write_slices(call: Call, x: Value, axis: int, indices: Value, part: Value, add: bool) -> Value:
    x, part = (v.reshape(v.shape or [1]) for v in (x, part))
    column: Sequence[Size] = [indices.spec.numel, *[1] * (x.rank - 1 - x.axis(axis))]
    at = compositions.along(x, axis, call.aligned(indices.reshape(column), part.shape))
    return scattered(x, part, at, add).reshape(call.shape)


@lowers("index_copy")
def index_copy(call: Call, x: Value, axis: int, indices: Value, part: Value) -> Value:
    return _write_slices(call, x, axis, indices, part, False)


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(call: Call, x: Value, axis: int, indices: Value, filler: Operand) -> Value:
    shape = list(x.shape or [1])
    indices = compositions.wrap_negative(indices, shape[axis])
    shape[axis] = indices.spec.numel
    if isinstance(filler, Value):
        part = filler.cast(x.dtype).broadcast(shape)
    else:
        part = call.builder.full(shape, filler, x.dtype)
    return _write_slices(call, x, axis, indices, part, False)


@lowers("index_add")
def index_add(
    call: Call, x: Value, axis: int, indices: Value, part: Value, alpha: Operand
) -> Value:
    if not is_number(alpha, 1):
        part = part * (alpha.cast(part.dtype) if isinstance(alpha, Value) else alpha)
    return _write_slices(call, x, axis, indices, part, True)


@lowers("masked_scatter")
def masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    """Each element under the mask reads the next one of `source`."""
    if not call.sizes.is_nonnegative(source.spec.numel - 1):
        raise Unsupported("its source may be empty")
    mask = call.tensor(mask, DType.bool).broadcast(call.shape)
    counts = compositions.scan(mask.cast(DType.int64).reshape([mask.spec.numel]), ge.SumOp, 0)
    position = mask.select(counts.reshape(call.shape) - 1, 0)
    return mask.select(compositions.take(source.reshape([source.spec.numel]), 0, position), x)
