"""Whole sets of variables, in and out, as PyTorch's `state_dict` has them."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from transroad.frontends.torch.wrappers import unwrapped
from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Role, StoredVariable, Write, bits_of
from transroad.support.errors import Error, StateError
from transroad.support.selected_rows import SelectedRows

StateValue: TypeAlias = Tensor | DenseTensor | SelectedRows[Any]
_Accepted: TypeAlias = Tensor | SelectedRows[Tensor]


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def variables_under(store: Store, prefix: str, role: Role) -> dict[str, StoredVariable]:
    """By their names without the prefix."""
    if not isinstance(prefix, str):
        raise Error(f"a prefix is a string, not {prefix!r}")
    with store.lock.shared:
        store.check_open()
        names = [name for name in store.variables if name.startswith(prefix)]
        if prefix and not names:
            hint = f"there are {_some(store.variables)}"
            raise StateError(f"no variable starts with {prefix!r}", hint=hint)
        return {
            name.removeprefix(prefix): store.variables[name]
            for name in names
            if store.roles[name] is role
        }


def state_dict(store: Store, prefix: str) -> dict[str, Tensor]:
    named = variables_under(store, prefix, Role.STATE)
    variables = list(dict.fromkeys(named.values()))
    copies = dict(zip(variables, store.read(variables), strict=True))
    return OrderedDict((name, copies[variable]) for name, variable in named.items())


def load_state_dict(
    store: Store, state: Mapping[str, StateValue], strict: bool, prefix: str
) -> IncompatibleKeys:
    if not isinstance(state, Mapping):
        raise Error(
            f"expected a dict of tensors, not {type(state).__name__}", hint="pass state_dict()"
        )
    named = variables_under(store, prefix, Role.STATE)
    state = _with_inner_tensors(state, named)
    given = {named[name] for name in state if name in named}
    missing = [name for name, variable in named.items() if variable not in given]
    unexpected = [name for name in state if name not in named]
    if not given and (state or named):
        hint = f"it has {_some(state)}, and the Session {_some(named)}; is the prefix right?"
        raise StateError("no key of the state dict names a variable", hint=hint)
    if strict and (missing or unexpected):
        message = f"missing keys: {_some(missing)}; unexpected keys: {_some(unexpected)}"
        raise StateError(message, hint="pass strict=False to load the rest")
    values: dict[StoredVariable, tuple[str, _Accepted]] = {}
    for name in state:
        if name not in named:
            continue
        variable = named[name]
        value = _accept(variable, prefix + name, state[name])
        other, earlier = values.setdefault(variable, (name, value))
        if not _same_bits(value, earlier):
            message = f"{prefix + other!r} and {prefix + name!r} are one variable, with two values"
            raise StateError(message, hint="leave one of them out")
    store.write([Write(variable, value) for variable, (_, value) in values.items()])
    return IncompatibleKeys(missing, unexpected)


def reset(store: Store, prefix: str) -> None:
    writes = []
    for variable in dict.fromkeys(variables_under(store, prefix, Role.TRANSIENT).values()):
        value = variable.first_value
        if value is None:
            zeros = variable.tensor.new_zeros(()).expand(variable.shape)
            value = zeros.contiguous() if variable.road else zeros
        writes.append(Write(variable, value))
    store.write(writes)


def _with_inner_tensors(
    state: Mapping[str, StateValue], named: Mapping[str, StoredVariable]
) -> dict[str, StateValue]:
    """A module's own state dict has its quantized weights whole, and the Session their parts."""
    found: dict[str, StateValue] = {}
    for name, value in state.items():
        for key, inner in [(name, value)] if name in named else unwrapped(name, value):
            if found.setdefault(key, inner) is not inner:
                raise StateError(f"{key!r} is given twice", hint="give the whole or its parts")
    return found


def _accept(variable: StoredVariable, name: str, value: StateValue) -> _Accepted:
    if isinstance(value, SelectedRows):
        return variable.accept_rows(name, value)
    return variable.accept(name, value, variable.shape)


def _same_bits(a: _Accepted, b: _Accepted) -> bool:
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.data_ptr() == b.data_ptr() or torch.equal(bits_of(a), bits_of(b))
    if isinstance(a, SelectedRows) and isinstance(b, SelectedRows):
        return torch.equal(a.rows, b.rows) and _same_bits(a.value, b.value)
    return False


def _some(names: Mapping[str, object] | list[str]) -> str:
    shown = ", ".join(map(repr, list(names)[:6])) or "none"
    return f"{shown} and {len(names) - 6} more" if len(names) > 6 else shown
