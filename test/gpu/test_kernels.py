"""Each kind of kernel at sizes that no tile divides, and what only compiled code can get wrong.

The sanitizers run this file. Eager's answers come from the CPU, so they see few kernels but ours.
"""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import transroad
from benchmarks.accuracy import max_error, tolerance


def on_triton(function, **settings):
    options = {"engine": "triton", "strict": True}
    return torch.compile(function, backend="transroad", options=options, **settings)


def causal_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


KINDS = {
    "pointwise": (lambda x, y: (x + y.T).tanh(), [(67, 131), (131, 67)]),
    "layer_norm": (lambda x, w: F.layer_norm(x, w.shape, w), [(19, 1031), (1031,)]),
    "long_softmax": (lambda x: x.softmax(1) * 1000, [(3, 50_257)]),
    "column_sums": (lambda x: x.sum(0), [(2053, 37)]),
    "linear": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(197, 264), (136, 264), (136,)]),
    "one_row": (F.linear, [(1, 577), (259, 577)]),
    "depthwise": (
        lambda x, w: F.conv2d(x, w, padding=1, groups=24),
        [(3, 24, 9, 11), (24, 1, 3, 3)],
    ),
    "pooling": (lambda x: F.max_pool2d(x, 3, 2, 1), [(3, 19, 23, 21)]),
    "attention": (causal_attention, [(1, 4, 131, 64), (1, 2, 131, 64), (1, 2, 131, 64)]),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), [(2, 19, 13, 11), (21, 19, 3, 3)]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_kernel(place, kind, dtype):
    function, shapes = KINDS[kind]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    found, expected = on_triton(function)(*(x.to(place) for x in inputs)), function(*inputs)
    assert max_error(found.cpu(), expected) <= tolerance(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [264, 1032])
def test_a_persistent_product(depth):
    def function(x, w, b):
        return F.gelu(F.linear(x, w, b))

    shapes = (2500, depth), (2040, depth), (2040,)
    inputs = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    compiled, expected = on_triton(function, dynamic=False), function(*inputs)
    for _ in range(2):
        found = compiled(*(x.cuda() for x in inputs))
        assert max_error(found.cpu(), expected) <= tolerance(expected)


@pytest.mark.gpu
def test_attention_under_an_expanded_mask_is_one_kernel():
    """PyTorch's own kernels refuse such a mask, and leave it to plain math."""

    def function(x, rows):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=rows.expand(2, 1, 70, 70))

    inputs = torch.randn(2, 3, 70, 32, dtype=torch.bfloat16), torch.ones(70, 1, dtype=torch.bool)
    with torch.no_grad(), transroad.profile() as profile:
        found = on_triton(function)(*(x.cuda() for x in inputs))
    assert not [row.name for row in profile.rows if row.name.startswith("matmul")]
    assert max_error(found.cpu(), expected := function(*inputs)) <= tolerance(expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_equal_numbers_have_no_variance(place, dynamic):
    x = (100 * torch.randn(64)).repeat(1000, 1).to(place)
    assert not on_triton(lambda x: x.var(0, correction=0), dynamic=dynamic)(x).any()


def test_rows_are_gathered_and_added_back(place):
    def function(table, ids):
        return table.index_add(0, ids, table[ids.flip(0)])

    table, ids = torch.randint(-3, 4, (37, 45)).float(), torch.randint(37, (301,))
    assert_close(on_triton(function)(table.to(place), ids.to(place)).cpu(), function(table, ids))


@pytest.mark.dry_run
def test_a_scaled_softmax_of_a_row_that_is_all_masked(place):
    """A fused multiply-add would subtract the rounded maximum from a product that is not."""

    def function(x, mask):
        return ((x + mask) * 0.3).softmax(-1)

    x, mask = torch.randn(4, 100), torch.zeros(4, 100)
    mask[1] = torch.finfo(torch.float32).min
    assert_close(on_triton(function)(x.to(place), mask.to(place)).cpu(), function(x, mask))


@pytest.mark.dry_run
def test_a_value_of_a_row_is_updated_in_place(place):
    """Every warp loads it and one stores it. The window is narrow, so there are many rows."""

    def function(x, m):
        m.copy_(0.9 * m + 0.1 * x.mean(1, keepdim=True))
        return x - m

    fast, rows = on_triton(function, dynamic=True), 2000 if place == "cuda" else 3
    for length in (1001, 5003):
        x, m = torch.randn(rows, length), torch.randn(rows, 1)
        ours = m.to(place, copy=True)
        assert_close(fast(x.to(place), ours).cpu(), function(x, m))
        assert_close(ours.cpu(), m)
