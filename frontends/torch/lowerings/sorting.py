"""Sorting rows, and searching sorted ones."""

from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Operand, Value
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.lowerings.pointwise import common_dtype
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes

LEAST_SELECTED = 65
"""For so many, the elements that pruning leaves take longer to sort than PyTorch's selection."""


def _sorted(call: Call, x: Value, axis: int, descending: bool) -> list[Value]:
    """As many of the first elements as the results hold, and their positions."""
    x = x.reshape(x.shape or [1])
    order = compositions.argsort(x, axis, descending, (call.shape or [1])[axis])
    return call.fitted(x.gather(order.shape, compositions.along(x, axis, order)), order)


@lowers("sort")
def sort(call: Call, x: Value, axis: int, descending: bool) -> list[Value]:
    return _sorted(call, x, axis, descending)


@lowers("sort.stable")
def stable_sort(call: Call, x: Value, _stable: bool, axis: int, descending: bool) -> list[Value]:
    return _sorted(call, x, axis, descending)


@lowers("topk")
def topk(call: Call, x: Value, k: Size, axis: int, largest: bool, is_sorted: bool) -> list[Value]:
    if not x.dtype.is_float:
        raise Unsupported("integers often tie, and PyTorch has its own way to break ties")
    if x.rank and call.sizes.hint(k) >= LEAST_SELECTED:
        call.leave_if_large(x)
    return _sorted(call, x, axis, largest)


def _search(call: Call, rows: Value, wanted: Operand, right: bool) -> Value:
    """A binary search, unrolled."""
    dtype = common_dtype(call)
    length = call.sizes.constant(rows.shape[-1])
    rows = rows.cast(dtype)
    wanted = call.tensor(wanted, dtype)
    low = call.tensor(0, DType.int64)
    high = call.tensor(length, DType.int64)
    for _ in range(length.bit_length()):
        is_open, middle = low < high, (low + high) / 2
        probe = rows.gather(call.shape, [*axes(rows.rank - 1), is_open.select(middle, 0)])
        is_past = probe > wanted if right else probe >= wanted
        low = (is_open & ~is_past).select(middle + 1, low)
        high = is_past.select(middle, high)
    return low.cast(call.dtype)


@lowers("bucketize.Tensor")
def bucketize(call: Call, x: Value, boundaries: Value, _int32: bool, right: bool) -> Value:
    return _search(call, boundaries, x, right)


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    call: Call,
    rows: Value,
    x: Operand,
    _int32: bool,
    right: bool,
    side: str | None,
    order: Value | None,
) -> Value:
    if order is not None:
        rows = rows.gather(order.shape, compositions.along(rows, -1, order))
    return _search(call, rows, x, right or side == "right")
