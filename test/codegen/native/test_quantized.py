"""Products with codes and with int8, by each kind of dot product that this CPU has."""

from dataclasses import replace

import pytest
import torch

from helpers.engines import Comparison
from helpers.graphs import Graph
from helpers.quantized import decoded_product, decoded_weight, exactly_quantized, extremes
from transroad.codegen.native.jit import host_target
from transroad.dialects import kernel
from transroad.support.dtypes import DType
from transroad.support.index import var
from transroad.support.target import AVX2, NEON, NEON_DOTPROD, ByteDots

HOST = host_target()
TARGETS = {"host": HOST}
if HOST.byte_dots is ByteDots.amx:
    TARGETS["vnni"] = replace(HOST, byte_dots=ByteDots.vnni)
if HOST.lanes == 16 or HOST.byte_dots is ByteDots.vnni:
    TARGETS["avx2"] = AVX2
NEON_TARGETS = {"neon": NEON, "neon_dotprod": NEON_DOTPROD}


def schedules(module, engine):
    functions = kernel.kernels(Comparison(module, engine).loaded.modules[0]).values()
    return [x for function in functions for x in function.schedules if x.KIND == "contraction"]


@pytest.mark.parametrize(
    ("columns", "depth", "format", "group", "zero_point"),
    [
        (128, 320, "int8", 64, 0),
        (70, 100, "uint4", 32, 8),
        (37, 75, "int4", 16, None),
        (50, 192, "uint8", 128, 128),
    ],
)
def test_rows_are_quantized_and_multiplied(
    check, engine, columns, depth, format, group, zero_point
):
    module = decoded_product("m", columns, depth, format, group, zero_point, rounds=True)
    assert all(x.NAME == "quantized_gemm" and not x.pack_rhs for x in schedules(module, engine))
    check(module, [{"m": m} for m in (0, 1, 3, 20, 35)], fill=exactly_quantized)


@pytest.mark.parametrize(
    ("format", "group", "zero_point"), [("fp8", 96, 0), ("uint4", 32, None), ("int8", 64, 0)]
)
def test_codes_are_decoded_where_activations_may_not_be_rounded(
    check, engine, format, group, zero_point
):
    module = decoded_product("m", 70, 90, format, group, zero_point, rounds=False)
    assert [x.NAME for x in schedules(module, engine)] == ["decoding_gemv", "packed_gemm"]
    check(module, [{"m": m} for m in (1, 7, 20)], fill=exactly_quantized)


@pytest.mark.parametrize(("rows", "format", "rounds"), [(9, "uint4", True), (2, "int8", False)])
def test_codes_that_are_inputs_are_packed_by_each_call(check, engine, rows, format, rounds):
    module = decoded_product(rows, 37, 75, format, 32, 0, rounds, is_variable=False)
    assert all(x.pack_rhs for x in schedules(module, engine))
    check(module, fill=exactly_quantized)


@pytest.mark.parametrize("format", ["int8", "uint4"])
def test_packed_codes_are_also_looked_up_and_summed_along_their_columns(check, format):
    graph = Graph()
    weight = decoded_weight(graph, 70, 96, format, 32, 0, rounds=True)
    rows = weight.gather([3, 96], [graph.index([3, 1], 30 * var("d0")), var("d1")])
    check(
        graph.finish(graph.tensor(2, 96) @ weight.T, graph.tensor(5, 70) @ weight, rows),
        fill=exactly_quantized,
    )


@pytest.mark.parametrize(("columns", "depth"), [(128, 192), (37, 147), (3, 1)])
def test_int8_products_are_exact(check, columns, depth):
    graph = Graph()
    x = graph.tensor("m", depth, dtype=DType.int8)
    weight = graph.variable("weight", DType.int8, (depth, columns)).read()
    check(graph.finish(x @ weight), [{"m": m} for m in (1, 4, 21)], fill=extremes, tolerance=0)


def test_int8_operands_may_both_be_inputs_of_any_size(check):
    graph = Graph()
    x, y = graph.tensor(2, "m", "k", dtype=DType.int8), graph.tensor(2, "k", "n", dtype=DType.int8)
    calls = [{"m": 17, "k": 70, "n": 19}, {"m": 2, "k": 5, "n": 70}, {"m": 8, "k": 0, "n": 3}]
    check(graph.finish(x @ y), calls, fill=exactly_quantized, tolerance=0)


@pytest.mark.parametrize("size", [100.0, 1e4, 1e6])
def test_outliers_cost_their_neighbours_no_precision(engine, size):
    """Their weights are zero, so all of the result comes from the others."""

    def fill(spec, shape):
        x = torch.randn(shape) if spec.dtype.is_float else exactly_quantized(spec, shape)
        if shape[-1] == 256:
            x[..., 5::50] *= size if spec.dtype.is_float else 0
        return x

    torch.manual_seed(0)
    module = decoded_product(20, 64, 256, "int8", 64, 0, rounds=True)
    Comparison(module, engine).check(fill, tolerance=0.03)


def test_a_rows_bits_do_not_depend_on_its_batch(engine):
    torch.manual_seed(0)
    comparison = Comparison(decoded_product("m", 64, 256, "int8", 64, 0, rounds=True), engine)
    comparison.check(exactly_quantized, m=1)
    x, bias = torch.randn(40, 256), torch.zeros(64)
    x[::3, 70] *= 1e3
    x[::7, 200] *= 1e6
    (together,) = comparison.loaded.run(([x, bias], {}))
    for rows in (slice(0, 1), slice(1, 2), slice(5, 9), slice(11, 33)):
        assert torch.equal(comparison.loaded.run(([x[rows], bias], {}))[0], together[rows])
