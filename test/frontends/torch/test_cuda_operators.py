"""The operators that only a CUDA trace contains, on CPU tensors.

PyTorch has no CPU kernel for them, so an answer shows that they were lowered.
"""

import pytest
import torch
from torch import randn
from torch.nn import functional as F
from torch.testing import assert_close

from helpers.evaluating import Evaluating

aten = torch.ops.aten


def flash(query, key, value, bias, causal, scale):
    return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal, scale=scale)[0]


def efficient(query, key, value, bias, causal, scale):
    operator = aten._scaled_dot_product_efficient_attention
    return operator(query, key, value, bias, False, 0.0, causal, scale=scale)[0]


def cudnn(query, key, value, bias, causal, scale):
    operator = aten._scaled_dot_product_cudnn_attention
    return operator(query, key, value, bias, False, 0.0, causal, scale=scale)[0]


def lowered(function, **settings):
    return Evaluating(strict=True).compile(function, fullgraph=True, **settings)


def heads(count, length, width):
    """As a model makes them: a view of a projection's result."""
    return randn(2, length, count, width).transpose(1, 2)


def check(operator, *, key_heads=4, keys=5, width=8, bias=None, causal=False, scale=None, **more):
    query, key, value = heads(4, 5, 8), heads(key_heads, keys, 8), heads(key_heads, keys, width)
    mask = torch.zeros(5, keys) if bias is None else bias
    if causal:
        mask = mask.masked_fill(~torch.ones(5, keys, dtype=torch.bool).tril(), -torch.inf)
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    assert_close(lowered(operator, **more)(query, key, value, bias, causal, scale), expected)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("operator", [flash, efficient, cudnn])
@pytest.mark.parametrize(
    "settings", [{"keys": 7}, {"causal": True, "scale": 0.7}, {"keys": 7, "dynamic": True}], ids=str
)
def test_attention(operator, settings):
    check(operator, **settings)


@pytest.mark.parametrize("operator", [flash, cudnn])
def test_grouped_heads(operator):
    check(operator, key_heads=2, causal=True)


@pytest.mark.parametrize("operator", [efficient, cudnn])
def test_a_bias_that_is_padded_and_expanded(operator):
    """That is how PyTorch hands a mask to these two."""
    bias = randn(2, 1, 5, 8)
    bias[0, :, :, 4:] = -torch.inf
    check(operator, keys=7, width=16, bias=bias[..., :7].expand(2, 4, 5, 7))


@pytest.mark.parametrize("operator", [efficient, cudnn])
def test_a_causal_mask_starts_at_the_first_key(operator):
    check(operator, keys=7, bias=randn(2, 4, 5, 7), causal=True)


def test_flash_attentions_mask_ends_at_the_last_key_and_is_refused():
    with pytest.raises(Exception, match="aligned with the last key"):
        check(flash, keys=7, causal=True)


def cudnn_batch_norm(x, weight, bias, mean, variance, training):
    return aten.cudnn_batch_norm(x, weight, bias, mean, variance, training, 0.2, 1e-3)[0]


def batch_norm(x, weight, bias, mean, variance, training):
    return F.batch_norm(x, mean, variance, weight, bias, training, 0.2, 1e-3)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_batch_norm(training, gradients):
    def observe(function):
        torch.manual_seed(0)
        leaves = [randn(x, requires_grad=gradients) for x in ((4, 3, 5, 6), (3,), (3,))]
        statistics = randn(3), torch.rand(3) + 0.5
        y = function(*leaves, *statistics, training)
        return y, statistics, torch.autograd.grad(y, leaves, randn(y.shape)) if gradients else ()

    backend = Evaluating(strict=True)
    assert_close(observe(backend.compile(cudnn_batch_norm, fullgraph=True)), observe(batch_norm))
    assert not backend.fallbacks
