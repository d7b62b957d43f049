"""The splits that only a GPU asks for, against the reference engine."""

import pytest
import torch

from helpers.engines import AfterPasses, Comparison, small_integers
from transroad import GraphBuilder
from transroad.dialects import ge, kernel
from transroad.dialects.attributes import spec_of
from transroad.support.target import CPU_TARGETS, SM90
from transroad.transforms.algorithms.split_attention import SplitAttention
from transroad.transforms.algorithms.split_sums import SplitSums
from transroad.transforms.pipeline import graph_passes
from transroad.transforms.running import run_passes

HEADS, QUERIES, DEPTH, WIDTH = 2, 3, 8, 6


def thin_product(rows=1, depth=3072, columns=128):
    build = GraphBuilder()
    rows = build.symbol(rows, typical=2) if isinstance(rows, str) else rows
    x = build.input("x", torch.float32, (rows, depth))
    return build.finish(x @ build.input("w", torch.float32, (columns, depth)).T)


def decoding(keys, is_biased=True):
    build = GraphBuilder()
    keys = build.symbol(keys, typical=1100) if isinstance(keys, str) else keys
    shapes = {"q": (QUERIES, DEPTH), "k": (keys, DEPTH), "v": (keys, WIDTH)}
    q, k, v = (build.input(x, torch.float32, (HEADS, *shape)) for x, shape in shapes.items())
    bias = build.input("bias", torch.float32, (QUERIES, keys)) if is_biased else None
    return build.finish(*q.builder.attention(q, k, v, bias, 0.5, causal=False))


def masked(spec, shape):
    """One query sees no key, and one a few, with scores far below a blind part's 0."""
    x = torch.randn(shape)
    if len(shape) == 2:
        x[0], x[1, :300], x[1, 400:] = -torch.inf, -torch.inf, -torch.inf
        x[1] -= 20
    return x


def after(each, module):
    comparison = Comparison(module, AfterPasses([each(SM90.pieces, SM90.shortest_part)]))
    assert not comparison.loaded.modules[0].is_structurally_equivalent(module)
    return comparison


@pytest.mark.parametrize(("rows", "depth"), [(1, 3072), (16, 3080), ("n", 3075)])
def test_thin_products(rows, depth):
    after(SplitSums, thin_product(rows, depth)).check(small_integers, tolerance=0, n=3)


@pytest.mark.parametrize("is_biased", [False, True])
@pytest.mark.parametrize("keys", [1024, 1031, "n"])
def test_attention(keys, is_biased):
    comparison = after(SplitAttention, decoding(keys, is_biased))
    for n in (0, 1, 320, 1500) if keys == "n" else (0,):
        comparison.check(masked, n=n)


@pytest.mark.parametrize("odd", [(QUERIES, DEPTH), (1031, DEPTH), (1031, WIDTH), (QUERIES, 1031)])
def test_attention_keeps_nan_even_in_a_hidden_part(odd):
    def draw(spec, shape):
        x = masked(spec, shape)
        if spec.shape[-2:] == odd:
            x[..., 1, 2] = torch.nan
        return x

    after(SplitAttention, decoding(1031)).check(draw)


@pytest.mark.parametrize(
    ("module", "fill"),
    [(thin_product(), small_integers), (decoding(1024), masked), (decoding("n"), masked)],
    ids=["product", "attention", "symbolic attention"],
)
def test_on_triton(module, fill):
    comparison = Comparison(module, "triton")
    assert any("partial" in name for name in kernel.kernels(comparison.loaded.modules[0]))
    comparison.check(fill, n=700)


def grouped(queries, bias_shape):
    build = GraphBuilder()
    q = build.input("q", torch.float32, (2, 12, queries, DEPTH))
    shared = (build.input(x, torch.float32, (2, 2, 1, 40, DEPTH)) for x in "kv")
    k, v = (x.broadcast(2, 2, 6, 40, DEPTH).reshape(2, 12, 40, DEPTH) for x in shared)
    bias = build.input("bias", torch.float32, bias_shape) if bias_shape else None
    return build.finish(*q.builder.attention(q, k, v, bias, 0.5, causal=False))


@pytest.mark.parametrize(
    ("queries", "bias_shape", "rows"), [(1, None, 6), (1, (2, 1, 1, 40), 6), (5, (12, 5, 40), 15)]
)
def test_heads_that_share_keys(queries, bias_shape, rows):
    comparison = after(SplitAttention, module := grouped(queries, bias_shape))
    (op,) = (x for x in comparison.loaded.modules[0].walk() if isinstance(x, ge.AttentionOp))
    assert spec_of(op.query).shape[-2] == rows
    comparison.check()
    Comparison(module, "triton").check()


@pytest.mark.parametrize("length", [20011, "n"])
@pytest.mark.parametrize("engine", ["native", "triton"])
def test_sums_of_any_length(length, engine):
    build = GraphBuilder()
    length = build.symbol(length, typical=20011) if length == "n" else length
    x, y = (build.input(name, torch.float32, (2, length)) for name in "xy")
    module = build.finish((x * y).sum(), (-abs(x) - 1).max(1), (x > 2).max(), x @ y.T)
    comparison = Comparison(module, engine)
    assert any("rest" in name for name in kernel.kernels(comparison.loaded.modules[0]))
    for n in (0, 5, 2048, 3001) if length != 20011 else (0,):
        comparison.check(small_integers, tolerance=0, n=n)


@pytest.mark.parametrize("target", CPU_TARGETS.values(), ids=CPU_TARGETS)
def test_a_cpu_splits_neither(target):
    for module in thin_product(), decoding(4096):
        run_passes(module, graph_passes(target))
        assert not any(isinstance(op, ge.SumOp) for op in module.walk())
