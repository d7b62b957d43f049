"""PyTorch's higher-order operators are compiled as branches and loops."""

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
        run = torch.compile(model, backend="transroad", fullgraph=True, options={"strict": True})
    else:
        run = transroad.Session(strict=True).add_graph(model)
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


@pytest.mark.parametrize("function", [nested, loop])
@torch.no_grad()
def test_saving(function, tmp_path):
    session, model = transroad.Session(), Model(function)
    session.add_graph(model, name="model")(inputs()[0])
    session.save(tmp_path / "saved")
    loaded = transroad.load(tmp_path / "saved").graphs["model"]
    for x in inputs()[:2]:
        torch.testing.assert_close(loaded(x)[0], model(x))


def with_a_library_call(layer, x):
    return torch.cond(x.sum() > 0, lambda y: layer(y).lgamma(), lambda y: y * 2, (x,))


def with_two_sizes(layer, x):
    return torch.cond(x.sum() > 0, lambda y: layer(y)[:2].clone(), lambda y: y * 2, (x,))


@pytest.mark.parametrize(
    ("function", "left"), [(with_a_library_call, "aten.lgamma.default"), (with_two_sizes, "cond")]
)
@torch.no_grad()
def test_what_pytorch_runs_is_reported(function, left):
    graph = transroad.Session().add_graph(model := Model(function))
    for x in inputs()[:2]:
        torch.testing.assert_close(graph(x), model(x))
    assert [x.operator for x in graph.explain().library_calls] == [left]


def test_each_round_draws_its_own_numbers():
    def walk(_, x):
        def body(count, total):
            return count + 1, total + torch.rand_like(total)

        return torch.while_loop(lambda count, _: count < 400, body, (torch.tensor(0), x))[1]

    totals = transroad.Session(strict=True).add_graph(Model(walk))(torch.zeros(8))
    assert (totals - 200).abs().max() < 40  # seven standard deviations


def test_dropout_in_a_scan_has_a_mask_for_each_round():
    def dropped(weight):
        def step(state, row):
            return state + 1, torch.dropout(row * weight, 0.5, True)

        return scan(step, torch.zeros(1), torch.ones(3, 64))[1]

    torch.compiler.reset()
    weight = torch.ones(64, requires_grad=True)
    (rows := torch.compile(dropped, backend="transroad", fullgraph=True)(weight)).sum().backward()
    assert len(rows.unique(dim=0)) == 3
    assert torch.equal(weight.grad, rows.sum(0))
