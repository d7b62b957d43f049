"""Finds a decoder's equal layers, so that each kind is traced once.

While the model is traced, a placeholder stands for each layer. The first of each kind is traced by
itself, with a `layer_idx` that only its cache can use, and calls of it replace the placeholders.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import Cache

from transroad.frontends.torch.generation.adapters import Gates
from transroad.frontends.torch.generation.cache import Pair, TracedLayer
from transroad.frontends.torch.internals import (
    FORWARD_HOOK_TABLES,
    SUBMODULES,
    TENSOR_TABLES,
    pytree,
)

PLACEHOLDER = "transroad.layer.default"
_LIBRARIES = "torch.", "transformers.", "peft."
"""Their layers depend on nothing but their attributes and their arguments."""
_TENSOR, _CACHE = "a tensor", "the cache"


@torch.library.custom_op("transroad::layer", mutates_args=())
def _placeholder(operands: Sequence[Tensor]) -> Tensor:
    raise NotImplementedError


@_placeholder.register_fake
def _like_the_first(operands: Sequence[Tensor]) -> Tensor:
    return operands[0].new_empty(operands[0].shape)


class NotRepeated(Exception):
    """The layers must be traced one by one."""


@dataclass(frozen=True)
class LayerCall:
    """Equal for the calls that one trace serves."""

    first: int
    """The first layer of its kind."""
    structure: Any
    leaves: tuple[Any, ...]
    forms: tuple[str, ...]
    """The dtypes and shapes of the tensors among them."""


class RepeatedLayers:
    def __init__(self, module: nn.Module, count: int):
        """Raises `NotRepeated`, unless most of the module's `count` layers are like another."""
        lists = ((path, x) for path, x in module.named_modules() if isinstance(x, nn.ModuleList))
        numbers = [{n} for n in range(count)]
        fitting = [(path, x) for path, x in lists if [*map(_numbers_in, x)] == numbers]
        if len(fitting) != 1:
            raise NotRepeated
        self.path, self._layers = fitting[0]
        signatures = [*map(_signature, self._layers)]
        self._firsts = [*map(signatures.index, signatures)]
        if 2 * len({*self._firsts}) > count:
            raise NotRepeated
        self._probed: dict[int, tuple[Any, Pair]] = {}
        """For the first of each kind: the structure of its results, and what it caches."""
        self.calls: dict[int, tuple[LayerCall, list[tuple[torch.dtype, torch.Size]]]] = {}
        """For each layer, in the order of the calls, and with its tensors' forms."""

    @contextmanager
    def replaced(self, is_probe: bool) -> Iterator[None]:
        self.calls = {}
        for number, layer in enumerate(self._layers):
            vars(layer)["forward"] = partial(self._probe if is_probe else self._stand_in, number)
        try:
            yield
        finally:
            for layer in self._layers:
                del vars(layer)["forward"]

    def _probe(self, number: int, /, *args: Any, **kwargs: Any) -> Any:
        call, tensors, cache = self._flatten(number, args, kwargs)
        slots = cache.layers[number]
        if call.first not in self._probed:
            with self.unnumbered(call.first):
                _, structure = self._run(call, tensors, slots)
            self._probed[call.first] = structure, (slots.keys, slots.values)
        _, (slots.keys, slots.values) = self._probed[call.first]
        return self._results(call, tensors[0])

    def _stand_in(self, number: int, /, *args: Any, **kwargs: Any) -> Any:
        call, tensors, _ = self._flatten(number, args, kwargs)
        self.calls[number] = call, [(x.dtype, x.shape) for x in tensors]
        return self._results(call, _placeholder([x.contiguous() for x in tensors]))

    def _flatten(self, number: int, args: Any, kwargs: Any) -> tuple[LayerCall, list[Tensor], Any]:
        def is_mutable(x: object) -> bool:
            return x is not kwargs and isinstance(x, list | Mapping)

        leaves, structure = pytree.tree_flatten((args, kwargs), is_mutable)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        caches = [x for x in leaves if isinstance(x, Cache)]
        is_plain = all(isinstance(x, Tensor | Cache | int | float | None) for x in leaves)
        if not is_plain or len(caches) != 1 or not tensors:
            raise NotRepeated
        marks = (
            _TENSOR if isinstance(x, Tensor) else _CACHE if x is caches[0] else x for x in leaves
        )
        forms = (f"{x.dtype}{x.shape}" for x in tensors)
        return LayerCall(self._firsts[number], structure, (*marks,), (*forms,)), tensors, caches[0]

    def _results(self, call: LayerCall, hidden: Tensor) -> Any:
        structure, _ = self._probed[call.first]
        return structure.unflatten([hidden, *[None] * (structure.num_leaves - 1)])

    @contextmanager
    def unnumbered(self, number: int) -> Iterator[None]:
        holders = [x for x in self._layers[number].modules() if _own_number(x) is not None]
        for holder in holders:
            vars(holder)["layer_idx"] = _Opaque()
        try:
            yield
        finally:
            for holder in holders:
                vars(holder)["layer_idx"] = number

    def run(self, call: LayerCall, tensors: Sequence[Tensor], slots: TracedLayer) -> Tensor:
        """The layer itself, which is `unnumbered`."""
        hidden, structure = self._run(call, tensors, slots)
        if structure != self._probed[call.first][0]:
            raise NotRepeated
        return hidden

    def _run(self, call: LayerCall, tensors: Sequence[Tensor], slots: Any) -> tuple[Tensor, Any]:
        given, cache, layer = iter(tensors), _OwnCache(slots), self._layers[call.first]
        leaves = [next(given) if x is _TENSOR else cache if x is _CACHE else x for x in call.leaves]
        args, kwargs = call.structure.unflatten(leaves)
        (hidden, *rest), structure = pytree.tree_flatten(
            type(layer).forward(layer, *args, **kwargs)
        )
        is_alike = (hidden.dtype, hidden.shape) == (tensors[0].dtype, tensors[0].shape)
        if not is_alike or any(x is not None for x in rest):
            raise NotRepeated
        return hidden, structure


class _Opaque:
    """Whatever would tell one layer's number from another's fails."""

    def _refuse(self, *args: object) -> NoReturn:
        raise NotRepeated

    __bool__ = __eq__ = __hash__ = __repr__ = _refuse


class _OwnCache:
    """All that a layer may use of the cache."""

    def __init__(self, slots: TracedLayer):
        self._slots = slots

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: Any, *args: Any, **kwargs: Any
    ) -> Pair:
        if not isinstance(layer_idx, _Opaque):
            raise NotRepeated
        return self._slots.update(keys, values)


def _own_number(module: nn.Module) -> Any:
    return vars(module).get("layer_idx")


def _numbers_in(layer: nn.Module) -> set[Any]:
    return {*map(_own_number, layer.modules())} - {None}


def _signature(layer: nn.Module) -> Hashable:
    if "forward" in vars(layer):
        raise NotRepeated
    parts: list[Any] = []
    for path, module in layer.named_modules(remove_duplicate=False):
        if not type(module).__module__.startswith(_LIBRARIES):
            raise NotRepeated
        for name, value in vars(module).items():
            if name in FORWARD_HOOK_TABLES:
                # The layer's own hooks run outside its trace.
                hooks = () if module is layer else value.values()
                parts += [(path, _hook_key(hook, module)) for hook in hooks]
            elif name in TENSOR_TABLES:
                parts += [(path, key, x is None or (x.dtype, x.shape)) for key, x in value.items()]
            elif name not in (SUBMODULES, "layer_idx") and not _is_unread(module, name):
                parts.append((path, type(module), name, _key(value)))
    return (*parts,)


def _is_unread(module: nn.Module, attribute: str) -> bool:
    """peft keeps a constructor's arguments, with the layer's path, and never reads them."""
    return attribute == "kwargs" and type(module).__module__.startswith("peft.")


def _hook_key(hook: Any, module: nn.Module) -> Hashable:
    """A user's hook is told which module it is for."""
    is_gate = isinstance(hook, partial) and isinstance(getattr(hook.func, "__self__", None), Gates)
    return hook.args if is_gate else id(module)


def _key(value: Any) -> Any:
    if isinstance(value, Mapping):
        return (*((_key(key), _key(x)) for key, x in value.items()),)
    if isinstance(value, list | tuple | set):
        return type(value), *map(_key, value)
    if isinstance(value, nn.Module) and type(value).__module__.startswith(_LIBRARIES):
        return type(value), _key(vars(value))
    if isinstance(value, MethodType):
        return value.__func__, id(value.__self__)
    return repr(value) if isinstance(value, int | float | str | None) else id(value)
