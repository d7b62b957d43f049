"""Finds the slots that running code can reach, just before it does, and notes what they hold.

Python tells it of each function that starts. From the names in that function's code, it walks on
through the globals, cells, attributes and containers that have those names.
"""

import argparse
import inspect
import queue
import random
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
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

from transroad.frontends.torch.provenance import is_installed
from transroad.frontends.torch.python import slots
from transroad.frontends.torch.python.names import Uses, uses_of
from transroad.frontends.torch.python.slots import ABSENT, CONTAINERS, Path, Slot
from transroad.support.errors import CaptureFault

_STATELESS = sys.stdlib_module_names | {"torch", "numpy", "sympy", "mpmath", "transroad"}
"""The packages whose own state is none of a model's."""
_LAYERS = ("torch.nn.modules.", "torch.nn.utils.")
_HOLDERS = (nn.Module, torch.optim.Optimizer, SimpleNamespace, argparse.Namespace, threading.local)
"""Their classes that hold the state of their users."""
_SEEDING = ("torch.random", "torch.cuda.random")


@dataclass
class Seen:
    """What a slot held before the code could reach it."""

    value: Any
    uses: Uses
    """Where its name is looked up."""
    is_librarys: bool
    """Whether it was reached through the globals or classes of an installed package."""


class Observer:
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
        self.attributes = Uses(dict.fromkeys(("_parameters", "_buffers", "_modules"), ""))
        self.attributes.reads.update(self.attributes.lines)
        self.streams: list[str] = []
        """The names of iterators and queues, whose state cannot be seen."""
        self.builtins: set[str] = set()
        self._slots: dict[tuple[int, str], Slot] = {}
        self._waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)
        """What to do when some code mentions an attribute of this name."""
        self._codes: dict[CodeType, bool] = {}
        self._caches: dict[Any, int] = {}
        self._preparers = _preparers_above(inspect.currentframe())

    @contextmanager
    def observing(self) -> Iterator[None]:
        outer = sys.gettrace()
        try:
            sys.settrace(self._on_call)
            yield
        finally:
            sys.settrace(outer)
            for function, size in self._caches.items():
                if function.cache_info().currsize != size:  # it may have kept a traced tensor
                    function.cache_clear()

    def unobserved(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For an operator, under which PyTorch makes many calls, and all of them its own."""
        inner = sys.gettrace()
        try:
            sys.settrace(None)
            return function(*args, **kwargs)
        finally:
            sys.settrace(inner)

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
            self.reach(part, slot.name, is_librarys)

    def reach(self, value: Any, name: str, is_librarys: bool = False) -> None:
        if value is None or isinstance(value, int | float | str) or id(value) in self.objects:
            return
        self.objects[id(value)] = value
        reach = partial(self.reach, name=name, is_librarys=is_librarys)
        match value:
            case _ if isinstance(value, (Tensor, *CONTAINERS)):
                pass
            case FunctionType():
                self._reach_function(value, {})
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
            case np.ndarray() if not value.dtype.hasobject:
                self._add_state(slots.Elements(value, name), is_librarys)
            case _ if isinstance(value, slots.RandomState.KINDS):
                self._reach_generator(value, name, is_librarys)
            case ModuleType():
                self._reach_module(value)
            case type():
                self._reach_class(value)
            case _ if hasattr(type(value), "cache_clear"):
                self._caches[value] = value.cache_info().currsize
                reach(value.__wrapped__)
            case Iterator() | queue.Queue() | queue.SimpleQueue() if not is_librarys:
                self.streams.append(name)
            case _ if isinstance(value, _HOLDERS) or not _is_stateless(type(value).__module__):
                self._reach_object(value, is_librarys)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if (is_dynamic := self._codes.get(code)) is None:
            is_dynamic = self._enter(frame)
        if is_dynamic:
            for name in code.co_varnames[: code.co_argcount]:
                self._read_all(frame.f_locals.get(name))

    def _enter(self, frame: FrameType) -> bool:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if module in _SEEDING:
            _refuse_seeding(frame)
            return False
        is_layer = module.startswith(_LAYERS)
        if _is_stateless(module) and not is_layer:
            return self._codes.setdefault(code, False)
        if _preparers_above(frame) > self._preparers:
            return False
        attributes, variables = uses_of(code)
        attributes.lines.setdefault(code.co_name, "")  # which finds the method, with its closure
        if is_layer:
            attributes.lines = dict.fromkeys(attributes.lines, "")
        self._mention(attributes)
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        for name in () if is_layer else variables.lines.keys() - own:
            slot = slots.Entry(frame.f_globals, name, frame.f_globals)
            if name in frame.f_builtins and name not in frame.f_globals:
                self.builtins.add(name)
            elif name in frame.f_globals or name in code.co_names:
                self.add(slot, slot.get(), variables, is_installed(code.co_filename))
        return self._codes.setdefault(code, attributes.is_dynamic and not is_layer)

    def _mention(self, uses: Uses) -> None:
        self.attributes.update(uses)
        self.attributes.lines |= {name: line for name, line in uses.lines.items() if line}
        for name in uses.lines.keys() & self._waiting.keys():
            for action in self._waiting.pop(name, ()):
                action()

    def _when_mentioned(self, name: str, action: Callable[[], None]) -> None:
        if name in self.attributes.lines:
            action()
        else:
            self._waiting[name].append(action)

    def _read_all(self, value: object) -> None:
        if id(value) in self.objects and not isinstance(value, Tensor | type | ModuleType):
            names = {*getattr(value, "__dict__", ())}
            if not names <= self.attributes.live_in:
                self._mention(Uses(dict.fromkeys(names, ""), names, names))

    def _reach_object(self, value: Any, is_librarys: bool) -> None:
        if isinstance(space := getattr(value, "__dict__", None), dict):
            self.spaces.append((value, dict(space), is_librarys))
            for name, item in list(space.items()):
                slot = slots.Entry(value, name, space)
                self._when_mentioned(
                    name, partial(self.add, slot, item, self.attributes, is_librarys)
                )
        for kind in type(value).__mro__:
            self.reach(kind, kind.__name__)
            for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(member, MemberDescriptorType):
                    attribute = slots.Attribute(value, name)
                    add = partial(self.add, attribute, attribute.get(), self.attributes)
                    self._when_mentioned(name, add)

    def _reach_class(self, kind: type) -> None:
        if _is_stateless(kind.__module__):
            return
        is_librarys = is_installed(getattr(sys.modules.get(kind.__module__), "__file__", None))
        for base in kind.__bases__:
            self.reach(base, base.__name__)
        for name, item in vars(kind).items():
            if callable(item) or hasattr(type(item), "__get__"):
                self._when_mentioned(name, partial(self.reach, item, name, is_librarys))
            elif not name.startswith("__"):
                slot = slots.Attribute(kind, name)
                self._when_mentioned(
                    name, partial(self.add, slot, item, self.attributes, is_librarys)
                )

    def _reach_module(self, module: ModuleType) -> None:
        space = vars(module)
        if module is random or module is np.random:
            self.reach(module.seed if module is random else module.rand, module.__name__)
        elif module is np:
            self._when_mentioned("random", partial(self.reach, np.random, "random"))
        elif not _is_stateless(module.__name__):
            is_librarys = is_installed(space.get("__file__"))
            for name, item in list(space.items()):
                slot = slots.Entry(space, name, space)
                self._when_mentioned(
                    name, partial(self.add, slot, item, self.attributes, is_librarys)
                )

    def _reach_generator(self, generator: Any, name: str, is_librarys: bool) -> None:
        if isinstance(generator, random.SystemRandom):
            self.streams.append(name)
        else:
            self._add_state(slots.RandomState(generator, f"the state of {name}"), is_librarys)

    def _add_state(self, slot: Slot, is_librarys: bool) -> None:
        names = {slot.name}
        self.add(slot, slot.get(), Uses({}, names, names), is_librarys)

    def _reach_function(self, function: FunctionType, given: dict[str, Any]) -> None:
        """`given` has the arguments that a `partial` binds."""
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if _is_stateless(function.__globals__.get("__name__") or ""):  # it may wrap the user's
            for name, cell in cells.items():
                if callable(inner := slots.Cell(cell, name).get()):
                    self.reach(inner, name)
            return
        last = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(last, reversed(function.__defaults__ or ()), strict=False))
        bound = defaults | (function.__kwdefaults__ or {}) | given
        bound = {x: y for x, y in bound.items() if not isinstance(y, int | float | str | None)}
        if cells or bound:
            variables, is_librarys = uses_of(code)[1], is_installed(code.co_filename)
            for name, cell in cells.items():
                self.add(slot := slots.Cell(cell, name), slot.get(), variables, is_librarys)
            for name, value in bound.items():
                self.add(slots.Entry(bound, name, bound), value, variables)

    def _reach_partial(self, value: "partial[Any]") -> None:
        self.reach(value.func, "func")
        function = getattr(value.func, "__func__", value.func)
        if isinstance(function, FunctionType) and not hasattr(function, "__wrapped__"):
            with suppress(TypeError):
                signature = inspect.signature(value.func)
                given = signature.bind_partial(*value.args, **value.keywords).arguments
                return self._reach_function(function, dict(given))
        for name in ("args", "keywords"):
            self._add_state(slots.Attribute(value, name), is_librarys=False)
        return None

    def changed_attributes(self) -> None:
        """Adds the attributes that the code has made, or has set under a name that it computed."""
        for owner, before, is_librarys in list(self.spaces):
            space = vars(owner)
            for name in [x for x in {*before, *space} if before.get(x) is not space.get(x, None)]:
                if name in self.attributes.lines or "setattr" in self.builtins:
                    if name not in self.attributes.lines:
                        self.attributes.update(Uses({}, {name}, {name}))
                    slot = slots.Entry(owner, name, space)
                    self.add(slot, before.get(name, ABSENT), self.attributes, is_librarys)


def _is_stateless(module: str) -> bool:
    return module.partition(".")[0] in _STATELESS


def _preparers_above(frame: FrameType | None) -> int:
    """What Python does to import a module, or Dynamo to compile a branch, is no part of a call."""
    modules = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame))
    return sum(name in ("importlib._bootstrap", "torch._dynamo.convert_frame") for name in modules)


def _refuse_seeding(frame: FrameType) -> None:
    """`torch.utils.checkpoint` sets the state too, but only to repeat its own draws."""
    caller, name = frame.f_back, frame.f_code.co_name
    is_direct = caller is not None and not _is_stateless(caller.f_globals.get("__name__") or "")
    if name.startswith(("seed", "manual_seed")) or (is_direct and name.startswith("set_")):
        while caller is not None and _is_stateless(caller.f_globals.get("__name__") or ""):
            caller = caller.f_back
        raise CaptureFault(
            f"the model calls torch's {name}, which a graph cannot repeat on each call",
            where=caller and f"{caller.f_code.co_filename}:{caller.f_lineno}",
            hint="seed before the call, or draw outside the model and pass the tensor in",
        )
