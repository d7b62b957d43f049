"""A Session follows a subclass of a weight, or refuses it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor

import transroad


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is F.linear else result


class Marked(nn.Parameter):
    pass


def layer(convert):
    model = nn.Linear(8, 4)
    model.weight = convert(model.weight.data)
    return model.eval()


def test_a_subclass_that_only_marks_a_weight(session):
    model, x = layer(Marked), torch.randn(2, 8)
    torch.testing.assert_close(session.add_graph(model)(x), model(x))


def test_a_subclass_that_changes_functions_is_refused(session):
    model = layer(lambda x: nn.Parameter(x.as_subclass(Doubling)))
    with pytest.raises(transroad.Error, match="'weight' is a Doubling"):
        session.add_graph(model)
    with pytest.raises(transroad.Error, match="'weight' is a Doubling"):
        session.add_train_step(model, lambda m, x: m(x).sum(), torch.optim.SGD(model.parameters()))


def test_a_wrapper_is_followed_but_cannot_be_a_result(session):
    model, x = layer(lambda x: nn.Parameter(TwoTensor(x, x * 2), False)), torch.randn(2, 8)
    with pytest.raises(transroad.Error, match="returns or keeps a TwoTensor"):
        session.add_graph(model)(x)
    model.register_forward_hook(lambda module, args, y: y.b - y.a)
    torch.testing.assert_close(session.add_graph(model)(x), model(x))
