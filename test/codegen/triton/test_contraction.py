import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from helpers.kernel_text import linear, parse_kernel

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def operands(m, n, k, type="f32"):
    tensors = torch.randn(m, k), torch.randn(n, k) / math.sqrt(max(k, 1)), torch.randn(n)
    return [tensor.to(DTYPES[type]) for tensor in tensors]


def expected(x, weight, bias):
    return functional.linear(x.double(), weight.double(), bias.double()).flatten()


@pytest.mark.parametrize(
    ("m", "n", "k", "type"),
    [
        (70, 45, 150, "f32"),
        (70, 45, 150, "bf16"),
        (1, 40, 300, "f16"),
        (3, 1, 1, "f32"),
        (3, 5, 0, "f32"),
        (1, 5, 0, "f32"),
        (1, 3, 4200, "f32"),
    ],
)
def test_linear_with_gelu(run, m, n, k, type):
    x, weight, bias = operands(m, n, k, type)
    found = run(linear(m, n, k, type, gelu=True), x, weight, bias)
    assert_close(found, functional.gelu(expected(x, weight, bias)).to(x.dtype))


@pytest.mark.parametrize("type", ["f32", "bf16"])
@pytest.mark.parametrize("n", [384, 1536])
def test_the_tiles_of_a_full_batch(run, n, type):
    x, weight, bias = operands(200, n, 384, type)
    found = run(linear("s0", n, 384, type, [1024]), x, weight, bias, sizes=[200])
    assert_close(found, expected(x, weight, bias).to(x.dtype))


@pytest.mark.parametrize("sizes", [(33, 17, 70), (5, 3, 0), (0, 3, 5)])
@pytest.mark.parametrize("misaligned", [False, True])
def test_symbolic_sizes(run, sizes, misaligned):
    x, weight, bias = operands(*sizes)
    func = linear("s0", "s1", "s2", "f32", (40, 40, 40), transposed=False)
    found = run(func, x, weight.T, bias, sizes=sizes, misaligned=misaligned)
    assert_close(found, expected(x, weight, bias).float())


def test_bands_cover_every_tile(run):
    sizes = 128 * 9 + 5, 256 + 3
    x, weight, bias = operands(*sizes, 16, "bf16")
    found = run(linear("s0", "s1", 16, "bf16", (4096, 4096)), x, weight, bias, sizes=sizes)
    assert_close(found, expected(x, weight, bias).bfloat16())


def test_infinities_stay_in_their_rows(run):
    x, weight, bias = operands(20, 20, 20)
    x[1, 2], x[3, 4] = math.inf, math.nan
    found = run(linear(20, 20, 20, "f32"), x, weight, bias)
    assert_close(found, expected(x, weight, bias).float(), equal_nan=True)


def test_batches_with_prologues_that_are_not_zero_past_the_end(run):
    func = parse_kernel(
        "(%x: f32[2*3*5*7], %y: f32[3*7]) -> (%out: f32[2*3*5*4]) "
        "contraction [d0 < 2, d1 < 3, m < 5, n < 4, k < 7]",
        """%a = kernel.load %x at [105*d0 + 35*d1 + 7*m + k] : f32
        %b = kernel.load %y at [7*d1 + k] : f32
        %log = math.log %a : f32
        %exp = math.exp %b : f32
        %product = kernel.contract %log, %exp : f32
        kernel.store %out, %product at [60*d0 + 20*d1 + 4*m + n]""",
    )
    x, y = torch.rand(2, 3, 5, 7) + 0.1, torch.randn(3, 7, 1)
    assert_close(run(func, x, y), (x.log() @ y.exp().expand(3, 7, 4)).flatten())


def test_convolution_as_an_implicit_matmul(run):
    y, x = "m floordiv 6 mod 5 + k floordiv 3 mod 3 - 1", "m mod 6 + k mod 3 - 1"
    func = parse_kernel(
        "(%image: f32[2*4*30], %filter: f32[7*36]) -> (%out: f32[2*7*30]) "
        "contraction [m < 60, n < 7, k < 36]",
        f"""%in_y = kernel.within at [{y}, 5] : i1
        %inside = kernel.within %in_y at [{x}, 6] : i1
        %a = kernel.load %image, %inside
            at [120*(m floordiv 30) + 30*(k floordiv 9) + 6*({y}) + {x}] : f32
        %b = kernel.load %filter at [36*n + k] : f32
        %product = kernel.contract %a, %b : f32
        kernel.store %out, %product at [210*(m floordiv 30) + 30*n + m mod 30]""",
    )
    image, filter = torch.randn(2, 4, 5, 6), torch.randn(7, 4, 3, 3)
    assert_close(run(func, image, filter), functional.conv2d(image, filter, padding=1).flatten())


@pytest.mark.parametrize(("row", "feature", "status"), [(1, 1, 0), (4, 1, 1), (1, -1, 2)])
def test_gathered_operands(run, row, feature, status):
    func = parse_kernel(
        "(%x: f32[4*5], %rows: i64[3], %features: i64[70]) -> (%out: f32[3*2]) "
        "contraction [m < 3, n < 2, k < 70]",
        """%row = kernel.load %rows at [m] : i64
        %feature = kernel.load %features at [k] : i64
        %has_row = kernel.check "index" %row at [i0, 4] : i1
        %has_feature = kernel.check "index" %feature at [i0, 5] : i1
        %valid = arith.andi %has_row, %has_feature : i1
        %a = kernel.load %x, %row, %feature, %valid at [5*i0 + i1] : f32
        %b = kernel.load %x, %feature, %has_feature at [5*n + i0] : f32
        %product = kernel.contract %a, %b : f32
        kernel.store %out, %product at [2*m + n]""",
    )
    x, rows, features = torch.randn(4, 5), torch.tensor([3, 0, row]), torch.randint(5, (70,))
    features[-1] = feature
    found = run(func, x, rows, features)
    padded = functional.pad(x, (0, 1, 0, 1))[:, features]
    assert run.status == status
    assert_close(found, (padded[rows] @ padded[:2].T).flatten())
