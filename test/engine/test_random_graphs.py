"""Random graphs as text, and on a GPU. test/fuzzing/ has them on the other engines."""

import pytest
import torch

from helpers.engines import Comparison, needs_gpu, small_integers
from helpers.random_graphs import RandomGraph
from transroad.dialects.text import parse, show
from transroad.support.target import AVX2
from transroad.transforms.pipeline import graph_passes, lowering_passes
from transroad.transforms.running import run_passes


@pytest.mark.parametrize("seed", range(100, 108))
def test_printed_ir_is_the_whole_state(seed):
    module = RandomGraph(seed).module
    for each in [*graph_passes(AVX2), *lowering_passes(AVX2)]:
        parsed = parse(text := show(module))
        assert show(parsed) == text
        assert parsed.is_structurally_equivalent(module)
        run_passes(module, [each])


@needs_gpu
@pytest.mark.parametrize("seed", range(300, 340))
def test_on_a_gpu(seed):
    graph = RandomGraph(seed)
    comparison = Comparison(graph.module, "triton", "cuda")
    torch.manual_seed(0)
    for sizes in graph.sizes():
        comparison.check(small_integers, graph.tolerance, **sizes)
