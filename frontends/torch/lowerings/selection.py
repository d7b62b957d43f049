"""Operators whose results have sizes that data decides."""

from collections.abc import Sequence
from functools import partial

from transroad.dialects import ge
from transroad.dialects.ge import selecting
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import scan, take
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.index import product


def true_places(call: Call, mask: Value, axis: int = 0) -> list[Value]:
    """For each axis of `mask`, where it is true. The result has their number on its `axis`."""
    positions = selecting.nonzero(mask.cast(DType.bool), partial(call.bind, axis=axis))
    return selecting.coordinates(positions, mask.shape)


@lowers("nonzero")
def nonzero(call: Call, x: Value) -> Value:
    call.leave_if_large(x)
    columns = [column.reshape([*column.shape, 1]) for column in true_places(call, x)]
    return call.builder.concat(columns, 1) if columns else call.tensor(0, DType.int64)


@lowers("masked_select")
def masked_select(call: Call, x: Value, mask: Value) -> Value:
    spread = mask.select(x, x)
    positions = selecting.nonzero(mask.broadcast(spread.shape), call.bind)
    return take(spread.reshape([spread.spec.numel]), 0, positions)


def _unique(call: Call, x: Value, axis: int | None, is_consecutive: bool) -> list[Value]:
    """The inverse and the counts are empty where they are not asked for."""
    whole, over = (x.reshape([x.spec.numel]), 0) if axis is None else (x, x.axis(axis))
    rows = whole.transpose([over, *(a for a in range(whole.rank) if a != over)])
    rows = rows.reshape([rows.shape[0], product(rows.shape[1:])])
    firsts, *others = selecting.unique(rows, partial(call.bind, axis=over), is_consecutive)
    results = [take(whole, over, firsts)]
    for position, found in enumerate(others, 1):
        shape = call.result(position).shape
        results.append(
            call.builder.full(shape, 0, DType.int64) if 0 in shape else found.reshape(shape)
        )
    return results


@lowers("_unique2")
def unique(call: Call, x: Value, *_: object) -> list[Value]:
    return _unique(call, x, None, is_consecutive=False)


@lowers("unique_dim")
def unique_slices(call: Call, x: Value, axis: int, *_: object) -> list[Value]:
    return _unique(call, x, axis, is_consecutive=False)


@lowers("unique_consecutive")
def runs(call: Call, x: Value, _inverse: bool, _counts: bool, axis: int | None) -> list[Value]:
    call.leave_if_large(x)
    return _unique(call, x, axis, is_consecutive=True)


@lowers("repeat_interleave.Tensor")
def repeats(call: Call, counts: Value, total: object) -> Value:
    """Each position counts the runs that have ended by then."""
    if total is not None:
        raise Unsupported("PyTorch checks its output_size")
    call.leave_if_large(counts)
    counts = counts.cast(DType.int64)
    # A negative count gives a negative size, which is an error.
    length = call.bind((counts.min() < 0).select(-1, counts.sum()))
    ones = call.builder.full(counts.shape, 1, DType.int64)
    zeros = call.builder.full([length + 1], 0, DType.int64)
    marks = zeros.scatter(ones, [scan(counts, ge.SumOp, 0)], accumulate=True)
    return scan(marks.narrow(0, 0, length), ge.SumOp, 0).cast(call.dtype)


def unmasked(call: Call, x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    """One mask among the indices of a lookup, as the positions at which it is true."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype is not DType.bool or not given[0][1].rank:
        return [*indices]
    ((axis, mask),) = given
    mask = call.aligned(mask, x.shape[: axis + mask.rank])
    return [*[None] * axis, *true_places(call, mask, axis)]
