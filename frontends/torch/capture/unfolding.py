"""Traces `unfold` as other views where it can, and otherwise refuses a write through it.

PyTorch traces such a write as a sum over the windows, which zeroes what none of them covers.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from transroad.frontends.torch.internals import pytree, version_of
from transroad.frontends.torch.nodes import aten
from transroad.support.errors import CaptureFault

_UNFOLD = ("unfold", Tensor.unfold, aten.unfold, aten.unfold.default)


def plain_unfolds(gm: GraphModule) -> AbstractContextManager[object]:
    return (
        _UnfoldMode() if any(node.target in _UNFOLD for node in gm.graph.nodes) else nullcontext()
    )


class _UnfoldMode(TorchFunctionMode):
    def __init__(self) -> None:
        self._unwritable: dict[int, Tensor] = {}
        """PyTorch's own windows and the views of them, by identity."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        targets = [x for x in pytree.tree_leaves((args[:1], kwargs.get("out"))) if self._holds(x)]
        versions = [*map(version_of, targets)]
        result = function(*args, **kwargs)
        if versions != [*map(version_of, targets)]:
            raise CaptureFault(
                "the graph writes through an unfold whose step is not its size",
                hint="write through a slice or an index of the tensor itself",
            )
        if function in _UNFOLD and not targets:
            if (windows := _windows(result, *args, **kwargs)) is not None:
                return windows
            self._unwritable[id(result)] = result
        if targets:
            for x in pytree.tree_leaves(result):
                if isinstance(x, Tensor) and x.untyped_storage() is targets[0].untyped_storage():
                    self._unwritable[id(x)] = x
        return result

    def _holds(self, x: object) -> bool:
        return id(x) in self._unwritable


def _windows(stock: Tensor, x: Tensor, dimension: int, size: int, step: int) -> Tensor | None:
    """Only windows that lie end to end are a reshape."""
    if not x.ndim:
        return x.unsqueeze(0)[:size]
    if size != step:
        return None
    axis = dimension % x.ndim
    count = stock.shape[axis]
    windows: Tensor = x.narrow(axis, 0, count * size).unflatten(axis, (count, size))
    return windows.movedim(axis + 1, -1)
