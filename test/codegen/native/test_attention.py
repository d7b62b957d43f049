import pytest
import torch

from helpers.graphs import Graph
from transroad.support.dtypes import DType


def attention(m, j, k, n, dtype=DType.float32, causal=False, biased=False):
    """Two heads, which lie side by side in memory."""
    graph = Graph()
    shapes = (m, 2, k), (j, 2, k), (j, 2, n)
    operands = (graph.tensor(*shape, dtype=dtype).transpose([1, 0, 2]) for shape in shapes)
    bias = graph.tensor(m, j) if biased else None
    return graph.finish(*graph.attention(*operands, bias, 0.25, causal))


@pytest.mark.parametrize("causal", [False, True])
def test_symbolic_lengths(check, causal):
    lengths = (1, 1), (2, 203), (7, 193), (410, 31), (205, 400), (3, 0), (0, 3)
    module = attention("m", "j", 20, 19, causal=causal, biased=True)
    check(module, [{"m": m, "j": j} for m, j in lengths])


@pytest.mark.parametrize(
    "shape", [(13, 200, 70, 70), (5, 3, 1, 1), (1, 1, 32, 32), (0, 3, 4, 4)], ids=str
)
def test_static_sizes(check, shape):
    check(attention(*shape))


@pytest.mark.parametrize("dtype", [DType.bfloat16, DType.float16], ids=str)
def test_narrow_floats(check, dtype):
    check(attention(6, 35, 16, 16, dtype), tolerance=1e-2)


def test_masked_rows_and_special_values(check):
    bias = torch.zeros(7, 200)
    bias[0] = -torch.inf  # sees no key
    bias[1, :-1] = -torch.inf  # sees none until the last block
    bias[2, 100:] = torch.finfo().min
    bias[3, 195] = 500.0
    bias[4, 50], bias[5, 197] = torch.nan, torch.nan

    def fill(spec, shape):
        return bias if shape == [7, 200] else torch.randn(shape)

    check(attention(7, 200, 8, 8, biased=True), fill=fill, tolerance=1e-5)


@pytest.mark.parametrize("seen", [0, 1, 32, 33, 199])
def test_keys_that_are_hidden_at_the_end(check, seen):
    def fill(spec, shape):
        x = torch.randn(shape)
        if shape == [20, 200]:
            x[:, seen:] = -torch.inf
        return x

    check(attention(20, 200, 8, 8, biased=True), fill=fill)
