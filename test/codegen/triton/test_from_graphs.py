"""Kernel features that only the passes produce are interpreted, and compile for sm_90."""

import pytest
import torch
from torch.testing import assert_close

import transroad
from transroad.codegen.triton.compiler import compile_kernel
from transroad.dialects import kernel
from transroad.support.target import SM90

FUNCTIONS = {
    "atomic_add": lambda x, ids: x.index_put((ids,), x * 2, accumulate=True),
    "scatter": lambda x, ids: x.index_put((ids[:1],), x[:1] * 2),
    "product": lambda x, ids: x.prod(1),
    "atan2": lambda x, ids: torch.atan2(x, x + 1),
    "scatter_max": lambda x, ids: x.scatter_reduce(0, ids[:, None].expand(4, 9), x * 2, "amax"),
    "shifts": lambda x, ids: (ids - 2) << 5 >> ids,
    "sort": lambda x, ids: x.sort(1),
    "gather_matmul": lambda x, ids: torch.nn.functional.grouped_mm(
        x[:, :8].bfloat16().contiguous(),
        torch.eye(8).bfloat16() * ids[:, None, None],
        offs=torch.arange(1, 5, dtype=torch.int32),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_is_right_and_compiles(name):
    torch.manual_seed(0)
    torch.compiler.reset()
    function, inputs = FUNCTIONS[name], (torch.randn(4, 9), torch.tensor([3, 0, 3, 1]))
    backend = transroad.Backend(engine="triton", strict=True)
    assert_close(torch.compile(function, backend=backend)(*inputs), function(*inputs))
    (module,) = backend.report().modules
    binaries = [compile_kernel(each, SM90) for each in kernel.kernels(module).values()]
    assert binaries
    assert all(binary.shared_bytes <= SM90.shared_bytes for binary in binaries)
