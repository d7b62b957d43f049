"""Every way to sort gives the stable order, and scatters combine in every way."""

import pytest
import torch

from helpers.engines import ENGINES, AfterPasses, Comparison
from helpers.graphs import Graph
from transroad.dialects.ge import compositions
from transroad.support.dtypes import DType
from transroad.support.index import axes
from transroad.transforms.algorithms.expand_sorts import ExpandSorts


def awkward(spec, shape):
    """Many ties, and whole runs of NaN and of infinities."""
    x = torch.randint(-9, 9, shape).float()
    if spec.dtype.is_float:
        x[0] = torch.tensor([torch.nan, -torch.inf, torch.inf, -0.0, 0.0])[x[0].long() % 5]
        x[1, 2:], x[2, :-2] = torch.nan, -torch.inf
    return x


def sorts(length, count, dtype):
    graph = Graph()
    x = graph.tensor(4, length, dtype=dtype)
    return graph.finish(*(compositions.argsort(x, 1, down, count) for down in (False, True)))


@pytest.mark.parametrize("dtype", [DType.float32, DType.int8])
@pytest.mark.parametrize(
    ("length", "count"), [(9, None), (70, 3), (200, None), (5003, 7), ("n", 5)]
)
def test_the_pass_keeps_the_order(length, count, dtype):
    comparison = Comparison(sorts(length, count, dtype), AfterPasses([ExpandSorts()]))
    for size in (5, 100, 777):
        comparison.check(awkward, **{"n": size} if length == "n" else {})


@pytest.mark.parametrize("where", ENGINES)
def test_kernels_and_the_library_agree(where):
    graph = Graph()
    x = graph.tensor(4, 301)
    module = graph.finish(*(compositions.argsort(x, 1, n == 4, n) for n in (4, 200)))
    Comparison(module, *where).check(awkward)


@pytest.mark.parametrize("where", ENGINES)
def test_scatters_combine(where):
    def fill(spec, shape):
        x = torch.randint(4, shape).float() - int(spec.dtype.is_float)
        return x.masked_fill(torch.rand(shape) < 0.03 * spec.dtype.is_float, torch.nan)

    graph = Graph()
    base, updates, at = graph.tensor(4, 19), graph.tensor(9, 19), graph.tensor(9, 19, dtype="int64")
    results = [base.scatter(updates, [at, axes(2)[1]], how) for how in ("product", "max", "min")]
    Comparison(graph.finish(*results), *where).check(fill)


@pytest.mark.parametrize("dtype", [DType.float64, DType.int32])
def test_wide_products_have_register_tiles(dtype):
    graph = Graph()
    x, y, z = (graph.tensor(*n, dtype=dtype) for n in (("n", 21), (21, 37), (11, 21)))
    comparison = Comparison(graph.finish(*(compositions.sum_of_products(x, w) for w in (y, z.T))))
    for rows in (0, 1, 14):
        comparison.check(lambda _, shape: 5 * torch.randn(shape), n=rows)
    functions = (op for op in comparison.loaded.modules[0].ops if op.name == "kernel.func")
    assert sorted(len(x.schedules[0].jam) for x in functions) == [1, 2]
