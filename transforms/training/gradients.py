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


@dataclass(frozen=True)
class Gradient:
    """For every element of a variable. It reads and writes all that is like that variable."""

    value: Value

    def squares(self) -> Value:
        """What sums to the square of its norm."""
        return self.value * self.value

    def read(self, whole: Value) -> Value:
        return whole

    def written(self, whole: Value, new: Value) -> Value:
        return new


@dataclass(frozen=True)
class MaskedRows(Gradient):
    """A sparse gradient that has been written out. Its rows of zeros change nothing."""

    def written(self, whole: Value, new: Value) -> Value:
        return self.value.ne(0).max(range(1, new.rank)).select(new, whole)


@dataclass(frozen=True)
class SelectedRows(Gradient):
    """`value[i]` belongs to row `rows[i]`. Repeats add up, unless it has been merged."""

    rows: Value
    is_first: Value | None = None
    """Once it is merged, each repeat holds the whole sum, and this marks one of them."""

    def merged(self, slots: Ref) -> SelectedRows:
        """`slots` has an int64 for each row of the variable, and may hold anything."""
        places = self.rows.builder.index(self.rows.shape, var("d0"))
        slots.assign(winners := slots.read().scatter(places, [self.rows]))
        winner = take(winners, 0, self.rows)
        sums = SelectedRows(self.value, winner).to_dense(self.rows.shape[0])
        return SelectedRows(take(sums, 0, winner), self.rows, winner.eq(places))

    def to_dense(self, height: Size) -> Value:
        zeros = self.value.builder.full((height, *self.value.shape[1:]), 0, self.value.dtype)
        return zeros.scatter(self.value, self._places, accumulate=True)

    def squares(self) -> Value:
        assert self.is_first is not None
        return self._by_row(self.is_first).select(super().squares(), 0)

    def read(self, whole: Value) -> Value:
        return take(whole, 0, self.rows)

    def written(self, whole: Value, new: Value) -> Value:
        return whole.scatter(new, self._places)

    @property
    def _places(self) -> list[Size | Value]:
        return [self._by_row(self.rows), *axes(self.value.rank)[1:]]

    def _by_row(self, vector: Value) -> Value:
        return vector.reshape([*vector.shape, *[1] * (self.value.rank - 1)])


def clipped(gradients: Iterable[Gradient], limit: Value) -> list[Gradient]:
    """As `clip_grad_norm_` leaves them."""
    gradients = list(gradients)
    sums = (x.squares().sum().reshape([]).cast(DType.float64) for x in gradients)
    norm = reduce(add, sums).map(ge.SqrtOp)
    factor = (limit / (norm + 1e-6)).map(ge.MinimumOp, 1).named("clip")
    return [replace(x, value=x.value * factor.cast(x.value.dtype)) for x in gradients]
