import pytest

from helpers.attention import bias_of_keys, gradients, hiding, sliding_mask, stored_bias
from helpers.engines import Comparison
from transroad.codegen.triton.compiler import compile_kernel
from transroad.dialects import kernel
from transroad.support.dtypes import DType
from transroad.support.target import SM90
from transroad.transforms.pipeline import Compile
from transroad.transforms.running import run_passes
from transroad.transforms.scheduling import gpu

slow = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def compare(request):
    return lambda module: Comparison(module, "triton", request.param).check


@pytest.mark.parametrize(
    ("causal", "bias"), [(True, None), (False, sliding_mask), (False, bias_of_keys)]
)
def test_symbolic_lengths(compare, causal, bias):
    check = compare(gradients("m", "j", 20, 12, causal=causal, bias=bias, heads=1))
    for m, j in (1, 1), (70, 135), (135, 70), (3, 0), (0, 3):
        check(m=m, j=j)


def test_peeled_blocks(compare, monkeypatch):
    monkeypatch.setattr(gpu, "PEELED_BLOCKS", 0)
    check = compare(gradients("m", "j", 20, 12, causal=True, heads=1))
    for m, j in (1, 1), (70, 135), (135, 70), (3, 0):
        check(m=m, j=j)


def test_heads_that_are_wider_than_a_tile(compare):
    compare(gradients(5, 33, 70, 90, heads=1))()


def test_bfloat16(compare):
    compare(gradients(70, 70, 32, 32, DType.bfloat16, causal=True))(tolerance=5e-2)


def test_hidden_queries_and_keys(compare):
    compare(gradients(70, 45, 8, 8, bias=stored_bias))(fill=hiding(70, 45))


def _large_cases():
    for dtype in (DType.bfloat16, DType.float32):
        for width in (64, 128, 256):
            for bias in (None, stored_bias, sliding_mask):
                for length, heads in ((2048, 32), (1001, 4)):
                    case = dtype, width, bias, length, heads
                    is_quick = case == (DType.bfloat16, 128, None, 2048, 32)
                    yield pytest.param(*case, marks=() if is_quick else slow)


@pytest.mark.parametrize(("dtype", "width", "bias", "length", "heads"), [*_large_cases()])
def test_large_tiles_do_not_spill(dtype, width, bias, length, heads):
    module = gradients(length, length, width, width, dtype, bias is None, bias, heads)
    run_passes(module, [Compile("sm_90")])
    functions = [x for x in kernel.kernels(module).values() if "attention" in x.kind]
    binaries = [compile_kernel(function, SM90) for function in functions]
    assert [binary.spill_bytes for binary in binaries] == [0] * 4
    assert all("mma" in binary.ptx and "atom." not in binary.ptx for binary in binaries)
