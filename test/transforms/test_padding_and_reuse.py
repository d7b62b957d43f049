"""`fold-padding` and `reuse-inputs` against the reference engine."""

import pytest
import torch
from torch import nn

from helpers.engines import ENGINES, AfterPasses, Comparison, small_integers
from transroad import GraphBuilder
from transroad.dialects import ge, kernel
from transroad.dialects.ge import compositions
from transroad.transforms.algorithms.fold_padding import FoldPadding


def padded_layers():
    build = GraphBuilder()
    x = build.input("x", torch.float32, (2, 3, 9, build.symbol("n", typical=20, least=3)))

    def padded(fill):
        return compositions.pad(compositions.pad(x, 2, 0, 1, fill), 3, 4, 2, fill)

    w = build.input("w", torch.float32, (5, 3, 3, 3))
    y = build.conv(padded(0), w, stride=2, padding=1)
    return build.finish(y, build.avg_pool(padded(0), 3, 2), build.max_pool(padded(-torch.inf), 2))


def test_folded_padding():
    comparison = Comparison(padded_layers(), AfterPasses([FoldPadding()]))
    assert not any(isinstance(op, ge.ConcatOp) for op in comparison.loaded.modules[0].walk())
    comparison.check(small_integers, tolerance=0, n=6)


@pytest.mark.parametrize("engine", ENGINES)
def test_folded_padding_in_kernels(engine):
    Comparison(padded_layers(), *engine).check(n=21)


@pytest.mark.parametrize("pool", [nn.AvgPool2d(1280, ceil_mode=True), nn.MaxPool2d(9, 2, 4)])
def test_a_window_that_is_larger_than_its_input(session, pool):
    x = torch.randn(2, 5, 3, 4)
    torch.testing.assert_close(session.add_graph(pool)(x), pool(x))


def test_residuals_are_added_in_place():
    build = GraphBuilder()
    x, w = build.input("x", torch.float32, (50, 64)), build.input("w", torch.float32, (64, 64))
    for _ in range(3):
        x = x + build.tanh(x @ w) @ w / 8
    comparison = Comparison(build.finish(x @ w))
    assert any(op.in_place for op in kernel.kernels(comparison.loaded.modules[0]).values())
    comparison.check(tolerance=1e-3)
