"""Lets traced tensors stand for a module's own, in the thread that traces and in no other."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from transroad.frontends.torch.internals import BUFFERS, PARAMETERS, is_fake, parameters_of
from transroad.support.errors import CaptureFault


class _PerThread(UserDict[str, Any]):
    """The thread that makes it sees `own`, and all others `shared`."""

    def __init__(self, shared: dict[str, Any], own: dict[str, Any]):
        self._shared, self._own, self._thread = shared, own, get_ident()

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        # Dynamo cannot ask for the thread, and only that one can be running it, for `torch.cond`.
        is_own = torch.compiler.is_dynamo_compiling() or get_ident() == self._thread
        return self._own if is_own else self._shared

    def copy(self) -> Any:
        return dict(self.data)

    def __reduce__(self) -> Any:
        return dict, (self.data,)


@contextmanager
def swapped_in(module: nn.Module, stand_ins: Mapping[str, Tensor]) -> Iterator[dict[str, Any]]:
    """Gives a dict that afterwards has, by name, what was assigned in place of one of them.

    Whatever else was assigned to the module's buffers stays there.
    """
    swaps: dict[int, tuple[nn.Module, str, dict[str, Any], dict[str, Any]]] = {}
    names: list[tuple[str, dict[str, Any], str]] = []
    for name, tensor in stand_ins.items():
        path, _, key = name.rpartition(".")
        owner = module.get_submodule(path)
        kind = PARAMETERS if key in parameters_of(owner) else BUFFERS
        shared = vars(owner)[kind]
        *_, own = swaps.setdefault(id(shared), (owner, kind, shared, dict(shared)))
        own[key] = tensor
        names.append((name, own, key))
    before = {number: dict(own) for number, (*_, own) in swaps.items()}
    rebound: dict[str, Any] = {}
    try:
        for owner, kind, shared, own in swaps.values():
            is_snapshot = any(map(is_fake, shared.values()))  # which no other thread sees
            vars(owner)[kind] = own if is_snapshot else _PerThread(shared, own)
        yield rebound
    finally:
        for owner, kind, shared, _ in swaps.values():
            vars(owner)[kind] = shared
    rebound |= {
        name: own.get(key) for name, own, key in names if own.get(key) is not stand_ins[name]
    }
    taken = {(id(own), key) for _, own, key in names}
    for number, (_, kind, shared, own) in swaps.items():
        for key in [x for x in {*own, *shared} if own.get(x) is not before[number].get(x)]:
            if kind == PARAMETERS:
                message = f"the model assigns to its parameter {key!r} while it runs"
                raise CaptureFault(message, hint="write into it with copy_, or make it beforehand")
            if (id(own), key) not in taken:
                shared[key] = own.get(key)
