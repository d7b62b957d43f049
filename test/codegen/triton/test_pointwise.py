"""Index expressions, masks and checks, in kernels that do nothing else."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from helpers.kernel_text import add_bias, parse_kernel
from transroad.dialects import kernel
from transroad.support.index import evaluate


@pytest.mark.parametrize("misaligned", [False, True])
@pytest.mark.parametrize("sizes", [(3, 7), (32, 16), (1, 1), (0, 5), (5, 0)])
def test_symbolic_sizes(run, sizes, misaligned):
    x, bias = torch.randn(sizes).bfloat16(), torch.randn(sizes[1]).bfloat16()
    found = run(add_bias("s0", "s1", "bf16", (8, 32)), x, bias, sizes=sizes, misaligned=misaligned)
    assert found.equal((x + bias).flatten())


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1)])
def test_degenerate_static_sizes(run, shape):
    x, bias = torch.randn(shape), torch.randn(shape[1])
    assert run(add_bias(*shape, "f32"), x, bias).equal((x + bias).flatten())


def test_no_axes(run):
    func = parse_kernel(
        "(%x: f32[3]) -> (%out: f32[1]) pointwise []",
        "%a = kernel.load %x at [2] : f32\nkernel.store %out, %a at [0]",
    )
    assert run(func, torch.tensor([1.0, 2.0, 3.0])).item() == 3


@pytest.mark.parametrize("misaligned", [False, True])
def test_division_floors(run, misaligned):
    expressions = [
        "(5 - d0) floordiv 4",
        "(d1 - 3*d0) mod 8",
        "(d0 - 2*d1) floordiv s0",
        "(-9 - d1) mod s0 + (d0 + d1) floordiv 3",
        "-7 floordiv s0",
        "d0 * d1 mod (d1 + 1)",
        "(i0 + d1) floordiv 4 + i0 mod s0",
        "s0 * s0",
    ]
    outputs = ", ".join(f"%out{n}: i64[13*32]" for n in range(len(expressions)))
    func = parse_kernel(
        f"(%x: i64[13]) -> ({outputs}) pointwise [d0 < 13, d1 < 32] sizes [s0 = 5]",
        "%i = kernel.load %x at [d0] : i64\n"
        + "".join(f"%v{n} = kernel.index %i at [{e}] : i64\n" for n, e in enumerate(expressions))
        + "".join(
            f"kernel.store %out{n}, %v{n} at [32*d0 + d1]\n" for n in range(len(expressions))
        ),
    )
    loaded = [*range(-6, 6), -(1 << 40)]
    found = run(func, torch.tensor(loaded), sizes=[3], misaligned=misaligned)
    for op, values in zip(func.find(kernel.ApplyOp), found, strict=True):
        points = itertools.product(range(13), range(32))
        points = ({"d0": a, "d1": b, "s0": 3, "i0": loaded[a]} for a, b in points)
        assert values.tolist() == [evaluate(op.expressions[0], point) for point in points]


def test_an_index_past_32_bits_is_exact(run):
    func = parse_kernel(
        "() -> (%out: i64[9]) pointwise [d0 < 9] sizes [s0 = 2]",
        "%v = kernel.index at [d0 * s0 * s0 floordiv 7] : i64\nkernel.store %out, %v at [d0]",
    )
    assert run(func, sizes=[40_000]).tolist() == [n * 40_000**2 // 7 for n in range(9)]


def test_transpose(run):
    func = parse_kernel(
        "(%x: f32[3*70*37]) -> (%out: f32[3*70*37]) pointwise [d0 < 3, d1 < 37, d2 < 70]",
        """%a = kernel.load %x at [2590*d0 + 37*d2 + d1] : f32
        kernel.store %out, %a at [2590*d0 + 70*d1 + d2]""",
    )
    x = torch.randn(3, 70, 37)
    assert run(func, x).equal(x.mT.flatten())


def test_masks_give_zero_and_skip_stores(run):
    func = parse_kernel(
        "(%x: f32[5], %one: f32[1]) -> (%padded: f32[9], %cropped: f32[5], %at: i64[9], "
        "%box: f32[9]) pointwise [d0 < 9]",
        """%inside = kernel.within at [d0 - 2, 5] : i1
        %a = kernel.load %x, %inside at [d0 - 2] : f32
        %b = kernel.load %one, %inside at [0] : f32
        %index = kernel.index %inside at [d0] : i64
        kernel.store %padded, %a at [d0]
        kernel.store %cropped, %a, %inside at [d0 - 2]
        kernel.store %at, %index at [d0]
        kernel.store %box, %b at [d0]""",
    )
    x = torch.randn(5)
    padded = [torch.nn.functional.pad(t, (2, 2)) for t in (x, torch.arange(2, 7), torch.ones(5))]
    assert_close(run(func, x, torch.ones(1)), [padded[0], x, *padded[1:]])


GATHER = parse_kernel(
    "(%table: f32[s0*6], %ids: i64[5], %used: i1[5]) -> (%out: f32[30]) "
    "pointwise [d0 < 5, d1 < 6] sizes [s0 = 4]",
    """%id = kernel.load %ids at [d0] : i64
    %is_used = kernel.load %used at [d0] : i1
    %past_the_end = kernel.check "index" at [d0, 5] : i1
    %valid = kernel.check "index" %id, %is_used at [i0, s0] : i1
    %unused = kernel.check "division" at [s0, 9] : i1
    %row = kernel.load %table, %id, %valid at [6*i0 + d1] : f32
    kernel.store %out, %row at [6*d0 + d1]""",
)


@pytest.mark.parametrize(
    ("rows", "index", "is_used", "status"),
    [
        (4, 3, True, 0),
        (4, 4, True, 2),
        (4, -1, True, 2),
        (4, 1 << 32, True, 2),
        (4, 7, False, 0),
        (9, 0, True, 3),
    ],
)
def test_checks_report_their_number(run, rows, index, is_used, status):
    table, ids = torch.randn(rows, 6), torch.tensor([2, 0, index, 1, 3])
    used = torch.tensor([True, True, is_used, True, True])
    found = run(GATHER, table, ids, used, sizes=[rows])
    valid = used & (ids >= 0) & (ids < rows)
    assert run.status == status
    assert found.equal((table[ids * valid] * valid[:, None]).flatten())
