"""Marks the nodes that a model computes with autocast switched off, and those of their gradients.

That is how a model says that it needs float32 there. An ATen graph has no other trace of it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, traceback
from torch.overrides import TorchFunctionMode

from transroad.frontends.torch.internals import pytree

_KEY = "transroad_autocast_off"


def has_autocast_off(node: Node) -> bool:
    return _KEY in node.meta.get("custom", ())


def open_autocasts() -> int:
    """How many `torch.autocast` blocks this thread is in, enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def marking_autocast(gm: GraphModule, outer: int) -> AbstractContextManager[object]:
    """Around the tracing of `gm`. It slows that down, so it is there only where it is needed."""
    graphs = (x.graph for x in gm.modules() if isinstance(x, GraphModule))
    targets = (getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes)
    is_needed = open_autocasts() > outer or any(name.endswith("_autocast") for name in targets)
    return AutocastMarks(outer) if is_needed else nullcontext()


class AutocastMarks(TorchFunctionMode):
    def __init__(self, outer: int):
        """`outer` counts the open blocks that are not the model's."""
        self._outer = outer

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self._is_off():
            return function(*args, **kwargs or {})
        earlier = _backward_nodes((args, kwargs))
        with traceback.annotate({_KEY: True}):
            result = function(*args, **kwargs or {})
        pending = _backward_nodes(result)
        while pending := pending - earlier - {None}:
            earlier |= pending
            for step in pending:
                _mark_backward(step)
            pending = {source for step in pending for source, _ in step.next_functions}
        return result

    def _is_off(self) -> bool:
        is_on = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        return not is_on and open_autocasts() > self._outer


def _backward_nodes(tree: Any) -> set[Any]:
    return {x.grad_fn for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)}


def _mark_backward(step: torch.autograd.graph.Node) -> None:
    stack = ExitStack()
    step.register_prehook(lambda _: stack.enter_context(traceback.annotate({_KEY: True})))
    step.register_hook(lambda *_: stack.close())
