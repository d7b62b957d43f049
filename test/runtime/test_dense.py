"""`DenseTensor` and `SelectedRows`."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from transroad import Error
from transroad.runtime import DenseTensor, SelectedRows, TensorMeta

X = torch.arange(24.0).view(6, 4)


@pytest.mark.parametrize("x", [X, X.T, X[1::2, 1:], X[:1].expand(3, 4), X.short()[2:]])
def test_slices_share_memory_and_nest(x):
    dense = DenseTensor.from_torch(x)
    row = dense.slice(1, 3).slice(1, 2).slice(0, 1)
    assert row.holder is dense.holder
    assert row.meta.offset == x[2].storage_offset() * x.itemsize
    assert row.to_torch().data_ptr() == x[2].data_ptr()
    assert_close((dense.to_torch(), row.to_torch()), (x, x[2:3]))


def test_metadata_must_fit_the_holder_from_its_offset():
    tail = DenseTensor.from_torch(X).slice(4, 6)
    tail.meta = replace(tail.meta, shape=(8,))
    with pytest.raises(Error, match="needs 100 bytes, but the holder has 96"):
        tail.meta = replace(tail.meta, shape=(9,))
    assert_close(tail.to_torch(), X[4:].flatten())


def test_a_holder_that_has_shrunk_is_noticed():
    dense = DenseTensor.from_torch(X.clone())
    dense.holder.resize_(8)
    with pytest.raises(Error, match="the holder has 8"):
        dense.slice(0, 1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: DenseTensor.from_torch(X).slice(-1, 2), "lie outside"),
        (lambda: DenseTensor.from_torch(X).slice(0, 7), "lie outside"),
        (lambda: DenseTensor.from_torch(X).slice(2, 2), "begin < end"),
        (lambda: DenseTensor.from_torch(X).slice(0, 1.0), "integers"),
        (lambda: DenseTensor.from_torch(X[0, 0]).slice(0, 1), "a scalar has no rows"),
        (lambda: DenseTensor.from_torch(X, "FRACTAL_NZ").slice(0, 1), "has no rows"),
        (lambda: DenseTensor(None, TensorMeta(X.dtype, (2,))).slice(0, 1), "no memory yet"),
        (lambda: DenseTensor.from_torch(X.to_sparse()), "dense torch tensor"),
        (lambda: DenseTensor(X, TensorMeta(X.dtype, (2,))), "UntypedStorage"),
        (lambda: TensorMeta(X.dtype, 2), "must be tuples"),
        (lambda: TensorMeta(X.dtype, (-1,)), "from 0 up"),
        (lambda: TensorMeta(X.dtype, (2,), offset=2), "aligned offset"),
        (lambda: TensorMeta(X.dtype, (2,), format="NHCW"), "unknown format"),
        (lambda: SelectedRows([0, 3], X[:2], 3), "row 3 lies outside"),
        (lambda: SelectedRows([-1], X[:1], 3), "row -1 lies outside"),
        (lambda: SelectedRows([0], X, 3), "one integer id for each row"),
        (lambda: SelectedRows([0.5], X[:1], 3), "one integer id for each row"),
        (lambda: SelectedRows([0], [[1.0]], 3), "the value is a tensor"),
        (lambda: SelectedRows([0], X[:1], 3).merge(SelectedRows([0], X[:1], 4)), "must agree"),
        (lambda: SelectedRows([0], X[:1], 3).merge(X), "only SelectedRows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(mistake, message):
    with pytest.raises(Error, match=message):
        mistake()


def test_repeated_rows_add_up():
    rows = SelectedRows([3, 0, 3], X[:3], 5)
    assert_close(rows.to_dense(), torch.stack([X[1], 0 * X[0], 0 * X[0], X[0] + X[2], 0 * X[0]]))
    merged = rows.merge(SelectedRows([], X[:0, :1], 9), SelectedRows([1], X[5:], 5))
    assert (merged.rows.tolist(), merged.height) == ([0, 1, 3], 5)
    assert_close(merged.value, torch.stack([X[1], X[5], X[0] + X[2]]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_add_up_in_float32(dtype):
    rows = SelectedRows([1] * 3008, torch.ones(3008, dtype=dtype), 3)
    assert_close(rows.to_dense(), torch.tensor([0, 3008, 0], dtype=dtype), rtol=0, atol=0)
    assert_close(rows.merge().value, torch.tensor([3008], dtype=dtype), rtol=0, atol=0)


def test_no_rows_are_zeros():
    rows = SelectedRows([], DenseTensor.from_torch(X[:0]), 2).merge()
    assert_close(rows.to_dense().to_torch(), torch.zeros(2, 4))
