"""Passes that random graphs are too small to set off, against the reference engine."""

from dataclasses import replace

import pytest
import torch

from helpers.engines import AfterPasses, Comparison, small_integers
from transroad import GraphBuilder
from transroad.codegen.native.jit import host_target
from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.engine.native import NativeEngine
from transroad.support.layout import Tiling
from transroad.transforms.algorithms.narrow_precision import NarrowPrecision
from transroad.transforms.algorithms.split_sums import SplitSums
from transroad.transforms.layouts.orient_matmuls import OrientMatmuls
from transroad.transforms.simplification.canonicalize import Canonicalize
from transroad.transforms.simplification.recover import Recover


def check(module, each, **sizes):
    comparison = Comparison(module, AfterPasses([each]))
    assert not comparison.loaded.modules[0].is_structurally_equivalent(module)
    comparison.check(small_integers, tolerance=0, **sizes)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("kind", [ge.SumOp, ge.MaxOp, ge.MatmulOp])
def test_split_sums(kind, is_symbolic):
    build = GraphBuilder()
    length = 6000 * (build.symbol("n", typical=4) if is_symbolic else 3)
    x = build.input("x", torch.float32, (2, 3, length))
    check(build.finish(x @ x.T if kind is ge.MatmulOp else x.reduce(kind, 2)), SplitSums(), n=3)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_thin_product_is_split_for_many_cores(is_transposed):
    build, shape = GraphBuilder(), (1536, 384)
    w = build.variable("w", torch.float32, shape[::-1] if is_transposed else shape).read()
    y = build.input("x", torch.float32, (2, 1536)) @ (w.T if is_transposed else w)
    comparison = Comparison(build.finish(y), NativeEngine(replace(host_target(), cores=64)))
    assert "contraction [d0 <" in str(comparison.loaded.modules[0])
    comparison.check(small_integers, tolerance=0)


def test_split_sums_of_deviations():
    build = GraphBuilder()
    rest = build.input("x", torch.float32, (18000, 3)) - build.input("mean", torch.float32, (3,))
    check(build.finish(rest.sum(0), (rest * rest).sum(0), rest), SplitSums())


def test_orient_matmuls():
    build = GraphBuilder()
    a, b = build.input("a", torch.float32, (5, 3)), build.input("b", torch.float32, (3, 7))
    weight = build.mutable_input("w", torch.float32, (5, 7), Tiling.of_order([1, 0]))
    weight.assign(weight.read() - a @ b)
    check(build.finish(), OrientMatmuls())


def test_narrow_precision_keeps_what_bfloat16_holds():
    build = GraphBuilder()
    x = build.input("x", torch.float32, (5, 3))
    check(build.finish(x @ x.T + 1 / 1024), NarrowPrecision())


@pytest.mark.parametrize("fill", [None, 0.0, 0.25])
@pytest.mark.parametrize("odd", [None, "q", "k", "v", "bias"])
def test_recovered_attention_keeps_nan_and_blind_queries(fill, odd):
    build = GraphBuilder()
    shapes = {"q": (2, 5, 3), "k": (2, 4, 3), "v": (2, 4, 6), "bias": (5, 4), "scale": ()}
    q, k, v, bias, scale = (build.input(x, torch.float32, shapes[x]) for x in shapes)
    weights = compositions.softmax((q * scale) @ k.T / 3 + bias, -1)
    weights = weights if fill is None else weights.ne(weights).select(fill, weights)

    def draw(spec, shape):
        x = torch.randn(shape)
        if spec.shape == shapes.get(odd):
            x[..., 1, :] = -torch.inf if odd == "bias" else torch.nan
        return x

    comparison = Comparison(build.finish(weights @ v), AfterPasses([Canonicalize(), Recover()]))
    assert any(isinstance(op, ge.AttentionOp) for op in comparison.loaded.modules[0].walk())
    comparison.check(draw)


@pytest.mark.parametrize(
    ("depth", "keys", "features", "is_recovered"),
    [(256, 300, 256, True), (257, 4, 8, False), (8, 4, 257, False)],
)
def test_attention_is_recovered_if_a_head_fits_in_registers(depth, keys, features, is_recovered):
    build = GraphBuilder()
    shapes = {"q": (2, depth), "k": (keys, depth), "v": (keys, features)}
    q, k, v = (build.input(x, torch.float32, shapes[x]) for x in shapes)
    module = build.finish(compositions.softmax(q @ k.T, -1) @ v)
    (after,) = Comparison(module, AfterPasses([Canonicalize(), Recover()])).loaded.modules
    assert any(isinstance(op, ge.AttentionOp) for op in after.walk()) == is_recovered


def test_recovered_norm_and_gelu():
    build = GraphBuilder()
    x = build.input("x", torch.float32, (5, 7))
    x = x / (compositions.mean(x.map(ge.PowOp, 2), [1]) + 0.1).map(ge.SqrtOp)
    comparison = Comparison(
        build.finish(x * ((x / 2**0.5).map(ge.ErfOp) + 1) * 0.5), AfterPasses([Recover()])
    )
    assert not {"ge.pow", "ge.sqrt"} & {op.name for op in comparison.loaded.modules[0].walk()}
    comparison.check()
