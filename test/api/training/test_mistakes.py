"""What a step cannot do is refused."""

import pytest
import torch
from torch import nn, optim

import transroad
from helpers.training import assert_close, loss_fn, mlp, points


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: {"optimizer": optim.RMSprop(model.parameters())}, "optimizer RMSprop"),
        (lambda model: {"optimizer": sgd(mlp())}, "that the model lacks"),
        (lambda model: {"loss_fn": nn.CrossEntropyLoss()}, "takes the model and a batch"),
        (lambda model: {"accumulate": 0}, "from 1 up"),
        (lambda model: {"max_grad_norm": -1}, "above 0"),
        (lambda model: {"group": "world"}, "in no group"),
    ],
)
def test_refusals_leave_the_session_empty(session, change, message):
    model = mlp()
    arguments = {"loss_fn": loss_fn, "optimizer": sgd(model)} | change(model)
    with pytest.raises(transroad.Error, match=message):
        session.add_train_step(model, **arguments)
    assert not session.variables and not session.graphs


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, x, y: model(x), "which is no loss"),
        (lambda model, x, y: x.sum(), "depends on no parameter"),
        (lambda model, x, y: model(x).sum() if y.sum() > 0 else 0, "branches on no tensor"),
    ],
)
def test_a_bad_loss(session, loss, message):
    step = session.add_train_step(model := mlp(), loss, sgd(model))
    with pytest.raises(transroad.Error, match=message) as raised:
        step(*points())
    assert str(raised.value).endswith(raised.value.hint)
    assert_close(session.state_dict(), model.state_dict())


def test_dropout_in_a_step_is_new_each_time_and_follows_the_seed(session):
    model, batch = nn.Sequential(nn.Dropout(), mlp()), points()
    step = session.add_train_step(model, loss_fn, optim.SGD(model.parameters(), lr=0))
    losses = []
    for _ in range(2):
        torch.manual_seed(3)
        losses += [float(step(*batch)), float(step(*batch))]
    assert losses[0] == losses[2] != losses[1] == losses[3]


def test_autocast_around_a_step_warns(session):
    model = mlp()
    step = session.add_train_step(model, loss_fn, optim.SGD(model.parameters()))
    with torch.autocast("cpu"), pytest.warns(RuntimeWarning, match="ignores autocast"):
        step(*points())
