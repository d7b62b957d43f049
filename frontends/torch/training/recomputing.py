"""What `torch.utils.checkpoint` wraps is computed again in the backward pass, and not kept.

While PyTorch traces, a checkpoint does nothing. So its nodes are marked, and copied afterwards.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, traceback
from torch.overrides import TorchFunctionMode

from transroad.frontends.torch import internals, nodes
from transroad.frontends.torch.nodes import example

_CHECKPOINT, _BACKWARD = "transroad_checkpoint", "transroad_backward"


class CheckpointMarks(TorchFunctionMode):
    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (key := internals.current_checkpoint()):
            return function(*args, **kwargs or {})
        with traceback.annotate({_CHECKPOINT: self._numbers.setdefault(key, len(self._numbers))}):
            return function(*args, **kwargs or {})


def marking_backward() -> AbstractContextManager[object]:
    return traceback.annotate({_BACKWARD: True})


def recompute_checkpoints(graph: Graph, state_count: int) -> None:
    """The first `state_count` inputs are the model's own tensors, and the rest its batch."""
    checkpoints: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        number = node.meta.get("custom", {}).get(_CHECKPOINT)
        if number is not None and not _is_backward(node):
            checkpoints[number].append(node)
    if checkpoints:
        activations = _activations(graph, state_count)
        for members in checkpoints.values():
            _recompute(graph, members, activations)


def _is_backward(node: Node) -> bool:
    return _BACKWARD in node.meta.get("custom", ())


def _activations(graph: Graph, state_count: int) -> set[Node]:
    """The floats of the batch, and those that come from both it and the model. No mask is one."""
    inputs = graph.find_nodes(op="placeholder")
    from_state, from_batch = {*inputs[:state_count]}, {*inputs[state_count:]}
    for node in graph.nodes:
        for found in (from_state, from_batch):
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
    candidates = (from_state & from_batch) | {*inputs[state_count:]}
    return {
        x for x in candidates if isinstance(example(x), Tensor) and example(x).is_floating_point()
    }


def _recompute(graph: Graph, members: Sequence[Node], activations: Collection[Node]) -> None:
    inside = {*members}
    dropped = {x for x in members if _may_drop(x, inside)}
    users = {user for x in dropped for user in x.users if _is_backward(user)}
    needed = {x for user in users for x in user.all_input_nodes} & dropped
    for node in reversed(members):
        if node in needed:
            needed |= dropped.intersection(node.all_input_nodes)
    if not needed:
        return
    copies: dict[Node, Node] = {}

    def again(node: Node) -> Node:
        if node not in copies and node in activations:
            copies[node] = graph.call_function(nodes.barrier, (node,))
            with internals.fake_mode_of(example(node)):
                copies[node].meta["val"] = example(node).clone()
        return copies.get(node, node)

    with graph.inserting_before(min(users)):
        for node in filter(needed.__contains__, members):
            copies[node] = graph.node_copy(node, again)
    for user in users:
        for node in needed.intersection(user.all_input_nodes):
            user.replace_input_with(node, copies[node])


def _may_drop(node: Node, inside: Collection[Node]) -> bool:
    """Random numbers are kept, and so is what the checkpoint returns."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(
        nodes.producer(node).target, "tags", ()
    )
    is_returned = any(
        not (x in inside or _is_backward(x) or nodes.is_size_query(x)) for x in node.users
    )
    return nodes.gives_tensors(node) and not is_random and not is_returned
