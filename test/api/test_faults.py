"""Kinds of fault that have been reported against other compilers."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing import assert_close

import transroad

PROGRAMS = Path(__file__).parents[3] / "shared/data/fault_cases.py"
SHARED = runpy.run_path(str(PROGRAMS))["CASES"] if PROGRAMS.exists() else {}


def writes_that_read_themselves():
    def function(square, row):
        square.copy_(square.T.clone())
        row.copy_(row.flip(0) + row.roll(1))

    return function, (randn(70, 70), randn(3001))


def outputs_outlive_the_call():
    return lambda x: (x.mul_(2).clone(), (x + 1)[1:], x.sum()), (randn(5, 3),)


def uniform_buffers_that_change():
    return nn.BatchNorm1d(3).requires_grad_(False), (randn(7, 3),)


def writes_reach_tied_weights():
    first, second = nn.Linear(5, 5), nn.Linear(5, 5)
    second.weight = first.weight

    def function(x):
        before = second(x)
        first.weight.mul_(0.5)
        return before, second(x)

    return function, (randn(3, 5),)


def lossy_casts_in_pairs():
    def function(x, n):
        lost = (x - x.bfloat16().float()) * 1024
        return lost, x.int().float(), x.bool().float(), n.float().long(), n.to(torch.int8).long()

    return function, (randn(9) * 9, torch.arange(9) + (1 << 40) + 125)


def permutations_of_square_operands():
    orders = (0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 0, 1)
    return lambda a, b: [a.permute(x) @ b.mT.mT for x in orders], (randn(4, 4, 4), randn(4, 4, 4))


def padding_in_reductions():
    def function(x, w):
        y = -(x @ w).abs() - 1
        return y.amax(1), (-y).amin(0), y.prod(0), y.exp().mean(), y.argmax(1), y.logsumexp(1)

    return function, (randn(3, 5), randn(5, 19))


def empty_parts_of_a_concatenation():
    def function(x, flat, empty):
        return torch.cat([x, flat, empty, x], -2), torch.cat([flat, flat]), torch.cat([flat, x])

    return function, (randn(2, 3, 4), randn(0), randn(2, 0, 4))


def indices_from_the_end():
    def function(x, ids):
        picked = x[:, ids], x.take(ids), x.take(ids[0])
        return *picked, x.index_put((ids,), x[0], True), x.index_fill(1, ids, 2)

    return function, (randn(5, 7), torch.tensor([-1, 4, -5, 0]))


def floor_division_of_each_sign():
    def function(n, x):
        return n // -3, n % -4, n // 8, n.to(torch.int8) // -2, x // -0.75, x % 0.75

    return function, (torch.arange(-9, 10, dtype=torch.int32), torch.arange(-9, 10) / 4)


def nan_wins_in_every_extreme():
    x = randn(3, 70)
    x[0, 69] = x[1, 0] = x[1, 33] = torch.nan
    return lambda x: (*x.min(1), *x.max(0), x.argmax(), F.max_pool1d(x, 3), x.relu()), (x,)


def rows_that_see_no_key():
    bias = randn(5, 70)
    bias[1], bias[3, :69] = -torch.inf, -torch.inf
    inputs = randn(1, 2, 5, 8), randn(1, 2, 70, 8), bias
    return lambda q, k, bias: F.scaled_dot_product_attention(q, k, k, bias), inputs


OWN = [
    writes_that_read_themselves,
    outputs_outlive_the_call,
    uniform_buffers_that_change,
    writes_reach_tied_weights,
    lossy_casts_in_pairs,
    permutations_of_square_operands,
    padding_in_reductions,
    empty_parts_of_a_concatenation,
    indices_from_the_end,
    floor_division_of_each_sign,
    nan_wins_in_every_extreme,
    rows_that_see_no_key,
]
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="../shared is absent"), id="shared")


@torch.no_grad()
def observe(factory, compile):
    """The results of two calls, and all that they may have written."""
    torch.manual_seed(0)
    function, args = factory()
    run = compile(function)
    results = [run(*args), run(*args)]
    return results, args, function.state_dict() if isinstance(function, nn.Module) else {}


@pytest.mark.parametrize("engine", ["native", "triton"])
@pytest.mark.parametrize("factory", [*OWN, *(SHARED.values() or [ABSENT])])
def test_agrees_with_eager(factory, engine):
    backend = transroad.Backend(engine=engine, strict=True)
    ours = observe(factory, torch.compile(backend=backend, fullgraph=True))
    assert_close(ours, observe(factory, lambda f: f), rtol=1e-5, atol=1e-5, equal_nan=True)
    assert backend.report().builds == 1
