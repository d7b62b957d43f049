"""Some rows of a tall tensor whose other rows are zero."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from transroad.runtime.tensors.dense import DenseTensor
from transroad.support.errors import Error, IndexOutOfRange


class SelectedRows:
    """`value[i]` belongs to row `rows[i]` of `height`. Ids come in any order, and repeats add up.

    `value` is a torch tensor or a `DenseTensor`, and what is computed from it is of the same kind.
    """

    def __init__(self, rows: Sequence[int] | Tensor, value: Tensor | DenseTensor, height: int):
        self.value, self.height = value, height
        values = self._values
        try:
            ids = torch.as_tensor(rows, device=values.device)
        except (TypeError, ValueError, RuntimeError):
            raise Error(f"row ids are integers, not {rows!r}") from None
        is_integral = not (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool)
        if ids.ndim != 1 or (len(ids) and not is_integral) or ids.shape != values.shape[:1]:
            message = (
                f"expected one integer id for each row of a value of shape {list(values.shape)}"
            )
            raise Error(f"{message}, not {ids.dtype}{list(ids.shape)}")
        if not isinstance(height, int) or height < 0:
            raise Error(f"the height is a number of rows, not {height!r}")
        self.rows = ids.long()
        if len(outside := self.rows[(self.rows < 0) | (self.rows >= height)]):
            raise IndexOutOfRange(f"row {int(outside[0])} lies outside a height of {height}")

    @property
    def _values(self) -> Tensor:
        if not isinstance(self.value, Tensor | DenseTensor):
            raise Error(f"the value is a tensor, not {type(self.value).__name__}")
        return self.value.to_torch() if isinstance(self.value, DenseTensor) else self.value

    def _summed(self, places: Tensor, count: int) -> Tensor | DenseTensor:
        values = self._values
        total = values.new_zeros(count, *values.shape[1:]).index_add_(0, places, values)
        return DenseTensor.from_torch(total) if isinstance(self.value, DenseTensor) else total

    def merge(self, *others: SelectedRows) -> SelectedRows:
        """The sum of these and the `others`, with ascending ids of which none repeats."""
        if not all(isinstance(other, SelectedRows) for other in others):
            raise Error("only SelectedRows can be merged", hint="give each as an argument")
        parts = [part for part in (self, *others) if len(part.rows)] or [self]
        if (
            len({(x.height, x._values.shape[1:], x._values.dtype, x.rows.device) for x in parts})
            > 1
        ):
            raise Error("to be merged, selected rows must agree in height, width, dtype and place")
        values = torch.cat([part._values for part in parts])
        value = DenseTensor.from_torch(values) if isinstance(self.value, DenseTensor) else values
        whole = SelectedRows(torch.cat([part.rows for part in parts]), value, parts[0].height)
        ids, places = whole.rows.unique(return_inverse=True)
        return SelectedRows(ids, whole._summed(places, len(ids)), whole.height)

    def to_dense(self) -> Tensor | DenseTensor:
        return self._summed(self.rows, self.height)

    def __repr__(self) -> str:
        return f"SelectedRows({len(self.rows)} of {self.height} rows)"
