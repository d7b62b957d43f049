import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from helpers.kernel_text import attention
from transroad.dialects.kernel.gpu_schedules import FlashAttention


def operands(batch, heads, m, j, k, n, dtype=torch.float32):
    shapes = (m, heads, k), (j, heads, k), (j, heads, n)
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def expected(query, key, value, bias=None, causal=False):
    query, key, value = (tensor.transpose(1, 2).float() for tensor in (query, key, value))
    scores = 0.25 * query @ key.mT + (0 if bias is None else bias[:, None])
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
    is_fully_masked = (scores == -math.inf).all(-1, keepdim=True)
    mixed = scores.softmax(-1).masked_fill(is_fully_masked, 0) @ value
    log_sum_exp = scores.logsumexp(-1).masked_fill(is_fully_masked[..., 0], 0)
    return [mixed.transpose(1, 2).flatten(), log_sum_exp.flatten()]


@pytest.mark.parametrize(
    ("shape", "causal"),
    [
        ((2, 3, 70, 45, 20, 12), False),
        ((1, 2, 70, 100, 8, 8), True),
        ((1, 1, 1, 33, 70, 70), False),
        ((1, 2, 3, 0, 4, 4), False),
    ],
    ids=["ragged", "causal", "one query of wide heads", "no keys"],
)
def test_static_sizes(run, shape, causal):
    tensors = operands(*shape)
    found = run(attention(*shape, "f32", causal=causal), *tensors)
    assert_close(found, expected(*tensors, causal=causal))


@pytest.mark.parametrize("misaligned", [False, True])
@pytest.mark.parametrize("sizes", [(2, 70, 70), (1, 5, 0)])
def test_symbolic_sizes_in_bfloat16(run, sizes, misaligned):
    batch, m, j = sizes
    tensors = [*operands(batch, 2, m, j, 32, 32, torch.bfloat16), torch.randn(sizes).bfloat16()]
    func = attention("s0", 2, "s1", "s2", 32, 32, "bf16", (8, 128, 128), biased=True, causal=True)
    mixed, log_sum_exp = run(func, *tensors, sizes=sizes, misaligned=misaligned)
    wanted = expected(*tensors, causal=True)
    assert_close(mixed.float(), wanted[0], rtol=1e-2, atol=1e-2)
    assert_close(log_sum_exp, wanted[1])


@pytest.mark.parametrize(("m", "j", "rows", "keys"), [(70, 100, 16, 32), (100, 40, 32, 16)])
def test_peeled_blocks_from_last_to_first(run, m, j, rows, keys):
    shape = (1, 2, m, j, 16, 16)
    tensors, func = operands(*shape), attention(*shape, "f32", causal=True)
    plain = FlashAttention(warps=4, stages=2, m=rows, n=16, k=16, j=keys)
    func.schedules = (replace(plain, peeled=True, last_first=True),)
    assert_close(run(func, *tensors), expected(*tensors, causal=True))


def test_masked_rows_and_special_values(run):
    shape, bias = (1, 1, 7, 70, 16, 16), torch.zeros(1, 7, 70)
    bias[0, 0] = -math.inf  # sees no key, and gives zeros
    bias[0, 1, :-1] = -math.inf  # sees none until the last block
    bias[0, 2] = torch.finfo().min  # sees every key alike
    bias[0, 3, 40:] = torch.finfo().min
    bias[0, 4, 50], bias[0, 5, 3] = math.nan, math.inf
    tensors = [*operands(*shape), bias]
    mixed, _ = run(attention(*shape, "f32", biased=True), *tensors)
    assert_close(mixed, expected(*tensors)[0], equal_nan=True)
    assert not mixed[:16].any()
