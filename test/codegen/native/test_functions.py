"""The elementary functions, against float64, over the whole range of float32."""

import pytest
import torch

from helpers.engines import main
from helpers.graphs import Graph
from transroad.dialects import ge

ULPS = {ge.ExpOp: 2, ge.Expm1Op: 3, ge.LogOp: 4, ge.Log1pOp: 5, ge.TanhOp: 4, ge.ErfOp: 6}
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
