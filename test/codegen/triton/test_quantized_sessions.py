"""Quantized Sessions on the Triton engine, against the same on the reference engine."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import transroad
from helpers.engines import needs_gpu
from helpers.gpu_quantized import tolerance
from transroad.runtime import SelectedRows

WORDS, WIDTH = 40, 64


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.hidden = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids):
        return self.hidden(self.table(ids)).tanh() @ self.table.weight.T


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def place(request):
    torch.manual_seed(0)
    return request.param


def on_both_engines(place, observe, model, x, **options):
    """What `observe(session, model, x)` gives on the Triton engine, and on the reference."""
    for engine, at in ("triton", place), ("reference", "cpu"):
        session = transroad.Session(at, engine=engine, **options)
        yield [y.cpu() for y in observe(session, copy.deepcopy(model).to(at), x.to(at))]


def assert_near(found, expected, precision):
    assert_close(found, expected, rtol=0, atol=tolerance([precision]) * expected.abs().max().item())


@pytest.mark.parametrize(
    ("precision", "keep_master"), [("int8", True), ("int4", False), ("fp8", False)]
)
def test_writes_reach_the_next_call_and_a_file(place, tmp_path, precision, keep_master):
    state, rows = Tied().state_dict(), torch.randn(3, WIDTH)

    def observe(session, model, ids):
        graph = session.add_graph(model)
        first, weight = graph(ids), session.variables["hidden.weight"]
        assert weight.encoding.precision == precision
        session.load_state_dict(state)
        weight[2:5].write(rows)
        weight.write(SelectedRows([63, 0, 9], rows, WIDTH))
        second = graph(ids)
        assert graph.explain().builds == 1
        session.save(tmp_path / "model")
        loaded = transroad.load(tmp_path / "model", ids.device, engine=session.options.engine)
        assert torch.equal(loaded.graphs[graph.name](ids)[0], second)
        return first, second, *loaded.state_dict().values()

    options = {"precision": precision, "keep_master": keep_master}
    found, expected = on_both_engines(place, observe, Tied(), torch.randint(WORDS, (5,)), **options)
    assert_near(torch.stack(found[:2]), torch.stack(expected[:2]), precision)
    assert_close(found[2:], expected[2:], rtol=0, atol=0)


def test_a_convolution_multiplies_by_codes(place):
    def observe(session, model, x):
        y = session.add_graph(model)(x)
        assert session.variables["weight"].encoding
        return [y]

    model, x = nn.Conv2d(12, 40, 3, padding=1), torch.randn(2, 12, 5, 6)
    (found,), (expected,) = on_both_engines(place, observe, model, x, precision="int8")
    assert_near(found, expected, "int8")


def test_a_step_trains_through_the_codes(place):
    def observe(session, model, ids):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        step = session.add_train_step(model, lambda m, x: m(x).square().mean(), optimizer)
        losses = [step(ids) for _ in range(2)]
        assert session.variables["hidden.weight"].encoding
        return *losses, *(variable.read() for variable in session.variables.values())

    ids = torch.randint(WORDS, (5,))
    found, expected = on_both_engines(place, observe, Tied(), ids, precision="int4")
    assert found[1] < found[0]
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
