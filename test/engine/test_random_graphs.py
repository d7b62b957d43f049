"""Every pass and every engine keeps the meaning of random graphs."""

import pytest
import torch

from helpers.engines import AfterPasses, Comparison, needs_gpu, small_integers
from helpers.random_graphs import RandomGraph
from transroad.dialects.text import parse, show
from transroad.support.target import AVX2
from transroad.transforms.pipeline import graph_passes, lowering_passes
from transroad.transforms.running import run_passes


def check(graph, comparison):
    torch.manual_seed(0)
    for sizes in graph.sizes():
        comparison.check(small_integers, graph.tolerance, **sizes)


@pytest.mark.parametrize("seed", range(40))
def test_graph_passes(seed):
    graph, passes = RandomGraph(seed), graph_passes(AVX2)
    for count in range(1, len(passes) + 1):
        check(graph, Comparison(graph.module, AfterPasses(passes[:count])))


@pytest.mark.parametrize("seed", range(100, 108))
def test_printed_ir_is_the_whole_state(seed):
    module = RandomGraph(seed).module
    for each in [*graph_passes(AVX2), *lowering_passes()]:
        parsed = parse(text := show(module))
        assert show(parsed) == text
        assert parsed.is_structurally_equivalent(module)
        run_passes(module, [each])


@pytest.mark.parametrize("seed", range(200, 250))
def test_native(seed):
    graph = RandomGraph(seed)
    check(graph, Comparison(graph.module, "native"))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("seed", [*range(300, 315), 2026])
def test_triton(seed, place):
    graph = RandomGraph(seed)
    check(graph, Comparison(graph.module, "triton", place))
