"""The arguments of a call into PyTorch, in a form that printed IR can carry."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import index
from typing import Any, TypeAlias

from transroad.support.errors import Error

KINDS = {"tensor": int, "size": int, "device": str, "torch": str}

SEED_OPERATOR = "aten.randint.default"
"""How generated dropout gets its seed from PyTorch's generator."""
SORT_OPERATOR = "aten.argsort.stable"
ASSERT_OPERATOR = "aten._assert_async.msg"
OWN_OPERATORS = (SEED_OPERATOR, ASSERT_OPERATOR)
"""They compute nothing, and so are no fallbacks."""


@dataclass(frozen=True)
class Reference:
    """An argument that JSON has no word for, written as `{"kind": key}`.

    A `tensor` or a `size` is a position among the op's operands or size expressions. A `device`
    is the one that the graph runs on, whatever its key, and `torch` names a dtype, layout or memory
    format in that module.
    """

    kind: str
    key: int | str


OWN_DEVICE = Reference("device", "own")

Argument: TypeAlias = "bool | int | float | str | Reference | list[Argument] | None"


@dataclass(frozen=True)
class LibraryCall:
    """As in `{"args": [{"tensor": 0}, -1], "kwargs": {"dtype": {"torch": "int64"}}}`."""

    args: list[Argument]
    kwargs: Mapping[str, Argument] = field(default_factory=dict)
    results: list[int] | None = None
    """Which of the operator's results, with lists flattened, the op has. None is all of them."""

    def to_json(self) -> str:
        fields = {name: value for name, value in vars(self).items() if value not in (None, {})}
        return json.dumps(fields, default=lambda reference: {reference.kind: reference.key})

    @staticmethod
    def from_json(text: str) -> LibraryCall:
        try:
            call = LibraryCall(**json.loads(text))
            kwargs = {name: _decode(value) for name, value in call.kwargs.items()}
            results = None if call.results is None else [*map(index, call.results)]
            return LibraryCall([*map(_decode, call.args)], kwargs, results)
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            hint = 'write them as {"args": [{"tensor": 0}, 1], "kwargs": {}}'
            raise Error(f"cannot read the arguments {text}: {error}", hint=hint) from None

    def bind(self, resolve: Callable[[Reference], object]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with each reference resolved."""

        def bound(argument: Argument) -> object:
            if isinstance(argument, list):
                return [*map(bound, argument)]
            return resolve(argument) if isinstance(argument, Reference) else argument

        return [*map(bound, self.args)], {name: bound(x) for name, x in self.kwargs.items()}


def _decode(value: Any) -> Argument:
    if isinstance(value, list):
        return [*map(_decode, value)]
    if value is None or isinstance(value, int | float | str):
        return value
    [(kind, key)] = value.items()
    reference = Reference(kind, key)
    if type(reference.key) is not KINDS.get(kind):
        raise ValueError(f"{json.dumps(value)} is not a tensor, size, device or torch reference")
    return reference
