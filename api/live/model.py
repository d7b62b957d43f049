"""A module whose parameters and buffers are live."""

from collections.abc import Mapping
from itertools import chain
from operator import itemgetter

from torch import nn

from transroad.frontends.torch.snapshot import own_tensors
from transroad.live.copies import STALE, Copies, Copy, Holder
from transroad.runtime.store import Write
from transroad.runtime.variable import Variable, describe
from transroad.support.errors import StateError

_SPACES = itemgetter("_parameters", "_buffers", "_modules")


class LiveModel(Holder):
    def __init__(self, copies: Copies, module: nn.Module, variables: Mapping[str, Variable]):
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
        return [part for space in spaces if space for part in space.values()]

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
            if name := self.names.get(id(copy.tensor)):
                now = f"{describe(copy.tensor.dtype, copy.tensor.shape)} on {copy.tensor.device}"
                message = (
                    f"the module's {name!r} is {now}, but its step has {copy.variable.signature}"
                )
                raise StateError(message, hint=hint)
