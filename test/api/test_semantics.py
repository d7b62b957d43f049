"""PyTorch's modes, aliasing and shapes under `torch.compile`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import transroad
from transroad.frontends.torch.importing import variants


def compiled(function, **settings):
    backend = transroad.Backend(strict=True)
    return torch.compile(function, backend=backend, **settings), backend


@torch.no_grad()
def test_autocast_follows_the_caller():
    model, x = nn.Sequential(nn.Conv1d(3, 4, 2), nn.Linear(6, 5), nn.Softmax(1)), randn(2, 3, 7)
    fast, _ = compiled(model)
    with torch.autocast("cpu"):
        assert_close(fast(x), model(x))
    assert_close(fast(x), model(x))


def test_inference_mode_leaves_nothing_behind():
    def function(x):
        return x.add_(1).logcumsumexp(0) * 2

    fast = torch.compile(function, backend="transroad")
    for is_inference in (True, False):
        with torch.inference_mode(is_inference):
            ours, theirs = torch.ones(3), torch.ones(3)
            assert_close((result := fast(ours), ours), (function(theirs), theirs))
        assert result.is_inference() == is_inference


def test_gradients_cross_a_graph_break():
    def function(x, w):
        y = F.conv1d(x, w).cumsum(-1)
        return (y.tanh() if y.sum() > 0 else y.sin()).topk(2).values.sum() * w.norm()

    (fast, backend), inputs = compiled(function), (randn(2, 3, 7), randn(4, 3, 2))
    inputs = [x.requires_grad_() for x in inputs]
    ours, theirs = (torch.autograd.grad(f(*inputs), inputs) for f in (fast, function))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert backend.report().builds == 4


@torch.no_grad()
def test_inputs_may_start_anywhere():
    fast, backend = compiled(lambda x, w: (x @ w).relu())
    for start in range(3):
        x, w = (randn(start + 33 * 33)[start:].view(33, 33) for _ in range(2))
        assert_close(fast(x, w), (x @ w).relu(), rtol=1e-4, atol=1e-4)
    assert backend.report().builds == 1


SHARING = {
    "none": lambda base: (base[:4], base[4:].clone()),
    "disjoint": lambda base: (base[:4], base[4:]),
    "ahead": lambda base: (base[:4], base[2:6]),
    "behind": lambda base: (base[3:7], base[2:6]),
    "same": lambda base: (base[:4], base[:4]),
    "numpy": lambda base: (base[:4], torch.from_numpy(base.numpy()[1:5])),
}


@pytest.mark.parametrize("traced", ["none", "disjoint", "ahead", "numpy"])
def test_a_written_input_may_share_memory_in_ways_that_tracing_did_not_see(traced):
    def function(x, y):
        x.mul_(2)
        z = y + 1
        y.add_(3)
        return z + x

    fast = torch.compile(function, backend="transroad")
    for name in (traced, *SHARING):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        results = fast(*SHARING[name](ours)), function(*SHARING[name](theirs))
        assert_close((results[0], ours), (results[1], theirs), msg=name)


@pytest.mark.parametrize("engine", ["native", "triton"])
@pytest.mark.parametrize(
    "write",
    [
        lambda x, ids: x.scatter_add(0, ids, x),
        lambda x, ids: x.index_add(0, ids, x[:2]),
        lambda x, ids: x.index_copy_(0, ids, x[:2] + 1),
    ],
    ids=["scatter_add", "index_add", "index_copy_"],
)
def test_a_write_out_of_range_is_an_error_and_touches_nothing_else(write, engine):
    fast, memory = torch.compile(write, backend=transroad.Backend(engine=engine)), torch.ones(9)
    for index in (3, -1):
        with pytest.raises(IndexError, match="out of range"):
            fast(memory[3:6], torch.tensor([0, index]))
    assert memory[:3].tolist() == memory[6:].tolist() == [1, 1, 1]


class Attend(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


@torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True)
def test_a_size_that_must_be_constant_gets_builds_but_no_recompiles(monkeypatch):
    attend = Attend()
    monkeypatch.setattr(variants, "VARIANTS_KEPT", 2)
    fast, backend = compiled(attend, dynamic=True)
    for length, depth, builds in (5, 8, 1), (7, 8, 1), (5, 4, 2), (6, 8, 2), (5, 6, 3), (5, 4, 4):
        x = randn(2, 3, length, depth)
        assert_close(fast(x), attend(x))
        assert backend.report().builds == builds


def test_a_session_specialises_too():
    with transroad.Session(strict=True) as session:
        graph = session.add_graph(model := Attend())
        for depth in (4, 6, 8):
            x = randn(1, 2, 5, depth)
            assert_close(graph(x), model(x))


def test_scans_and_scatters_take_symbolic_sizes():
    def function(x, ids):
        return x.cumsum(0), x.scatter_add(0, ids, x)

    fast, backend = compiled(function, dynamic=True)
    for length in (40, 3, 1500):
        inputs = torch.randint(9, [length]), torch.randint(length, [length])
        assert_close(fast(*inputs), function(*inputs))
    assert backend.report().builds == 1
