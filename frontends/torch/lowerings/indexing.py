"""Operators that look elements up by tensors of indices."""

from collections.abc import Sequence

from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value, broadcast_shape
from transroad.frontends.torch.lowerings.call import Call, lowers
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes


@lowers("embedding")
def embedding(call: Call, table: Value, indices: Value, *_: object) -> Value:
    return compositions.take(table, 0, indices)


@lowers("index_select")
def index_select(call: Call, x: Value, axis: int, indices: Value) -> Value:
    return compositions.take(_at_least_1d(x), axis, indices).reshape(call.shape)


@lowers("gather")
def gather(call: Call, x: Value, axis: int, indices: Value, *_: object) -> Value:
    if 0 in call.shape:
        return call.tensor(0, call.dtype)
    x, indices = _at_least_1d(x), _at_least_1d(indices)
    at: list[Size | Value] = [*axes(x.rank)]
    at[axis] = indices
    return x.gather(indices.shape, at).reshape(call.shape)


@lowers("index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    """NumPy's advanced indexing. The indices' axes go first unless they index adjacent axes."""
    picks = {axis: tensor for axis, tensor in enumerate(indices) if tensor}
    if any(tensor.dtype in (DType.bool, DType.uint8) for tensor in picks.values()):
        raise Unsupported("it indexes by a mask")
    rank = len(broadcast_shape(*(tensor.shape for tensor in picks.values())))
    first = min(picks) if max(picks) - min(picks) < len(picks) else 0
    result = axes(len(call.shape))
    others, trailing = iter([*result[:first], *result[first + rank :]]), len(result) - first - rank

    def entry(axis: int) -> Size | Value:
        if axis not in picks:
            return next(others)
        wrapped = compositions.wrap_negative(picks[axis], x.shape[axis])
        return wrapped.reshape([*wrapped.shape, *[1] * trailing])

    return x.gather(call.shape, [*map(entry, range(x.rank))])


def _at_least_1d(x: Value) -> Value:
    return x if x.rank else x.reshape([1])
