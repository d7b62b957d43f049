"""Traces `unfold` as other views. A write through PyTorch's own zeroes what no window covers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from transroad.frontends.torch.nodes import aten

_UNFOLD = ("unfold", Tensor.unfold, aten.unfold, aten.unfold.default)


def plain_unfolds(gm: GraphModule) -> AbstractContextManager[object]:
    return _Mode() if any(node.target in _UNFOLD for node in gm.graph.nodes) else nullcontext()


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        return _windows(result, *args, **kwargs or {}) if function in _UNFOLD else result


def _windows(stock: Tensor, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Only windows that lie end to end are a reshape. A write to ones that overlap is undefined."""
    if not x.ndim or size != step:
        return stock
    axis = dimension % x.ndim
    count = stock.shape[axis]
    windows: Tensor = x.narrow(axis, 0, count * size).unflatten(axis, (count, size))
    return windows.movedim(axis + 1, -1)
