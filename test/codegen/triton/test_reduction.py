import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from helpers.kernel_text import layer_norm, parse_kernel


def statistics(rows, length, type, offset, typical=""):
    return parse_kernel(
        f"(%x: {type}[{rows}*{length}]) -> (%sums: {type}[{rows}], %maxs: {type}[{rows}], "
        f"%mins: {type}[{rows}]) reduction [d0 < {rows}, r0 < {length}] {typical}",
        f"%a = kernel.load %x at [{offset}] : {type}\n"
        + "".join(f'%{c} = kernel.reduce "{c}" %a : {type}\n' for c in ("sum", "max", "min"))
        + "".join(f"kernel.store %{c}s, %{c} at [d0]\n" for c in ("sum", "max", "min")),
    )


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("func", "shape", "sizes"),
    [
        (layer_norm(5, 384, "f32"), (5, 384), ()),
        (layer_norm("s0", 7, "f32", [4096]), (35, 7), [35]),
        (layer_norm("s0", "s1", "f32", [8, 32]), (3, 77), [3, 77]),
        (layer_norm(2, 9000, "f32"), (2, 9000), ()),
    ],
    ids=["resident", "many rows", "symbolic", "long"],
)
def test_layer_norm(run, func, shape, sizes, in_place):
    x, gain, bias = torch.randn(shape) + 3, torch.randn(shape[1]), torch.randn(shape[1])
    found = run(func, x, gain, bias, sizes=sizes, in_place=in_place)
    assert_close(found, functional.layer_norm(x, shape[1:], gain, bias).flatten())


@pytest.mark.parametrize(
    ("func", "sizes"),
    [
        (statistics(5, 37, "f32", "37*d0 + r0"), ()),
        (statistics(5, "s0", "f32", "s0*d0 + r0", "sizes [s0 = 8]"), [37]),
    ],
    ids=["resident", "looped"],
)
@pytest.mark.parametrize("misaligned", [False, True])
def test_nan_and_infinities_propagate(run, func, sizes, misaligned):
    x = torch.randn(5, 37)
    x[0, 35], x[1], x[2, 3], x[3] = math.nan, -math.inf, math.inf, -x[3].abs()
    found = run(func, x, sizes=sizes, misaligned=misaligned)
    assert_close(found, [x.sum(1), x.amax(1), x.amin(1)], equal_nan=True)


@pytest.mark.parametrize(
    ("type", "dtype"), [("i8", torch.int8), ("i64", torch.int64), ("f64", torch.float64)]
)
def test_columns(run, type, dtype):
    x = torch.randint(-100, -1, (300, 21)).to(dtype)
    found = run(statistics(21, 300, type, "21*r0 + d0"), x)
    assert_close(found, [x.sum(0, dtype=dtype), x.amax(0), x.amin(0)])


@pytest.mark.parametrize(
    ("func", "sizes"),
    [
        (statistics(3, 0, "f32", "r0"), ()),
        (statistics(3, "s0", "f32", "s0*d0 + r0", "sizes [s0 = 8]"), [0]),
    ],
    ids=["static", "symbolic"],
)
def test_an_empty_row_gives_the_identity(run, func, sizes):
    found = run(func, torch.empty(0), sizes=sizes)
    assert [t.tolist() for t in found] == [[value] * 3 for value in (0, -math.inf, math.inf)]


def test_several_axes_and_a_source_that_ignores_them(run):
    func = parse_kernel(
        "(%x: f32[4*3*s0], %y: f32[3]) -> (%sums: f32[3], %repeats: f32[3], %shares: f32[4*3*s0]) "
        "reduction [d0 < 3, r0 < 4, r1 < s0] sizes [s0 = 5]",
        """%a = kernel.load %x at [(3*r0 + d0)*s0 + r1] : f32
        %b = kernel.load %y at [d0] : f32
        %sum = kernel.reduce "sum" %a : f32
        %repeat = kernel.reduce "sum" %b : f32
        %share = arith.divf %a, %sum : f32
        kernel.store %sums, %sum at [d0]
        kernel.store %repeats, %repeat at [d0]
        kernel.store %shares, %share at [(3*r0 + d0)*s0 + r1]""",
    )
    x, y = torch.rand(4, 3, 11), torch.randn(3)
    sums = x.sum((0, 2), keepdim=True)
    assert_close(run(func, x, y, sizes=[11]), [sums.flatten(), 44 * y, (x / sums).flatten()])


@pytest.mark.parametrize(("last", "status"), [(9, 0), (10, 1)])
def test_a_check_inside_the_loop(run, last, status):
    func = parse_kernel(
        "(%x: f32[10], %ids: i64[s0]) -> (%out: f32[1]) reduction [r0 < s0] sizes [s0 = 8]",
        """%id = kernel.load %ids at [r0] : i64
        %valid = kernel.check "index" %id at [i0 - 1, 9] : i1
        %a = kernel.load %x, %id, %valid at [i0] : f32
        %sum = kernel.reduce "sum" %a : f32
        kernel.store %out, %sum at [0]""",
    )
    x, ids = torch.randn(10), torch.tensor([*[1, 5] * 20, last])
    assert_close(run(func, x, ids, sizes=[41])[0], x[ids[ids < 10]].sum())
    assert run.status == status


@pytest.mark.parametrize("taps", [3, 7])
@pytest.mark.parametrize("misaligned", [False, True])
def test_a_thread_sums_whole_windows(run, taps, misaligned):
    func = parse_kernel(
        f"(%x: f32[(s0 + {taps - 1})*{24 * (4 + taps)}], %w: f32[{24 * taps**2}]) -> "
        f"(%y: f32[120*s0]) reduction [d0 < s0, d1 < 5, d2 < 24, r0 < {taps}, r1 < {taps}] "
        "sizes [s0 = 4096]",
        f"%a = kernel.load %x at [{24 * (4 + taps)}*(d0 + r0) + 24*(d1 + r1) + d2] : f32\n"
        f"%b = kernel.load %w at [{24 * taps}*r0 + 24*r1 + d2] : f32\n"
        '%p = arith.mulf %a, %b : f32\n%s = kernel.reduce "sum" %p : f32\n'
        "kernel.store %y, %s at [120*d0 + 24*d1 + d2]",
    )
    assert (func.schedules[0].columns, func.schedules[0].unrolled) == (1, taps == 3)
    x, w = torch.randn(8 + taps, 4 + taps, 24), torch.randn(taps, taps, 24)
    expected = functional.conv2d(x.permute(2, 0, 1), w.permute(2, 0, 1)[:, None], groups=24)
    found = run(func, x, w, sizes=[9], misaligned=misaligned)
    assert_close(found, expected.permute(1, 2, 0).flatten())
