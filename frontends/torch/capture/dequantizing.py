"""A backward pass dequantizes a weight again, so that the forward pass saves no float copy."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from transroad.frontends.torch import nodes
from transroad.frontends.torch.capture.partitioning import recompute
from transroad.frontends.torch.nodes import aten, example

_ARITHMETIC = (aten._to_copy.default, aten.clone.default, aten.sub.Tensor, aten.mul.Tensor)


def recompute_weights(graph: Graph, inputs: Sequence[Node]) -> None:
    """Marks the casts, views and arithmetic that lead from int8 or uint8 `inputs` to floats."""
    weights = {*inputs} - nodes.mutated_inputs(graph)
    from_codes = {x for x in weights if _has_bytes(example(x))}
    if not from_codes:
        return
    for node in graph.nodes:
        is_cheap = node.target in _ARITHMETIC or nodes.is_view(node)
        if is_cheap and isinstance(example(node), Tensor) and _takes_only(node, weights):
            weights.add(node)
            if not from_codes.isdisjoint(node.all_input_nodes):
                from_codes.add(node)
    recompute(graph, from_codes - {*inputs})


def _has_bytes(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int8, torch.uint8)


def _takes_only(node: Node, tensors: set[Node]) -> bool:
    return all(x in tensors or not nodes.gives_tensors(x) for x in node.all_input_nodes)
