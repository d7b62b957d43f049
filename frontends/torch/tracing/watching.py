"""Watches a module while it is traced, for what its graph will not show."""

from collections.abc import Callable, Sequence
from operator import is_not
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transroad.frontends.torch.internals import has_storage, pytree, version_of
from transroad.frontends.torch.python.observer import SEED_OUTSIDE, Observer
from transroad.frontends.torch.tracing.recurrent import RECURRENT
from transroad.support.errors import CaptureFault

_DATA: Any = Tensor.data
_VIEW_OR_COPY = frozenset({"contiguous", "flatten", "ravel", "reshape", "reshape_as", "to"})
"""The strides of the operand decide which."""


class OperatorWatcher(TorchFunctionMode):
    def __init__(
        self,
        is_export: bool,
        substitute: Callable[[Tensor], Tensor],
        observer: Observer,
        interrupt: Callable[[], None],
    ):
        """`substitute` gives the traced tensor that stands for each operand."""
        self._is_export = is_export
        self._substitute = substitute
        self._observer = observer
        self._interrupt = interrupt
        self._maybe_shared: set[torch.UntypedStorage] = set()
        self.depends_on_strides = False
        """Whether inputs with the same elements and other strides may give other results."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # in `torch.cond` and its like, which only read
            return function(*args, **kwargs or {})
        self._interrupt()
        return self._observer.unobserved(self._call, function, args, kwargs or {})

    def _call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        self._refuse_seeded(leaves)
        stand_ins = [self._substitute(x) if isinstance(x, Tensor) else x for x in leaves]
        if any(map(is_not, leaves, stand_ins)):
            args, kwargs = structure.unflatten(stand_ins)
        if function is Tensor.retain_grad:
            hint = "collect it with tensor.register_hook"
            raise CaptureFault("the model calls retain_grad, which a graph cannot", hint=hint)
        if function == _DATA.__set__:
            return _refuse_rebinding(*args)
        if function == _DATA.__get__ and self._is_export:
            return args[0].detach()  # `torch.export` cannot follow `.data`
        operands = _dense(args, kwargs)
        exposed = [x for x in operands if x.untyped_storage() in self._maybe_shared]
        versions = [*map(version_of, exposed)]
        result = RECURRENT.get(function, function)(*args, **kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        if versions != [*map(version_of, exposed)] or name.startswith("as_strided"):
            self.depends_on_strides = True
        if name in _VIEW_OR_COPY and (name != "to" or "memory_format" in kwargs):
            self._maybe_shared.update(x.untyped_storage() for x in _dense(operands, result))
        return result

    def _refuse_seeded(self, leaves: Sequence[Any]) -> None:
        """A graph would not seed the generator again on each call, as the model does."""
        seeded = {"manual_seed", "set_state"} & self._observer.attributes.lines.keys()
        for generator in (x for x in leaves if isinstance(x, torch.Generator)):
            if seeded or id(generator) not in self._observer.objects:
                raise CaptureFault(
                    "the model makes or seeds a generator, which a graph cannot do on each call",
                    where=self._observer.attributes.lines.get(min(seeded, default="Generator")),
                    hint=SEED_OUTSIDE,
                )


def _dense(*trees: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(trees) if isinstance(x, Tensor) and has_storage(x)]


def _refuse_rebinding(old: Tensor, new: Tensor) -> None:
    """A trace drops an assignment to `.data`. That which ends `x.data *= 2` changes nothing."""
    forms = [
        (x.untyped_storage(), x.dtype, x.shape, x.stride(), x.storage_offset()) for x in (old, new)
    ]
    if forms[0] != forms[1]:
        raise CaptureFault(
            "the model assigns to a tensor's .data, which a trace cannot follow",
            hint="write into it with x.data.copy_(value), or use the value itself",
        )
