"""The arguments of a call as leaves. A `UserDict`, such as a `BatchEncoding`, counts as a dict."""

from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import BoundArguments
from itertools import count
from typing import Any

from torch import Tensor

from transroad.frontends.torch.internals import pytree
from transroad.support.errors import Error


@dataclass(frozen=True)
class Structure:
    spec: pytree.TreeSpec
    kinds: Mapping[int, type]
    """The type of each dict that was a `UserDict`, by its number among the dicts."""

    def __str__(self) -> str:
        return f"{self.spec} {self.kinds}" if self.kinds else str(self.spec)


def flatten(call: Any) -> tuple[list[Any], Structure]:
    leaves, spec = pytree.tree_flatten(call)
    if not any(isinstance(x, UserDict) for x in leaves):
        return leaves, Structure(spec, {})
    kinds: list[type] = []

    def as_dict(value: Any) -> Any:
        kinds.append(type(value))
        return dict(value)

    leaves, spec = pytree.tree_flatten(_map_dicts(as_dict, call))
    return leaves, Structure(spec, {at: x for at, x in enumerate(kinds) if x is not dict})


def unflatten(leaves: Sequence[Any], structure: Structure) -> Any:
    call = structure.spec.unflatten(leaves)
    places = count()
    if not structure.kinds:
        return call
    return _map_dicts(lambda value: structure.kinds.get(next(places), dict)(value), call)


def _map_dicts(change: Callable[[Any], Any], tree: Any) -> Any:
    def is_dict(value: object) -> bool:
        return type(value) is dict or isinstance(value, UserDict)

    def visit(value: Any) -> Any:
        if is_dict(value):
            value = change(value)
            for key, item in list(value.items()):
                value[key] = _map_dicts(change, item)
        return value

    return pytree.tree_map(visit, tree, is_leaf=is_dict)


def map_tensors(change: Callable[[Tensor], Tensor], call: Any) -> tuple[Any, Any]:
    leaves, structure = flatten(call)
    args, kwargs = unflatten([change(x) if isinstance(x, Tensor) else x for x in leaves], structure)
    return args, kwargs


def leaves_by_path(arguments: Mapping[str, Any]) -> dict[str, Any]:
    pairs = pytree.tree_flatten_with_path(_map_dicts(dict, arguments))[0]
    return {path_name(path): x for path, x in pairs}


def path_name(path: Sequence[Any]) -> str:
    return ".".join(str(_key(x)) for x in path)


def _key(entry: Any) -> Any:
    return getattr(entry, "key", getattr(entry, "name", getattr(entry, "idx", entry)))


def declared_axes(call: BoundArguments, dynamic_shapes: Any) -> list[Any]:
    """For each tensor, its part of `dynamic_shapes`, which has one entry for each argument."""
    arguments = dict(call.arguments)
    for name, parameter in call.signature.parameters.items():
        is_nested = isinstance(dynamic_shapes, Mapping) and name in dynamic_shapes
        if parameter.kind is parameter.VAR_KEYWORD and not is_nested:
            arguments |= arguments.pop(name, {})
    hint = f"give an entry for each of {list(arguments)}, by name or by position"
    if isinstance(dynamic_shapes, list | tuple) and len(dynamic_shapes) == len(arguments):
        dynamic_shapes = dict(zip(arguments, dynamic_shapes, strict=True))
    if not isinstance(dynamic_shapes, Mapping) or not dynamic_shapes.keys() <= arguments.keys():
        raise Error(f"dynamic_shapes does not match the call: {dynamic_shapes!r}", hint=hint)
    found = []
    for (root, *path), leaf in pytree.tree_flatten_with_path(_map_dicts(dict, arguments))[0]:
        if isinstance(leaf, Tensor):
            part = dynamic_shapes.get(_key(root))
            try:
                for entry in path:
                    part = None if part is None else part[_key(entry)]
            except (LookupError, TypeError):
                message = f"dynamic_shapes has nothing for {path_name([root, *path])}"
                raise Error(message, hint=hint) from None
            found.append(part)
    return found
