"""Tells whether Python's state is still what a trace has read."""

from collections import deque
from collections.abc import (
    Callable,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Sized,
)
from dataclasses import dataclass
from itertools import chain, repeat
from operator import call, is_
from typing import Any

import numpy as np
from torch import Tensor

from transroad.frontends.torch.internals import TENSOR_TABLES
from transroad.frontends.torch.python.observer import Observer
from transroad.frontends.torch.python.reachable import Seen
from transroad.frontends.torch.python.slots import (
    ABSENT,
    CONTAINERS,
    Entry,
    Path,
    Slot,
    at,
    is_mapping,
    items_of,
    walk,
)


@dataclass(frozen=True)
class Lifted:
    """A tensor that each call takes from Python's state, as one more input."""

    places: Sequence[tuple[Slot, Path]]
    form: object

    @staticmethod
    def form_of(tensor: Tensor) -> object:
        return tensor.dtype, tensor.shape, tensor.device, tensor.layout, tensor.requires_grad

    @property
    def name(self) -> str:
        slot, _ = self.places[0]
        return slot.name

    def get(self) -> Tensor:
        slot, path = self.places[0]
        tensor: Tensor = at(slot.get(), path)
        return tensor

    def holds(self) -> bool:
        tensor = self.get()
        is_one = all(at(slot.get(), path) is tensor for slot, path in self.places[1:])
        return is_one and self.form_of(tensor) == self.form


class StateGuard:
    """Make it when the state is as the trace found it."""

    def __init__(
        self,
        observer: Observer,
        written: Mapping[Slot, bool],
        lifted: Sequence[Lifted],
        pinned: Mapping[int, Tensor],
        is_private: Callable[[object], bool],
        modules: Container[int],
    ):
        """A `pinned` tensor must stay the same object. Any other may be replaced by a tensor.

        `written` has each slot with an effect, and whether the effect assigns it. `is_private`
        tells the objects of a snapshot, which only effects can change. `modules` are the ids of
        those whose `training` flag another guard checks.
        """
        self.lifted = lifted
        self._constants: list[tuple[Tensor, Slot, Path]] = []
        self._shared = _Checks(pinned, observer.attributes.reads)
        self._private = _Checks(pinned, observer.attributes.reads)
        holders = {slot for x in lifted for slot, _ in x.places}
        for slot, seen in observer.seen.items():
            is_read = slot.name in seen.uses.reads
            matters = slot in written or slot in holders or _may_change(slot, seen, modules)
            # To assign what was there already leaves no effect, so that must stay as it is.
            if matters and (is_read or not written.get(slot)):
                checks = self._private if is_private(slot.owner) else self._shared
                checks.add(slot, is_read, _keys(slot, seen))
        for owner, before, is_librarys in observer.spaces:
            if not is_librarys:
                checks = self._private if is_private(owner) else self._shared
                checks.spaces.append((vars(owner), {*before}))

    def pin(self, tensor: Tensor, places: Sequence[tuple[Slot, Path]]) -> None:
        self._constants += [(tensor, *place) for place in places]

    def broken_by(self, has_effects: bool) -> str | None:
        """The name of something that has changed. Only effects can change what is private."""
        if name := self._shared.broken_by() or (has_effects and self._private.broken_by()):
            return name
        for tensor, slot, path in self._constants:
            if at(slot.get(), path) is not tensor:
                return slot.name
        for lifted in self.lifted:
            if not lifted.holds():
                return lifted.name
        return None


class _Checks:
    def __init__(self, pinned: Mapping[int, Tensor], reads: set[str]):
        self._pinned = pinned
        self._reads = reads
        self._expected: list[tuple[Slot, bool, Hashable]] = []
        self._keys: dict[Slot, frozenset[Hashable] | None] = {}
        self._kept: list[object] = []
        """So that no other object can take the id of one that was seen."""
        self.spaces: list[tuple[dict[str, Any], set[str]]] = []
        """Objects' attributes, with the names that they had."""
        self._is_untouched: Callable[[], bool] = lambda: False

    def add(self, slot: Slot, is_read: bool, keys: frozenset[Hashable] | None) -> None:
        """Of a dict, only the `keys` count, if there are any."""
        self._keys[slot] = keys
        self._expected.append((slot, is_read, self._signature(slot, is_read, self._kept)))

    def broken_by(self) -> str | None:
        if self._is_untouched():
            return None
        is_untouched = _identity_test(self._expected, [space for space, _ in self.spaces])
        for slot, is_read, expected in self._expected:
            if self._signature(slot, is_read, []) != expected:
                return slot.name
        for space, names in self.spaces:
            if new := (space.keys() - names) & self._reads:
                return min(new)
        self._is_untouched = is_untouched
        return None

    def _signature(self, slot: Slot, is_read: bool, objects: list[object]) -> Hashable:
        # A variable goes by its name in the module, whichever tensor has that.
        pinned = () if slot.name in TENSOR_TABLES else self._pinned

        def signature(value: Any, above: tuple[int, ...]) -> Hashable:
            if isinstance(value, Tensor):
                return id(value) if id(value) in pinned else Tensor
            if isinstance(value, list | deque) and not is_read:
                return list
            if isinstance(value, CONTAINERS) and id(value) not in above:
                items = items_of(value).items()
                inner = (*above, id(value))
                kind = dict if is_mapping(value) else type(value)
                return kind, *[(key, signature(x, inner)) for key, x in items]
            if isinstance(value, int | str | bytes):
                return type(value).__name__, value
            if isinstance(value, float | complex | np.generic):
                return repr(value)
            objects.append(value)
            return id(value)

        if (keys := self._keys[slot]) and isinstance(value := slot.get(), dict):
            return signature([dict.get(value, key, ABSENT) for key in keys], ())
        return signature(slot.get(), ())


def _identity_test(
    checks: Sequence[tuple[Slot, bool, Hashable]], spaces: Sequence[Sized]
) -> Callable[[], bool]:
    """Tells whether the slots still hold the very objects that they hold now.

    A module has some twenty slots, so this runs no Python for each.
    """
    entries = [slot for slot, _, _ in checks if isinstance(slot, Entry)]
    tables = [slot.space for slot in entries]
    names = [slot.name for slot in entries]
    others = [slot.get for slot, _, _ in checks if not isinstance(slot, Entry)]
    parts = ((part, is_read) for slot, is_read, _ in checks for _, part in walk(slot.get()))
    containers = [x for x, is_read in parts if _is_mutable(x) and (is_read or is_mapping(x))]
    views = [x for x in containers if x] + [_values(x) for x in containers if x and is_mapping(x)]
    sized = [*containers, *spaces]

    def objects() -> Iterator[object]:
        values = map(dict.get, tables, names, repeat(ABSENT))
        return chain(values, map(call, others), chain.from_iterable(views))

    lengths = [*map(len, sized)]
    held = [*objects()]
    return lambda: [*map(len, sized)] == lengths and all(map(is_, objects(), held))


def _values(mapping: Mapping[Any, Any]) -> Iterable[object]:
    return dict.values(mapping) if isinstance(mapping, dict) else mapping.values()


def _is_mutable(value: object) -> bool:
    return isinstance(value, CONTAINERS) and not isinstance(value, tuple)


def _keys(slot: Slot, seen: Seen) -> frozenset[Hashable] | None:
    return None if slot.name in seen.uses.wholes else seen.uses.keys.get(slot.name)


def _may_change(slot: Slot, seen: Seen, modules: Container[int]) -> bool:
    """Whether it needs a guard. In a library, only numbers and tensors are expected to change."""
    name, uses = slot.name, seen.uses
    is_only_called = name in uses.reads and name not in uses.wholes and name not in uses.keys
    if is_only_called and not callable(seen.value):
        return False
    if name == "training" and id(slot.owner) in modules:
        return False
    return not seen.is_librarys or isinstance(seen.value, int | float | Tensor)
