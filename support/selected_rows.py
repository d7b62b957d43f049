"""Some rows of a tall tensor whose other rows are zero.

The runtime holds tensors in a `SelectedRows`, and a sparse update holds values of the IR in one.
Each registers its `RowOps` with `row_ops`, so this layer imports neither.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import singledispatch
from typing import Any, Generic, TypeVar

from transroad.support.errors import Error

T = TypeVar("T")


class SelectedRows(Generic[T]):
    """`value[i]` belongs to row `rows[i]` of `height`. Ids come in any order, and repeats add up.

    What is computed from `value` is of the same kind: a torch tensor, a `DenseTensor`, or IR.
    """

    def __init__(self, rows: Any, value: T, height: Any):
        """`rows` is a vector of ids. In IR, `height` may be symbolic."""
        self.rows = row_ops(value).checked_ids(rows, value, height)
        self.value = value
        self.height = height

    def to_dense(self) -> T:
        """The whole tensor, with zeros in the other rows."""
        ops: RowOps[T] = row_ops(self.value)
        return ops.scatter_add(self.rows, self.value, self.height)

    def merge(self, *others: SelectedRows[Any]) -> SelectedRows[T]:
        """The sum of these and the `others`, with ascending ids of which none repeats."""
        if not all(isinstance(other, SelectedRows) for other in others):
            raise Error("only SelectedRows can be merged", hint="give each as an argument")
        return row_ops(self.value).merge([self, *others])

    def __repr__(self) -> str:
        return f"SelectedRows({self.rows.shape[0]} of {self.height} rows)"


class RowOps(ABC, Generic[T]):
    """What `SelectedRows` needs of one kind of value."""

    def checked_ids(self, rows: Any, value: T, height: Any) -> Any:
        """`rows` as a vector of int64, with an id below `height` for each row of `value`."""
        return rows

    @abstractmethod
    def scatter_add(self, rows: Any, value: T, height: Any) -> T:
        """`height` rows of zeros, with each `value[i]` added to row `rows[i]`."""

    def merge(self, parts: Sequence[SelectedRows[T]]) -> SelectedRows[T]:
        raise Error("only rows whose ids are known can be merged", hint="use to_dense()")


@singledispatch
def row_ops(value: object) -> RowOps[Any]:
    raise Error(f"the value is a tensor, not {type(value).__name__}")
