"""`tile-chains` against the reference engine, with a cache that small graphs overflow."""

from dataclasses import replace

import pytest
import torch

from helpers.engines import Comparison, small_integers
from helpers.guard_pages import guarded
from helpers.random_graphs import RandomGraph
from transroad import GraphBuilder
from transroad.codegen.native.jit import host_target
from transroad.dialects import task
from transroad.dialects.safety import make_safe
from transroad.engine.native import NativeEngine
from transroad.transforms.tasks import tile_chains


def on_a_small_cache(module, cache_bytes):
    engine = NativeEngine(replace(host_target(), cache_bytes=cache_bytes, cores=1))
    comparison = Comparison(module, engine, allocate=guarded)
    (built,) = comparison.loaded.modules
    make_safe(built.clone())
    launches = [op for op in built.walk() if isinstance(op, task.LaunchOp)]
    return comparison, sum("_strip" in op.callee.root_reference.data for op in launches)


@pytest.mark.parametrize(("batch", "side", "stride"), [(1, 48, 1), (2, 36, 2), (3, 21, 1)])
def test_an_inverted_residual(batch, side, stride, monkeypatch):
    monkeypatch.setattr(tile_chains, "MOST_REPEATED", 0.2)
    build = GraphBuilder()

    def weight(name, *shape):
        return build.variable(name, torch.float32, shape).read()

    x = build.input("x", torch.float32, (batch, side, side, 16)).transpose([0, 3, 1, 2])
    y = build.relu(build.conv(x, weight("expand", 40, 16, 1, 1)))
    y = build.conv(y, weight("depthwise", 40, 1, 3, 3), stride=stride, padding=1, groups=40)
    y = build.conv(build.relu(y), weight("project", 16, 40, 1, 1))
    y = y + x if stride == 1 else y
    comparison, strips = on_a_small_cache(build.finish(y.transpose([0, 2, 3, 1])), 200_000)
    assert strips >= 6
    comparison.check(small_integers, tolerance=0)


def test_an_input_that_the_last_launch_writes_is_read_whole_first():
    build = GraphBuilder()
    state = build.mutable_input("state", torch.float32, (4096, 16))
    w = build.input("w", torch.float32, (16, 16))
    state.assign((state.read().narrow(0, 4095, 4096, -1) @ w) @ w)
    comparison, strips = on_a_small_cache(build.finish(), 100_000)
    assert strips == 0
    comparison.check(small_integers, tolerance=0)


def test_random_graphs(monkeypatch):
    monkeypatch.setattr(tile_chains, "MOST_REPEATED", 9)
    monkeypatch.setattr(tile_chains.Rows, "shared_bytes", lambda self: 0)
    tiled = 0
    for seed in (29, 42, 48, 152, 185, 206, 209, 240):
        graph = RandomGraph(seed)
        comparison, strips = on_a_small_cache(graph.module, 256)
        tiled += strips > 0
        comparison.check(small_integers, graph.tolerance, **graph.sizes()[0])
    assert tiled >= 4
