"""Few rows are multiplied where the weight lies, and all else in panels."""

import pytest

from helpers.engines import small_integers
from helpers.graphs import Graph
from transroad.dialects.ge import compositions
from transroad.support.dtypes import DType
from transroad.transforms.assign_layouts import panels

SHAPES = (
    (1, 1, 1),
    (3, 2100, 37),
    (5, 70, 33),
    (37, 3, 50),
    (75, 131, 17),
    (7, 65, 1030),
    (41, 19, 2100),
)
EMPTY = (0, 3, 3), (3, 0, 3), (3, 3, 0)


def weight(graph, k, n, lie, engine, dtype=DType.float32):
    if lie == "transposed":
        return graph.tensor(n, k, dtype=dtype).T
    layout = panels(2, engine.target.panel_width) if lie == "panels" else None
    return graph.tensor(k, n, dtype=dtype, layout=layout)


@pytest.mark.parametrize("lie", ["row-major", "transposed", "panels"])
def test_symbolic_sizes(check, engine, lie):
    graph = Graph()
    y = graph.tensor("m", "k") @ weight(graph, "k", "n", lie, engine) + graph.tensor("n")
    calls = [dict(zip("mnk", shape, strict=True)) for shape in (*SHAPES, *EMPTY)]
    check(graph.finish(y), calls, fill=small_integers, tolerance=0)


@pytest.mark.parametrize(
    ("shape", "lie"),
    [
        ((41, 1, 9), "row-major"),
        ((41, 1, 40), "transposed"),
        ((1, 19, 1), "row-major"),
        ((5, 70, 33), "transposed"),
        ((45, 128, 30), "row-major"),
        ((45, 128, 30), "panels"),
        ((43, 70, 1030), "transposed"),
        ((13, 70, 1030), "panels"),
    ],
    ids=str,
)
def test_static_sizes(check, engine, shape, lie):
    graph, (m, n, k) = Graph(), shape
    y = graph.tensor(m, k) @ weight(graph, k, n, lie, engine) + graph.tensor(n)
    check(graph.finish(y), fill=small_integers, tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "lie"), [(DType.bfloat16, "transposed"), (DType.float16, "panels")], ids=str
)
def test_narrow_floats_accumulate_in_float32(check, engine, dtype, lie):
    graph = Graph()
    x, w = graph.tensor("m", 300, dtype=dtype), weight(graph, 300, 70, lie, engine, dtype)
    check(graph.finish(x.matmul(w, DType.float32)), [{"m": 5}, {"m": 43}])


def test_batches_with_a_transposed_left_operand_and_a_long_epilogue(check):
    graph = Graph()
    product = graph.tensor(2, 3, 9, 21).T @ graph.tensor(3, 9, 35)
    check(graph.finish(product, compositions.gelu(product).T))


def test_a_product_is_added_to_a_variable_in_place(check):
    graph = Graph()
    total = graph.variable("total", DType.float32, (43, 70))
    total.assign(total.read() + graph.tensor(43, 1100) @ graph.tensor(1100, 70))
    check(graph.finish(), fill=small_integers, tolerance=0)
