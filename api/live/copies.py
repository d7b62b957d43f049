"""The users' tensors that stand for variables, and the copies between the two.

Values are copied lazily. A tensor is in one of two states:

- *Trapped*: nobody has used it since the store last looked, so it may be behind its variable. Its
  first use fetches the variable's value, which materializes it.
- *Materialized*: it has its variable's value, unless the user has written to it. The store's next
  access takes what has been written, and the next call traps it again.

A tensor whose memory another one shares could be used unnoticed, so it is never trapped.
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
from torch import Tensor, UntypedStorage

from transroad.frontends.torch.internals import (
    is_held_outside_python,
    untraced,
    users_of,
    without_subclasses,
)
from transroad.frontends.torch.python.originals import is_plain
from transroad.live.trap import is_trapped, materialize, restore_storage, take_storage, trap_class
from transroad.runtime.tensors.memory import with_memory
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import StoredVariable, Write, bits_of
from transroad.support.utils.interrupts import uninterrupted

STALE = -1


@dataclass(eq=False)
class LiveTensor:
    tensor: Tensor
    variable: StoredVariable
    dtype: torch.dtype
    """The one that the tensor must keep."""
    version: int
    """The variable's version when the two were last equal, or `STALE`."""
    is_unallocated: bool = False
    """Whether it has yet to be given memory."""
    memory: Tensor | None = None
    """Holds its storage while it is trapped, so code that bypasses the trap finds none."""
    is_inner: bool = False
    """Whether it lies in a wrapper, such as a quantized weight."""

    @staticmethod
    def unallocated(
        variable: StoredVariable, dtype: torch.dtype, place: torch.device | str
    ) -> "LiveTensor":
        with untraced():
            tensor = torch.zeros((), dtype=dtype, device=place).expand(variable.shape).detach()
        return LiveTensor(tensor, variable, dtype, STALE, is_unallocated=True)

    @property
    def storage(self) -> UntypedStorage:
        return Tensor.untyped_storage(self.tensor if self.memory is None else self.memory)

    @property
    def fits(self) -> bool:
        form = self.tensor.dtype, self.tensor.shape
        return form == (self.dtype, self.variable.shape) and is_plain(self.tensor)


class TensorOwner(ABC):
    """A module, an optimizer or a set of gradients, in which the user may replace tensors."""

    def __init__(self, copies: "Copies"):
        self.copies = copies
        self.key = object()
        """Identifies it without keeping it alive."""
        self._snapshot: list[object] | None = None

    @abstractmethod
    def snapshot(self) -> list[object]:
        """Objects to compare by identity. One of them changes whenever a tensor is replaced."""

    @abstractmethod
    def follow(self) -> list[Write]:
        """Links the tensors that it holds now, and gives the writes for any that are gone."""

    def trap(self, disable_traps: Callable[[], None]) -> Callable[[], None]:
        """Called when tensors have been trapped. Returns a function that removes its own traps."""
        return lambda: None

    def has_changed(self) -> bool:
        now, before = self.snapshot(), self._snapshot
        return before is None or len(now) != len(before) or not all(map(is_, now, before))

    def mark_followed(self, is_followed: bool = True) -> None:
        self._snapshot = self.snapshot() if is_followed else None


class Copies:
    """The live tensors of one Session. It is the store's `ExternalCopies`."""

    def __init__(self, store: Store):
        self.store = store
        self._owners: dict[object, weakref.ref[TensorOwner]] = {}
        self.mismatched: set[LiveTensor] = set()
        """Tensors that the user has given another shape or dtype. They are not synchronized."""
        self._linked: dict[object, list[LiveTensor]] = {}
        self._copies: dict[int, LiveTensor] = {}
        """By the id of the tensor."""
        self._materialized: set[LiveTensor] = set()
        self._trap_classes: dict[tuple[type, bool], type] = {}
        self._may_trap = True
        self._undo_traps: dict[object, Callable[[], None]] = {}

    @property
    def owners(self) -> list[TensorOwner]:
        return [owner for ref in list(self._owners.values()) if (owner := ref())]

    def find(self, tensor: object) -> LiveTensor | None:
        return self._copies.get(id(tensor))

    def of(self, tensor: Tensor, variable: StoredVariable, dtype: torch.dtype) -> LiveTensor:
        """A tensor that is not known yet keeps its value, which the variable will take."""
        known = self.find(tensor)
        if known and known.variable is variable:
            return known
        materialize(tensor)  # it may be another Session's
        return LiveTensor(tensor, variable, dtype, variable.version)

    def link(self, owner: TensorOwner, copies: Iterable[LiveTensor]) -> None:
        """Sets `owner`'s tensors. The caller holds the lock, and calls `apply_links` next."""
        self._linked[owner.key] = [*copies]
        self._owners[owner.key] = weakref.ref(owner)

    def apply_links(self) -> None:
        """Untraps the tensors that no owner has any more, and starts to follow the new ones."""
        uninterrupted(self._apply_links)

    def _apply_links(self) -> None:
        with untraced():
            linked = {id(x.tensor): x for copies in self._linked.values() for x in copies}
            removed = [x for key, x in self._copies.items() if linked.get(key) is not x]
            added = {x for key, x in linked.items() if self._copies.get(key) is not x}
            for copy in removed:
                self._fetch(copy)
                self._materialized.discard(copy)
            self._materialized |= added
            for copy in self._materialized:
                materialize(copy.tensor)  # another Session may have trapped it
            self._copies = linked
            self.mismatched = {x for x in self._materialized if not x.fits}
            self._trap([x for x in self._materialized if x.version == STALE])
            self.update()
        self.store.copies = self if self._linked else None

    def release(self, keys: Sequence[object]) -> None:
        """Leaves the tensors that only these owners have untrapped and up to date."""
        with self.store.lock.exclusive:
            if any(key in self._linked for key in keys):
                self.take(is_for_a_read=True)
                uninterrupted(self._release, keys)

    def close(self) -> None:
        self.release([*self._linked])

    def _release(self, keys: Sequence[object]) -> None:
        self.untrap(keys)
        for key in keys:
            self._owners.pop(key, None)
            self._linked.pop(key, None)
            self._undo_traps.pop(key, None)
        self.apply_links()

    def untrap(self, keys: Sequence[object]) -> None:
        """Materializes these owners' tensors until the next call. The caller holds the lock."""
        self.fetch([copy for key in keys for copy in self._linked.get(key, ())])
        for key in keys:
            if undo := self._undo_traps.get(key):
                undo()

    def disable_traps(self) -> None:
        """From now on every tensor stays materialized."""
        with self.store.lock.exclusive, untraced():
            self._may_trap = False
            self.untrap([*self._linked])

    def linked(self, owner: TensorOwner) -> list[LiveTensor]:
        return self._linked.get(owner.key, [])

    def fetch(self, copies: Iterable[LiveTensor]) -> None:
        with self.store.lock.exclusive, untraced():
            uninterrupted(self._fetch_each, copies)

    def _fetch_each(self, copies: Iterable[LiveTensor]) -> None:
        for copy in copies:
            self._fetch(copy)

    def take(self, is_for_a_read: bool) -> None:
        if self._materialized or any(owner.has_changed() for owner in self.owners):
            with self.store.lock.exclusive:
                uninterrupted(self._take, is_for_a_read)

    def _take(self, is_for_a_read: bool) -> None:
        store, owners = self.store, self.owners
        with untraced():
            writes: list[Write] = []
            for owner in owners:
                if owner.has_changed():
                    writes += owner.follow()
            for owner in owners:
                owner.mark_followed(False)  # so that all is done again if a write fails
            self.apply_links()
            for copy in self._materialized - self.mismatched:
                if write := self._written(copy):
                    writes.append(write)
            if writes:
                store.commit(writes)
            for owner in owners:
                owner.mark_followed()
            if not is_for_a_read:
                self._trap(self._materialized)

    def update(self) -> None:
        if self._materialized:
            self.fetch(self._materialized - self.mismatched)

    def _written(self, copy: LiveTensor) -> Write | None:
        """Compares bits, since PyTorch's own count of writes misses many."""
        variable = copy.variable
        own = with_memory(copy.tensor, f"the tensor for {variable.name!r}").detach()
        if not variable.has_master:  # the tensor keeps the floats that it was quantized from
            value = variable.accept(variable.name, own, variable.shape)
            return None if self.store.holds(variable, value) else Write(variable, value)
        (stored,) = self.store.read_as_stored([variable])
        if torch.equal(bits_of(stored.to(own.device, own.dtype)), bits_of(own.contiguous())):
            return None
        value = own.to(variable.tensor.dtype)
        return Write(variable, variable.accept(variable.name, value, variable.shape))

    def _fetch(self, copy: LiveTensor) -> None:
        tensor, variable = copy.tensor, copy.variable
        if copy.memory is not None:
            restore_storage(tensor, copy.memory)
            copy.memory = None
        elif type(tensor) not in self._trap_classes.values():
            materialize(tensor)  # another Session may have trapped it
        is_behind = copy.version != variable.version or variable.is_volatile
        if is_behind and copy not in self.mismatched and self._has_its_floats(copy):
            copy.version = variable.version
        elif is_behind and copy not in self.mismatched:
            (value,) = self.store.read_as_stored([variable])
            if copy.is_unallocated:
                _set_data(tensor, value.to(tensor.device, copy.dtype))
            else:
                with torch.inference_mode(Tensor.is_inference(tensor)), torch.no_grad():
                    Tensor.copy_(tensor, value)
            copy.version = variable.version
            copy.is_unallocated = False
        self._materialized.add(copy)
        if type(tensor) in self._trap_classes.values():
            tensor.__class__ = type(tensor).plain  # type: ignore[attr-defined]

    def _has_its_floats(self, copy: LiveTensor) -> bool:
        """Whether it has what a variable with no master was quantized from, and so knows more."""
        variable = copy.variable
        if variable.has_master or copy.is_unallocated:
            return False
        with without_subclasses():
            value = variable.accept(variable.name, Tensor.detach(copy.tensor), variable.shape)
        return self.store.holds(variable, value)

    def _trap(self, copies: Iterable[LiveTensor]) -> None:
        if not self._may_trap:
            return
        candidates = [copy for copy in copies if copy not in self.mismatched]
        if not candidates:
            return
        storages = {copy: copy.storage for copy in self._copies.values()}
        known_users = Counter(storages.values())
        for copy in candidates:
            storage = storages[copy]
            is_shared = (
                users_of(storage) > known_users[storage]
                or is_held_outside_python(copy.tensor)
                or (storage.device.type == "cpu" and storage.is_shared())
            )
            if not is_shared and not is_trapped(copy.tensor):
                copy.tensor.__class__ = self._trap_class(type(copy.tensor), copy.is_inner)
                copy.memory = take_storage(copy.tensor)
                self._materialized.remove(copy)
        for owner in self.owners:
            self._undo_traps[owner.key] = owner.trap(partial(_disable_traps, weakref.ref(self)))

    def _trap_class(self, plain: type, is_inner: bool) -> type:
        if (plain, is_inner) not in self._trap_classes:
            on_use = partial(_materialize, weakref.ref(self))
            disable_traps = partial(_disable_traps, weakref.ref(self))
            self._trap_classes[plain, is_inner] = trap_class(plain, on_use, disable_traps, is_inner)
        return self._trap_classes[plain, is_inner]


def _set_data(tensor: Tensor, data: Tensor) -> None:
    Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]


def _disable_traps(copies: "weakref.ref[Copies]") -> None:
    if alive := copies():
        alive.disable_traps()


def _materialize(copies: "weakref.ref[Copies]", tensor: Any) -> None:
    alive = copies()
    assert alive is not None  # a step's finalizer keeps it until its tensors are untrapped
    with alive.store.lock.exclusive:
        if copy := alive.find(tensor):
            alive.fetch([copy])
