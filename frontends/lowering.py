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
    members = (member for module in modules for member in vars(module).values())
    items = (item for x in members for item in (x if isinstance(x, list) else [x]))
    return {name: x.function for x in items if isinstance(x, Lowering) for name in x.operators}
