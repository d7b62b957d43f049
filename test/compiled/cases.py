"""A function for each kind of kernel, and its comparison with the reference engine."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import randint, randn
from torch.utils._pytree import tree_leaves

from helpers.torch_cases import floats
from transroad import Backend

LOOP, ATOMIC, MMA, WGMMA = "scf.for", "tt.atomic_rmw", "tt.dot", "ttng.warp_group_dot"
PIPELINED = "ttg.async_copy_global_to_local"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
TF32_TOLERANCE = 3e-3

bfloats = partial(floats, dtype=torch.bfloat16)


@dataclass(frozen=True)
class Case:
    function: Callable
    make_inputs: Callable[[], tuple]
    ops: tuple[str, ...]
    """What its GPU IR must hold at static sizes, or the case no longer covers what it is for."""
    tf32: bool

    def check(self, engine, dynamic=False, place=torch.clone):
        """Compares the results, and the inputs after. `place` copies each input for `engine`."""
        inputs = self.make_inputs()
        found = self._observe(engine, dynamic, [*map(place, inputs)])
        expected = self._observe("reference", dynamic, inputs)
        for ours, theirs in zip(found, expected, strict=True):
            tolerance = TF32_TOLERANCE if self.tf32 else TOLERANCES.get(theirs.dtype, 0)
            assert_close(ours, theirs, tolerance)

    def _observe(self, engine, dynamic, inputs):
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if self.tf32 else "ieee"
        try:
            backend = Backend(engine=engine, strict=True)
            compiled = torch.compile(
                self.function, backend=backend, dynamic=dynamic, fullgraph=True
            )
            return [x for x in tree_leaves((compiled(*inputs), inputs)) if x is not None]
        finally:
            matmul.fp32_precision = before


def assert_close(found, expected, tolerance):
    """`tolerance` is relative to the largest element."""
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance * expected.abs().max().item()
    )


CASES = {}


def case(make_inputs, *ops, tf32=False):
    def add(function):
        CASES[function.__name__] = Case(function, make_inputs, ops, tf32)
        return function

    return add


# Pointwise


@case(floats((7, 11, 13), (11, 1)))
def broadcast(x, y):
    return F.gelu(x * y) + y.tanh()


@case(bfloats((70, 45), (45, 70)))
def transpose(x, y):
    return (x.T + y).contiguous()


@case(floats((5, 33), (5, 20)))
def padding_and_concatenation(x, y):
    return F.pad(torch.cat([x, y.flip(1)], 1), (2, 1, 1, 0), value=7).roll(3, 1)


# Reductions


@case(floats((37, 100), (100,), (100,)))
def resident_layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


@case(floats((3, 9001)), LOOP)
def looped_softmax(x):
    return x.softmax(1)


@case(bfloats((301, 50)))
def reduction_of_columns(x):
    return x.sum(0), x.amax(0)


@case(floats((6, 77)))
def argmax(x):
    return x.argmax(1)


@case(floats((64, 1024)))
def split_sum(x):
    return x.square().sum()


@case(floats((20011,)))
def split_sum_of_a_prime_length(x):
    return x.square().sum()


# Contractions


@case(floats((120, 150), (60, 150), (60,)), PIPELINED)
def float32_linear(x, weight, bias):
    return F.linear(x, weight, bias).relu()


@case(floats((70, 200), (200, 40)), PIPELINED, WGMMA, tf32=True)
def tf32_matmul(x, y):
    return x @ y


@case(bfloats((250, 328), (120, 328), (120,)), PIPELINED, WGMMA)
def bfloat16_linear(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


@case(bfloats((250, 1032), (1032, 248)), PIPELINED, WGMMA)
def long_bfloat16_matmul(x, y):
    return x @ y


@case(bfloats((250, 208), (144, 208), (144,)), PIPELINED, WGMMA)
def aligned_linear(x, weight, bias):
    return F.linear(x, weight, bias)


@case(floats((3, 37, 141), (3, 141, 21), dtype=torch.float16), WGMMA)
def batched_matmul_of_odd_sizes(x, y):
    return x @ y


@case(bfloats((2, 400), (50, 400)), PIPELINED, MMA)
def two_row_linear(x, weight):
    return F.linear(x, weight)


@case(bfloats((1, 2200), (10, 2200)), LOOP)
def one_row_linear(x, weight):
    return F.linear(x, weight)


@case(bfloats((2, 24, 9, 11), (24, 1, 3, 3)))
def unrolled_windows(x, filters):
    return F.conv2d(x, filters, padding=1, groups=24)


@case(bfloats((580, 16), (16, 520)), WGMMA)
def banded_matmul(x, y):
    return x @ y


@case(bfloats((2, 16, 9, 11), (24, 16, 3, 3)), WGMMA)
def convolution(x, weight):
    return F.conv2d(x, weight, stride=2, padding=1)


@case(bfloats((1, 3, 48, 48), (56, 3, 7, 7)), PIPELINED, WGMMA)
def convolution_of_three_channels(x, weight):
    return F.conv2d(x, weight, stride=2, padding=3)


@case(bfloats((69, 243), (243, 256)), PIPELINED, WGMMA)
def matmul_of_a_misaligned_operand(x, y):
    return x @ y


# Attention


@case(bfloats((1, 4, 150, 64), (1, 2, 150, 64), (1, 2, 150, 64)), PIPELINED, WGMMA)
def grouped_causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@case(bfloats(*[(1, 1, 520, 16)] * 3), PIPELINED, WGMMA)
def long_causal_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@case(bfloats((1, 6, 1, 256), (1, 2, 70, 256), (1, 2, 70, 256)), MMA)
def grouped_decoding_of_wide_heads(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


@case(floats((1, 2, 70, 24), (1, 2, 45, 24), (1, 2, 45, 24), (70, 45)), LOOP)
def biased_attention(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias)


@case(lambda: (*bfloats((2, 2, 1, 32), (2, 2, 200, 32))(), torch.tensor([70, 199])), LOOP)
def attention_over_a_padded_cache(q, cache, lengths):
    mask = torch.arange(cache.shape[2]) < lengths.view(-1, 1, 1, 1)
    return F.scaled_dot_product_attention(q, cache, cache, mask)


def attention_gradients(q, k, v, slope, bias=None, causal=False):
    aten = torch.ops.aten
    results = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(slope, q, k, v, *results, 0.0, causal, attn_mask=bias)


@case(bfloats((1, 2, 150, 64), *[(1, 1, 150, 64)] * 2, (1, 2, 150, 64)), PIPELINED, WGMMA)
def grouped_causal_attention_gradients(q, k, v, slope):
    return attention_gradients(q, k, v, slope, causal=True)


@case(bfloats(*[(1, 1, 520, 16)] * 4), PIPELINED, WGMMA)
def long_causal_attention_gradients(q, k, v, slope):
    return attention_gradients(q, k, v, slope, causal=True)


@case(floats((1, 2, 70, 24), *[(1, 2, 45, 24)] * 2, (1, 2, 70, 24), (70, 45)), LOOP)
def biased_attention_gradients(q, k, v, slope, bias):
    return attention_gradients(q, k, v, slope, bias)


@case(lambda: (*bfloats(*[(1, 1, 140, 32)] * 4)(), randn(140)), LOOP)
def attention_gradients_under_a_computed_mask(q, k, v, slope, tokens):
    positions = torch.arange(q.shape[2])
    is_seen = (positions <= positions[:, None]) & (tokens > -1)
    return attention_gradients(q, k, v, slope, torch.where(is_seen, q.new_zeros(()), -torch.inf))


# Indices, which are checked


@case(lambda: (randn(11, 70), randint(11, (3, 9))))
def embedding(table, ids):
    return F.embedding(ids, table)


@case(lambda: (randn(11, 70), randint(11, (30,)), randn(30, 70)), ATOMIC)
def accumulating_scatter(x, ids, rows):
    return x.index_add(0, ids, rows)


@case(lambda: (randn(3, 1024), torch.tensor([2, 0, 2]), randn(3, 1024)), ATOMIC)
def accumulating_scatter_of_long_rows(x, ids, rows):
    return x.index_add(0, ids, rows)


# Updates in place


@case(lambda: (randn(2, 20, 70), torch.tensor([19, 0, 7]), randn(2, 3, 70)))
def scatter_in_place(cache, positions, rows):
    cache.index_copy_(1, positions, rows)


@case(floats((9, 100), (9, 100), (9, 100)))
def momentum_in_place(weight, momentum, gradient):
    weight.sub_(momentum.mul_(0.9).add_(gradient), alpha=0.1)


@case(floats((3, 1), (3, 9001)), LOOP)
def running_mean_in_place(mean, x):
    mean.copy_(0.9 * mean + 0.1 * x.mean(1, keepdim=True))
    return x - mean


@case(bfloats((120, 104), (120, 136), (136, 104)), WGMMA)
def matmul_in_place(total, x, y):
    total.add_(x @ y)


@case(bfloats((224, 176), (208, 224), (208, 176)), WGMMA)
def aligned_matmul_in_place(total, x, y):
    total.add_(x.T @ y)


@case(floats((3, 700)))
def shift_in_place(x):
    x[:, 2:] = x[:, :-2].clone()


# Sorts and experts


@case(floats((5, 40), (3000,)))
def ranking_and_pruning(x, y):
    return x.sort(1), y.topk(3)


@case(lambda: (randn(9, 33), randint(9, (20, 33)), randn(20, 33)))
def scatter_of_maxima(x, rows, y):
    return x.scatter_reduce(0, rows, y, "amax"), rows << 3 >> rows


@case(lambda: (*bfloats((96, 64), (3, 64, 48))(), torch.tensor([5, 5, 96], dtype=torch.int32)))
def grouped_matmul(x, weights, ends):
    return F.grouped_mm(x, weights, offs=ends)
