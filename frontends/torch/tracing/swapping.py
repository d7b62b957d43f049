"""Lets traced tensors stand for a module's own, in the thread that traces and in no other."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from transroad.frontends.torch.internals import BUFFERS, PARAMETERS, is_fake, parameters_of
from transroad.support.errors import CaptureFault


class _PerThread(UserDict[str, Any]):
    """The thread that makes it sees `own`, and all others `shared`."""

    def __init__(self, shared: dict[str, Any], own: dict[str, Any]):
        self._shared = shared
        self._own = own
        self._thread = get_ident()

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        # Dynamo cannot ask for the thread, and only that one can be running it, for `torch.cond`.
        is_own = torch.compiler.is_dynamo_compiling() or get_ident() == self._thread
        return self._own if is_own else self._shared

    def copy(self) -> Any:
        return dict(self.data)

    def __reduce__(self) -> Any:
        return dict, (self.data,)


@dataclass(eq=False)
class _Swap:
    """One module's table of parameters or of buffers."""

    owner: nn.Module
    table: str
    shared: dict[str, Any]
    own: dict[str, Any]
    """The copy that has the stand-ins."""


@contextmanager
def swapped_in(module: nn.Module, stand_ins: Mapping[str, Tensor]) -> Iterator[dict[str, Any]]:
    """Gives a dict that afterwards has, by name, what was assigned in place of one of them.

    Whatever else was assigned to the module's buffers stays there.
    """
    swaps: dict[int, _Swap] = {}
    places: dict[str, tuple[_Swap, str]] = {}
    for name, tensor in stand_ins.items():
        path, _, key = name.rpartition(".")
        owner = module.get_submodule(path)
        table = PARAMETERS if key in parameters_of(owner) else BUFFERS
        shared = vars(owner)[table]
        swap = swaps.setdefault(id(shared), _Swap(owner, table, shared, dict(shared)))
        swap.own[key] = tensor
        places[name] = swap, key
    before = {swap: dict(swap.own) for swap in swaps.values()}
    rebound: dict[str, Any] = {}
    try:
        for swap in swaps.values():
            is_snapshot = any(map(is_fake, swap.shared.values()))  # which no other thread sees
            seen = swap.own if is_snapshot else _PerThread(swap.shared, swap.own)
            vars(swap.owner)[swap.table] = seen
        yield rebound
    finally:
        for swap in swaps.values():
            vars(swap.owner)[swap.table] = swap.shared
    for name, (swap, key) in places.items():
        if swap.own.get(key) is not stand_ins[name]:
            rebound[name] = swap.own.get(key)
    swapped = set(places.values())
    for swap in swaps.values():
        for key in {*swap.own, *swap.shared}:
            if swap.own.get(key) is before[swap].get(key):
                continue
            if swap.table == PARAMETERS:
                message = f"the model assigns to its parameter {key!r} while it runs"
                raise CaptureFault(message, hint="write into it with copy_, or make it beforehand")
            if (swap, key) not in swapped:
                swap.shared[key] = swap.own.get(key)
