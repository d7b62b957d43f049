"""`precision` leaves alone what a model computes with autocast off."""

import pytest
import torch
from torch import nn

import transroad


class Mixed(nn.Module):
    """Only `exact` is computed with autocast off."""

    def __init__(self, layer, is_split=False):
        super().__init__()
        self.before, self.exact, self.after = layer(), layer(), layer()
        self.is_split = is_split

    def forward(self, x):
        before = self.before(x)
        with torch.autocast("cpu", enabled=False):
            exact = self.inner(x)
        return before, exact, self.after(x)

    def inner(self, x):
        if self.is_split:
            torch._dynamo.graph_break()
        return self.exact(x)


LAYERS = {
    "linear": (lambda: nn.Linear(32, 32), (2, 5, 32)),
    "long sum": (lambda: nn.Linear(8192, 4), (2, 8192)),
    "convolution": (lambda: nn.Conv2d(16, 16, 3, padding=1), (2, 16, 6, 6)),
}


def are_exact(found, expected):
    pairs = zip(found, expected, strict=True)
    return [bool((a - b).abs().max() < 2e-5 * b.abs().max()) for a, b in pairs]


@pytest.fixture(params=LAYERS)
def case(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    layer, shape = LAYERS[request.param]
    return Mixed(layer), torch.randn(shape)


@pytest.mark.parametrize("is_split", [False, True])
def test_under_compile(case, is_split):
    model, x = case
    model.is_split = is_split
    fast = torch.compile(model, backend="transroad", options={"precision": "bf16"})
    assert are_exact(fast(x), model(x)) == [False, True, False]
    weights = [layer.weight for layer in model.children()]
    slopes = [*map(torch.randn_like, model(x))]
    gradients = (torch.autograd.grad(run(x), weights, slopes) for run in (fast, model))
    assert are_exact(*gradients) == [False, True, False]


def test_in_a_session_and_its_file(case, tmp_path):
    model, x = case
    session = transroad.Session(precision="bf16")
    assert are_exact(session.add_graph(model, name="g")(x), model(x)) == [False, True, False]
    session.save(tmp_path / "saved")
    loaded = transroad.load(tmp_path / "saved", precision="bf16")
    assert are_exact(loaded.graphs["g"](x), model(x)) == [False, True, False]


def test_in_a_training_step(case):
    def loss_fn(model, x):
        return sum(y.square().sum() for y in model(x))

    model, x = case
    weights = {name: x for name, x in model.named_parameters() if name.endswith("weight")}
    slopes = torch.autograd.grad(loss_fn(model, x), [*weights.values()])
    expected = [w.detach() - slope for w, slope in zip(weights.values(), slopes, strict=True)]
    session = transroad.Session(precision="bf16")
    session.add_train_step(model, loss_fn, torch.optim.SGD(model.parameters(), lr=1))(x)
    found = [session.variables[name].read() for name in weights]
    assert are_exact(found, expected) == [False, True, False]
