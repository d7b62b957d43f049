"""The layers of an image's decoder, whose channels are last, against PyTorch and the reference."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transroad
from helpers.engines import ENGINES, Comparison, small_integers
from helpers.guard_pages import guarded
from transroad import GraphBuilder
from transroad.dialects import task
from transroad.support.index import axes


class Decoder(nn.Module):
    def __init__(self, groups, filters):
        super().__init__()
        self.stem, self.down = nn.Conv2d(3, 20, 3, padding=1), nn.Conv2d(20, 20, 3, 2, 1)
        self.norm, self.head = nn.GroupNorm(groups, 40), nn.Conv2d(40, filters, 3, padding=1)

    def forward(self, x):
        skip = self.stem(x)
        up = F.interpolate(self.down(skip), size=skip.shape[2:], mode="bilinear")
        return self.head(F.silu(self.norm(torch.cat([up, skip], 1))))


@pytest.mark.parametrize(("groups", "filters"), [(1, 1), (8, 2), (20, 3)])
def test_a_decoder_and_its_gradients(groups, filters):
    model, x = Decoder(groups, filters), torch.randn(2, 3, 9, 11)
    found, expected = torch.compile(model, backend="transroad")(x), model(x)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = (
        torch.autograd.grad(y.square().mean(), model.parameters()) for y in (found, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("route", ["module", "onnx"])
def test_a_decoder_on_each_engine(route):
    model, x = Decoder(8, 1).eval(), torch.randn(1, 3, 7, 6)
    source = torch.onnx.export(model, (x,), verbose=False).model_proto if route == "onnx" else model
    for engine in ("reference", "native", "triton"):
        with transroad.Session(engine=engine) as session, torch.no_grad():
            found = session.add_graph(source)(x)
            torch.testing.assert_close(found[0] if route == "onnx" else found, model(x))


def test_a_group_norm_loses_nothing_to_a_large_mean(session):
    graph, x = session.add_graph(nn.GroupNorm(2, 8)), 500 + torch.randn(2, 8, 9, 9) / 10
    torch.testing.assert_close(graph(x), F.group_norm(x.double(), 2).float(), atol=2e-3, rtol=0)
    assert not graph(torch.full_like(x, 987.654)).any()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_padded_broadcast_keeps_its_padding(engine):
    build = GraphBuilder()
    rows = build.input("x", torch.float32, (5, 1)).broadcast((5, 7))
    d0, d1 = axes(2)
    Comparison(build.finish(rows.window((5, 9), [d0, d1 - 1])), *engine).check(tolerance=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_only_the_indices_that_are_used_are_checked(session, axis):
    class Joined(nn.Module):
        def forward(self, x, rows):
            return torch.cat([x[rows[:5]], x], axis)

    graph, x = session.add_graph(Joined()), torch.randn(5, 16)
    rows = torch.tensor([4, 0, 2, 2, 1, 99, 99, 99, 99, 99])
    assert torch.equal(graph(x, rows), Joined()(x, rows))
    with pytest.raises(IndexError):
        graph(x, rows.flip(0))


def test_a_part_that_repeats_an_empty_tensor_is_not_read():
    build = GraphBuilder()
    n = build.symbol("n", typical=4)
    a, b = build.input("a", torch.float32, (5,)), build.input("b", torch.float32, (n,))
    joined = build.concat([a, b.broadcast((3, n)).reshape((3 * n,))], 0)
    Comparison(build.finish(joined), allocate=guarded).check(tolerance=0, n=0)


@pytest.mark.parametrize(("image", "stride"), [((6, 12), (2, 3)), ((7, 12), (2, 3)), ((6, 12), 1)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_only_patches_that_tile_an_image_are_folded_with_no_scatter(image, stride, batch):
    fold = nn.Fold(image, (2, 3), stride=stride)
    x = torch.randn_like(F.unfold(torch.empty(*batch, 5, *image), (2, 3), stride=stride))
    graph = transroad.Session().add_graph(fold)
    torch.testing.assert_close(graph(x), fold(x))
    assert ("ge.scatter" in str(graph.ir)) == (image[0] == 7 or stride == 1)


def test_hoisted_launches():
    build = GraphBuilder()
    x, w = build.input("x", torch.float32, (600, 32)), build.input("w", torch.float32, (32, 32))
    for layer in range(3):
        x = x @ w * abs(build.input(f"scale{layer}", torch.float32, (32,)))
    comparison = Comparison(build.finish(x))
    launches = (op for op in comparison.loaded.modules[0].walk() if isinstance(op, task.LaunchOp))
    assert ["matmul" in str(op.callee) for op in launches] == [False] * 3 + [True] * 3
    comparison.check(small_integers, tolerance=0)
