"""Random layers at sizes that reach the large tiles, which are too slow to interpret."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import transroad
from benchmarks.accuracy import max_error

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ROUNDED = {"int8": 2e-4, "int4": 2e-4, "fp8": 1e-2}
"""What rounding float32 activations may cost."""


class Layer(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x, y=None, z=None):
        return self.function(self.inner(x) if self.inner else x, y, z)


def side(draw, *sizes):
    return max(draw.choice(sizes) + draw.choice([0, 0, 0, 0, 8, -16, 1, -3]), 1)


def linear(draw):
    rows = draw.choice([1, 1, 1, 2, 16, 17, 200, 3000, 9000, 20_000])
    depth, columns = side(draw, 16, 96, 320, 1024, 2304, 4608), side(draw, 32, 96, 768, 2048)
    epilogues = (lambda x, y, _: x), (lambda x, y, _: F.gelu(x)), (lambda x, y, _: x.relu() + y)
    inner = nn.Linear(depth, columns, bias=draw.random() < 0.5)
    return Layer(draw.choice(epilogues), inner), [(rows, depth), (rows, columns)]


def convolution(draw):
    channels, taps = draw.choice([3, 8, 19, 32, 96, 256]), draw.choice([1, 3, 3, 5, 7])
    groups = draw.choice([1, channels])
    filters = channels * draw.choice([1, 1, 2]) if groups > 1 else side(draw, 32, 64, 256)
    inner = nn.Conv2d(channels, filters, taps, draw.choice([1, 2]), taps // 2, groups=groups)
    pools = (
        lambda x, *_: x.relu(),
        lambda x, *_: F.max_pool2d(x, 3, 2, 1),
        lambda x, *_: F.avg_pool2d(x, 2),
        lambda x, *_: x.mean((2, 3)),
    )
    shape = draw.choice([1, 5, 32]), channels, draw.randint(7, 60), draw.randint(7, 60)
    return Layer(draw.choice(pools), inner), [shape]


def attention(draw):
    batch, width = draw.choice([1, 3, 40]), draw.choice([16, 32, 64, 80, 128, 256])
    queries, keys = (draw.choice([1, 9, 16, 128, 197, 600]) for _ in range(2))
    mask = draw.choice(["none", "causal", "keys"])

    def attend(query, key, value):
        seen = (torch.arange(keys, device=key.device) % 5 != 1)[None] if mask == "keys" else None
        return F.scaled_dot_product_attention(query, key, value, seen, is_causal=mask == "causal")

    return Layer(attend), [(batch, 8, n, width) for n in (queries, keys, keys)]


def check(seed, place):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kind, dtype = draw.choice([linear, linear, convolution, attention]), draw.choice([*TOLERANCES])
    layer, shapes = kind(draw)
    layer = layer.to(place, dtype).eval()
    inputs = [torch.randn(shape, dtype=dtype, device=place) for shape in shapes]
    precision = draw.choice([None, None, "int8", "int4", "fp8"]) if kind is linear else None
    is_trained = precision is None and draw.random() < 0.3
    exact, wide = copy.deepcopy(layer).double(), [x.double().requires_grad_() for x in inputs]
    with transroad.Session(place, precision=precision, keep_master=not precision) as session:
        if is_trained:
            run = torch.compile(layer, backend="transroad", dynamic=draw.random() < 0.3)
            inputs[0].requires_grad_()
        else:
            run = session.add_graph(layer)
        found = [[run(*inputs) for _ in range(3)][-1]]  # from the second call on, a CUDA graph
        if precision:
            exact.load_state_dict(session.state_dict())
    expected = [exact(*wide)]
    if is_trained and kind is attention:  # elsewhere, a rounding may move a ReLU's or a pool's mask
        slopes = torch.randn_like(found[0])
        found += torch.autograd.grad(found[0], inputs[0], slopes)
        expected += torch.autograd.grad(expected[0], wide[0], slopes.double())
    tolerance = max(TOLERANCES[dtype], ROUNDED.get(precision, 0))
    for ours, theirs in zip(found, expected, strict=True):
        allowed = tolerance * max(theirs.abs().max().item(), 0.1)
        told = f"{kind.__name__} of {shapes}, {layer.inner}, {dtype}, {precision}"
        assert max_error(ours.double(), theirs) <= allowed, told


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_a_random_layer(seed):
    check(seed, "cuda")
