"""The slots that code can reach by the names it mentions, and what they held before it ran."""

import argparse
import inspect
import io
import os
import queue
import random
import sys
import threading
import weakref
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from transroad.frontends.torch.internals import SUBMODULES, TENSOR_TABLES
from transroad.frontends.torch.provenance import is_installed
from transroad.frontends.torch.python import slots
from transroad.frontends.torch.python.names import Uses, summary_of
from transroad.frontends.torch.python.slots import CONTAINERS, Path, Slot

_STATELESS = sys.stdlib_module_names | {"torch", "numpy", "sympy", "mpmath", "transroad"}
"""The packages whose own state is none of a model's."""
_HOLDERS = (
    *(nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(torch.distributions.Distribution, torch.distributions.Transform),
    *(SimpleNamespace, argparse.Namespace, threading.local),
)
"""The classes of those packages that do hold a user's state."""


def is_stateless(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _STATELESS


@dataclass
class Seen:
    """What a slot held before the code could reach it."""

    value: Any
    uses: Uses
    """Where its name is looked up."""
    is_librarys: bool
    """Whether it was reached through the globals or classes of an installed package."""


class Reachable:
    def __init__(self) -> None:
        self.seen: dict[Slot, Seen] = {}
        self.contents: dict[int, tuple[Any, dict[Any, Any], Slot, Path]] = {}
        """By its id, each container with its items, and where it was first found."""
        self.places: dict[int, list[tuple[Slot, Path]]] = defaultdict(list)
        """By its id, all the places of each tensor and container."""
        self.objects: dict[int, Any] = {}
        """All that has been reached."""
        self.spaces: list[tuple[Any, dict[str, Any], bool]] = []
        """Each object with the attributes that it had, and whether it is a library's."""
        self.attributes = Uses.reading(*TENSOR_TABLES, SUBMODULES)
        self.streams: list[Slot] = []
        """Those with iterators and queues, whose state cannot be seen."""
        self.caches: dict[Any, int] = {}
        """The functions that `functools` caches, each with its cache's size."""
        self._slots: dict[tuple[int, str], Slot] = {}
        self._waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)
        """What to do when some code mentions an attribute of this name."""
        self._opened: set[str] = set()

    def add(self, slot: Slot, value: Any, uses: Uses, is_librarys: bool = False) -> None:
        known = self._slots.setdefault((id(slot.owner), slot.name), slot)
        if known is not slot:
            if self.seen[known].uses is not uses:
                self.seen[known].uses.update(uses)
            return
        self.seen[slot] = Seen(value, uses, is_librarys)
        for path, part in slots.walk(value):
            if isinstance(part, (Tensor, *CONTAINERS)):
                self.places[id(part)].append((slot, path))
            if isinstance(part, CONTAINERS):
                self.contents.setdefault(id(part), (part, slots.items_of(part), slot, path))
            if _is_stream(part) and not is_librarys:
                self.streams.append(slot)
            self.reach(part, slot.name, is_librarys)
        if slot.name in self._opened:
            self.read_all(value)

    def mention(self, uses: Uses) -> None:
        self.attributes.update(uses)
        for name in uses.lines.keys() & self._waiting.keys():
            for action in self._waiting.pop(name, ()):
                action()

    def open(self, names: set[str]) -> None:
        """Any attribute may be read of the objects in slots of these names."""
        new = names - self._opened
        if not new:
            return
        self._opened |= new
        for slot, seen in list(self.seen.items()):
            if slot.name in new:
                self.read_all(seen.value)

    def read_all(self, value: object) -> None:
        if id(value) in self.objects and not isinstance(value, Tensor):
            names = {x for x in getattr(value, "__dict__", ()) if not x.startswith("__")}
            is_own = not isinstance(value, ModuleType) or not _is_librarys(value)
            if is_own and not names <= self.attributes.wholes:
                self.mention(Uses.reading(*names))

    def reach(self, value: Any, name: str, is_librarys: bool = False) -> None:
        if type(value) in weakref.ProxyTypes:
            with suppress(ReferenceError):
                self.reach(value.__sizeof__.__self__, name, is_librarys)
            return
        if value is None or isinstance(value, int | float | str) or id(value) in self.objects:
            return
        self.objects[id(value)] = value
        reach = partial(self.reach, name=name, is_librarys=is_librarys)
        match value:
            case Tensor():
                pass
            case _ if isinstance(value, CONTAINERS):
                space = getattr(value, "__dict__", None)
                if isinstance(value, dict | list) and space and space is not value:
                    self._reach_object(value, is_librarys)
            case FunctionType():
                self._reach_function(value, {})
                if vars(value).keys() - {"__wrapped__"} and not is_stateless(value.__module__):
                    self._reach_object(value, is_installed(value.__code__.co_filename))
            case BuiltinMethodType() if isinstance(value.__self__, CONTAINERS):
                uses = Uses() if value.__name__ in ("append", "extend") else Uses.reading(name)
                space = {name: value.__self__}
                self.add(slots.Entry(space, name, space), value.__self__, uses, is_librarys)
            case MethodType() | BuiltinMethodType():
                reach(value.__self__)
                reach(getattr(value, "__func__", None))
            case staticmethod() | classmethod():
                reach(value.__func__)
            case property():
                reach(value.fget)
            case cached_property():
                reach(value.func)
            case partial():
                self._reach_partial(value)
            case weakref.ref():
                reach(value())
            case np.ndarray() if not value.dtype.hasobject:
                self._add_state(slots.Elements(value, name), is_librarys)
            case random.Random() | np.random.RandomState() | np.random.Generator():
                if not isinstance(value, random.SystemRandom):
                    self._add_state(slots.RandomState(value, f"the state of {name}"), is_librarys)
            case ContextVar() if not is_librarys:
                self._add_state(slots.Context(value, name), is_librarys)
            case ChainMap():
                self._add_state(slots.Attribute(value, "maps"), is_librarys)
            case _ if value is os.environ and not is_librarys:
                self._add_state(slots.Attribute(value, "_data"), is_librarys)
            case ModuleType():
                self._reach_module(value, is_librarys)
            case type():
                self._reach_class(value)
            case _ if hasattr(type(value), "cache_clear"):
                self.caches[value] = value.cache_info().currsize
                reach(value.__wrapped__)
            case _ if isinstance(value, _HOLDERS) or not is_stateless(type(value).__module__):
                self._reach_object(value, is_librarys)

    def _when_mentioned(self, name: str, action: Callable[..., None], *arguments: Any) -> None:
        if name in self.attributes.lines:
            action(*arguments)
        else:
            self._waiting[name].append(partial(action, *arguments))

    def _add_when_mentioned(self, slot: Slot, is_librarys: bool) -> None:
        self._when_mentioned(slot.name, self.add, slot, slot.get(), self.attributes, is_librarys)

    def _add_state(self, slot: Slot, is_librarys: bool) -> None:
        self.add(slot, slot.get(), Uses.reading(slot.name), is_librarys)

    def _reach_object(self, value: Any, is_librarys: bool) -> None:
        if isinstance(space := getattr(value, "__dict__", None), dict):
            self.spaces.append((value, dict(space), is_librarys))
            for name in list(space):
                self._add_when_mentioned(slots.Entry(value, name, space), is_librarys)
        self.reach(type(value), "its class")
        for kind in (x for x in type(value).__mro__ if "__slots__" in vars(x)):
            for name, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType):
                    self._add_when_mentioned(slots.Attribute(value, name), is_librarys)

    def _reach_class(self, kind: type) -> None:
        if is_stateless(kind.__module__):
            return
        is_librarys = _is_librarys(sys.modules.get(kind.__module__))
        for base in kind.__bases__:
            self.reach(base, base.__name__)
        for name, item in list(vars(kind).items()):
            if callable(item) or not name.startswith("__"):
                self._add_when_mentioned(slots.Member(kind, name), is_librarys)

    def _reach_module(self, module: ModuleType, is_librarys: bool) -> None:
        if module is random or module is np.random:
            self.reach(module.seed if module is random else module.rand, module.__name__)
        elif module is np:
            self._when_mentioned("random", self.reach, np.random, "random")
        elif module is os:
            for name in ("environ", "getenv"):
                self._when_mentioned(name, self.reach, os.environ, "environ", is_librarys)
        elif not is_stateless(module.__name__):
            space = vars(module)
            for name in list(space):
                self._add_when_mentioned(slots.Entry(space, name, space), _is_librarys(module))

    def _reach_function(self, function: FunctionType, given: dict[str, Any]) -> None:
        """`given` has the arguments that a `partial` binds."""
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if is_stateless(function.__globals__.get("__name__")):  # it may wrap the user's
            for name, cell in cells.items():
                if callable(inner := slots.Cell(cell, name).get()):
                    self.reach(inner, name)
            return
        last = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(last, reversed(function.__defaults__ or ()), strict=False))
        bound = defaults | (function.__kwdefaults__ or {}) | given
        bound = {x: y for x, y in bound.items() if not isinstance(y, int | float | str | None)}
        if cells or bound:
            variables = summary_of(code).variables
            is_librarys = is_installed(code.co_filename)
            for name, cell in cells.items():
                self.add(slot := slots.Cell(cell, name), slot.get(), variables, is_librarys)
            for name, value in bound.items():
                self.add(slots.Entry(bound, name, bound), value, variables)

    def _reach_partial(self, value: "partial[Any]") -> None:
        self.reach(value.func, "func")
        function = getattr(value.func, "__func__", value.func)
        if isinstance(function, FunctionType) and not hasattr(function, "__wrapped__"):
            with suppress(TypeError):
                given = inspect.signature(value.func).bind_partial(*value.args, **value.keywords)
                self._reach_function(function, dict(given.arguments))
                return
        for name in ("args", "keywords"):
            self._add_state(slots.Attribute(value, name), is_librarys=False)


def _is_librarys(module: ModuleType | None) -> bool:
    return module is not None and (
        is_stateless(module.__name__) or is_installed(vars(module).get("__file__"))
    )


def _is_stream(value: object) -> bool:
    """An iterator or a queue. A file is none: like `print`, a write to it is not tracked."""
    if (kind := type(value)) in weakref.ProxyTypes:
        return False
    return issubclass(kind, Iterator | queue.Queue | queue.SimpleQueue) and not issubclass(
        kind, io.IOBase
    )
