"""The users' tensors that stand for variables, and the copies between the two.

A tensor is either *trapped*, and then nobody has used it since it was last taken, or *open*, and
then it has its variable's value unless it has been written. Its first use fetches that value and
opens it. The store's next access takes what has been written, and a call traps it again. One whose
memory another tensor shares could be used unseen, so it stays open.
"""

import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from transroad.frontends.torch.internals import is_held_outside_python, untraced, users_of
from transroad.frontends.torch.python.originals import is_plain
from transroad.live.trap import empty_out, is_trapped, put_back, spring, trap_class
from transroad.runtime.tensors.memory import with_memory
from transroad.runtime.variables.store import Store, Write
from transroad.runtime.variables.variable import StoredVariable, bits_of
from transroad.support.utils.interrupts import uninterrupted

STALE = -1


@dataclass(eq=False)
class Copy:
    tensor: Tensor
    variable: StoredVariable
    dtype: torch.dtype
    """The one that the tensor must keep."""
    version: int
    """That of the variable when the two last agreed."""
    is_hollow: bool = False
    """Whether it has yet to be given memory."""
    memory: Tensor | None = None
    """The tensor's own while it is trapped, so that what bypasses the trap finds none."""

    @staticmethod
    def hollow(variable: StoredVariable, dtype: torch.dtype, place: torch.device | str) -> "Copy":
        with untraced():
            tensor = torch.zeros((), dtype=dtype, device=place).expand(variable.shape).detach()
        return Copy(tensor, variable, dtype, STALE, is_hollow=True)

    @property
    def fits(self) -> bool:
        form = self.tensor.dtype, self.tensor.shape
        return form == (self.dtype, self.variable.shape) and is_plain(self.tensor)


class Holder(ABC):
    """Something of the user's that holds tensors, and in which others may take their places."""

    def __init__(self, copies: "Copies"):
        self.copies, self.key = copies, object()
        self._surveyed: list[object] | None = None

    @abstractmethod
    def survey(self) -> list[object]:
        """Objects that all stay the same for as long as it holds the same tensors."""

    @abstractmethod
    def follow(self) -> list[Write]:
        """Links the tensors that it holds now, and gives the writes for any that are gone."""

    def trap(self, give_up: Callable[[], None]) -> Callable[[], None]:
        """Some of its tensors are trapped now. Gives what undoes any trap that it sets itself."""
        return lambda: None

    def has_changed(self) -> bool:
        now, before = self.survey(), self._surveyed
        return before is None or len(now) != len(before) or not all(map(is_, now, before))

    def mark_followed(self, is_followed: bool = True) -> None:
        self._surveyed = self.survey() if is_followed else None


class Copies:
    """Those of one Session."""

    def __init__(self, store: Store):
        self.store = store
        self._holders: dict[object, weakref.ref[Holder]] = {}
        self.misfits: set[Copy] = set()
        """Those that have been given another shape or dtype, and so stand for nothing."""
        self._linked: dict[object, list[Copy]] = {}
        self._copies: dict[int, Copy] = {}
        """By the id of the tensor."""
        self._open: set[Copy] = set()
        self._classes: dict[type, type] = {}
        self._traps = True
        self._untrap: dict[object, Callable[[], None]] = {}

    @property
    def holders(self) -> list[Holder]:
        return [holder for ref in list(self._holders.values()) if (holder := ref())]

    def find(self, tensor: object) -> Copy | None:
        return self._copies.get(id(tensor))

    def of(self, tensor: Tensor, variable: StoredVariable, dtype: torch.dtype) -> Copy:
        """One that is new has a value of its own, which the variable is to get."""
        if (known := self.find(tensor)) and known.variable is variable:
            return known
        spring(tensor)  # it may be another Session's
        return Copy(tensor, variable, dtype, variable.version)

    def link(self, holder: Holder, copies: Iterable[Copy]) -> None:
        """These are all that `holder` has. The caller holds the lock, and calls `settle` next."""
        self._linked[holder.key] = [*copies]
        self._holders[holder.key] = weakref.ref(holder)

    def settle(self) -> None:
        """Leaves plain the tensors that no holder has any more, and takes on those that are new."""
        uninterrupted(self._settle)

    def _settle(self) -> None:
        with untraced():
            linked = {id(x.tensor): x for copies in self._linked.values() for x in copies}
            for copy in [x for key, x in self._copies.items() if linked.get(key) is not x]:
                self._fetch(copy)
                self._open.discard(copy)
            self._open |= {x for key, x in linked.items() if self._copies.get(key) is not x}
            for copy in self._open:
                spring(copy.tensor)  # another Session may have trapped it
            self._copies, self.misfits = linked, {x for x in self._open if not x.fits}
            self._trap([x for x in self._open if x.version == STALE])
            self.update()
        self.store.copies = self if self._linked else None

    def release(self, keys: Sequence[object]) -> None:
        """What only these holders have is left plain and up to date."""
        with self.store.lock.exclusive:
            if any(key in self._linked for key in keys):
                self.take(is_for_a_read=True)
                uninterrupted(self._release, keys)

    def close(self) -> None:
        self.release([*self._linked])

    def _release(self, keys: Sequence[object]) -> None:
        self.leave_plain(keys)
        for key in keys:
            self._holders.pop(key, None)
            self._linked.pop(key, None)
            self._untrap.pop(key, None)
        self.settle()

    def leave_plain(self, keys: Sequence[object]) -> None:
        """Until the next call. The caller holds the lock."""
        self.open([copy for key in keys for copy in self._linked.get(key, ())])
        for key in keys:
            self._untrap.get(key, lambda: None)()

    def give_up(self) -> None:
        """From now on every tensor stays open."""
        with self.store.lock.exclusive, untraced():
            self._traps = False
            self.leave_plain([*self._linked])

    def linked(self, holder: Holder) -> list[Copy]:
        return self._linked.get(holder.key, [])

    def open(self, copies: Iterable[Copy]) -> None:
        with self.store.lock.exclusive, untraced():
            uninterrupted(self._open_each, copies)

    def _open_each(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            self._fetch(copy)

    def take(self, is_for_a_read: bool) -> None:
        if self._open or any(holder.has_changed() for holder in self.holders):
            with self.store.lock.exclusive:
                uninterrupted(self._take, is_for_a_read)

    def _take(self, is_for_a_read: bool) -> None:
        store, holders = self.store, self.holders
        with untraced():
            writes = [
                write for holder in holders if holder.has_changed() for write in holder.follow()
            ]
            for holder in holders:
                holder.mark_followed(False)  # so that all is done again if a write fails
            self.settle()
            writes += [*filter(None, map(self._written, self._open - self.misfits))]
            if writes:
                store.commit(writes)
            for holder in holders:
                holder.mark_followed()
            if not is_for_a_read:
                self._trap(self._open)

    def update(self) -> None:
        if self._open:
            self.open(self._open - self.misfits)

    def _written(self, copy: Copy) -> Write | None:
        variable = copy.variable
        own = with_memory(copy.tensor, f"the tensor for {variable.name!r}").detach()
        (stored,) = self.store.read_as_stored([variable])
        if torch.equal(bits_of(stored.to(own.device, own.dtype)), bits_of(own.contiguous())):
            return None
        value = own.to(variable.tensor.dtype)
        return Write(variable, variable.accept(variable.name, value, variable.shape))

    def _fetch(self, copy: Copy) -> None:
        tensor, variable = copy.tensor, copy.variable
        if copy.memory is not None:
            put_back(tensor, copy.memory)
            copy.memory = None
        elif type(tensor) not in self._classes.values():
            spring(tensor)  # another Session may have trapped it
        if copy not in self.misfits and (copy.version != variable.version or variable.is_volatile):
            (value,) = self.store.read_as_stored([variable])
            if copy.is_hollow:
                _set_data(tensor, value.to(tensor.device, copy.dtype))
            else:
                with torch.inference_mode(Tensor.is_inference(tensor)), torch.no_grad():
                    Tensor.copy_(tensor, value)
            copy.version, copy.is_hollow = variable.version, False
        self._open.add(copy)
        if type(tensor) in self._classes.values():
            tensor.__class__ = type(tensor).plain  # type: ignore[attr-defined]

    def _trap(self, copies: Iterable[Copy]) -> None:
        if not (self._traps and (copies := [x for x in copies if x not in self.misfits])):
            return
        tensors = {x: (x.tensor if x.memory is None else x.memory) for x in self._copies.values()}
        storages = {x: Tensor.untyped_storage(tensor) for x, tensor in tensors.items()}
        known = Counter(storages.values())
        for copy in copies:
            storage, plain = storages[copy], type(copy.tensor)
            is_shared = is_held_outside_python(copy.tensor)
            is_shared |= storage.device.type == "cpu" and storage.is_shared()
            if (
                users_of(storage) <= known[storage]
                and not is_shared
                and not is_trapped(copy.tensor)
            ):
                if plain not in self._classes:
                    self._classes[plain] = self._trap_class(plain)
                copy.tensor.__class__ = self._classes[plain]
                copy.memory = empty_out(copy.tensor)
                self._open.remove(copy)
        for holder in self.holders:
            self._untrap[holder.key] = holder.trap(partial(_give_up, weakref.ref(self)))

    def _trap_class(self, plain: type) -> type:
        spring, give_up = partial(_spring, weakref.ref(self)), partial(_give_up, weakref.ref(self))
        return trap_class(plain, spring, give_up)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]


def _give_up(copies: "weakref.ref[Copies]") -> None:
    if owner := copies():
        owner.give_up()


def _spring(copies: "weakref.ref[Copies]", tensor: Any) -> None:
    owner = copies()
    assert owner is not None  # a step's finalizer keeps it until its tensors are plain
    with owner.store.lock.exclusive:
        if copy := owner.find(tensor):
            owner.open([copy])
