"""Whether a graph computes as in training or as in evaluation.

It keeps the mode that it was added in. The two classes here each have one exception, for a call of
`train()` or `eval()` that has plainly come too late.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from transroad.frontends.torch.internals import SET_GRAD_ENABLED
from transroad.frontends.torch.tracing.snapshot import snapshot
from transroad.support.errors import Error

Flags = tuple[bool, ...]
"""The `training` of each module."""


class Peers:
    """What the graphs and steps of one Session know of each other."""

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[GraphModes] = weakref.WeakSet()
        self.attributes: list[tuple[weakref.ref[nn.Module], str]] = []
        """The plain attributes whose tensors a step updates, each as its module and name."""


class GraphModes:
    """`eval()` after `add_graph` is followed, unless the module has an evaluation graph."""

    def __init__(self, module: nn.Module, copy: nn.Module, peers: Peers):
        self._module = weakref.ref(module)
        self._copy = copy
        self._peers = peers
        pairs = zip(module.modules(), copy.modules(), strict=False)
        self._training = [(weakref.ref(x), own) for x, own in pairs if x.training]
        self._added = self.flags = (True,) * len(self._training)
        self._is_evaluating = not module.training
        peers.graphs.add(self)

    def follow(self) -> None:
        if not self._training:
            return
        flags = tuple([(x() or own).training for x, own in self._training])
        if flags != self._added and self._has_evaluation_graph():
            flags = self._added
        if flags != self.flags:
            if flags != self._added and _mode_rewrites_weights(self._copy):
                message = "the module is in evaluation mode now, but was added in training mode"
                raise Error(
                    message, hint="its eval() changes weights, so call that before add_graph"
                )
            for (_, own), flag in zip(self._training, flags, strict=True):
                own.training = flag
            self.flags = flags

    def _has_evaluation_graph(self) -> bool:
        peers = (x for x in self._peers.graphs if x._is_evaluating)
        return (module := self._module()) is not None and any(x._module() is module for x in peers)

    @contextmanager
    def applied(self) -> Iterator[None]:
        yield


class StepModes:
    """A step follows its module, except that one added in training mode ignores its `eval()`."""

    def __init__(self, module: nn.Module):
        self._module = module
        self._kept = weakref.WeakKeyDictionary({x: x.training for x in module.modules()})
        self._modules = [*self._kept]
        self.flags = (*self._kept.values(),)
        self._stays_training = module.training
        self._is_harmless: bool | None = None

    def follow(self) -> None:
        flags = tuple([x.training for x in self._modules])
        if flags == self.flags:
            return
        if flags[0] or not self._stays_training:
            self._kept.update(zip(self._modules, flags, strict=True))
            self.flags = flags
            return
        if self._is_harmless is None:
            self._is_harmless = not _mode_rewrites_weights(self._module)
        if not self._is_harmless:
            message = "the module is in evaluation mode, for which its eval() has changed weights"
            raise Error(message, hint="call model.train() before the step")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Sets the step's modes while the module is traced, also on layers added since."""
        before = {x: x.training for x in self._module.modules()}
        for module, flag in before.items():
            self._kept.setdefault(module, flag if self._module.training else self.flags[0])
        try:
            for module in before:
                module.training = self._kept[module]
            yield
        finally:
            for module, flag in before.items():
                module.training = flag


class _Rewrites(Exception):
    pass


class _NoOperators(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ not in ("__get__", "__set__", "requires_grad_", SET_GRAD_ENABLED):
            raise _Rewrites
        return function(*args, **kwargs or {})


def _mode_rewrites_weights(module: nn.Module) -> bool:
    """Whether `train()` or `eval()` runs an operator, as when an adapter is merged."""
    if all(type(x).train is nn.Module.train for x in module.modules()):
        return False
    copy, _ = snapshot(module, torch.device("cpu"))
    try:
        with _NoOperators():
            copy.train(not module.training)
    except _Rewrites:
        return True
    return False
