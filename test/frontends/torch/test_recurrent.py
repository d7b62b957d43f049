"""Recurrent layers are loops, so a new length builds nothing."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import transroad

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 6, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(5, 6, num_layers=2),
    "tanh": lambda: nn.RNN(5, 6, bias=False),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu", bidirectional=True),
}


def loss(layer, x):
    return sum(y.square().mean() for y in tree_leaves(layer(x)))


def sequence(layer, length):
    return torch.randn(3, length, 5) if layer.batch_first else torch.randn(length, 3, 5)


@pytest.mark.parametrize("name", LAYERS)
def test_training_at_any_length(name):
    theirs = copy.deepcopy(ours := LAYERS[name]())
    first, second = (torch.optim.SGD(x.parameters(), lr=0.5) for x in (ours, theirs))
    session = transroad.Session(engine="native" if name == "gru" else "reference", strict=True)
    step = session.add_train_step(ours, loss, first)
    for x in (sequence(ours, length) for length in (4, 7, 9, 20)):
        second.zero_grad()
        (expected := loss(theirs, x)).backward()
        second.step()
        torch.testing.assert_close(step(x), expected.detach())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert step.explain().builds == 2


@torch.no_grad()
def test_a_saved_layer_takes_other_lengths(tmp_path):
    session, layer = transroad.Session(strict=True), LAYERS["lstm"]().eval()
    graph = session.add_graph(layer)
    for x in (sequence(layer, 4), sequence(layer, 7)):
        torch.testing.assert_close(graph(x), layer(x))
    session.save(tmp_path / "saved")
    loaded = transroad.load(tmp_path / "saved").graphs[graph.name]
    for x in (sequence(layer, 1), sequence(layer, 1500)):
        torch.testing.assert_close([*loaded(x)], tree_leaves(layer(x)))


@pytest.mark.parametrize("projection", [0, 3])
@torch.no_grad()
def test_dropout_lies_between_layers(projection):
    layer = nn.LSTM(5, 6, num_layers=2, dropout=1.0, proj_size=projection)
    x = sequence(layer, 3)
    graph = transroad.Session(engine="reference").add_graph(layer)
    torch.testing.assert_close(graph(x), layer(x))
