"""Gradients, whole or as some rows, and what is done to them before an update."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from transroad.dialects import ge
from transroad.dialects.ge.builder import Ref, Value
from transroad.dialects.ge.compositions import take
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes, var
from transroad.support.selected_rows import RowOps, SelectedRows, row_ops


@dataclass(frozen=True)
class Gradient:
    """A dense gradient. Subclasses limit an update to some rows of a variable and of its state."""

    value: Value

    def squares(self) -> Value:
        """The terms of its squared norm."""
        return self.value * self.value

    def read(self, whole: Value) -> Value:
        """The part of `whole` that it is a gradient for."""
        return whole

    def written(self, whole: Value, new: Value) -> Value:
        """`whole` with `new` in the place of that part."""
        return new


@dataclass(frozen=True)
class MaskedRows(Gradient):
    """A sparse gradient as a dense tensor. Rows in which it is all zeros are not updated."""

    def written(self, whole: Value, new: Value) -> Value:
        return self.value.ne(0).max(range(1, new.rank)).select(new, whole)


@dataclass(frozen=True)
class MergedRows(Gradient):
    """A sparse gradient in which each repeat of a row holds the sum of all of them.

    Repeats cannot be dropped, since the number of distinct rows is known only at run time.
    """

    rows: Value
    is_first: Value
    """Marks one repeat of each row."""

    @staticmethod
    def of(selected: SelectedRows[Value], slots: Ref) -> MergedRows:
        """`slots` has an int64 for each row of the variable, and may hold anything."""
        rows = selected.rows
        positions = rows.builder.index(rows.shape, var("d0"))
        # Of the repeats of a row, one wins the race to write its position. The sum goes there.
        winners = slots.read().scatter(positions, [rows])
        slots.assign(winners)
        winner = take(winners, 0, rows)
        sums = SelectedRows(winner, selected.value, rows.shape[0]).to_dense()
        return MergedRows(take(sums, 0, winner), rows, winner.eq(positions))

    def squares(self) -> Value:
        return _by_row(self.is_first, self.value.rank).select(super().squares(), 0)

    def read(self, whole: Value) -> Value:
        return take(whole, 0, self.rows)

    def written(self, whole: Value, new: Value) -> Value:
        return whole.scatter(new, _row_index(self.rows, self.value.rank))


class _ValueRowOps(RowOps[Value]):
    def scatter_add(self, rows: Value, value: Value, height: Size) -> Value:
        zeros = value.builder.full((height, *value.shape[1:]), 0, value.dtype)
        return zeros.scatter(value, _row_index(rows, value.rank), accumulate=True)


@row_ops.register(Value)
def _(value: Value) -> RowOps[Value]:
    return _ValueRowOps()


def _row_index(rows: Value, rank: int) -> list[Size | Value]:
    """The index that takes element `[i, ...]` to `[rows[i], ...]`."""
    return [_by_row(rows, rank), *axes(rank)[1:]]


def _by_row(vector: Value, rank: int) -> Value:
    """Reshaped so that it broadcasts along each row of a tensor of this rank."""
    return vector.reshape([*vector.shape, *[1] * (rank - 1)])


def clipped(gradients: Iterable[Gradient], limit: Value) -> list[Gradient]:
    """As `clip_grad_norm_` leaves them."""
    gradients = list(gradients)
    sums = (x.squares().sum().reshape([]).cast(DType.float64) for x in gradients)
    norm = reduce(add, sums).map(ge.SqrtOp)
    factor = (limit / (norm + 1e-6)).map(ge.MinimumOp, 1).named("clip")
    return [replace(x, value=x.value * factor.cast(x.value.dtype)) for x in gradients]
