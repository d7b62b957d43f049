"""Finds the slots that running code can reach, just before it does.

Python tells it of each function that starts. From the names in that function's code, it walks on
through the globals, cells, attributes and containers that have those names.
"""

import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from transroad.frontends.torch.internals import DYNAMO_COMPILER, GLOBAL_HOOK_PREFIXES
from transroad.frontends.torch.provenance import is_installed
from transroad.frontends.torch.python.names import Summary, Uses, summary_of
from transroad.frontends.torch.python.reachable import Reachable, is_stateless
from transroad.frontends.torch.python.slots import ABSENT, Entry
from transroad.support.errors import CaptureFault

_LAYERS = ("torch.nn.modules.", "torch.nn.utils.", "torch.distributions.", "torch.optim.lr_")
"""PyTorch's code that reads the attributes of a user's objects."""
_RANDOM = ("torch.random", "torch.cuda.random", "random")
SEED_OUTSIDE = "seed before the call, or draw outside the model and pass the tensor in"


class Observer(Reachable):
    def __init__(self) -> None:
        super().__init__()
        self.builtins: set[str] = set()
        """Those that the code mentions."""
        self._opened_by: dict[CodeType, set[str]] = {}
        self._preparers = _preparers_above(inspect.currentframe())

    @contextmanager
    def observing(self) -> Iterator[None]:
        outer = sys.gettrace()
        try:
            sys.settrace(self._on_call)
            with _untraced_collections():
                yield
        finally:
            sys.settrace(outer)
            for function, size in self.caches.items():
                if function.cache_info().currsize != size:  # it may have kept a traced tensor
                    function.cache_clear()

    def unobserved(self, function: Callable[..., Any], *args: Any) -> Any:
        """For an operator, under which PyTorch makes many calls, and all of them its own."""
        inner = sys.gettrace()
        try:
            sys.settrace(None)
            return function(*args)
        finally:
            sys.settrace(inner)

    def add_new_attributes(self) -> None:
        """Those that the code has made, or has set under a name that it computed."""
        for owner, before, is_librarys in list(self.spaces):
            space = vars(owner)
            for name in {*before, *space}:
                is_changed = before.get(name, ABSENT) is not space.get(name, ABSENT)
                if is_changed and (name in self.attributes.lines or "setattr" in self.builtins):
                    if name not in self.attributes.lines:
                        self.attributes.update(Uses.reading(name))
                    slot = Entry(owner, name, space)
                    self.add(slot, before.get(name, ABSENT), self.attributes, is_librarys)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if (opened := self._opened_by.get(frame.f_code)) is None:
            opened = self._enter(frame)
        for name in opened:
            self.read_all(frame.f_locals.get(name))

    def _enter(self, frame: FrameType) -> set[str]:
        """Gives the local variables whose attributes the code reaches by computed names."""
        code = frame.f_code
        module = frame.f_globals.get("__name__") or ""
        is_layer = module.startswith(_LAYERS)
        if is_stateless(module) and not is_layer and module not in _RANDOM:
            return self._opened_by.setdefault(code, set())
        if _preparers_above(frame) > self._preparers:
            return set()
        if module in _RANDOM:
            _refuse_seeding(frame)
            return set()
        summary = summary_of(code)
        summary.attributes.update(Uses.reading(code.co_name))  # a method, which may have a closure
        if is_layer:
            summary.attributes.lines = dict.fromkeys(summary.attributes.lines, "")
        self.mention(summary.attributes)
        self._add_globals(frame, summary, is_layer)
        if is_layer:
            return self._opened_by.setdefault(code, set())
        for name in summary.imports & sys.modules.keys():
            self.reach(sys.modules[name], name, is_installed(code.co_filename))
        self.open(summary.opened - {*code.co_varnames, *code.co_cellvars})
        return self._opened_by.setdefault(code, summary.opened)

    def _add_globals(self, frame: FrameType, summary: Summary, is_layer: bool) -> None:
        code, space = frame.f_code, frame.f_globals
        is_librarys = not is_layer and is_installed(code.co_filename)
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        for name in summary.variables.lines.keys() - own:
            if is_layer and not name.startswith(GLOBAL_HOOK_PREFIXES):
                continue
            if name in frame.f_builtins and name not in space:
                self.builtins.add(name)
            elif name in space or name in code.co_names:
                slot = Entry(space, name, space)
                self.add(slot, slot.get(), summary.variables, is_librarys)


@contextmanager
def _untraced_collections() -> Iterator[None]:
    """The finalizers and callbacks that the garbage collector runs are no part of a call."""
    thread = get_ident()
    paused = []

    def pause(phase: str, _: object) -> None:
        if phase == "start" and get_ident() == thread:
            paused.append(sys.gettrace())
            sys.settrace(None)

    def resume(phase: str, _: object) -> None:
        if phase == "stop" and get_ident() == thread and paused:
            sys.settrace(paused.pop())

    gc.callbacks[:] = [pause, *gc.callbacks, resume]
    try:
        yield
    finally:
        gc.callbacks.remove(pause)
        gc.callbacks.remove(resume)


def _preparers_above(frame: FrameType | None) -> int:
    """What Python does to import a module, or Dynamo to compile a branch, is no part of a call."""
    modules = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame))
    return sum(name in ("importlib._bootstrap", DYNAMO_COMPILER) for name in modules)


def _refuse_seeding(frame: FrameType) -> None:
    """`torch.utils.checkpoint` sets the state too, but only to repeat its own draws."""
    callers = [x for x, _ in traceback.walk_stack(frame.f_back)]
    caller = next((x for x in callers if not is_stateless(x.f_globals.get("__name__"))), None)
    name = frame.f_code.co_qualname
    if frame.f_globals["__name__"] == "random":
        is_unseeded = name == "Random.seed" and frame.f_locals["a"] is None
        if not (is_unseeded or name.startswith("SystemRandom.")):
            return
        what = "draws from the system's randomness"
    elif name.startswith(("seed", "manual_seed")) or (caller is callers[0] and "set_" in name):
        what = f"calls torch's {name}"
    else:
        return
    where = f"{caller.f_code.co_filename}:{caller.f_lineno}" if caller else None
    message = f"the model {what}, which a graph cannot do on each call"
    raise CaptureFault(message, where=where, hint=SEED_OUTSIDE)
