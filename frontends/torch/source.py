"""A module, or an exported program, as the source of a Session's graph.

The first shape of a call is traced as it is. A size that then varies becomes a symbol.
"""

import inspect
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from enum import Enum
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection

from transroad.dialects import ge
from transroad.frontends.source import Expected, Portable, Source, Traced, small_subsets
from transroad.frontends.torch.calling import Export
from transroad.frontends.torch.export import export
from transroad.frontends.torch.guards import Shapes
from transroad.frontends.torch.internals import failing_quietly, pytree
from transroad.frontends.torch.originals import Originals
from transroad.frontends.torch.portable import as_portable, leaves_by_path
from transroad.frontends.torch.snapshot import snapshot, unchanged
from transroad.support.errors import Error, InputError
from transroad.support.index import evaluate

TRACES_KEPT = 64
SHAPES_KEPT = 4096

OTHER_VALUES = Enum | torch.dtype | torch.device | complex | bytes | range
"""Beside numbers, strings and None, the immutable values that a call is specialised on."""


@dataclass
class _Family:
    """Calls that differ only in their tensors' sizes."""

    first: Shapes
    dynamic_axes: set[tuple[int, int]] = field(default_factory=set)


class ModuleSource(Source):
    def __init__(
        self,
        module: nn.Module,
        place: torch.device,
        strict: bool,
        dynamic_shapes: Any = None,
        dynamic_axes: set[tuple[int, int]] | None = None,
        example: tuple[Any, Any] | None = None,
    ):
        """`dynamic_axes` are those of the exported program that `module` came from, if any.

        `example` is a call to trace, if the graph is saved before it has had one.
        """
        self._module, self._place, self._strict = snapshot(module, place), place, strict
        self._dynamic_shapes, self._dynamic_axes = dynamic_shapes, dynamic_axes
        self._example = example
        self._originals = Originals(module, self._module)
        self._signature = inspect.signature(self._module.forward)
        self.inputs, self.outputs = tuple(self._signature.parameters), ()
        self._exports: deque[tuple[Hashable, Export]] = deque()
        self._families: dict[Hashable, _Family] = {}
        self._seen: dict[Hashable, Export] = {}
        self._strided: dict[Hashable, Export] = {}
        """Each for one call's very sizes and strides."""
        self._calls: WeakKeyDictionary[Traced, tuple[Any, Any]] = WeakKeyDictionary()
        """The one that each trace was made for, without its data."""
        self._portables: WeakKeyDictionary[Traced, list[Portable]] = WeakKeyDictionary()
        self._lock = Lock()

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Traced, Sequence[Tensor]]:
        if kwargs or not all([isinstance(x, Tensor) for x in args]):  # noqa: C419
            args, kwargs = self._in_order(args, kwargs)
            leaves, structure = pytree.tree_flatten((args, kwargs))
            tensors: Sequence[Tensor] = [x for x in leaves if isinstance(x, Tensor)]
            values = str(structure), *map(_specialised, leaves)
        else:
            tensors, values = args, None
        key = values, *[(x.dtype, x.shape, x.device, x.layout) for x in tensors]
        found = self._seen.get(key)
        if found is None or found.depends_on_strides:
            found = self._find_for_strides(key, tensors, args, kwargs)
        return found.traced, tensors

    def portable(self) -> list[Portable]:
        if not self._exports and self._example is not None:
            self.bind(*_blank(self._example, self._place))
        with self._lock:
            for _, found in self._exports:
                if found.traced not in self._portables:
                    self._portables[found.traced] = self._with_small_sizes(found)
            return [x for _, found in self._exports for x in self._portables[found.traced]]

    def _with_small_sizes(self, found: Export) -> list[Portable]:
        """A trace takes its symbols to be above 1, so a size of 1 needs a trace of its own."""
        call = self._calls[found.traced]
        portables = [whole := as_portable(found, self._leaves(call))]
        expected = Expected.of(whole.module, whole.inputs)
        symbols = [name for name, op in ge.symbols(whole.module).items() if op.limits[0] == 2]
        for ones in small_subsets(symbols):
            sizes = {**expected.typical, **dict.fromkeys(ones, 1)}
            shapes = ([evaluate(n, sizes) for n in x.shape] for x in expected.specs.values())
            with suppress(Error), failing_quietly():  # the model may refuse it
                small = self._trace_varying(
                    *_resized(call, shapes, self._place), found.dynamic_axes
                )
                portables.append(as_portable(small, self._leaves(call), within=whole))
        return portables

    def _leaves(self, call: tuple[Any, Any]) -> dict[str, Any]:
        args, kwargs = call
        return leaves_by_path(dict(zip(self._positions(len(args)), args, strict=False)) | kwargs)

    def _positions(self, count: int) -> Iterator[str]:
        for name, parameter in self._signature.parameters.items():
            is_many = parameter.kind is parameter.VAR_POSITIONAL
            yield from (f"{name}_{i}" for i in range(count)) if is_many else [name]

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """One spelling for each call. An exported program knows only the one it was traced with."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(str(error), hint=f"the model takes {self._signature}") from None
        return (bound.args, bound.kwargs) if self._dynamic_axes is None else (args, kwargs)

    def _find_for_strides(
        self,
        key: Hashable,
        tensors: Sequence[Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Export:
        """Contiguous copies stand in for the inputs, unless the model could tell."""
        if all(x.layout != torch.strided or x.is_contiguous() for x in tensors):
            return self._seen.get(key) or self._find(key, args, kwargs)
        exact = key, *(x.layout == torch.strided and x.stride() for x in tensors)
        if found := self._strided.get(exact):
            return found
        try:
            if not (found := self._find(key, args, kwargs)).depends_on_strides:
                return found
        except InputError:
            raise
        except Error:
            pass  # it may take a view that only these strides allow
        with self._lock:
            found = self._trace_varying(*_strided_blank(self._in_order(args, kwargs)), set())
            if len(self._strided) >= TRACES_KEPT:
                del self._strided[next(iter(self._strided))]
            self._strided[exact], self.inputs, self.outputs = found, found.inputs, found.outputs
        return found

    def _find(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Export:
        args, kwargs = self._in_order(args, kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        for tensor in tensors:
            if tensor.device != self._place or tensor.layout != torch.strided:
                message = f"an input is {tensor.layout} on {tensor.device}"
                raise InputError(message, hint=f"the graph takes dense tensors on {self._place}")
        kind = str(structure), *map(_specialised, leaves), *((x.dtype, x.ndim) for x in tensors)
        shapes = [tuple(x.shape) for x in tensors]
        with self._lock:
            known = (x for other, x in self._exports if other == kind and x.accepts(shapes))
            found = next(known, None) or self._export(kind, shapes, args, kwargs)
            if len(self._seen) >= SHAPES_KEPT:
                self._seen.clear()
            self._seen[key], self.inputs, self.outputs = found, found.inputs, found.outputs
        return found

    def _export(
        self, kind: Hashable, shapes: Shapes, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Export:
        family = self._families.get(kind) or _Family(shapes, set(self._dynamic_axes or ()))
        pairs = enumerate(zip(family.first, shapes, strict=True))
        varying = {(i, a) for i, (x, y) in pairs for a in range(len(x)) if x[a] != y[a]}
        axes = family.dynamic_axes | varying
        found = self._trace_as_declared(kind, shapes, *_blank((args, kwargs)))
        if found is None and axes:
            with suppress(Error):
                found = self._trace_varying(*_blank((args, kwargs)), axes)
        found = found or self._trace_varying(*_blank((args, kwargs)), set())
        self._families[kind] = _Family(family.first, axes | found.dynamic_axes)
        self._exports.append((kind, found))
        self._calls[found.traced] = _blank((args, kwargs), "meta")
        if len(self._exports) > TRACES_KEPT:
            self._families.pop(self._exports.popleft()[0], None)
            self._seen.clear()
        return found

    def _trace_as_declared(
        self, kind: Hashable, shapes: Shapes, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Export | None:
        """`dynamic_shapes` serves once, for the first call of the first kind that can take it."""
        if self._dynamic_shapes is None or (self._exports and kind not in self._families):
            return None
        try:
            found = self._trace(args, kwargs, self._dynamic_shapes)
        except Error as error:
            # A size of 0 or 1 cannot be traced as a symbol.
            has_small_size = any(size < 2 for shape in shapes for size in shape)
            if has_small_size and "Constraints violated" in error.message:
                return None
            raise
        self._dynamic_shapes = None
        return found

    def _trace_varying(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], axes: set[tuple[int, int]]
    ) -> Export:
        return self._trace(args, kwargs, _automatic(args, kwargs, axes))

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic: Any) -> Export:
        """`torch.export` takes few kinds of value, so a hook brings the others past it."""
        given, structure = pytree.tree_flatten((args, kwargs))
        hidden = {i: leaf for i, leaf in enumerate(given) if isinstance(leaf, OTHER_VALUES)}

        def reveal(_: nn.Module, *call: Any) -> Any:
            leaves, traced = pytree.tree_flatten(call)
            return traced.unflatten([hidden.get(i, leaf) for i, leaf in enumerate(leaves)])

        module = self._module
        with unchanged(module), ExitStack() as stack:
            if hidden:
                hook = module.register_forward_pre_hook(reveal, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
                args, kwargs = structure.unflatten(
                    [None if i in hidden else leaf for i, leaf in enumerate(given)]
                )
            return export(module, self._originals, args, kwargs, dynamic, self._place, self._strict)


@torch.inference_mode(False)
def _blank(call: tuple[Any, Any], place: torch.device | str | None = None) -> tuple[Any, Any]:
    """With new tensors, which tell a trace nothing of strides, shared memory or earlier traces."""
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.new_empty(x.shape, device=place), call)
    return args, kwargs


@torch.inference_mode(False)
def _strided_blank(call: tuple[Any, Any]) -> tuple[Any, Any]:
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda x: x.new_empty_strided(x.shape, x.stride()), call
    )
    return args, kwargs


@torch.inference_mode(False)
def _resized(call: Any, shapes: Iterator[Sequence[int]], place: torch.device) -> tuple[Any, Any]:
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda x: x.new_empty(next(shapes), device=place), call
    )
    return args, kwargs


def _automatic(args: Any, kwargs: Any, axes: set[tuple[int, int]]) -> ShapesCollection | None:
    collection = ShapesCollection()
    tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
    for position, tensor in enumerate(tensors):
        own = [a for a, size in enumerate(tensor.shape) if (position, a) in axes and size >= 2]
        collection[tensor] = dict.fromkeys(own, Dim.AUTO)
    return collection if axes else None


def _specialised(leaf: object) -> Hashable:
    if isinstance(leaf, Tensor):
        return Tensor
    if leaf is None or isinstance(leaf, int | float | str | OTHER_VALUES):
        return leaf if isinstance(leaf, Enum) else repr(leaf)
    hint = "pass tensors, numbers, strings, enums and None, alone or in lists, tuples and dicts"
    raise InputError(f"a graph cannot take a {type(leaf).__name__}", hint=hint)
