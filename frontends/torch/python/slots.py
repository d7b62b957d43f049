"""The named places that hold Python's state, and the containers in them."""

import pickle
import random
from abc import ABC, abstractmethod
from collections import OrderedDict, UserDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

import numpy as np

ABSENT = Enum("Absent", "ABSENT").ABSENT  # type: ignore[attr-defined]
CONTAINERS = (list, tuple, deque, dict, UserDict, set)
Path: TypeAlias = tuple[Hashable, ...]
"""The keys that lead into nested containers."""


@dataclass(eq=False)
class Slot(ABC):
    owner: Any
    name: str

    @abstractmethod
    def get(self) -> Any: ...

    @abstractmethod
    def set(self, value: Any) -> None: ...


@dataclass(eq=False)
class Entry(Slot):
    """In an object's `__dict__`, or among a module's globals."""

    space: dict[str, Any]

    def get(self) -> Any:
        return self.space.get(self.name, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            self.space.pop(self.name, None)
        else:
            self.space[self.name] = value


class Attribute(Slot):
    """Of an object that has no `__dict__` for it."""

    def get(self) -> Any:
        return getattr(self.owner, self.name, ABSENT)

    def set(self, value: Any) -> None:
        if value is ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)


class Member(Attribute):
    """Of a class, and as it was defined there."""

    def get(self) -> Any:
        return vars(self.owner).get(self.name, ABSENT)


class Context(Slot):
    """The value of a `ContextVar`."""

    def get(self) -> Any:
        return self.owner.get(ABSENT)

    def set(self, value: Any) -> None:
        self.owner.set(value)


class Cell(Slot):
    def get(self) -> Any:
        try:
            return self.owner.cell_contents
        except ValueError:
            return ABSENT

    def set(self, value: Any) -> None:
        if value is ABSENT:
            del self.owner.cell_contents
        else:
            self.owner.cell_contents = value


class Elements(Slot):
    """Of a NumPy array, as bytes."""

    def get(self) -> bytes:
        return bytes(self.owner.tobytes())

    def set(self, value: bytes) -> None:
        self.owner[...] = np.frombuffer(value, self.owner.dtype).reshape(self.owner.shape)


class RandomState(Slot):
    """Of one of Python's or NumPy's generators, as bytes."""

    def get(self) -> bytes:
        if isinstance(self.owner, np.random.Generator):
            return pickle.dumps(self.owner.bit_generator.state)
        is_pythons = isinstance(self.owner, random.Random)
        return pickle.dumps(self.owner.getstate() if is_pythons else self.owner.get_state(False))

    def set(self, value: bytes) -> None:
        if isinstance(self.owner, np.random.Generator):
            self.owner.bit_generator.state = pickle.loads(value)
        elif isinstance(self.owner, random.Random):
            self.owner.setstate(pickle.loads(value))
        else:
            self.owner.set_state(pickle.loads(value))


def items_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, set):
        return {x: x for x in container}
    if isinstance(container, dict) and not isinstance(container, OrderedDict):
        return dict(dict.items(container))  # a subclass's own method may do work
    return dict(container.items() if is_mapping(container) else enumerate(container))


def is_mapping(container: object) -> bool:
    return isinstance(container, dict | UserDict)


def fill(container: Any, items: dict[Any, Any]) -> None:
    """The inverse of `items_of`, in place."""
    container.clear()
    if is_mapping(container):
        for key, value in items.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(items.values())
    else:
        container.extend(items.values())


def walk(value: Any, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """`value`, and all that lies in it."""
    yield path, value
    if isinstance(value, CONTAINERS) and id(value) not in above:
        for key, item in items_of(value).items():
            yield from walk(item, (*path, key), (*above, id(value)))


def at(value: Any, path: Path) -> Any:
    for key in path:
        value = key if isinstance(value, set) else value[key]
    return value
