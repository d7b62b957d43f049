"""Calls that take tensors or arrays by position or name, and give named tuples."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transroad.support.errors import InputError, unknown
from transroad.support.utils.arrays import plain_array

_WIDER = {
    **dict.fromkeys(("int4", "int2"), "int8"),
    **dict.fromkeys(("uint4", "uint2"), "uint8"),
    "float4_e2m1fn": "float32",
}
"""For the types of `ml_dtypes` that have under 8 bits, the dtypes of tensors with their values."""


class Outputs(tuple[Tensor, ...]):
    """A tuple that can also be indexed by name."""

    names: Sequence[str]

    def __new__(cls, tensors: Sequence[Tensor], names: Sequence[str] = ()) -> Self:
        outputs = super().__new__(cls, tensors)
        outputs.names = names
        return outputs

    @overload
    def __getitem__(self, key: SupportsIndex | str) -> Tensor: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[Tensor, ...]: ...
    def __getitem__(self, key: SupportsIndex | str | slice) -> Tensor | tuple[Tensor, ...]:
        if isinstance(key, str):
            if key not in self.names:
                raise unknown("output", key, self.names)
            key = self.names.index(key)
        return super().__getitem__(key)


def tensor_of(array: Any, what: str) -> Tensor:
    """It shares the array's memory if it can. NumPy has narrow floats only through `ml_dtypes`."""
    name = (array := np.asarray(array)).dtype.name
    if name.startswith(("bfloat16", "float8")) and hasattr(torch, name):
        bits = plain_array(array.view(f"i{array.itemsize}"), what)
        return torch.from_numpy(bits).view(getattr(torch, name))
    array = array.astype(_WIDER[name]) if name in _WIDER else array
    return torch.from_numpy(plain_array(array, what))


def array_of(tensor: Tensor) -> NDArray[Any]:
    """With bfloat16 and float8 as float32."""
    is_foreign = tensor.dtype is torch.bfloat16 or (
        tensor.is_floating_point() and tensor.itemsize == 1
    )
    return (tensor.float() if is_foreign else tensor).numpy(force=True)


def label_of(path: str | os.PathLike[str]) -> str:
    """For locations in the IR, which are Unicode where a file's name need not be."""
    return os.fsencode(path).decode(errors="replace")


@dataclass(frozen=True)
class NamedInputs:
    names: Sequence[str]
    place: torch.device
    description: str
    """The inputs with their types, for an error's hint."""
    mutated: Collection[str] = ()
    """The inputs that a call writes to."""

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """A value for each input, with arrays as tensors."""
        if kwargs or len(args) != len(self.names):
            args = self._in_order(args, kwargs)
        for value in args:
            if type(value) is not Tensor:
                return list(map(self._tensor, args, self.names))
        return args

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        def refusal(message: str) -> InputError:
            return InputError(message, hint=f"the inputs are {self.description or 'none'}")

        if len(args) > len(self.names):
            raise refusal(f"expected {len(self.names)} inputs, not {len(args)}")
        named = self.names[len(args) :]
        for name in kwargs.keys() - set(named):
            problem = "is given twice" if name in self.names else "is unknown"
            raise refusal(f"the input {name!r} {problem}")
        for name in named:
            if name not in kwargs:
                raise refusal(f"the input {name!r} is missing")
        return (*args, *(kwargs[name] for name in named))

    def _tensor(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor) or not hasattr(value, "__array_interface__"):
            return value
        tensor = tensor_of(value, f"input {name!r}").to(self.place)
        is_shared = tensor.data_ptr() == value.__array_interface__["data"][0]
        if name in self.mutated and (np.isscalar(value) or not is_shared):
            raise InputError(
                f"input {name!r} cannot be written where it lies", hint="pass a tensor"
            )
        return tensor
