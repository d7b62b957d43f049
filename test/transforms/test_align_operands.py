"""Padded and copied operands give the same products, and kernels can load them widely."""

import pytest
import torch

from helpers.engines import Comparison, small_integers
from transroad import GraphBuilder
from transroad.dialects import ge, kernel
from transroad.dialects.ge.convolving import convolve, filter_gradient
from transroad.dialects.kernel.access import contiguous_axes
from transroad.transforms.layouts import align_operands


@pytest.fixture(autouse=True)
def small_products_count(monkeypatch):
    monkeypatch.setattr(align_operands, "LARGE_PRODUCT", 0)
    monkeypatch.setattr(align_operands, "MANY_USES", 0)


def aligned(module):
    comparison = Comparison(module, "triton")
    assert any("aligned" in name for name in kernel.kernels(comparison.loaded.modules[0]))
    return comparison


@pytest.mark.parametrize("batch", [2, "n"])
@pytest.mark.parametrize(
    ("channels", "stride", "padding", "dilation"),
    [(3, 2, 1, 1), (3, 1, 0, 2), (17, 1, 1, 1), (16, 1, 1, 1)],
    ids=["few", "dilated", "odd", "given filter"],
)
def test_a_convolution_and_its_filter_gradient(batch, channels, stride, padding, dilation):
    build = GraphBuilder()
    batch = build.symbol(batch, typical=2) if batch == "n" else batch
    x = build.input("x", torch.bfloat16, (batch, channels, 7, 7))
    w = build.input("w", torch.bfloat16, (8, channels, 3, 3))
    side = (6 + 2 * padding - 2 * dilation) // stride + 1
    slope = build.input("slope", torch.bfloat16, (batch, 8, side, side))
    steps = [stride], [padding], [dilation]
    results = convolve(x, w, slope.shape, steps), filter_gradient(x, slope, w.shape, steps)
    aligned(build.finish(*results)).check(small_integers, tolerance=0, n=3)


@pytest.mark.parametrize(("rows", "columns"), [(16, 8), (5, 7), ("n", 7)])
def test_an_odd_sum(rows, columns):
    build = GraphBuilder()
    rows = build.symbol(rows, typical=16) if rows == "n" else rows
    a = build.input("a", torch.bfloat16, (2, rows, 67))
    product = a.matmul(build.input("b", torch.bfloat16, (67, columns)), torch.float32)
    comparison = aligned(build.finish(product))
    for n in 0, 3:
        comparison.check(small_integers, tolerance=0, n=n)


@pytest.mark.parametrize(("depth", "columns", "inner"), [(72, 11, "k"), (67, 16, "n")])
def test_a_variable_is_stored_with_its_even_axis_innermost(depth, columns, inner):
    build = GraphBuilder()
    x = build.input("x", torch.bfloat16, (1, depth))
    shape = (depth, columns) if inner == "k" else (columns, depth)
    w = build.variable("w", torch.bfloat16, shape).read()
    comparison = Comparison(build.finish(x.matmul(w if inner == "k" else w.T, "float32")), "triton")
    module = comparison.loaded.modules[0]
    (func,) = kernel.kernels(module).values()
    (contract,) = func.find(kernel.ContractOp)
    assert contiguous_axes(contract.rhs.owner, func.domain) == [inner]
    assert not ge.derived_variables(module)
    comparison.check(small_integers, tolerance=0)
