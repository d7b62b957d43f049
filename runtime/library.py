"""Calls the PyTorch operators that have no lowering."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor

from transroad.support.errors import Error
from transroad.support.library_call import LibraryCall, Reference

LibraryFunction: TypeAlias = Callable[[Sequence[Tensor], Sequence[int]], list[Tensor]]


def library_function(operator: str, arguments: str) -> LibraryFunction:
    """A library op as a function of its operands and of the values of its size expressions.

    `operator` is a name such as `aten.cumsum.default`, and `arguments` a `LibraryCall` as JSON.
    The results have whatever strides PyTorch gives them.
    """
    function, call = _find(operator), LibraryCall.from_json(arguments)

    def run(tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        def resolve(reference: Reference) -> object:
            if isinstance(key := reference.key, int):
                return tensors[key] if reference.kind == "tensor" else sizes[key]
            return torch.device(key) if reference.kind == "device" else getattr(torch, key)

        args, kwargs = call.bind(resolve)
        results = _flatten(function(*args, **kwargs))
        if call.results is None:
            return [result for result in results if result is not None]
        return [results[position] for position in call.results]

    return run


def _find(operator: str) -> Callable[..., Any]:
    try:
        function = reduce(getattr, operator.split("."), torch.ops)
    except (AttributeError, RuntimeError):
        function = None
    if not callable(function):
        hint = "name it as in aten.cumsum.default, and import the package that defines it"
        raise Error(f"PyTorch has no operator {operator!r}", hint=hint)
    return function


def _flatten(result: object) -> list[Any]:
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in _flatten(item)]
    return [result]
