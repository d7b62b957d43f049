"""Tensor subclasses that only wrap other tensors, as torchao's quantized weights do.

They follow PyTorch's protocol of `__tensor_flatten__` and `__tensor_unflatten__`.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def is_wrapper(value: object) -> bool:
    return hasattr(type(value), "__tensor_flatten__") and isinstance(value, Tensor)


def unwrapped(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """The inner tensors of a wrapper, named as in `weight.scale`. Anything else stays as it is."""
    if not is_wrapper(tensor):
        yield name, tensor
        return
    for key in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, key), Tensor):
            yield from unwrapped(f"{name}.{key}", inner)


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    return [inner for _, inner in unwrapped("", tensor)]


def rewrapped(tensor: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A wrapper like `tensor`, around what `change` makes of each inner tensor."""
    if not is_wrapper(tensor):
        return change(tensor) if isinstance(tensor, Tensor) else tensor
    keys, settings = tensor.__tensor_flatten__()
    inner = {key: rewrapped(getattr(tensor, key), change) for key in keys}
    wrapper = type(tensor).__tensor_unflatten__(inner, settings, tensor.shape, tensor.stride())
    return with_attributes(wrapper, tensor)


def with_attributes(stand_in: Tensor, tensor: Tensor) -> Tensor:
    """Copies the plain attributes with which users mark a tensor, as for another weight decay."""
    for name, value in vars(tensor).items():
        if not hasattr(stand_in, name) and isinstance(value, int | float | str):
            setattr(stand_in, name, value)
    return stand_in


def form_of(tensor: Any) -> object:
    """All that decides what a wrapper does with its inner tensors. None for any other tensor."""
    if not is_wrapper(tensor):
        return None
    keys, settings = tensor.__tensor_flatten__()
    inner = {key: form_of(getattr(tensor, key)) for key in keys}
    return type(tensor), tensor.dtype, tensor.shape, repr(settings), inner
