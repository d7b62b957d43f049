"""Graphs of attention with its gradients, for both back ends."""

import torch

from helpers.graphs import Graph
from transroad.dialects.ge import compositions
from transroad.support.dtypes import DType
from transroad.support.index import axes


def gradients(m, j, k, n, dtype=DType.float32, causal=False, bias=None, heads=2):
    """The heads lie side by side in memory. `bias` takes the graph and gives a tensor."""
    graph = Graph()
    shapes = (m, heads, k), (j, heads, k), (j, heads, n), (m, heads, n)
    *operands, slope = (graph.tensor(*shape, dtype=dtype).transpose([1, 0, 2]) for shape in shapes)
    bias = bias and bias(graph, *(x.shape[-2] for x in operands[:2]))
    results = graph.attention(*operands, bias, 0.25, causal)
    found = compositions.attention_gradients(
        operands, results, slope, bias, 0.25, causal, [dtype] * 3
    )
    return graph.finish(*found)


def stored_bias(graph, m, j):
    return graph.tensor(m, j)


def bias_of_keys(graph, m, j):
    return graph.tensor(1, j)


def sliding_mask(graph, m, j):
    """Each query sees those of the 40 keys up to its own that are no padding."""
    query, key = axes(2)
    distance = graph.index([m, j], query - key)
    is_seen = (distance >= 0) & (distance < 40) & (graph.tensor(1, j) > -1)
    return is_seen.select(graph.full([], 0, DType.float32), -torch.inf)


def hiding(m, j):
    """Fills a stored bias so that whole rows, columns and blocks are hidden."""

    def fill(spec, shape):
        x = torch.randn(shape)
        if shape == [m, j]:
            x[0], x[:, 1], x[1, :-1], x[m // 2 :, j // 3 :] = (-torch.inf,) * 4
        return x

    return fill
