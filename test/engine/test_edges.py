"""Where there is nothing to combine, every engine still agrees with the reference."""

import pytest
import torch

from helpers.engines import ENGINES, Comparison, small_integers
from helpers.graphs import Graph
from transroad import GraphBuilder
from transroad.codegen.triton.compiler import compile_kernel
from transroad.dialects import kernel
from transroad.support.dtypes import DType
from transroad.support.layout import Strides
from transroad.support.target import SM90

engines = pytest.mark.parametrize("engine", ENGINES)


@engines
@pytest.mark.parametrize("dtype", [DType.bool, DType.uint8, DType.int8, DType.float16], ids=str)
def test_reductions_of_nothing(engine, dtype):
    graph = Graph()
    x = graph.tensor(2, "n", dtype=dtype)
    Comparison(graph.finish(x.sum(1), x.max(1), x.min(1)), *engine).check(small_integers, n=0)


@engines
def test_a_query_that_sees_no_key(engine):
    graph = Graph()
    keys = graph.tensor("n", 4)
    results = graph.attention(graph.tensor(2, 4), keys, keys, None, 1.0, causal=False)
    Comparison(graph.finish(*results), *engine).check(n=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_empty_axis_with_a_stride_of_zero(engine):
    build = GraphBuilder()
    x = build.input("x", torch.float32, (build.symbol("n", 4), 2), Strides((0, 1)))
    y = build.input("y", torch.float32, x.shape)
    attended, _ = build.attention(y.sum(0), y, x, None, 1.0, False)
    Comparison(build.finish((x * y).sum(0), y.T @ x, attended), *engine).check(n=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_one_value_is_added_to_one_place_many_times(engine):
    build = GraphBuilder()
    x, place = build.input("x", torch.float32, (3,)), build.full((37,), 1, torch.int64)
    counted = x.scatter(build.full((37,), 2, torch.float32), [place], accumulate=True)
    comparison = Comparison(build.finish(counted), *engine)
    comparison.check()
    if engine[0] == "triton":
        functions = kernel.kernels(comparison.loaded.modules[0]).values()
        assert functions and all(compile_kernel(x, SM90).cubin for x in functions)
