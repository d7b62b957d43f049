"""How a front end declares the function that writes an operator in `ge`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Lowering:
    operators: Sequence[str]
    function: Callable[..., Any]
    """Each front end's `lowerings` package says what this takes and gives."""


def lowers(*operators: str) -> Callable[[Callable[..., Any]], Lowering]:
    return lambda function: Lowering(operators, function)


def lowerings_of(*modules: ModuleType) -> dict[str, Callable[..., Any]]:
    """The lowerings that Python modules define, alone or in lists, by their operators' names."""
    functions: dict[str, Callable[..., Any]] = {}
    for module in modules:
        for member in vars(module).values():
            items = member if isinstance(member, list) else [member]
            for item in items:
                if isinstance(item, Lowering):
                    functions |= dict.fromkeys(item.operators, item.function)
    return functions
