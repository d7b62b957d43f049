"""Calls the PyTorch operators that have no lowering."""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch
from torch import Tensor

from transroad.support.errors import Error
from transroad.support.library_call import ASSERT_OPERATOR, LibraryCall, Reference

LibraryFunction: TypeAlias = Callable[[Sequence[Tensor], Sequence[int]], list[Tensor]]

_RAISED_BY = "raised by "
_UNCHECKED = re.compile(r"unsafe|as_strided|reshape_alias|reinterpret|sparse|nested|resize|\.set\b")


def library_function(operator: str, arguments: str, place: torch.device) -> LibraryFunction:
    """A library op as a function of its operands and of the values of its size expressions.

    `operator` is a name such as `aten.cumsum.default`, and `arguments` a `LibraryCall` as JSON.
    The results have whatever strides PyTorch gives them.
    """
    function, call = _find(operator), LibraryCall.from_json(arguments)

    def run(tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        def resolve(reference: Reference) -> object:
            if isinstance(key := reference.key, int):
                return tensors[key] if reference.kind == "tensor" else sizes[key]
            return place if reference.kind == "device" else _torch_constant(key)

        try:
            args, kwargs = call.bind(resolve)
            results = _flatten(function(*args, **kwargs))
        except Exception as error:  # it keeps its type, since callers catch what eager raises
            error.add_note(f"{_RAISED_BY}{operator}")
            raise
        if call.results is None:
            return [result for result in results if result is not None]
        if not all(-len(results) <= position < len(results) for position in call.results):
            message = f"{operator} has {len(results)} results, so it cannot give {call.results}"
            raise Error(message, hint='correct "results" in its arguments')
        return [results[position] for position in call.results]

    return run


def assert_on_device(truth: Tensor, message: str) -> None:
    _find(ASSERT_OPERATOR)(truth, message)


def operator_that_raised(error: Exception) -> str | None:
    notes = (x for x in getattr(error, "__notes__", ()) if x.startswith(_RAISED_BY))
    return next((note.removeprefix(_RAISED_BY) for note in notes), None)


def check_harmless(operator: str, arguments: str) -> None:
    """A saved graph may name only a registered operator from tensors to tensors."""
    schema = getattr(_find(operator), "_schema", None)
    if schema is None or schema.is_mutable:
        problem = "is no functional overload"
    elif not _gives_tensors(schema) and operator != ASSERT_OPERATOR:
        problem = "gives no tensor"
    elif _UNCHECKED.search(operator):
        problem = "reaches memory without a check"
    elif any(_may_name_a_file(operator, x) for x in schema.arguments):
        problem = "may touch a file"
    else:
        LibraryCall.from_json(arguments).bind(_check_reference)
        return
    hint = "a saved graph calls only functional tensor operators that touch no file"
    raise Error(f"the operator {operator!r} {problem}", hint=hint)


def _gives_tensors(schema: torch.FunctionSchema) -> bool:
    return any("Tensor" in str(result.type) for result in schema.returns)


def _may_name_a_file(operator: str, argument: torch.Argument) -> bool:
    """ATen's other strings choose among modes. Those of other libraries could mean anything."""
    is_known = operator.startswith("aten.") and not re.search("file|path", argument.name)
    return "str" in str(argument.type) and not is_known


def _check_reference(reference: Reference) -> None:
    if reference.kind == "torch":
        _torch_constant(str(reference.key))


def _torch_constant(name: str) -> object:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype | torch.layout | torch.memory_format):
        raise Error(f"torch.{name} is no dtype, layout or memory format")
    return found


def _find(operator: str) -> Callable[..., Any]:
    try:
        function = reduce(getattr, operator.split("."), torch.ops)
    except (AttributeError, RuntimeError):
        function = None
    is_registered = hasattr(function, "overloads") or hasattr(function, "overloadpacket")
    if not callable(function) or not is_registered or operator.count(".") > 2:
        hint = "name it as in aten.cumsum.default, and import the package that defines it"
        raise Error(f"PyTorch has no operator {operator!r}", hint=hint)
    return function


def _flatten(result: object) -> list[Any]:
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in _flatten(item)]
    return [result]
