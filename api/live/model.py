"""A module whose parameters and buffers are live."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, product
from operator import itemgetter
from typing import Any

from torch import nn

from transroad.frontends.torch.internals import SUBMODULES, TENSOR_TABLES
from transroad.frontends.torch.tracing.snapshot import own_tensors
from transroad.live.copies import STALE, Copies, Copy, Holder
from transroad.live.trap import TrappedDict
from transroad.runtime.variables.store import Write
from transroad.runtime.variables.variable import StoredVariable, describe
from transroad.support.errors import StateError

_SPACES = itemgetter(*TENSOR_TABLES, SUBMODULES)


def _values(space: Any) -> Iterable[object]:
    """Without fetching them."""
    return dict.values(space) if type(space) is TrappedDict else space.values()


def _untrap(modules: Sequence["weakref.ref[nn.Module]"]) -> None:
    alive = (vars(module) for x in modules if (module := x()) is not None)
    for attributes, kind in product(alive, TENSOR_TABLES):
        if type(attributes[kind]) is TrappedDict:
            attributes[kind] = dict(dict.items(attributes[kind]))


class LiveModel(Holder):
    def __init__(self, copies: Copies, module: nn.Module, variables: Mapping[str, StoredVariable]):
        super().__init__(copies)
        self.module, self.variables = module, dict(variables)
        self._read()

    def _read(self) -> None:
        self.tensors = {x: y for x, y in own_tensors(self.module).items() if x in self.variables}
        self.names = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        """The first name of each tensor, by its id."""
        self._owners = [*map(vars, self.module.modules())]

    def attach(self) -> None:
        """The variables keep their values, and the module gets them."""
        self._link(is_stale=True)
        self._ties = self._tied()
        self.mark_followed()

    def survey(self) -> list[object]:
        spaces = chain.from_iterable(map(_SPACES, self._owners))
        return [part for space in spaces if space for part in _values(space)]

    def trap(self, give_up: Callable[[], None]) -> Callable[[], None]:
        for attributes, kind in product(self._owners, TENSOR_TABLES):
            if type(attributes[kind]) is dict and attributes[kind]:
                trapped = TrappedDict(attributes[kind])
                trapped.give_up, attributes[kind] = give_up, trapped
        return partial(_untrap, [*map(weakref.ref, self.module.modules())])

    def follow(self) -> list[Write]:
        self._read()
        self._link(is_stale=False)
        return []

    def _link(self, is_stale: bool) -> None:
        linked: list[Copy] = []
        for name in self.names.values():
            tensor, variable = self.tensors[name], self.variables[name]
            linked.append(copy := self.copies.of(tensor, variable, variable.tensor.dtype))
            if is_stale and copy is not self.copies.find(tensor):
                copy.version = STALE
        self.copies.link(self, linked)
        self._now_tied = self._tied()

    def _tied(self) -> dict[str, str]:
        return {name: self.names[id(tensor)] for name, tensor in self.tensors.items()}

    def check(self) -> None:
        """Refuses a module that its variables can no longer stand for."""
        hint = "undo that, or remove the step and add it again under another prefix"
        for name, first in self._ties.items() if self._now_tied != self._ties else ():
            if self._now_tied.get(name) != first:
                what = "has been tied or untied" if name in self.tensors else "is gone"
                raise StateError(
                    f"the module's {name!r} {what} since its step was added", hint=hint
                )
        for copy in self.copies.misfits:
            if id(copy.tensor) in self.names:
                name = self.names[id(copy.tensor)]
                now = f"{describe(copy.tensor.dtype, copy.tensor.shape)} on {copy.tensor.device}"
                message = (
                    f"the module's {name!r} is {now}, but its step has {copy.variable.signature}"
                )
                raise StateError(message, hint=hint)
