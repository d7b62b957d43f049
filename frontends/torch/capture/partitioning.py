"""Tells AOTAutograd what a backward pass is to compute again, so that it is not saved."""

from collections.abc import Collection

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from transroad.frontends.torch import nodes
from transroad.frontends.torch.nodes import aten


def recompute(graph: Graph, chosen: Collection[Node]) -> None:
    if chosen and not any(map(_has_effect, graph.nodes)):
        for node in chosen:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def _has_effect(node: Node) -> bool:
    """PyTorch refuses to recompute anything in a graph that has such a node."""
    is_allowed = node.target is aten.copy_.default or nodes.is_assertion(node)
    return nodes.is_work(node) and not is_allowed and node.is_impure(impure_random=False)
