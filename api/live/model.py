"""A module whose parameters and buffers are live."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, product
from operator import itemgetter
from typing import Any

from torch import nn

from transroad.frontends.torch.internals import SUBMODULES, TENSOR_TABLES, swap_contents
from transroad.frontends.torch.tracing.snapshot import members_of, own_tensors
from transroad.frontends.torch.wrappers import form_of, inner_tensors, is_wrapper
from transroad.live.copies import STALE, Copies, LiveTensor, TensorOwner
from transroad.live.trap import TrappedDict, is_trapped
from transroad.runtime.variables.variable import StoredVariable, Write, describe
from transroad.support.errors import StateError

_MEMBER_DICTS = itemgetter(*TENSOR_TABLES, SUBMODULES)


def _values(members: Any) -> Iterable[object]:
    """The values of a module's dict, without materializing them."""
    return dict.values(members) if type(members) is TrappedDict else members.values()


def _undo_traps(modules: Sequence["weakref.ref[nn.Module]"]) -> None:
    alive = (vars(module) for x in modules if (module := x()) is not None)
    for attributes, kind in product(alive, TENSOR_TABLES):
        if type(attributes[kind]) is TrappedDict:
            attributes[kind] = dict(dict.items(attributes[kind]))


class LiveModel(TensorOwner):
    def __init__(self, copies: Copies, module: nn.Module, variables: Mapping[str, StoredVariable]):
        super().__init__(copies)
        self.module = module
        self.variables = dict(variables)
        self._read()

    def _read(self) -> None:
        tensors = own_tensors(self.module)
        self.tensors = {name: x for name, x in tensors.items() if name in self.variables}
        self.names = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        """The first name of each tensor, by its id."""
        self._attributes = [*map(vars, self.module.modules())]
        wrappers = {name: x for name, x in members_of(self.module).items() if is_wrapper(x)}
        self._wrappers = [*wrappers.values()]
        self._now_forms = {name: form_of(x) for name, x in wrappers.items()}

    def attach(self) -> None:
        """The variables keep their values, and the module gets them."""
        self._link(is_stale=True)
        self._ties, self._forms = self._tied(), self._now_forms
        self.mark_followed()

    def snapshot(self) -> list[object]:
        dicts = chain.from_iterable(map(_MEMBER_DICTS, self._attributes))
        dicts = chain(dicts, map(vars, self._wrappers))
        return [part for members in dicts if members for part in _values(members)]

    def trap(self, disable_traps: Callable[[], None]) -> Callable[[], None]:
        for attributes, kind in product(self._attributes, TENSOR_TABLES):
            if type(attributes[kind]) is dict and attributes[kind]:
                trapped = TrappedDict(attributes[kind])
                trapped.disable_traps = disable_traps
                attributes[kind] = trapped
        return partial(_undo_traps, [*map(weakref.ref, self.module.modules())])

    def follow(self) -> list[Write]:
        self._read()
        self._link(is_stale=False)
        return []

    def _link(self, is_stale: bool) -> None:
        linked: list[LiveTensor] = []
        inner = {id(x) for wrapper in self._wrappers for x in inner_tensors(wrapper)}
        for name in self.names.values():
            tensor, variable = self.tensors[name], self.variables[name]
            is_meta = is_stale and not is_trapped(tensor) and tensor.is_meta
            copy = self.copies.of(tensor, variable, variable.tensor.dtype)
            if is_meta:  # it gets memory when it is first used
                stand_in = LiveTensor.unallocated(variable, copy.dtype, self.copies.store.place)
                swap_contents(tensor, stand_in.tensor.requires_grad_(tensor.requires_grad))
                copy.is_unallocated = True
            copy.is_inner = id(tensor) in inner
            linked.append(copy)
            if is_stale and copy is not self.copies.find(tensor):
                copy.version = STALE
        self.copies.link(self, linked)
        self._now_tied = self._tied()

    def _tied(self) -> dict[str, str]:
        """For each name, the first name of the same tensor."""
        return {name: self.names[id(tensor)] for name, tensor in self.tensors.items()}

    def check(self) -> None:
        """Refuses a module that its variables can no longer stand for."""
        hint = "undo that, or remove the step and add it again under another prefix"
        if self._now_forms != self._forms:
            for name, form in self._forms.items():
                if self._now_forms.get(name) != form:
                    message = f"the module's {name!r} is not quantized as when its step was added"
                    raise StateError(message, hint=hint)
        if self._now_tied != self._ties:
            for name, first in self._ties.items():
                if self._now_tied.get(name) != first:
                    what = "has been tied or untied" if name in self.tensors else "is gone"
                    message = f"the module's {name!r} {what} since its step was added"
                    raise StateError(message, hint=hint)
        for copy in self.copies.mismatched:
            if id(copy.tensor) in self.names:
                name = self.names[id(copy.tensor)]
                now = f"{describe(copy.tensor.dtype, copy.tensor.shape)} on {copy.tensor.device}"
                wanted = copy.variable.signature
                message = f"the module's {name!r} is {now}, but its step has {wanted}"
                raise StateError(message, hint=hint)
