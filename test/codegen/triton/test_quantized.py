"""Products with codes and with int8, and the kernels that encode and decode."""

import re

import pytest
import torch
from torch.testing import assert_close

from helpers.engines import Comparison, needs_gpu
from helpers.gpu_quantized import (
    FP8,
    INT4,
    INT8,
    contractions,
    integer_convolution,
    integer_linear,
    linear,
    lowered,
    random_codes,
    tolerance,
)
from helpers.graphs import Graph
from helpers.quantized import decoded_weight, exactly_quantized, extremes
from transroad.codegen.triton.compiler import compile_kernel
from transroad.engine.codec import KernelCodec
from transroad.engine.native import NativeEngine
from transroad.engine.options import Options
from transroad.engine.triton import TritonEngine
from transroad.support.dtypes import DType
from transroad.support.encoding import PRECISIONS, Encoding
from transroad.support.errors import Error
from transroad.support.index import var
from transroad.support.layout import TensorSpec
from transroad.support.target import SM80, SM90
from transroad.transforms.scheduling.gpu import SelectGpuSchedules

F32, BF16, F16 = DType.float32, DType.bfloat16, DType.float16


def name_of(value):
    return "_".join(map(str, value)) if isinstance(value, tuple) else None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def place(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def compare(place):
    return lambda module: Comparison(module, "triton", place)


def schedules(comparison):
    return [x.schedules[0].NAME for x in contractions(comparison.loaded.modules[0])]


def run(comparison, *inputs):
    return comparison.loaded.run(([x.to(comparison.place) for x in inputs], {}))[0].cpu()


@pytest.mark.parametrize("rows", [3, "m"])
@pytest.mark.parametrize(
    ("columns", "depth", "form"),
    [
        (70, 320, INT8),
        (37, 301, INT4),
        (20, 75, ("int4", 32, None)),
        (33, 384, ("uint8", 128, 100)),
        (33, 288, FP8),
        (1, 20, ("fp8", 32, None)),
    ],
    ids=name_of,
)
def test_rows_are_quantized_and_multiplied(compare, rows, columns, depth, form):
    comparison = compare(linear(rows, columns, depth, form))
    assert schedules(comparison) == ["quantized_matmul"]
    comparison.check(random_codes, tolerance(form), m=35)


@pytest.mark.parametrize(
    ("rows", "depth", "form", "dtype", "rounds"),
    [
        (2, 320, INT8, BF16, True),
        (40, 301, INT4, BF16, True),
        (5, 288, FP8, F16, True),
        (5, 150, ("uint8", 64, None), F32, False),
        (40, 96, ("int4", 32, 0), F32, False),
        (2, 75, ("int4", 16, None), F32, True),  # a dot of int8 is longer than these groups
    ],
    ids=name_of,
)
def test_codes_are_decoded_where_activations_are_not_rounded(
    compare, rows, depth, form, dtype, rounds
):
    def fill(spec, shape):  # so that float16 does not overflow
        return random_codes(spec, shape) * (0.1 if spec.dtype.is_float else 1)

    comparison = compare(linear(rows, 70, depth, form, dtype, rounds))
    assert schedules(comparison) == ["decoding_matmul"]
    comparison.check(fill, tolerance(form, dtype, rounds=False))


@pytest.mark.parametrize(
    ("depth", "form", "dtype"),
    [
        (4200, INT4, BF16),
        (301, ("int4", 32, 0), BF16),
        (75, ("int4", 16, 3), BF16),
        (2100, INT8, BF16),
        (384, ("uint8", 128, 255), BF16),
        (150, ("uint8", 64, None), BF16),
        (288, FP8, BF16),
        (96, INT4, F16),
        (20, ("int4", 32, None), F32),
    ],
    ids=name_of,
)
def test_one_row_meets_the_weights_that_many_rows_do(compare, depth, form, dtype):
    """A row with a single 1 picks a weight of each column, whose every bit must be the same."""
    one, many = (compare(linear(m, 37, depth, form, dtype, rounds=False)) for m in (1, 20))
    assert schedules(one) == ["tiled_decoding_gemv"]
    for comparison in one, many:
        torch.manual_seed(0)
        comparison.check(random_codes, tolerance(form, dtype, rounds=False))
    picks = torch.eye(depth, dtype=getattr(torch, dtype.name))[[*range(10), *range(-10, 0)]]
    bias = picks.new_zeros(37)
    alone = torch.cat([run(one, row[None], bias) for row in picks])
    assert_close(alone, run(many, picks, bias), rtol=0, atol=1e-6 * (dtype is F32) * 100)


@pytest.mark.parametrize("rounds", [False, True])
def test_codes_may_be_inputs(compare, rounds):
    module = linear(9, 37, 75, ("uint4", 32, None), rounds=rounds, is_variable=False)
    compare(module).check(random_codes, tolerance(INT4))


@pytest.mark.parametrize(
    "form", [INT8, ("uint8", 32, None), ("int4", 7, None), INT4, ("fp8", 96, 0)], ids=name_of
)
def test_lookups_and_sums_across_groups_decode_each_element(compare, form):
    graph = Graph()
    weight = decoded_weight(graph, 40, 70, *form, rounds=True)
    rows = weight.gather([3, 70], [graph.index([3, 1], 15 * var("d0")), var("d1")])
    comparison = compare(graph.finish(graph.tensor(5, 40) @ weight, rows))
    assert schedules(comparison) == ["tiled_matmul"]
    comparison.check(random_codes)


def test_odd_groups_decode_each_element(compare):
    comparison = compare(linear(3, 20, 70, ("uint4", 10, None)))
    assert schedules(comparison) == ["tiled_matmul"]
    comparison.check(random_codes)


@pytest.mark.parametrize("form", [INT8, FP8], ids=name_of)
def test_an_outlier_costs_its_neighbours_little(compare, form):
    """Its weights are zero, so all of the result comes from the others."""
    comparison = compare(linear(3, 16, 128, form))

    def fill(spec, shape):
        x = random_codes(spec, shape)
        if shape[-1] == 128:
            x[:, 5::64] *= torch.tensor([[1e2], [1e4], [1e6]]) if spec.dtype.is_float else 0
        return x

    comparison.check(fill, 0.05 if form is FP8 else 0.01)


@pytest.mark.parametrize("form", [INT8, INT4, FP8], ids=name_of)
def test_a_row_depends_on_no_other(compare, form):
    comparison = compare(linear("m", 16, 128, form))
    comparison.check(random_codes, tolerance(form), m=0)
    x, bias = torch.randn(40, 128), torch.zeros(16)
    x[1, 70], x[2, 3], x[3, 127], x[4, 9], x[5] = torch.nan, torch.inf, -torch.inf, 1e30, 0
    x[6], x[7] = x[0] * 2.0**-100, x[0] * 1e-42
    together = run(comparison, x, bias)
    assert together.isnan().all(1).nonzero().flatten().tolist() == [1, 2, 3]
    assert together[4:].isfinite().all() and not together[5].any()
    assert_close(together[6] * 2.0**100, together[0], rtol=1e-3, atol=1e-3)
    for rows in (slice(0, 1), slice(7, 38)):
        assert torch.equal(run(comparison, x[rows], bias), together[rows])


@pytest.mark.parametrize("form", [INT4, FP8], ids=name_of)
def test_few_rows_are_rounded_as_many_are(place, form):
    """Even in parts. Only the order of float32 sums differs, which is far less than rounding."""

    class Splitting(TritonEngine):
        def optimize_graph(self, module):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("transroad.transforms.algorithms.split_sums.LARGE_WEIGHT_BYTES", 0)
                super().optimize_graph(module)

    x, found = torch.randn(20, 640), []
    x[:, ::20] *= 100
    for rows in (2, 20):
        comparison = Comparison(linear(rows, 16, 640, form), Splitting(), place)
        (function,) = contractions(comparison.loaded.modules[0])
        assert ("d0" in function.domain) == (rows == 2)
        torch.manual_seed(0)
        comparison.check(random_codes, tolerance(form))
        found.append(run(comparison, x[:rows], torch.zeros(16))[:2])
    assert_close(*found, rtol=0, atol=1e-6 * found[0].abs().max().item())


@pytest.mark.parametrize(("rows", "columns", "depth"), [("m", 37, 147), (1, 40, 300), (3, 3, 1)])
def test_int8_products_are_exact(compare, rows, columns, depth):
    comparison = compare(integer_linear(rows, columns, depth))
    comparison.check(extremes, tolerance=0, m=70)


@pytest.mark.parametrize(("channels", "groups"), [(32, 1), (6, 2)])
def test_int8_convolutions_are_exact(compare, channels, groups):
    comparison = compare(integer_convolution(2, channels, 20, 5, groups))
    assert schedules(comparison) == ["tiled_matmul"]
    comparison.check(extremes, tolerance=0)


def test_int8_operands_may_both_be_inputs_of_any_size(compare):
    graph = Graph()
    x, y = graph.tensor(2, "m", "k", dtype=DType.int8), graph.tensor(2, "k", "n", dtype=DType.int8)
    comparison = compare(graph.finish(x @ y))
    for m, k, n in (17, 170, 19), (2, 5, 70), (8, 0, 3):
        comparison.check(exactly_quantized, tolerance=0, m=m, k=k, n=n)


def codec(engine, place):
    engine.initialize(torch.empty(0, device=place).device, Options())
    return KernelCodec(engine)


@pytest.mark.parametrize(
    ("precision", "order", "group", "dtype"),
    [
        ("int8", (0, 1), 64, F32),
        ("int4", (0, 1), 32, BF16),
        ("int4", (1, 0), 32, F32),
        ("fp8", (0, 1), 96, F32),
    ],
    ids=name_of,
)
def test_codes_are_those_of_the_native_engine(place, precision, order, group, dtype):
    spec, encoding = TensorSpec(dtype, (37, 75)), Encoding(PRECISIONS[precision], order, 1, group)
    x = torch.randn(37, 75) * torch.logspace(-6, 6, 37)[:, None]
    x[1], x[2], x[3, 0], x[4, 1] = 0, torch.arange(75) / 2, torch.nan, torch.inf
    x, found = x.to(getattr(torch, dtype.name)), []
    for engine, at in (TritonEngine(), place), (NativeEngine(), "cpu"):
        kernels = codec(engine, at)
        codes, scales, _ = kernels.encoder(spec, encoding, measures=False)(x.to(at))
        decoded = kernels.decoder(spec, encoding)([codes, scales])
        # The codes of a group that is not finite mean nothing.
        groups = codes.view(*scales.shape, -1)[scales.isfinite()]
        found.append([groups.cpu(), scales.cpu(), decoded.nan_to_num(1, 1, 1).cpu()])
    assert_close(*found, rtol=0, atol=0, equal_nan=True)


# What the binaries are made of


def fitting_ptx(function, target):
    binary = compile_kernel(function, target)
    assert binary.spill_bytes == 0
    assert binary.shared_bytes <= target.shared_bytes
    assert 0 < binary.registers * binary.threads <= 1 << 16
    assert "cp.async" in binary.ptx
    return binary.ptx


@pytest.mark.parametrize(
    ("rows", "form", "dtype", "target", "instruction"),
    [
        (1, INT4, F32, SM90, r"mma\.sync\S*s32\.s8\.s8"),
        (2, INT4, BF16, SM90, r"wgmma\.mma_async\S*f32\.bf16"),
        (2048, INT8, F32, SM90, r"wgmma\.mma_async\S*s32\.s8\.s8"),
        (2048, FP8, F32, SM90, r"mma\.sync\S*\.f32\s"),
        (2048, FP8, F32, SM80, r"mma\.sync\S*f32\.tf32"),
        (16, INT8, F32, SM80, r"mma\.sync\S*s32\.s8\.s8"),
        (2048, INT4, BF16, SM80, r"mma\.sync\S*f32\.bf16"),
    ],
    ids=lambda x: f"sm_{x.capability}" if x in (SM80, SM90) else name_of(x),
)
def test_products_with_codes_do_not_spill(rows, form, dtype, target, instruction):
    function = lowered(linear(rows, 4096, 4096, form, dtype, gelu=True), target)
    assert re.search(instruction, fitting_ptx(function, target))


@pytest.mark.parametrize("form", [INT4, INT8], ids=name_of)
def test_one_row_decodes_with_products_of_bfloat16(form):
    binary = compile_kernel(lowered(linear(1, 4096, 4096, form, BF16, gelu=True)), SM90)
    assert "mul.rn.bf16x2" in binary.ptx and binary.spill_bytes == 0


def test_an_int8_weight_goes_straight_to_the_tensor_cores():
    ptx = fitting_ptx(lowered(integer_linear(2048, 4096, 4096)), SM90)
    assert re.search(r"wgmma\.mma_async\S*s32\.s8\.s8", ptx) and "ld.global" not in ptx


def test_an_int8_convolution_does_not_spill():
    ptx = fitting_ptx(lowered(integer_convolution(8, 128, 128, 56)), SM90)
    assert re.search(r"wgmma\.mma_async\S*s32\.s8\.s8", ptx)


def test_a_gpu_without_fp8_decodes_it():
    assert lowered(linear(2, 64, 64, FP8), SM80).schedules[0].NAME == "decoding_matmul"
    with pytest.raises(Error, match="fp8, which sm_80 does not have"):
        compile_kernel(lowered(linear(1, 64, 64, FP8), SM90), SM80)


def test_the_tuners_alternatives_round_alike():
    function = lowered(linear(100, 64, 512, INT8))
    alternatives = SelectGpuSchedules().alternatives(function)
    assert alternatives
    for (schedule,) in alternatives:
        schedule.verify(function.accesses())
        assert (schedule.NAME, schedule.kc) == ("quantized_matmul", 64)
