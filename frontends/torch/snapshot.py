"""A module as it is now, without its weights, so that it can be traced at any later time."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from transroad.frontends.source import Declaration
from transroad.frontends.torch.internals import FakeTensorMode
from transroad.support.errors import Error, StaleCheckpointWarning


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` has wrapped, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def declarations_of(module: nn.Module) -> list[Declaration]:
    """Every parameter and buffer, under each of its names, in the order of `state_dict()`."""
    declarations = []
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is None:
                continue
            full_name = f"{path}.{name}" if path else name
            if nn.parameter.is_lazy(tensor):
                raise Error(f"{full_name!r} has no shape yet", hint="call the module once first")
            is_transient = name in owner._non_persistent_buffers_set
            shape = tuple(tensor.shape)
            declarations.append(Declaration(full_name, tensor.dtype, shape, tensor, is_transient))
    return declarations


@contextmanager
def unchanged(module: nn.Module) -> Iterator[None]:
    """Undoes assignments to attributes, so that each trace starts from the same ones."""
    before = [(vars(owner), dict(vars(owner))) for owner in module.modules()]
    try:
        yield
    finally:
        for attributes, values in before:
            attributes.clear()
            attributes.update(values)


@torch.inference_mode(False)
def snapshot(module: nn.Module, place: torch.device) -> nn.Module:
    """A copy whose parameters and buffers are fake, contiguous and at `place`."""
    if any(isinstance(owner, torch.jit.ScriptModule) for owner in module.modules()):
        raise Error("TorchScript cannot be traced", hint="give the module that it was made from")
    copies: dict[int, object] = {}
    with FakeTensorMode():
        for tensor in (*module.parameters(), *module.buffers()):
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=place)
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[id(tensor)] = nn.Parameter(fake, requires_grad=False) if is_parameter else fake
    attributes = [value for owner in module.modules() for value in vars(owner).values()]
    for value in attributes:
        if isinstance(value, Tensor) and id(value) not in copies:
            copies[id(value)] = value.detach().to(place, copy=True)
    with suppress(Exception), warnings.catch_warnings():  # an attribute may refuse in any way
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own pytree classes
        warnings.simplefilter("ignore", StaleCheckpointWarning)
        return copy.deepcopy(module, dict(copies))
    for value in attributes:
        try:
            copy.deepcopy(value, dict(copies) | {id(x): x for x in module.modules()})
        except Exception:
            copies[id(value)] = value  # such as a lock or an open file, which is then shared
    return copy.deepcopy(module, copies)
