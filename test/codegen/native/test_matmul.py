"""Few rows are multiplied where the weight lies, and all else in panels."""

from dataclasses import replace

import pytest
import torch

import transroad
from helpers.engines import Comparison, small_integers
from helpers.graphs import Graph
from transroad.codegen.native.jit import host_target
from transroad.dialects import kernel
from transroad.dialects.ge import compositions
from transroad.dialects.ge.convolving import convolve
from transroad.dialects.kernel.cpu_schedules import SwappedGemm, VnniGemm
from transroad.support.dtypes import DType
from transroad.support.index import axes
from transroad.support.layout import TensorSpec
from transroad.support.target import AVX512_BF16
from transroad.transforms.layouts.assign_layouts import paired, panels

SHAPES = (
    (1, 1, 1),
    (3, 2100, 37),
    (5, 70, 33),
    (15, 101, 37),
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


@pytest.mark.parametrize(("m", "n", "k"), [(16, 96, 32), (31, 101, 37), (30, 199, 1030)], ids=str)
def test_a_dozen_or_two_rows_are_turned(check, engine, m, n, k):
    graph = Graph()
    module = graph.finish(graph.tensor(2, m, k) @ graph.tensor(2, n, k).T + graph.tensor(n))
    (function,) = kernel.kernels(Comparison(module, engine).loaded.modules[0]).values()
    assert isinstance(function.schedules[0], SwappedGemm)
    check(module, fill=small_integers, tolerance=0)


def test_batches_with_a_transposed_left_operand_and_a_long_epilogue(check):
    graph = Graph()
    product = graph.tensor(2, 3, 9, 21).T @ graph.tensor(3, 9, 35)
    check(graph.finish(product, compositions.gelu(product).T))


def test_a_product_is_added_to_a_variable_in_place(check):
    graph = Graph()
    total = graph.variable("total", DType.float32, (43, 70))
    total.assign(total.read() + graph.tensor(43, 1100) @ graph.tensor(1100, 70))
    check(graph.finish(), fill=small_integers, tolerance=0)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 70, 64), (45, 33, 2100), ("m", 130, 18)], ids=str)
def test_pairs_of_bfloat16(check, engine, m, n, k):
    """With the instruction if this processor has it, and otherwise with what it stands for."""
    is_real = engine.target.lanes == 16 and host_target().has_bf16_dots
    engine.target = AVX512_BF16 if is_real else replace(engine.target, has_bf16_dots=True)
    graph = Graph()
    w = graph.variable("w", DType.bfloat16, (n, k)).read()
    module = graph.finish(graph.tensor(m, k, dtype=DType.bfloat16).matmul(w.T, DType.float32))
    (function,) = kernel.kernels(Comparison(module, engine).loaded.modules[0]).values()
    assert isinstance(function.schedules[0], VnniGemm)
    check(module, [{"m": 13}], fill=small_integers, tolerance=0)


def test_a_view_that_repeats_rows_is_not_read_as_pairs(check, engine):
    engine.target = replace(engine.target, has_bf16_dots=True)
    graph, plain = Graph(), TensorSpec(DType.bfloat16, (8, engine.target.lanes))
    spec = paired(plain.laid_out(panels(2, engine.target.lanes)))
    w = graph.tensor(*spec.shape, dtype=spec.dtype, layout=spec.layout)
    row, column = axes(2)
    even_rows_twice = w.window(spec.shape, [row // 2 * 2, column])
    y = graph.tensor(20, 8, dtype=DType.bfloat16).matmul(even_rows_twice, DType.float32)
    check(graph.finish(y), fill=small_integers, tolerance=0)


def test_narrowed_convolutions_take_pairs(engine):
    engine.target = replace(engine.target, has_bf16_dots=True)
    model, x = torch.nn.Conv2d(18, 20, 3, padding=1), torch.randint(4, (2, 18, 5, 7)).float()
    torch.nn.init.constant_(model.bias, 0)
    model.weight.data.random_(4)
    kind = type(
        "Paired", (type(engine),), {"__init__": lambda self: setattr(self, "target", engine.target)}
    )
    with transroad.Session(engine=kind, precision="bf16") as session:
        graph = session.add_graph(model)
        assert graph(x).equal(model(x))
        function = [*kernel.kernels(graph.explain().modules[0]).values()][-1]
        assert isinstance(function.schedules[0], VnniGemm)


@pytest.mark.parametrize(
    ("filters", "channels", "taps", "groups"),
    [(21, 16, (3, 3), 1), (70, 160, (3, 3), 1), (18, 24, (1, 64), 2), (9, 20, (2, 2), 1)],
    ids=str,
)
def test_a_filter_is_packed_with_no_copy_first(check, engine, filters, channels, taps, groups):
    graph = Graph()
    x = graph.tensor(2, groups * channels, 5, 6 + taps[1])
    w, shape = graph.tensor(filters, channels, *taps), (2, filters, 8 - taps[0], 9)
    module = graph.finish(convolve(x, w, shape, [[1], [1], [1]], precise=True))
    functions = kernel.kernels(Comparison(module, engine).loaded.modules[0]).values()
    (product,) = (x for x in functions if x.kind == "contraction")
    assert all(x.oihw for x in product.schedules)
    check(module, fill=small_integers, tolerance=0)
