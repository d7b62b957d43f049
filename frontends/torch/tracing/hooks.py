"""What a snapshot does with a module's hooks, which mostly feed the user's own state."""

import weakref
from collections.abc import Callable, Collection, Iterator
from functools import partial
from inspect import signature
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from transroad.frontends.torch.internals import FORWARD_HOOK_TABLES
from transroad.frontends.torch.python.names import summary_of
from transroad.frontends.torch.python.reachable import is_stateless


def outsiders(module: nn.Module, own: Collection[int]) -> Iterator[object]:
    """The objects behind its hooks that are not its `own` parts, and so are not to be copied."""
    for owner in module.modules():
        for table in FORWARD_HOOK_TABLES:
            for hook in vars(owner)[table].values():
                yield from (x for x in _parts_of(hook) if id(x) not in own and _is_users(x))


def _parts_of(hook: Any) -> list[object]:
    parts = [hook]
    if isinstance(hook, partial):
        parts = [hook.func, *hook.args, *hook.keywords.values()]
    return [x.__self__ if isinstance(x, MethodType) else x for x in parts]


def _is_users(part: object) -> bool:
    is_pytorchs = any(kind.__module__.startswith("torch.") for kind in type(part).__mro__)
    return not is_pytorchs and not isinstance(part, FunctionType | Tensor)


def show_originals(module: nn.Module, copy: nn.Module) -> None:
    """A hook may tell layers apart by their identity, so it gets the one that it was put on."""
    for original, layer in zip(module.modules(), copy.modules(), strict=False):
        for name in FORWARD_HOOK_TABLES:
            theirs, ours = vars(original)[name], vars(layer)[name]
            for key, hook in ours.items():
                if _function_of(hook) is _function_of(theirs[key]) and _only_looks(hook):
                    ours[key] = _given(weakref.ref(original), hook)


def _given(original: Callable[[], nn.Module | None], hook: Any) -> Callable[..., Any]:
    return lambda layer, *rest: hook(layer if original() is None else original(), *rest)


def _function_of(hook: Any) -> Any:
    if isinstance(hook, partial):
        hook = hook.func
    if isinstance(hook, FunctionType):
        return hook
    return getattr(hook, "__func__", type(hook).__call__)


def _only_looks(hook: Any) -> bool:
    """Whether it sets no attribute of its layer. One that does must get the layer that runs."""
    function = _function_of(hook)
    if not isinstance(function, FunctionType) or is_stateless(function.__module__):
        return False
    layer = next(iter(signature(hook).parameters), "")
    return layer not in summary_of(function.__code__).assigned_to
