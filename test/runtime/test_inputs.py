"""The check of many inputs takes a shortcut once it has seen some that fit."""

import weakref

import pytest
import torch

from transroad.frontends.torch.internals import comparer_of
from transroad.runtime.execution import inputs
from transroad.runtime.tensors.forms import Form


def shrunk(nbytes, offset=0):
    x = torch.ones(16 + offset)[offset:].view(4, 4)
    x.untyped_storage().resize_(nbytes)
    return x


@pytest.fixture
def warm():
    check = inputs.InputCheck(
        [Form.dense(torch.float32, (4, 4), torch.device("cpu"))] * 9, comparer_of
    )
    tensors = [torch.ones(4, 4) for _ in range(9)]
    for _ in range(2):
        assert check.addresses(tensors)
    return check, tensors


def test_tensors_that_fit_are_taken_with_no_python_for_each_and_not_kept(warm, monkeypatch):
    check, tensors = warm
    monkeypatch.delattr(inputs, "has_memory")
    old, tensors[3] = weakref.ref(tensors[3]), torch.ones(5, 4)[1:]
    assert check.addresses(tensors) == [x.data_ptr() for x in tensors] and old() is None


def test_a_tensor_may_come_twice(warm):
    check, tensors = warm
    assert check.addresses(tensors[:1] * 9) == [tensors[0].data_ptr()] * 9


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        lambda: torch.ones(4, 4).T,
        lambda: torch.ones(3, 4),
        lambda: torch.ones(4, 4, 1),
        lambda: torch.ones(4, 4, dtype=torch.int32),
        lambda: torch.ones(4, 4, device="meta"),
        lambda: torch.ones(4, 4).to_sparse(),
        lambda: torch._neg_view(torch.ones(4, 4)),
        lambda: torch._efficientzerotensor((4, 4)),
        lambda: shrunk(0),
        lambda: shrunk(60),
        lambda: shrunk(64, offset=1),
    ],
)
def test_one_that_does_not_fit_is_still_refused(warm, make):
    check, tensors = warm
    assert check.addresses([*tensors[1:], make()]) is None
    assert check.addresses(tensors[1:]) is None
