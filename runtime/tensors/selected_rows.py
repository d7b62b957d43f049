"""`SelectedRows` of torch tensors and of `DenseTensor`s."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transroad.runtime.tensors.dense import DenseTensor
from transroad.support.errors import Error, IndexOutOfRange
from transroad.support.selected_rows import RowOps, SelectedRows, row_ops

RowValue = Tensor | DenseTensor

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def logical_tensor(value: RowValue) -> Tensor:
    return value.to_logical() if isinstance(value, DenseTensor) else value


def copy_rows_into(tensor: Tensor, selected: SelectedRows[Tensor]) -> None:
    """Overwrites the rows that `selected` has, none of which repeats, and leaves the others."""
    # `index_copy_` lacks some dtypes, so the bits are moved as integers.
    dtype = _INTEGER_OF_SIZE.get(tensor.itemsize, tensor.dtype)
    tensor.view(dtype).index_copy_(0, selected.rows, selected.value.view(dtype))


class _TensorRowOps(RowOps[RowValue]):
    def checked_ids(self, rows: Any, value: RowValue, height: int) -> Tensor:
        values = logical_tensor(value)
        if values.layout != torch.strided or values.is_nested or values.is_meta:
            raise Error("the value has no plain data", hint="give a dense tensor on a device")
        try:
            ids = torch.as_tensor(rows, device=values.device)
        except (TypeError, ValueError, RuntimeError):
            raise Error(f"row ids are integers, not {rows!r}") from None
        is_integral = not (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool)
        if ids.ndim != 1 or (len(ids) and not is_integral) or ids.shape != values.shape[:1]:
            raise Error(
                f"expected one integer id for each row of a value of shape {list(values.shape)}, "
                f"not {ids.dtype}{list(ids.shape)}"
            )
        if not isinstance(height, int) or height < 0:
            raise Error(f"the height is a number of rows, not {height!r}")
        ids = ids.long()
        outside = ids[(ids < 0) | (ids >= height)]
        if len(outside):
            raise IndexOutOfRange(f"row {int(outside[0])} lies outside a height of {height}")
        return ids

    def scatter_add(self, rows: Tensor, value: RowValue, height: int) -> RowValue:
        ids = self.checked_ids(rows, value, height)  # the caller may have changed them since
        values = logical_tensor(value)
        if values.dtype in (torch.float16, torch.bfloat16):  # each sum is rounded only once
            ids, positions = ids.unique(return_inverse=True)
            values = _added_up(positions, values.float(), len(ids)).to(values.dtype)
        return _of_same_kind(_added_up(ids, values, height), value)

    def merge(self, parts: Sequence[SelectedRows[RowValue]]) -> SelectedRows[RowValue]:
        first = parts[0]
        parts = [part for part in parts if len(part.rows)] or [first]
        values = [logical_tensor(part.value) for part in parts]
        heights = {part.height for part in parts}
        row_types = {(value.shape[1:], value.dtype, value.device) for value in values}
        if len(heights) > 1 or len(row_types) > 1:
            raise Error("to be merged, selected rows must agree in height, width, dtype and place")
        ids, positions = torch.cat([part.rows for part in parts]).unique(return_inverse=True)
        joined = _of_same_kind(torch.cat(values), first.value)
        return SelectedRows(ids, self.scatter_add(positions, joined, len(ids)), parts[0].height)


def _added_up(ids: Tensor, values: Tensor, height: int) -> Tensor:
    try:
        return values.new_zeros(height, *values.shape[1:]).index_add_(0, ids, values)
    except NotImplementedError:
        hint = "convert the value to a wider dtype"
        raise Error(f"rows of {values.dtype} cannot be added up", hint=hint) from None


def _of_same_kind(tensor: Tensor, like: RowValue) -> RowValue:
    return DenseTensor.from_torch(tensor) if isinstance(like, DenseTensor) else tensor


@row_ops.register(Tensor)
@row_ops.register(DenseTensor)
def _(value: RowValue) -> RowOps[RowValue]:
    return _TensorRowOps()
