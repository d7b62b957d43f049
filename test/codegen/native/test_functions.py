"""The elementary functions, against float64, over the whole range of float32."""

import pytest
import torch

from helpers.engines import main
from helpers.graphs import Graph
from transroad.dialects import ge
from transroad.support.dtypes import DType

ULPS = {ge.ExpOp: 2, ge.Expm1Op: 3, ge.LogOp: 2, ge.Log1pOp: 2, ge.TanhOp: 2, ge.ErfOp: 4}
SPECIAL = [0.0, 1.0, torch.inf, torch.nan, 1e-45, 3.4028235e38, 88.72283, 88.72284, 103.97]


def samples():
    bits = torch.arange(0, 0x7F80_0000, 8191, dtype=torch.int32)
    positive = torch.cat([bits.view(torch.float32), torch.tensor(SPECIAL)])
    return torch.cat([positive, -positive])


@pytest.mark.parametrize("kind", ULPS, ids=lambda kind: kind.name)
def test_accuracy(engine, kind):
    graph, x = Graph(), samples()
    module = graph.finish(graph.tensor(len(x)).map(kind))
    (found,) = main(module, engine)([x])
    exact = getattr(torch, kind.name.removeprefix("ge."))(x.double())
    rounded = exact.float()
    is_ordinary = rounded.isfinite() & (x != 0)
    ulp = (rounded.abs() - rounded.abs().nextafter(torch.tensor(0.0))).clamp(min=1e-45)
    assert ((found - exact).abs() / ulp)[is_ordinary].max() <= ULPS[kind]
    special = found[~is_ordinary], rounded[~is_ordinary]
    torch.testing.assert_close(*special, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found[x == 0].signbit(), rounded[x == 0].signbit())


@pytest.mark.parametrize("kind", ULPS, ids=lambda kind: kind.name)
def test_monotony(engine, kind):
    """Runs of neighbouring floats, also across the places where the pieces of a function meet."""
    starts = torch.arange(0x3000_0000, 0x4300_0000, 1 << 19, dtype=torch.int32)
    positive = (starts[:, None] + torch.arange(-1024, 1024).int()).view(torch.float32).flatten()
    graph, x = Graph(), torch.cat([-positive.flip(0), positive])
    (found,) = main(graph.finish(graph.tensor(len(x)).map(kind)), engine)([x])
    assert not (found.diff() < 0).any()


@pytest.mark.parametrize("bound", [None, 100.0, 2.0**31])
def test_a_float_saturates_to_an_integer(engine, bound):
    graph, x = Graph(), samples()
    value, exact = graph.tensor(len(x)), x.double().nan_to_num(0)
    if bound:
        value = value.map(ge.MaximumOp, -bound).map(ge.MinimumOp, bound)
        exact = exact.clamp(-bound, bound)
    (found,) = main(graph.finish(value.cast(DType.int32)), engine)([x])
    assert torch.equal(found, exact.clamp(-(2**31), 2**31 - 1).int())
