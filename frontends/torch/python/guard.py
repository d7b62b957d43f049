"""Tells whether Python's state is still what a trace has read."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from transroad.frontends.torch.python.observer import Observer, Seen
from transroad.frontends.torch.python.slots import CONTAINERS, Path, Slot, at, items_of

_NEVER = object()


@dataclass(frozen=True)
class Lifted:
    """A tensor that each call takes from Python's state, as one more input."""

    places: Sequence[tuple[Slot, Path]]
    form: object

    @staticmethod
    def form_of(tensor: Tensor) -> object:
        return tensor.dtype, tensor.shape, tensor.device, tensor.layout

    def get(self) -> Tensor:
        slot, path = self.places[0]
        tensor: Tensor = at(slot.get(), path)
        return tensor

    def holds(self) -> bool:
        tensor = self.get()
        is_one = all(at(slot.get(), path) is tensor for slot, path in self.places[1:])
        return is_one and self.form_of(tensor) == self.form


class Guard:
    """Make it when the state is as the trace found it."""

    def __init__(
        self,
        observer: Observer,
        written: Mapping[Slot, bool],
        lifted: Sequence[Lifted],
        pinned: Mapping[int, Tensor],
        is_private: Callable[[object], bool],
    ):
        """Of the `pinned` tensors the identity counts, and of all others only that they are one.

        `written` tells of each slot with an effect whether that assigns it. What `is_private`
        is changed by nothing but effects.
        """
        self.lifted, self._pinned = lifted, pinned
        self._constants: list[tuple[Tensor, Slot, Path]] = []
        self._kept: list[object] = []
        """So that no other object can take the id of one that was seen."""
        self._checks: dict[bool, list[tuple[Slot, object, bool, Hashable]]] = {True: [], False: []}
        self._spaces: dict[bool, list[tuple[dict[str, Any], set[str]]]] = {True: [], False: []}
        self._reads = observer.attributes.reads
        holders = {slot for x in lifted for slot, _ in x.places}
        for slot, seen in observer.seen.items():
            is_read = slot.name in seen.uses.reads
            matters = slot in written or slot in holders or _may_change(slot, seen)
            # To assign what was there already leaves no effect, so that must stay as it is.
            if matters and (is_read or not written.get(slot)):
                self._add(slot, is_read, is_private(slot.owner))
        for owner, before, is_librarys in observer.spaces:
            if not is_librarys:
                self._spaces[is_private(owner)].append((vars(owner), {*before}))

    def _add(self, slot: Slot, is_read: bool, is_private: bool) -> None:
        value = slot.get()
        same = _NEVER if isinstance(value, (*CONTAINERS, Tensor)) else value
        expected = self._signature(slot, is_read, keeps=True)
        self._checks[is_private].append((slot, same, is_read, expected))

    def pin(self, tensor: Tensor, places: Sequence[tuple[Slot, Path]]) -> None:
        self._constants += [(tensor, *place) for place in places]

    def broken_by(self, has_effects: bool) -> str | None:
        """The name of something that has changed. Without effects, nothing private has."""
        for is_private in (False, True) if has_effects else (False,):
            for slot, same, is_read, expected in self._checks[is_private]:
                if slot.get() is not same and self._signature(slot, is_read) != expected:
                    return slot.name
            for space, names in self._spaces[is_private]:
                if len(space) != len(names) and (new := (space.keys() - names) & self._reads):
                    return min(new)
        for tensor, slot, path in self._constants:
            if at(slot.get(), path) is not tensor:
                return slot.name
        for lifted in self.lifted:
            if not lifted.holds():
                return lifted.places[0][0].name
        return None

    def _signature(self, slot: Slot, is_read: bool, keeps: bool = False) -> Hashable:
        if isinstance(value := slot.get(), dict) and not value:  # as most of a module's hooks are
            return ()
        # A variable goes by its name in the module, whichever tensor has that.
        pinned = () if slot.name in ("_parameters", "_buffers") else self._pinned

        def signature(value: Any, above: tuple[int, ...]) -> Hashable:
            if isinstance(value, Tensor):
                return id(value) if id(value) in pinned else Tensor
            if isinstance(value, list) and not is_read:
                return list
            if isinstance(value, CONTAINERS) and id(value) not in above:
                items, inner = items_of(value).items(), (*above, id(value))
                return type(value), *[(key, signature(x, inner)) for key, x in items]
            if isinstance(value, int | str | bytes):
                return type(value), value
            if isinstance(value, float | complex | np.generic):
                return repr(value)
            if keeps:
                self._kept.append(value)
            return id(value)

        return signature(value, ())


def _may_change(slot: Slot, seen: Seen) -> bool:
    """A graph keeps its own modes, and nobody changes a library but for its numbers."""
    if slot.name == "training":
        return False
    return not seen.is_librarys or isinstance(seen.value, int | float | Tensor)
