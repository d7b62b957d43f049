"""A module as it is now, without its weights, so that it can be traced at any later time."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from transroad.frontends.source import Declaration
from transroad.frontends.torch.internals import (
    FORWARD_HOOK_TABLES,
    FakeTensorMode,
    buffers_of,
    is_transient_buffer,
    parameters_of,
)
from transroad.frontends.torch.python.slots import CONTAINERS, Cell, walk
from transroad.frontends.torch.tracing import hooks
from transroad.frontends.torch.wrappers import rewrapped, unwrapped, with_attributes
from transroad.support.errors import Error


def members_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, under each of their names."""
    both = (
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    )
    return {name: tensor for named in both for name, tensor in named}


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Those of its members that become variables, and the inner tensors of the others."""
    return dict(pair for member in members_of(module).items() for pair in unwrapped(*member))


def declarations_of(module: nn.Module) -> list[Declaration]:
    """Each of `own_tensors`, under each of its names, in the order of `state_dict()`."""
    if any(isinstance(owner, torch.jit.ScriptModule) for owner in module.modules()):
        raise Error("TorchScript cannot be traced", hint="give the module that it was made from")
    declarations = []
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, tensor in (*parameters_of(owner).items(), *buffers_of(owner).items()):
            if tensor is None:
                continue
            full_name = f"{path}.{name}" if path else name
            if nn.parameter.is_lazy(tensor):
                raise Error(f"{full_name!r} has no shape yet", hint="call the module once first")
            is_transient = is_transient_buffer(owner, name)
            for key, x in unwrapped(full_name, tensor):
                kinds = is_transient, name in buffers_of(owner)
                declarations.append(Declaration(key, x.dtype, tuple(x.shape), x, *kinds))
    return declarations


@torch.inference_mode(False)
def snapshot(module: nn.Module, place: torch.device) -> tuple[nn.Module, list[tuple[Any, Any]]]:
    """A copy whose parameters and buffers are fake, and pairs of an original part and its copy."""
    attributes = [value for owner in module.modules() for value in vars(owner).values()]
    parts = {id(x): x for value in attributes for _, x in walk(value)}
    own = {id(x) for x in parts.values() if isinstance(x, CONTAINERS)}
    own |= {*map(id, module.modules())}
    pairs: list[tuple[Any, Any]] = [*_tensors(module, parts, place), *_closures(parts, own)]
    memo: dict[int, Any] = {id(original): new for original, new in pairs}
    attributes_alone = (
        value
        for owner in module.modules()
        for name, value in vars(owner).items()
        if name not in FORWARD_HOOK_TABLES
    )
    held = own | {id(x) for value in attributes_alone for _, x in walk(value)}
    memo |= {id(x): x for x in hooks.outsiders(module, held)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own pytree classes
        duplicate, memo = _copy(module, attributes, memo)
        for original, new in pairs:
            if isinstance(original, FunctionType):
                _rebind(original, new, own, memo)
    hooks.show_originals(module, duplicate)
    return duplicate, [*pairs, *((x, memo[id(x)]) for x in memo.get(id(memo), ()))]


def _copy(
    module: nn.Module, attributes: list[Any], memo: dict[int, Any]
) -> tuple[nn.Module, dict[int, Any]]:
    with suppress(Exception):  # an attribute may refuse in any way
        return copy.deepcopy(module, attempt := dict(memo)), attempt
    for value in attributes:
        try:
            copy.deepcopy(value, memo | {id(x): x for x in module.modules()})
        except Exception:
            memo[id(value)] = value  # such as a lock or an open file, which is then shared
    return copy.deepcopy(module, memo), memo


def _tensors(
    module: nn.Module, parts: dict[int, Any], place: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    variables = {id(x): x for x in own_tensors(module).values()}
    fakes = {key: _fake(x, place) for key, x in variables.items()}
    yield from zip(variables.values(), fakes.values(), strict=True)

    def copied(tensor: Tensor) -> Tensor:
        return fakes[id(tensor)] if id(tensor) in fakes else tensor.detach().to(place, copy=True)

    for key, tensor in parts.items():
        if isinstance(tensor, Tensor) and key not in variables:
            yield tensor, rewrapped(tensor, copied)


def _fake(tensor: Tensor, place: torch.device) -> Tensor:
    shape, dtype = tensor.shape, tensor.dtype
    with FakeTensorMode():
        fake = torch.empty(shape, dtype=dtype, device=place)
        fake = nn.Parameter(fake, False) if isinstance(tensor, nn.Parameter) else fake
    return with_attributes(fake, tensor)


def _closures(parts: dict[int, Any], own: set[int]) -> Iterator[tuple[Any, Any]]:
    """`deepcopy` shares functions. But one that holds a part of the module must hold the copy's."""
    functions = (x.func if isinstance(x, partial) else x for x in parts.values())
    for function in {x for x in functions if isinstance(x, FunctionType)}:
        cells = function.__closure__ or ()
        fresh = [CellType() if _is_own(Cell(x, "").get(), own) else x for x in cells]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        has_own_cell = any(a is not b for a, b in zip(cells, fresh, strict=True))
        if has_own_cell or any(_is_own(x, own) for x in defaults):
            yield function, FunctionType(function.__code__, function.__globals__, closure=(*fresh,))


def _is_own(value: object, own: set[int]) -> bool:
    return id(value.__self__ if isinstance(value, MethodType) else value) in own


def _rebind(original: FunctionType, new: FunctionType, own: set[int], memo: dict[int, Any]) -> None:
    def copied(value: Any) -> Any:
        return copy.deepcopy(value, memo) if _is_own(value, own) else value

    for old, cell in zip(original.__closure__ or (), new.__closure__ or (), strict=True):
        if cell is not old:
            cell.cell_contents = copied(old.cell_contents)
    new.__defaults__ = tuple(map(copied, original.__defaults__ or ()))
    new.__kwdefaults__ = {x: copied(y) for x, y in (original.__kwdefaults__ or {}).items()}
    vars(new).update(vars(original))
