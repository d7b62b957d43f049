"""What Triton's interpreter cannot show: rounding, races and the compiler's own assumptions."""

import re
from itertools import pairwise

import pytest
import torch

import transroad
from helpers.kernel_text import linear, parse_kernel
from transroad.codegen.triton import interpreter
from transroad.codegen.triton.compiler import compile_kernel, compile_variant
from transroad.codegen.triton.emitter import TritonKernel
from transroad.dialects import kernel
from transroad.support.target import SM90


def kernels_of(function, *inputs):
    torch.compiler.reset()
    backend = transroad.Backend(engine="triton")
    torch.compile(function, backend=backend)(*inputs)
    return [x for module in backend.report().modules for x in kernel.kernels(module).values()]


def test_a_scaled_softmax_subtracts_the_peak_from_the_rounded_product():
    (softmax,) = kernels_of(lambda x, y: ((x + y) * 0.3).softmax(1), *torch.ones(2, 4, 64))
    assert "fma.rn" not in compile_kernel(softmax, SM90).ptx


def test_no_warp_stores_in_place_before_all_have_loaded():
    def centre(m, x):
        m.copy_(0.9 * m + 0.1 * x.mean(1, keepdim=True))
        return x - m

    torch._dynamo.mark_dynamic(x := torch.ones(3, 5000), 1)
    *_, func = kernels_of(centre, torch.ones(3, 1), x)
    order = re.findall(r"ld\.global|st\.global|bar\.sync", compile_kernel(func, SM90).ptx)
    assert ("ld.global", "st.global") not in pairwise(order)
    assert order.count("st.global") > 1


def test_a_kernel_that_is_not_in_place_has_no_barrier():
    (func,) = kernels_of(lambda x: -x, torch.ones(4096))
    assert "bar.sync" not in compile_kernel(func, SM90).ptx


def test_neighbours_in_a_run_of_negative_numbers_are_each_divided():
    func = parse_kernel(
        "() -> (%out: i64[1048576]) pointwise [d0 < 1048576]",
        "%a = kernel.index at [d0 - 64] : i64\n%c = arith.constant 32 : i64\n"
        "%q = arith.divsi %a, %c : i64\nkernel.store %out, %q at [d0]",
    )
    pairs = re.findall(r"st\.global\.v2.*\{ (\S+), (\S+) \}", compile_kernel(func, SM90).ptx)
    assert pairs and all(first != second for first, second in pairs)


def test_rows_at_a_remainder_of_a_remainder_are_not_taken_to_be_aligned():
    func = parse_kernel(
        "(%x: f32[64]) -> (%out: f32[1048576]) reduction [d0 < 1048576, r0 < 16]",
        "%a = kernel.load %x at [(d0 mod 48) mod 32 + r0] : f32\n"
        '%sum = kernel.reduce "sum" %a : f32\nkernel.store %out, %sum at [d0]',
    )
    assert set(re.findall(r"ld\.global\S*", compile_kernel(func, SM90).ptx)) == {"ld.global.b32"}


def test_tf32_operands_are_rounded_to_nearest(run, monkeypatch):
    builder = interpreter.interpreter.InterpreterBuilder

    def as_tensor_cores(self, a, b, *rest, stock=builder.create_dot):
        for operand in (a, b):
            operand.data = (operand.data.view("i4") & ~0x1FFF).view("f4")
        return stock(self, a, b, *rest)

    monkeypatch.setattr(builder, "create_dot", as_tensor_cores)
    x = torch.full((16, 16), 1 - 2.0**-20)
    x[0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # CUDA's NaN
    x[1] = torch.inf
    y = run(linear(16, 16, 16, "f32", tf32=True), x, torch.ones(16, 16), torch.zeros(16))
    assert y[:16].isnan().all() and y[16:32].isinf().all() and (y[32:] == 16).all()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


SCATTERS = {
    "rows": (lambda t, at, x: t.index_add(0, at[:, 0], x), 40),
    "elements of columns": (lambda t, at, x: t.scatter_add(0, at, x), 40),
    "elements of rows": (lambda t, at, x: t.scatter_add(1, at[:5], x[:5]), 5),
    "overwritten rows": (lambda t, at, x: t.index_put((at[:, 0],), x), 40),
    "anywhere": (lambda t, at, x: t.index_put((at, at.flip(0)), x, accumulate=True), 1),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_deterministic_scatter_writes_each_place_from_one_thread_in_order(
    name, deterministic, monkeypatch
):
    (scatter, lanes), plans, emit = SCATTERS[name], [], TritonKernel.emit
    monkeypatch.setattr(
        TritonKernel, "emit", lambda plan, *rest: plans.append(plan) or emit(plan, *rest)
    )
    torch.manual_seed(0)
    inputs = torch.randn(5, 40), torch.randint(5, (9, 40)), torch.randn(9, 40) * 1e3
    torch.compiler.reset()
    got = torch.compile(scatter, backend=transroad.Backend(engine="triton"))(*inputs)
    assert torch.equal(got, scatter(*inputs))
    (plan,) = {plan for plan in plans if plan.func.colliding_stores()}
    assert plan.grid["i"].extent == lanes and plan.grid["step"].block == 1
    assert compile_variant(plan, None).threads == 32
