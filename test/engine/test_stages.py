"""IR from any point of the pipeline, parsed again, means the same on each engine."""

import pytest

from helpers.engines import Comparison, small_integers
from helpers.random_graphs import RandomGraph
from helpers.region_graphs import region_graph
from transroad.dialects.safety import make_safe
from transroad.dialects.text import parse, show
from transroad.transforms.pipeline import Compile
from transroad.transforms.running import run_passes


def check(module, seed, sizes, tolerance):
    passes = Compile(("sm_90", "avx2", "avx512")[seed % 3]).passes()
    name = ("fuse", "lower-to-tasks", "plan-memory", "form-segments")[seed % 4]
    stop = next(number for number, each in enumerate(passes, 1) if each.name == name)
    run_passes(compiled := module.clone(), passes[:stop])
    make_safe(parse(show(compiled)))
    for engine in ("reference", "native"):
        comparison = Comparison(module, engine, compiled=parse(show(compiled)))
        for each in sizes:
            comparison.check(small_integers, tolerance, **each)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    graph = RandomGraph(seed)
    check(graph.module, seed, graph.sizes(), graph.tolerance)


@pytest.mark.parametrize("seed", range(4))
def test_branches_and_loops(seed):
    check(region_graph(seed), seed, [{}], 1e-4)
