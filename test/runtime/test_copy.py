"""`transroad.runtime.copy`."""

import pytest
import torch
from torch.testing import assert_close

from helpers.engines import needs_gpu
from transroad import Error
from transroad.runtime import DenseTensor, SelectedRows, copy
from transroad.runtime.devices.simulated import SimulatedDevice

X = torch.arange(16.0).view(4, 4)
dense = DenseTensor.from_torch


@pytest.mark.parametrize("x", [X, X.T, X[:0], X[0, 1], X[:1].expand(3, 4)])
def test_a_new_tensor_is_of_the_same_kind_in_other_memory(x):
    for result in (copy(x), copy(dense(x), place="host").to_torch()):
        assert_close(result, x)
        assert result.untyped_storage() is not x.untyped_storage()


def test_a_copy_into_a_slice_writes_through_but_spares_its_neighbours():
    parent = torch.zeros(4, 4)
    rows = dense(parent).slice(1, 2)
    assert copy(X[3], rows) is rows
    assert_close(copy(X[:2], rows).to_torch(), X[:2])
    assert_close(parent, torch.stack([0 * X[0], X[3], 0 * X[0], 0 * X[0]]))


def test_a_dense_destination_takes_shape_and_dtype():
    assert_close(copy(X.long(), dense(torch.zeros(40))).to_torch(), X.long())


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x[:-1], x[1:]),
        lambda x: (x[1:], x[:-1]),
        lambda x: (x.T, x),
        lambda x: (x, x),
        lambda x: (torch.from_numpy(x.numpy()[:-1]), x[1:]),
    ],
)
def test_views_may_overlap(views):
    source, destination = views(torch.randn(64, 64))
    expected = source.clone()
    copy(dense(source), dense(destination))
    assert_close(destination, expected)


def test_a_copy_on_a_stream_is_done_when_the_stream_is():
    stream = SimulatedDevice().stream()
    target = copy(X, torch.zeros(4, 4), blocking=False, stream=stream)
    assert not target.any()
    assert_close(copy(target, stream=stream), X)


def test_ids_and_height_are_copied_even_if_the_values_alias():
    value = X[:2].clone()
    source, target = SelectedRows([4, 1], value, 5), SelectedRows([0, 1], value, 2)
    assert copy(source, target) is target
    source.rows.zero_()
    assert (target.rows.tolist(), target.height) == ([4, 1], 5)
    assert_close(target.value, X[:2])


@pytest.mark.parametrize("value", [X[:1], X[:2].double(), dense(X[:1].clone()), None])
def test_selected_rows_make_room(value):
    target = None
    if value is not None:
        target = SelectedRows([0] * (len(value) if torch.is_tensor(value) else 1), value, 1)
    result = copy(SelectedRows([1, 0], X[2:], 2), target).to_dense()
    assert_close(result if torch.is_tensor(result) else result.to_torch(), X[2:].flip(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0],), "cannot copy a list"),
        ((X, [1.0]), "cannot copy into a list"),
        ((X, torch.zeros(4)), r"float32\[4, 4\] into torch.float32\[4\]"),
        ((X, X.to_sparse()), "dense torch tensor"),
        ((X, torch.zeros(4).expand(4, 4)), "one element in several places"),
        ((X, SelectedRows([], X[:0], 1)), "cannot copy Tensor into SelectedRows"),
        ((dense(X, "NCHW"), dense(X, "NHWC")), "cannot copy NCHW into NHWC"),
        ((X, None, "cuda:99"), "cannot use the device"),
        ((X, None, None, True, 0), "0 is not a stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(arguments, message):
    with pytest.raises(Error, match=message):
        copy(*arguments)


@needs_gpu
def test_a_tensor_moves_between_places():
    tensor, stream = dense(X.clone()), torch.cuda.Stream()
    assert copy(copy(tensor, tensor, "pinned")).to_torch().is_pinned()
    assert copy(tensor, tensor, "cuda", stream=stream).to_torch().is_cuda
    back = copy(tensor.to_torch() * 2, place="pinned", blocking=False, stream=stream)
    stream.synchronize()
    assert_close(back, X * 2)
