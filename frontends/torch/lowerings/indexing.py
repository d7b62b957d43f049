"""Operators that look elements up by tensors of indices."""

from collections.abc import Sequence

from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value, broadcast_shape
from transroad.dialects.ge.compositions import scattered
from transroad.dialects.ge.selecting import coordinates, nonzero
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.lowerings.selection import unmasked
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.index import Shape, Size, axes


@lowers("embedding")
def embedding(call: Call, table: Value, indices: Value, *_: object) -> Value:
    return compositions.take(table, 0, indices)


@lowers("index_select")
def index_select(call: Call, x: Value, axis: int, indices: Value) -> Value:
    return compositions.take(_at_least_1d(x), axis, indices).reshape(call.shape)


@lowers("take")
def take(call: Call, x: Value, indices: Value) -> Value:
    count = x.spec.numel
    return compositions.take(x.reshape([count]), 0, compositions.wrap_negative(indices, count))


@lowers("gather")
def gather(call: Call, x: Value, axis: int, indices: Value, *_: object) -> Value:
    if 0 in call.shape:
        return call.tensor(0, call.dtype)
    x, indices = _at_least_1d(x), _at_least_1d(indices)
    return x.gather(indices.shape, compositions.along(x, axis, indices)).reshape(call.shape)


@lowers("index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    indices = unmasked(call, x, indices)
    return x.gather(call.shape, _advanced(x, indices)[1])


def _advanced(x: Value, indices: Sequence[Value | None]) -> tuple[Shape, list[Size | Value]]:
    """NumPy's advanced indexing: the shape of what is picked, and where each element of it lies.

    The indices' axes go first unless they index adjacent axes.
    """
    picks = {axis: tensor for axis, tensor in enumerate(indices) if tensor is not None}
    if any(tensor.dtype in (DType.bool, DType.uint8) for tensor in picks.values()):
        raise Unsupported("it indexes by a mask")
    picked = broadcast_shape(*(tensor.shape for tensor in picks.values()))
    first = min(picks) if max(picks) - min(picks) < len(picks) else 0
    kept = [size for axis, size in enumerate(x.shape) if axis not in picks]
    result = axes(len(kept) + len(picked))
    others = iter([*result[:first], *result[first + len(picked) :]])

    def entry(axis: int) -> Size | Value:
        if axis not in picks:
            return next(others)
        wrapped = compositions.wrap_negative(picks[axis], x.shape[axis])
        return wrapped.reshape([*wrapped.shape, *[1] * (len(kept) - first)])

    return (*kept[:first], *picked, *kept[first:]), [*map(entry, range(x.rank))]


@lowers("index_put", "_unsafe_index_put")
def index_put(
    call: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    (axis, mask), *others = ((axis, i) for axis, i in enumerate(indices) if i is not None)
    if mask.dtype is DType.bool and not others and values.spec.numel == 1 and not accumulate:
        after = x.rank - axis - mask.rank
        mask = call.aligned(mask.reshape([*mask.shape, *[1] * after]), x.shape)
        return mask.select(values.reshape([]).cast(x.dtype), x)
    if mask.dtype is DType.bool and mask.rank and not others:
        mask = call.aligned(mask, x.shape[: axis + mask.rank])
        indices = [*[None] * axis, *coordinates(nonzero(mask, call.sizes.bind), mask.shape)]
        values = _for_each_true(call, values, _advanced(x, indices)[0], axis)
    shape, at = _advanced(x, indices)
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :])
    updates = call.aligned(values, shape).cast(x.dtype).broadcast(shape)
    return scattered(x, updates, at, accumulate)


def _for_each_true(call: Call, values: Value, shape: Shape, axis: int) -> Value:
    """Unless they repeat, there must be as many as the mask has true elements."""
    own = axis - len(shape)
    if values.rank < -own or values.shape[own] == 1:
        return values
    count, given = shape[axis], values.shape[own]
    call.sizes.check(count - given, given - count)
    return values.narrow(own, 0, count)


def _at_least_1d(x: Value) -> Value:
    return x if x.rank else x.reshape([1])
