"""The class that a tensor has while it may be behind its variable, until its elements are used."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from transroad.frontends.torch.internals import pytree, without_subclasses

_METADATA = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "nelement", "itemsize", "element_size", "dtype"}
    | {"device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "__class__"}
    | {"is_floating_point", "is_complex", "requires_grad", "requires_grad_", "is_leaf"}
    | {"grad", "grad_fn", "_backward_hooks", "_post_accumulate_grad_hooks"}
    | {"__torch_function__"}
)
"""What a training loop asks of a parameter on each step, and which needs no element."""


class Trap:
    """It comes before the tensor's own class, to which `spring` gives the tensor back."""

    spring: ClassVar[Callable[[Tensor], None]]

    def __getattribute__(self, name: str) -> Any:
        if name in _METADATA or not hasattr(type(self), name):
            with without_subclasses():
                return object.__getattribute__(self, name)
        _spring(self)
        return getattr(self, name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_property = function.__name__ in ("__get__", "__set__")
        if getattr(function.__self__ if is_property else function, "__name__", "") in _METADATA:
            with without_subclasses():
                return function(*args, **kwargs or {})
        for leaf in pytree.tree_leaves((args, kwargs)):
            _spring(leaf)
        return function(*args, **kwargs or {})


def _spring(value: Any) -> None:
    if issubclass(kind := type(value), Trap):
        kind.spring(value)


def trap_class(plain: type, spring: Callable[[Tensor], None]) -> type:
    return type(plain.__name__, (Trap, plain), {"spring": staticmethod(spring), "plain": plain})


def is_trapped(tensor: Tensor) -> bool:
    return issubclass(type(tensor), Trap)
