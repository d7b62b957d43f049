"""What Triton or ptxas has been known to compile wrongly, and no interpreter can show."""

import subprocess

import pytest
import torch
import triton
from torch.nn import functional as F
from torch.testing import assert_close

from helpers.engines import Comparison, needs_gpu
from helpers.gpu_quantized import INT4, INT8, linear, lowered, random_codes, tolerance
from transroad.codegen.triton.compiler import compile_kernel
from transroad.support.dtypes import DType
from transroad.support.target import SM90

places = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def test_codes_of_unaligned_rows_are_not_converted_from_floats(tmp_path):
    """Such rows go to shared memory a byte at a time. Triton 3.6's PTX let ptxas convert those."""
    path = tmp_path / "kernel.cubin"
    path.write_bytes(compile_kernel(lowered(linear(2, 97, 321, ("int8", 32, 0))), SM90).cubin)
    sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)
    assert "STS.U8" in sass and "F2I" not in sass


@places
@pytest.mark.parametrize("form", [INT8, INT4, ("int8", 32, 0)], ids=["int8", "int4", "short"])
@pytest.mark.parametrize(("rows", "depth"), [(1, 328), (2, 321), (40, 75)])
def test_unaligned_rows_are_quantized(place, form, rows, depth):
    torch.manual_seed(0)
    Comparison(linear(rows, 97, depth, form), "triton", place).check(random_codes, tolerance(form))


@places
@pytest.mark.parametrize("dtype", [DType.float32, DType.bfloat16], ids=str)
@pytest.mark.parametrize("depth", [9, 16, 32])
def test_few_terms_of_four_bits(place, dtype, depth):
    torch.manual_seed(0)
    comparison = Comparison(linear(20, 24, depth, INT4, dtype, rounds=False), "triton", place)
    comparison.check(random_codes, tolerance(INT4, dtype, rounds=False))


@places
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_bytes_and_masks_under_sixteen_terms(place, dtype):
    def function(x, codes, mask):
        attended = F.scaled_dot_product_attention(x, x, x, attn_mask=mask)
        return attended, x[0, 0] @ codes.to(dtype)

    torch.manual_seed(0)
    inputs = torch.randn(1, 2, 16, 16, dtype=dtype), torch.randint(-3, 4, (16, 24)).char()
    inputs += ((torch.rand(16, 16) < 0.7).fill_diagonal_(True),)
    compiled = torch.compile(function, backend="transroad", options={"engine": "triton"})
    found = compiled(*(x.to(place) for x in inputs))
    allowed = 1e-4 if dtype is torch.float32 else 3e-2
    assert_close(found, function(*inputs), atol=allowed, rtol=allowed, check_device=False)
