"""What notices the first use of a tensor that may be behind its variable."""

import sys
import traceback
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, ClassVar

from torch import Tensor

from transroad.frontends.torch.internals import (
    RestartAnalysis,
    is_dynamo_reading,
    pytree,
    without_subclasses,
)

_METADATA = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "nelement", "itemsize", "element_size", "dtype"}
    | {"device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested"}
    | {"is_floating_point", "is_complex", "requires_grad", "requires_grad_", "is_leaf"}
    | {"grad", "grad_fn", "_backward_hooks", "_post_accumulate_grad_hooks"}
    | {"__class__", "__torch_function__"}
)
"""What a training loop asks of a parameter on each step, and which needs no element."""


class Trap:
    """It comes before the tensor's own class, to which `spring` gives the tensor back."""

    plain: ClassVar[type]
    spring: ClassVar[Callable[[Tensor], None]]
    give_up: ClassVar[Callable[[], None]]
    """Leaves all the tensors plain for good."""

    def __getattribute__(self, name: str) -> Any:
        _hide_from_dynamo(type(self))
        if name in _METADATA or not hasattr(type(self), name):
            with without_subclasses():
                return object.__getattribute__(self, name)
        spring(self)
        return getattr(self, name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_property = getattr(function, "__name__", "") in ("__get__", "__set__")
        if getattr(function.__self__ if is_property else function, "__name__", "") in _METADATA:
            with without_subclasses():
                return function(*args, **kwargs or {})
        for leaf in pytree.tree_leaves((args, kwargs)):
            spring(leaf)
        return function(*args, **kwargs or {})


class TrappedDict(dict[str, Any]):
    """A module's parameters or buffers, which are fetched as the module hands them out.

    A few of PyTorch's functions, TorchScript and C++ extensions ask a tensor's class nothing.
    """

    give_up: Callable[[], None]

    def __getattribute__(self, name: str) -> Any:
        if name != "give_up":
            _hide_from_dynamo(self)
        if name in ("get", "pop", "items", "values", "copy") and not _is_for_zero_grad():
            for value in dict.values(self):
                spring(value)
        return object.__getattribute__(self, name)

    def __getitem__(self, name: str) -> Any:
        spring(value := dict.__getitem__(self, name))
        return value

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _is_for_zero_grad() -> bool:
    callers = islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code.co_name == "zero_grad" for frame, _ in callers)


def _hide_from_dynamo(trap: Any) -> None:
    """What it compiles would read the tensors' memory unnoticed, call after call."""
    if is_dynamo_reading():
        trap.give_up()
        raise RestartAnalysis(restart_reason="a Session has brought the module up to date")


def spring(value: Any) -> None:
    if issubclass(kind := type(value), Trap):
        kind.spring(value)


def is_trapped(tensor: Tensor) -> bool:
    return issubclass(type(tensor), Trap)
