"""PyTorch runs its higher-order operators, between the functions that are compiled."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

import transroad


def branch(layer, x):
    return torch.cond(x.sum() > 0, lambda y: layer(y).sin(), lambda y: y * 2, (x,))


def nested(layer, x):
    return torch.cond(x.max() > 1, lambda y: branch(layer, y), lambda y: -y, (x,))


def on_a_size(layer, x):
    return torch.cond(x.shape[0] > 4, lambda y: layer(y), lambda y: y.cos(), (x,))


def loop(layer, x):
    def halve(count, y):
        return count + 1, layer(y).tanh() * y / 2

    count, y = while_loop(lambda _, y: y.abs().max() > 0.1, halve, (torch.tensor(0), x))
    return y + count


def mapped(layer, x):
    return map_rows(lambda row: layer(row).relu(), x)


def scanned(layer, x):
    return scan(lambda state, row: (layer(state) + row, state * row), x[0].clone(), x)[1]


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.inner, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.inner, self.first(x) + x) + 1


def inputs():
    return [torch.rand(4, 8) + 2, -torch.rand(4, 8) - 2, torch.rand(6, 8), -torch.rand(3, 8)]


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("route", ["compile", "session"])
@pytest.mark.parametrize("function", [branch, nested, on_a_size, loop, mapped, scanned])
@pytest.mark.filterwarnings("ignore:Pred is a Python constant")
@torch.no_grad()
def test_results(function, route):
    model = Model(function)
    if route == "compile":
        run = torch.compile(model, backend="transroad", fullgraph=True)
    else:
        run = transroad.Session().add_graph(model)
    for x in inputs():
        torch.testing.assert_close(run(x), model(x))


@torch.no_grad()
def test_a_branch_sees_new_weights():
    session, model, x = transroad.Session(), Model(branch), inputs()[0]
    graph = session.add_graph(model)
    graph(x)
    session.load_state_dict((model := Model(branch)).state_dict())
    torch.testing.assert_close(graph(x), model(x))


def test_gradients_under_compile():
    model = Model(branch)
    fast = torch.compile(model, backend="transroad", fullgraph=True)
    for x in inputs()[:2]:
        found, expected = (
            torch.autograd.grad(run(x).sum(), [*model.parameters()]) for run in (fast, model)
        )
        torch.testing.assert_close(found, expected)


def test_a_training_step():
    session, model, twin = transroad.Session(), Model(branch), Model(branch)
    twin.load_state_dict(model.state_dict())
    ours, theirs = (torch.optim.SGD(x.parameters(), lr=0.1) for x in (model, twin))
    step = session.add_train_step(model, lambda model, x: model(x).mean(), ours)
    for x in inputs()[:2]:
        step(x)
        theirs.zero_grad()
        twin(x).mean().backward()
        theirs.step()
    torch.testing.assert_close(dict(session.state_dict()), dict(twin.state_dict()))


def test_strict_and_saving_refuse_it(tmp_path):
    x, session = inputs()[0], transroad.Session()
    with pytest.raises(transroad.Error, match="cannot compile cond"):
        transroad.Session(strict=True).add_graph(Model(branch))(x)
    session.add_graph(Model(branch))(x)
    with pytest.raises(transroad.Error, match="cond needs Python around it"):
        session.save(tmp_path / "saved")
