"""Traps: subclasses that intercept the first use of a tensor that may be behind its variable."""

import sys
import traceback
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor

from transroad.frontends.torch import internals
from transroad.frontends.torch.internals import (
    GRADIENT_HOOK_TABLES,
    is_dynamo_reading,
    pytree,
    swap_contents,
    without_subclasses,
    wrapper_like,
)
from transroad.frontends.torch.wrappers import inner_tensors, is_wrapper
from transroad.support.errors import Error

_METADATA = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "nelement", "itemsize", "element_size", "dtype"}
    | {"device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested"}
    | {"is_floating_point", "is_complex", "requires_grad", "requires_grad_", "is_leaf"}
    | {"grad", "grad_fn", *GRADIENT_HOOK_TABLES}
)
"""What a training loop asks of a parameter on each step, and which needs no element."""


class _NoStorage(Tensor):
    """What a trapped tensor has inside, so that code which bypasses its class reads nothing."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Error(
            "a transroad Session has trained this tensor, and this function cannot ask for its "
            "new value",
            hint="pass tensor.detach(), or call step.write_back() first",
        )


class Trap:
    """A mixin before the tensor's `plain` class. `materialize` fetches and restores that class."""

    plain: ClassVar[type]
    materialize: ClassVar[Callable[[Tensor], None]]
    disable_traps: ClassVar[Callable[[], None]]
    """Untraps all of the Session's tensors for good."""
    __torch_dispatch__ = _NoStorage.__torch_dispatch__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_property = getattr(function, "__name__", "") in ("__get__", "__set__")
        name = getattr(function.__self__ if is_property else function, "__name__", "")
        if name in _METADATA:
            with without_subclasses():
                return function(*args, **kwargs or {})
        for leaf in pytree.tree_leaves((args, kwargs)):
            materialize(leaf)
        return function(*args, **kwargs or {})


class _InnerTrap(Trap):
    """For a wrapper's inner tensor, which its operators use with `__torch_function__` turned off.

    It has no gradient, so it is not too late to fetch it below autograd.
    """

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for leaf in pytree.tree_leaves((args, kwargs)):
            materialize(leaf)
        return operator(*args, **kwargs or {})


def take_storage(tensor: Tensor) -> Tensor:
    """Moves a trapped tensor's memory to the tensor that it returns."""
    with without_subclasses():
        contents = wrapper_like(_NoStorage, tensor)
        _exchange(tensor, contents)
        contents.__class__ = Tensor
    return contents


def restore_storage(tensor: Tensor, contents: Tensor) -> None:
    with without_subclasses():
        contents.__class__ = _NoStorage
        _exchange(tensor, contents)


def _exchange(tensor: Tensor, contents: Tensor) -> None:
    """`requires_grad` and `grad` can change while it is trapped, so they stay with `tensor`."""
    requires_grad = Tensor.requires_grad.__get__(tensor)  # type: ignore
    grad = Tensor.grad.__get__(tensor)  # type: ignore
    with torch.inference_mode(Tensor.is_inference(tensor)):
        contents.requires_grad, contents.grad = requires_grad, grad
    swap_contents(tensor, contents)
    contents.grad = None


def trap_class(
    plain: type,
    materialize: Callable[[Tensor], None],
    disable_traps: Callable[[], None],
    is_inner: bool,
) -> type:
    """Each attribute is a trap too, since some code turns `__torch_function__` off.

    No `__getattribute__` can do that: C++ would drop a Ctrl-C that came while it ran.
    """
    names = {x for x in dir(plain) if not x.startswith("__")} | {"__deepcopy__", "__reduce_ex__"}
    members: dict[str, Any] = {name: _TrappedAttribute(name) for name in names}
    members |= {
        "plain": plain,
        "materialize": staticmethod(materialize),
        "disable_traps": staticmethod(disable_traps),
    }
    return type(plain.__name__, (_InnerTrap if is_inner else Trap, plain), members)


class _TrappedAttribute:
    def __init__(self, name: str):
        self._name = name

    def __get__(self, tensor: Any, kind: Any) -> Any:
        if tensor is None:
            return getattr(kind.plain, self._name)
        _hide_from_dynamo(kind)
        if self._name not in _METADATA:
            materialize(tensor)
            return getattr(tensor, self._name)
        with without_subclasses():
            return getattr(kind.plain, self._name).__get__(tensor, kind)

    def __set__(self, tensor: Any, value: Any) -> None:
        if self._name not in _METADATA:
            materialize(tensor)
            return setattr(tensor, self._name, value)
        with without_subclasses():
            return getattr(type(tensor).plain, self._name).__set__(tensor, value)  # type: ignore[no-any-return]


class TrappedDict(dict[str, Any]):
    """A module's parameters or buffers, which are fetched as the module hands them out.

    A few of PyTorch's functions, TorchScript and C++ extensions ask a tensor's class nothing.
    """

    disable_traps: Callable[[], None]

    def __getattribute__(self, name: str) -> Any:
        if name != "disable_traps":
            _hide_from_dynamo(self)
        if name in ("get", "pop", "items", "values", "copy") and not _is_for_zero_grad():
            for value in dict.values(self):
                materialize(value)
        return object.__getattribute__(self, name)

    def __getitem__(self, name: str) -> Any:
        materialize(value := dict.__getitem__(self, name))
        return value

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _is_for_zero_grad() -> bool:
    """`zero_grad` lists the parameters on every step, and needs none of their values."""
    callers = islice(traceback.walk_stack(sys._getframe()), 8)
    return any(frame.f_code.co_name == "zero_grad" for frame, _ in callers)


def _hide_from_dynamo(trap: Any) -> None:
    """Code that Dynamo compiles would bypass the traps, so it restarts without any."""
    if is_dynamo_reading():
        trap.disable_traps()
        raise internals.RestartAnalysis(
            restart_reason="a Session has brought the module up to date"
        )


def materialize(value: Any) -> None:
    """Fetches its variable's value, if it is a trapped tensor. A wrapper may have several."""
    kind = type(value)
    if issubclass(kind, Trap):
        kind.materialize(value)
    elif is_wrapper(value):
        for inner in inner_tensors(value):
            materialize(inner)


def is_trapped(tensor: Tensor) -> bool:
    return issubclass(type(tensor), Trap)
