"""What traced code has written to Python's state, as something that each call can do again."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from operator import itemgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from transroad.frontends.torch.python import slots
from transroad.frontends.torch.python.observer import Observer
from transroad.frontends.torch.python.slots import ABSENT, CONTAINERS, Path, Slot

Build: TypeAlias = Callable[[Sequence[Any]], Any]
"""Makes a value from the results that a graph gives for its effects."""
TRACED = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool


class Unrepeatable(Exception):
    """A value that no call could make again. The message says what it is."""


class Kind(Enum):
    ASSIGN = auto()
    """The slot gets another value."""
    UPDATE = auto()
    """A mapping gets or loses some keys."""
    EXTEND = auto()
    """A sequence gets more items at its end."""
    REPLACE = auto()
    """A container gets other contents."""


@dataclass(frozen=True)
class Change:
    """To a slot if it assigns, and otherwise to a container in it."""

    kind: Kind
    slot: Slot
    path: Path
    value: Any
    """What is assigned, or else the new items by their keys."""
    container: Any = None


@dataclass(frozen=True)
class Effect:
    kind: Kind
    path: Path
    build: Build

    def apply(self, slot: Slot, results: Sequence[Any]) -> None:
        if self.kind is Kind.ASSIGN:
            slot.set(self.build(results))
        else:
            self.apply_to(slots.at(slot.get(), self.path), results)

    def undoing(self, slot: Slot) -> Callable[[], None]:
        """Gives what puts back the state that there is now."""
        if self.kind is Kind.ASSIGN:
            return partial(slot.set, slot.get())
        container = slots.at(slot.get(), self.path)
        return partial(slots.fill, container, slots.items_of(container))

    def apply_to(self, container: Any, results: Sequence[Any]) -> None:
        value = self.build(results)
        if self.kind is Kind.EXTEND:
            container.extend(value.values())
        elif self.kind is Kind.REPLACE:
            slots.fill(container, value)
        elif self.kind is Kind.UPDATE:
            for key, item in value.items():
                if item is ABSENT:
                    del container[key]
                else:
                    container[key] = item


def changes(observer: Observer) -> Iterator[Change]:
    observer.add_new_attributes()
    for container, before, slot, path in observer.contents.values():
        now = slots.items_of(container)
        new = {key: x for key, x in now.items() if not _is_same(x, before.get(key, ABSENT))}
        gone = dict.fromkeys(before.keys() - now.keys(), ABSENT)
        if not new and not gone:
            continue
        if slots.is_mapping(container):
            yield Change(Kind.UPDATE, slot, path, gone | new, container)
        elif isinstance(container, list) and not gone and before.keys().isdisjoint(new):
            yield Change(Kind.EXTEND, slot, path, new, container)
        elif isinstance(container, deque) and not _is_read(container, observer):
            yield Change(Kind.EXTEND, slot, path, _appended(before, now), container)
        else:
            yield Change(Kind.REPLACE, slot, path, now, container)
    for slot, seen in observer.seen.items():
        if not _is_same(value := slot.get(), seen.value):
            yield Change(Kind.ASSIGN, slot, (), value)


def _is_read(container: object, observer: Observer) -> bool:
    return any(x.name in observer.seen[x].uses.reads for x, _ in observer.places[id(container)])


def _appended(before: dict[int, Any], now: dict[int, Any]) -> dict[int, Any]:
    """The new items. Positions cannot tell, since a full deque drops items at its start."""
    old = {*map(id, before.values())}
    return {key: x for key, x in now.items() if key not in before or id(x) not in old}


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) is bytes and a == b)


def undo(observer: Observer, done: Sequence[Change]) -> None:
    for change in reversed(done):
        if change.kind is Kind.ASSIGN:
            change.slot.set(observer.seen[change.slot].value)
    touched = {(change.slot, change.path) for change in done if change.kind is not Kind.ASSIGN}
    for container, before, slot, path in observer.contents.values():
        if (slot, path) in touched:
            slots.fill(container, before)


def builder(value: Any, existing: Mapping[int, Any], results: list[Any]) -> Build:
    """Adds the traced parts of `value` to `results`. What was `existing` keeps its identity."""

    def build(value: Any, above: tuple[int, ...]) -> Build:
        if isinstance(value, TRACED):
            results.append(value)
            return itemgetter(len(results) - 1)
        is_object = hasattr(value, "__dict__") and not isinstance(value, _CONSTANTS)
        if id(value) in existing or not (is_object or isinstance(value, CONTAINERS)):
            if id(value) not in existing:
                _refuse_hidden_tensors(value)
            return lambda _: value
        if id(value) in above or isinstance(value, nn.Module):
            raise Unrepeatable(f"a new {type(value).__name__}")
        items = slots.items_of(value) if isinstance(value, CONTAINERS) else vars(value)
        parts = {key: build(item, (*above, id(value))) for key, item in items.items()}
        make = _maker(value)
        return lambda given: make({key: part(given) for key, part in parts.items()})

    return build(value, ())


_CONSTANTS = (type, Enum, FunctionType, MethodType, ModuleType, partial)


def _refuse_hidden_tensors(value: object) -> None:
    held = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    if isinstance(value, FunctionType):
        held = [slots.Cell(cell, "").get() for cell in value.__closure__ or ()]
    elif isinstance(value, partial):
        held = [value.args, value.keywords]
    if any(isinstance(part, TRACED) for _, part in slots.walk(held)):
        raise Unrepeatable(f"a {type(value).__name__} that holds a tensor")


def _maker(value: Any) -> Callable[[dict[Any, Any]], Any]:
    """Makes another like `value`, from its items or its attributes."""
    kind: Any = type(value)
    if isinstance(value, tuple):
        return lambda items: getattr(kind, "_make", kind)([*items.values()])
    if isinstance(value, dict) and hasattr(value, "__dataclass_fields__"):
        return lambda items: kind(**items)
    empty = copy.copy(value)
    (empty if isinstance(value, CONTAINERS) else vars(empty)).clear()

    def make(items: dict[Any, Any]) -> Any:
        new = copy.copy(empty) if isinstance(empty, CONTAINERS) else kind.__new__(kind)
        slots.fill(new if isinstance(new, CONTAINERS) else vars(new), items)
        return new

    return make
