"""Where there is nothing to combine, every engine still agrees with the reference."""

import pytest

from helpers.engines import ENGINES, Comparison, small_integers
from helpers.graphs import Graph
from transroad.support.dtypes import DType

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
