"""The elementary functions, against float64, over the whole range of float32."""

import pytest
import torch

from helpers.engines import main
from helpers.graphs import Graph
from transroad.dialects import ge
from transroad.support.dtypes import DType

ULPS = {ge.ExpOp: 2, ge.Expm1Op: 3, ge.LogOp: 2, ge.Log1pOp: 2, ge.TanhOp: 2, ge.ErfOp: 4}
WAVES = {ge.SinOp: 1, ge.CosOp: 1}
SPECIAL = [0.0, 1.0, torch.inf, torch.nan, 1e-45, 3.4028235e38, 88.72283, 88.72284, 103.97]


def samples():
    bits = torch.arange(0, 0x7F80_0000, 8191, dtype=torch.int32)
    positive = torch.cat([bits.view(torch.float32), torch.tensor(SPECIAL)])
    return torch.cat([positive, -positive])


@pytest.mark.parametrize("kind", ULPS | WAVES, ids=lambda kind: kind.name)
def test_accuracy(engine, kind):
    graph, x = Graph(), samples()
    module = graph.finish(graph.tensor(len(x)).map(kind))
    (found,) = main(module, engine)([x])
    exact = getattr(torch, kind.name.removeprefix("ge."))(x.double())
    rounded = exact.float()
    is_ordinary = rounded.isfinite() & (x != 0)
    ulp = (rounded.abs() - rounded.abs().nextafter(torch.tensor(0.0))).clamp(min=1e-45)
    assert ((found - exact).abs() / ulp)[is_ordinary].max() <= (ULPS | WAVES)[kind]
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


def test_erf_never_falls_where_its_terms_cancel(engine):
    graph, x = Graph(), torch.arange(0x3F50_0000, 0x4090_0000).int().view(torch.float32)
    (found,) = main(graph.finish(graph.tensor(len(x)).map(ge.ErfOp)), engine)([x])
    assert not (found.diff() < 0).any() and found[-1] == 1


@pytest.mark.parametrize(
    ("ours", "theirs", "ulps"),
    [
        (lambda x, y: x.map(ge.Atan2Op, y), torch.atan2, 1),
        (lambda x, y: x.map(ge.PowOp, y), torch.pow, 1),
        (lambda x, y: x.map(ge.RemOp, y), torch.fmod, 0),
        (lambda x, y: x.builder.apply(ge.PowOp, 2, y), lambda x, y: y.exp2(), 2),
    ],
    ids=["atan2", "pow", "fmod", "exp2"],
)
def test_functions_of_two(engine, ours, theirs, ulps):
    torch.manual_seed(0)
    special = torch.tensor([*SPECIAL, 2.0, 3.0, 0.5, 127.0, 149.0])
    wide = samples()[torch.randperm(len(samples()))[:40_000]].view(-1, 2)
    pairs = [
        torch.cartesian_prod(*[torch.cat([special, -special])] * 2),
        9 * torch.randn(40_000, 2),
    ]
    x, y = torch.cat([*pairs, pairs[1].abs(), wide]).T.contiguous()
    graph = Graph()
    (found,) = main(graph.finish(ours(graph.tensor(len(x)), graph.tensor(len(x)))), engine)([x, y])
    exact = theirs(x.double(), y.double()).float()
    torch.testing.assert_close(
        found, exact, rtol=ulps * 2**-23, atol=ulps * 1.5e-45, equal_nan=True
    )
    assert torch.equal(found[exact == 0].signbit(), exact[exact == 0].signbit())


def test_the_logarithm_of_float64(engine):
    graph, bits = Graph(), torch.arange(0, 0x7FF0 << 48, (1 << 47) + 12345)
    x = torch.cat(
        [bits.view(torch.float64), samples().double(), 1 + torch.randn(999).double() / 99]
    )
    (found,) = main(graph.finish(graph.tensor(len(x), dtype="float64").map(ge.LogOp)), engine)([x])
    torch.testing.assert_close(found, x.log(), rtol=2**-51, atol=0, equal_nan=True)


@pytest.mark.parametrize("bound", [None, 100.0, 2.0**31])
def test_a_float_saturates_to_an_integer(engine, bound):
    graph, x = Graph(), samples()
    value, exact = graph.tensor(len(x)), x.double().nan_to_num(0)
    if bound:
        value = value.map(ge.MaximumOp, -bound).map(ge.MinimumOp, bound)
        exact = exact.clamp(-bound, bound)
    (found,) = main(graph.finish(value.cast(DType.int32)), engine)([x])
    assert torch.equal(found, exact.clamp(-(2**31), 2**31 - 1).int())
