"""PyTorch's products with int8 and int4 weights, against eager."""

import pytest
import torch

from helpers.evaluating import Evaluating
from transroad.frontends.torch.lowerings import quantized


def run(function, *inputs):
    torch.compiler.reset()
    backend = Evaluating()
    return backend.compile(function, fullgraph=True)(*inputs), backend.fallbacks


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_int_mm(dtype):
    x, y = torch.randint(256, (5, 24)).to(dtype), torch.randint(256, (24, 8)).to(torch.int8)
    found, fallbacks = run(lambda x, y: torch._int_mm(x, y), x, y)
    assert torch.equal(found, x.int() @ y.int()) and not fallbacks


def test_int8_weights():
    inputs = torch.randn(3, 32), torch.randint(256, (8, 32)).to(torch.int8), torch.rand(8) / 100
    found, fallbacks = run(lambda *x: torch._weight_int8pack_mm(*x), *inputs)
    torch.testing.assert_close(found, torch._weight_int8pack_mm(*inputs))
    assert not fallbacks


def int4_inputs(columns):
    codes = torch.randint(16, (columns, 64), dtype=torch.int32)
    table = torch.randn(2, columns, 2) / 10
    table[0, ::3, 0] = 0  # a scale
    return torch.randn(3, 64), torch._convert_weight_to_int4pack_for_cpu(codes, 1), 32, table


@pytest.mark.parametrize("columns", [16, 128, 112])
def test_int4_weights(columns):
    inputs = int4_inputs(columns)
    found, fallbacks = run(lambda *x: torch._weight_int4pack_mm_for_cpu(*x), *inputs)
    torch.testing.assert_close(found, torch._weight_int4pack_mm_for_cpu(*inputs))
    assert not fallbacks


def test_int4_weights_in_an_unknown_layout_are_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(quantized, "_int4_layout", lambda: None)
    inputs = int4_inputs(32)
    found, fallbacks = run(lambda *x: torch._weight_int4pack_mm_for_cpu(*x), *inputs)
    assert torch.equal(found, torch._weight_int4pack_mm_for_cpu(*inputs)) and fallbacks
