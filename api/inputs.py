"""`DenseTensor`s and `SelectedRows` among a call's arguments, as the tensors they stand for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from transroad.frontends.source import Source, Trace
from transroad.frontends.torch import arguments
from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.tensors.forms import tiled
from transroad.runtime.tensors.selected_rows import logical_tensor
from transroad.support.errors import InputError
from transroad.support.layout import TensorSpec
from transroad.support.selected_rows import SelectedRows

_RUNTIME_TENSORS = DenseTensor, SelectedRows


def bind(
    source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Trace, Sequence[Tensor]]:
    """As `source.bind`, which knows only torch's tensors."""
    if _has_runtime_tensors(args) or (kwargs and _has_runtime_tensors(kwargs.values())):
        return _bind_converted(source, args, kwargs)
    return source.bind(args, kwargs)


def _has_runtime_tensors(values: Iterable[object]) -> bool:
    """Every call asks this, so it avoids the cost of flattening a pytree."""
    for value in values:
        if type(value) is Tensor:
            continue
        if isinstance(value, _RUNTIME_TENSORS):
            return True
        if isinstance(value, list | tuple) and _has_runtime_tensors(value):
            return True
        if isinstance(value, Mapping) and _has_runtime_tensors(value.values()):
            return True
    return False


def _bind_converted(
    source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Trace, Sequence[Tensor]]:
    expected = source.expected()
    specs = expected.specs if expected else {}
    copied: dict[int, str] = {}  # by the `id` of a copy, what it was made from

    def convert(argument: object, declared: TensorSpec | None) -> Any:
        leaves, structure = arguments.flatten(argument)
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, _RUNTIME_TENSORS):
                leaves[position], is_copy = _as_tensor(leaf, declared)
                if is_copy:
                    copied[id(leaves[position])] = _describe(leaf)
        return arguments.unflatten(leaves, structure)

    by_position = dict(enumerate(specs.values()))
    args = tuple(convert(value, by_position.get(at)) for at, value in enumerate(args))
    kwargs = {name: convert(value, specs.get(name)) for name, value in kwargs.items()}
    traced, tensors = source.bind(args, kwargs)
    for position in traced.written_inputs:
        if what := copied.get(id(tensors[position])):
            raise InputError(
                f"the graph writes to input {position}, but would get a copy of {what}",
                hint="convert it first, with to_dense() or transroad.transdata",
            )
    return traced, tensors


def _as_tensor(
    value: DenseTensor | SelectedRows[Any], declared: TensorSpec | None
) -> tuple[Tensor, bool]:
    """Also says whether it is a copy. An input of IR may be `declared` with tiles of its own."""
    if isinstance(value, SelectedRows):
        logical, is_copy = logical_tensor(value.to_dense()), True
    elif value.meta.is_tiled and declared and declared.layout == value.meta.spec.layout:
        _check_padded_sizes(value.meta.spec.shape, declared)
        return value.to_torch(), False
    else:
        logical, is_copy = value.to_logical(), value.meta.is_tiled
    if declared and declared.is_tiled and declared.rank == logical.ndim:
        _check_padded_sizes(logical.shape, declared)
        return tiled(logical, declared.tiling), True
    return logical, is_copy


def _check_padded_sizes(shape: Sequence[object], declared: TensorSpec) -> None:
    """The graph sees only whole tiles, so it would miss a wrong size that pads to the right one."""
    for given, wanted in zip(shape, declared.shape, strict=True):
        if isinstance(wanted, int) and given != wanted:
            message = f"an input has the logical shape {list(shape)}"
            raise InputError(message, hint=f"the graph takes {declared}")


def _describe(value: DenseTensor | SelectedRows[Any]) -> str:
    if isinstance(value, SelectedRows):
        return repr(value)
    return f"a DenseTensor in {value.meta.format}"
