"""Sizes that data decides build nothing, and can be saved."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import transroad
from helpers.engines import ENGINES


def counted(_, x):
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return torch.arange(count, device=x.device) * 2


def doubled_where_positive(_, x):
    y = x.clone()
    y[x > 0] = x[x > 0] * 2
    return y


FUNCTIONS = {
    "rows": lambda layer, x: (layer(x[x[:, 0] > 0]).sum(0), (x > 0).nonzero(), x[x > 0][1:]),
    "unique": lambda _, x: torch.unique(x.round(), return_inverse=True, return_counts=True),
    "item": counted,
    "assignment": doubled_where_positive,
    "columns": lambda _, x: (x[:, x[0] > 0] + 1, x.masked_select(x[0] > 0).mean()),
    "unique rows": lambda _, x: torch.unique((x[:, :2] > 0).int(), dim=0, return_counts=True),
    "runs": lambda _, x: torch.unique_consecutive(x.round(), return_counts=True),
    "repeats": lambda _, x: x.repeat_interleave((x[:, 0] * 2).clamp(min=0).long(), 0),
}
NAMES = [
    pytest.param(x, marks=pytest.mark.slow if at > 3 else ()) for at, x in enumerate(FUNCTIONS)
]


class Model(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 8), FUNCTIONS[name]

    def forward(self, x):
        return self.function(self.layer, x)


def assert_agree(run, model, device="cpu"):
    torch.manual_seed(0)
    for x in (torch.randn(4, 8), torch.rand(4, 8) + 1, -torch.rand(4, 8), torch.randn(4, 8)):
        found = run(x := x.to(device))
        found = [*found] if isinstance(found, tuple) else found
        torch.testing.assert_close(tree_leaves(found), tree_leaves(model(x)), equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_one_build_serves_all_sizes_and_is_saved(name, tmp_path):
    session, model = transroad.Session(strict=True), Model(name)
    assert_agree(graph := session.add_graph(model), model)
    assert graph.explain().builds == 1
    session.save(tmp_path / "saved")
    assert_agree(transroad.load(tmp_path / "saved").graphs[graph.name], model)


@pytest.mark.parametrize("where", ENGINES)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_gradients_under_compile(where):
    engine, device = where
    torch.compiler.reset()
    model, options = Model("rows").to(device), {"engine": engine}
    fast = torch.compile(model, backend="transroad", fullgraph=True, options=options)
    for x in (torch.randn(4, 8), -torch.rand(4, 8)):
        x = x.to(device).requires_grad_()
        found, expected = (
            torch.autograd.grad(sum(y.sum() for y in run(x)), [x, *model.parameters()])
            for run in (fast, model)
        )
        torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_sizes_that_must_match_are_checked(tmp_path):
    model = Model("rows")
    model.function = lambda _, x: x[0][x[0] > 0] + x[1][x[1] > 0]
    session, x = transroad.Session(), torch.tensor([[1.0, 2, -3, 0], [4, -5, 6, 0]])
    graph = session.add_graph(model)
    torch.testing.assert_close(graph(x), model(x))
    session.save(tmp_path / "saved")
    for run in (graph, transroad.load(tmp_path / "saved").graphs[graph.name]):
        for wrong in ([[1.0, 2, 3, 0], [4, -5, 6, 0]], [[1.0, 2, -3, 0], [4, 5, 6, 0]]):
            with pytest.raises((transroad.Error, RuntimeError)):
                run(torch.tensor(wrong))


def test_a_step_trains_on_the_rows_that_a_mask_picks():
    def loss(model, x):
        return model(x[x[:, 0] > 0]).square().sum()

    ours, theirs = nn.Linear(8, 3), nn.Linear(8, 3)
    theirs.load_state_dict(ours.state_dict())
    first, second = (torch.optim.SGD(x.parameters(), lr=0.01) for x in (ours, theirs))
    step = transroad.Session().add_train_step(ours, loss, first)
    for x in (torch.randn(6, 8), -torch.rand(6, 8), torch.randn(6, 8)):
        step(x), second.zero_grad(), loss(theirs, x).backward(), second.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert step.explain().builds == 1


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x: (x > 0).nonzero().squeeze(), [1.0, -1, -1]),
        (lambda x: x[x > 0].max(), [-1.0] * 3),
    ],
)
def test_a_size_that_the_trace_cannot_take_is_an_error(function, bad):
    torch.compiler.reset()
    fast, good = torch.compile(function, backend="transroad", fullgraph=True), torch.ones(3)
    assert torch.equal(fast(good), function(good))
    with pytest.raises(transroad.Error, match="do not fit"):
        fast(torch.tensor(bad))
