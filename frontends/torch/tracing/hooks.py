"""What a snapshot does with a module's hooks, which mostly feed the user's own state."""

import weakref
from collections.abc import Callable, Collection, Iterator
from functools import partial
from inspect import signature
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from transroad.frontends.torch.python.names import summary_of
from transroad.frontends.torch.python.reachable import is_stateless

TABLES = ("_forward_pre_hooks", "_forward_hooks")


def outsiders(module: nn.Module, own: Collection[int]) -> Iterator[object]:
    """The objects behind its hooks that are not its `own` parts, and so are not to be copied."""
    for hook in (
        x for owner in module.modules() for name in TABLES for x in vars(owner)[name].values()
    ):
        given = (
            (hook.func, *hook.args, *hook.keywords.values())
            if isinstance(hook, partial)
            else [hook]
        )
        for part in (x.__self__ if isinstance(x, MethodType) else x for x in given):
            is_pytorchs = any(kind.__module__.startswith("torch.") for kind in type(part).__mro__)
            if (
                id(part) not in own
                and not is_pytorchs
                and not isinstance(part, FunctionType | Tensor)
            ):
                yield part


def show_originals(module: nn.Module, copy: nn.Module) -> None:
    """A hook may tell layers apart by their identity, so it gets the one that it was put on."""
    for original, layer in zip(module.modules(), copy.modules(), strict=False):
        for name in TABLES:
            theirs, ours = vars(original)[name], vars(layer)[name]
            for key, hook in ours.items():
                if _function_of(hook) is _function_of(theirs[key]) and _only_looks(hook):
                    ours[key] = _given(weakref.ref(original), hook)


def _given(original: Callable[[], nn.Module | None], hook: Any) -> Callable[..., Any]:
    return lambda layer, *rest: hook(layer if original() is None else original(), *rest)


def _function_of(hook: Any) -> Any:
    hook = hook.func if isinstance(hook, partial) else hook
    return (
        hook if isinstance(hook, FunctionType) else getattr(hook, "__func__", type(hook).__call__)
    )


def _only_looks(hook: Any) -> bool:
    """What one sets on its layer is for the layer that then runs."""
    function = _function_of(hook)
    if not isinstance(function, FunctionType) or is_stateless(function.__module__):
        return False
    return (
        next(iter(signature(hook).parameters), "") not in summary_of(function.__code__).assigned_to
    )
