"""What a Session's trace cannot see by itself: `.data`, overlapping weights, and strides."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import transroad
from helpers.training import stock_step


class Model(nn.Module):
    def __init__(self, body, **tensors):
        super().__init__()
        self.body = body
        for name, tensor in tensors.items():
            if isinstance(tensor, nn.Parameter) or name.startswith("plain"):
                setattr(self, name, tensor)
            else:
                self.register_buffer(name, tensor)

    def forward(self, x):
        return self.body(self, x)


def total(model, x):
    return model(x).square().sum()


def step_of(session, model):
    return session.add_train_step(model, total, torch.optim.SGD(model.parameters(), lr=0.01))


def assert_like_eager(session, model, make_input):
    graph = session.add_graph(model)
    for _ in range(3):
        ours, theirs = make_input(), make_input()
        assert_close(graph(ours), model(theirs))
        assert_close(ours, theirs)
    assert_close({name: x.read() for name, x in session.variables.items()}, model.state_dict())


def matrix():
    return torch.arange(-5.0, 7.0).view(3, 4)


def rebind(self, x):
    self.w.data = self.w.data * 2
    return x * self.w


@pytest.mark.parametrize("add", [transroad.Session.add_graph, step_of])
def test_an_assignment_to_data_is_refused(session, add):
    with pytest.raises(transroad.Error, match=r"assigns to a tensor's \.data"):
        add(session, Model(rebind, w=nn.Parameter(matrix())))(matrix())


@pytest.mark.parametrize("add", [transroad.Session.add_graph, step_of])
def test_other_memory_for_a_buffer_is_refused(session, add):
    body = lambda self, x: self.a.set_(x + 1) * self.w  # noqa: E731
    with pytest.raises(transroad.Error, match="calls set_ on 'a'"):
        add(session, Model(body, a=matrix(), w=nn.Parameter(matrix())))(matrix())


def scale(self, x):
    self.w.data *= 2
    return x + self.w


@pytest.mark.parametrize(
    "body", [scale, lambda self, x: x + self.w.data.mul_(2), lambda self, x: x + self.w.data]
)
def test_data_may_be_read_and_written(session, body):
    assert_like_eager(session, Model(body, w=matrix()), matrix)


def test_a_write_that_another_variable_would_miss_is_refused(session):
    a = matrix()
    model = Model(lambda self, x: self.a.add_(x) + self.b, a=a, b=a[0])
    with pytest.raises(transroad.Error, match="changes 'a' and uses 'b', which shares"):
        session.add_graph(model)(matrix())


@pytest.mark.parametrize("view", [lambda a: a[1], lambda a: a.t()[:, :1].t(), lambda a: a[:, 2:3]])
def test_an_attribute_that_is_a_view_sees_each_write(session, view):
    a = matrix()
    model = Model(lambda self, x: self.a.add_(x) + self.plain, a=a, plain=view(a))
    assert_like_eager(session, model, matrix)


def test_parts_of_one_storage_that_do_not_overlap(session):
    first, second = torch.randn(3, 8).chunk(2, 1)
    model = Model(lambda self, x: self.a.add_(x) + self.b, a=first, b=second)
    assert_like_eager(session, model, matrix)


def test_a_weight_and_its_transpose_run_but_do_not_train(session):
    w = nn.Parameter(matrix())
    model = Model(lambda self, x: x @ self.down @ self.up, up=w, down=nn.Parameter(w.t()))
    assert_like_eager(session, model, matrix)
    with pytest.raises(transroad.Error, match="shares memory"):
        step_of(session, model)(matrix())


def test_two_parameters_that_are_one_view_train(session):
    def make():
        w = nn.Parameter(matrix() / 9)
        return Model(lambda self, x: x * self.a + self.b, a=w, b=nn.Parameter(w.data))

    step, model = step_of(session, make()), make()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        assert_close(step(matrix()), stock_step(model, optimizer, (matrix(),), loss_fn=total)[0])


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x.contiguous().relu_() + x,
        lambda self, x: x.reshape(-1).add_(1).sum() + x,
        lambda self, x: (y := x * 2).flatten().zero_().sum() + y,
        lambda self, x: x.as_strided((2, 2), (1, 2)) + 1,
        lambda self, x: x.set_(x + 1) * 2,
    ],
)
def test_a_model_that_can_tell_strides_sees_them(session, body):
    graph = session.add_graph(model := Model(body))
    for make in [matrix, lambda: matrix().t().contiguous().t()] * 2:
        ours, theirs = make(), make()
        assert_close((graph(ours), ours), (model(theirs), theirs))


def test_a_view_that_only_the_given_strides_allow(session):
    assert_like_eager(session, Model(lambda self, x: x.t().view(-1) * 2), lambda: matrix().t())


def test_a_step_sees_strides_too(session):
    model = Model(
        lambda self, x: (x.contiguous().relu_() + x) * self.w, w=nn.Parameter(torch.ones(3))
    )
    assert_close(step_of(session, copy.deepcopy(model))(matrix().t()), total(model, matrix().t()))


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x.t_() + 1,
        lambda self, x: self.a.unsqueeze_(0) + 1,
        lambda self, x: self.a.t_() + 1,
    ],
)
def test_a_change_of_shape_in_place_is_refused(session, body):
    with pytest.raises(transroad.Error, match="shape or the strides"):
        session.add_graph(Model(body, a=matrix()))(matrix())
