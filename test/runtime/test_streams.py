"""Branching graphs on several streams. The simulated device picks another order on each call."""

import pytest
import torch

from helpers.branching_graphs import branching_graph
from helpers.engines import Comparison, needs_gpu
from helpers.graphs import Graph
from transroad.dialects import task
from transroad.dialects.ordering import check_order, stream_of
from transroad.engine.triton import TritonEngine
from transroad.support.errors import Error
from transroad.support.target import SM90
from transroad.transforms.analysis.effects import functions
from transroad.transforms.pipeline import lowering_passes
from transroad.transforms.running import run_passes


def streams_of(module):
    return {stream_of(op) for op in module.walk() if isinstance(op, task.LaunchOp)}


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("seed", range(6))
def test_plain_launches_and_then_a_patched_graph(seed, place, monkeypatch):
    torch.manual_seed(seed)
    engine, kept, graphs = TritonEngine(), [], []
    # No input is freed, so each call brings other addresses.
    comparison = Comparison(branching_graph(seed), engine, place, lambda x: kept.append(x) or x)
    assert len(streams_of(comparison.loaded.modules[0])) >= 2
    graph = engine.device.graph
    monkeypatch.setattr(engine.device, "graph", lambda nodes: graphs.append(nodes) or graph(nodes))

    counts = []
    for _ in range(6):
        comparison.check(n=3)
        counts.append(len(graphs))
    assert counts[0] == 0 < counts[1] == counts[-1]
    comparison.check(n=5)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_one_graph_is_patched_for_each_new_size(place, monkeypatch):
    engine, graphs, graph = TritonEngine(), [], Graph()
    x = graph.tensor("n", 8)
    module = graph.finish(x.sum(0).sum(1), (x @ x.T).sum(0) + x.max(1).T)
    comparison, new_graph = Comparison(module, engine, place), engine.device.graph
    monkeypatch.setattr(engine.device, "graph", lambda x: graphs.append(x) or new_graph(x))
    for n in (40, 3, 4, 17, 33, 2):
        comparison.check(n=n)
    assert len(graphs) == 1


@pytest.mark.parametrize("seed", range(100, 116))
def test_every_wait_is_needed(seed):
    module = branching_graph(seed, steps=14)
    run_passes(module, lowering_passes(SM90, streams=2 + seed % 3))
    assert 2 <= len(streams_of(module)) <= 2 + seed % 3
    (block,) = (function.body.block for function in functions(module))
    for wait in [op for op in block.ops if isinstance(op, task.WaitOp)]:
        after = wait.next_op
        wait.detach()
        with pytest.raises(Error, match="is not ordered after"):
            check_order(block)
        block.insert_op_before(wait, after)
