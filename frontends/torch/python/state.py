"""All that one trace has to do with Python's state."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from transroad.frontends.torch.internals import has_storage
from transroad.frontends.torch.originals import Originals
from transroad.frontends.torch.python import effects
from transroad.frontends.torch.python.effects import Change, Effect, Kind
from transroad.frontends.torch.python.guard import Guard, Lifted
from transroad.frontends.torch.python.names import Uses
from transroad.frontends.torch.python.observer import Observer
from transroad.frontends.torch.python.slots import Entry, Slot
from transroad.support.errors import CaptureFault

_OTHERWISE = "do that outside the model, or run it under torch.compile"


def argument_slot(observer: Observer, call: Any) -> Slot:
    """The containers among a call's arguments can be written too."""
    slot = _holding(call)
    observer.add(slot, call, Uses())
    return slot


def _holding(call: Any) -> Slot:
    return Entry(space := {"an argument": call}, "an argument", space)


def recomputed_slots(observer: Observer, module: nn.Module) -> set[Slot]:
    """What PyTorch's layers and hooks, such as `weight_norm`, work out again before each use."""
    names = set()
    for owner in module.modules():
        hooks = (x for x in owner._forward_pre_hooks.values() if _is_pytorchs(x))
        own = [getattr(x, "name", getattr(x, "_tensor_name", None)) for x in hooks]
        names |= {(id(owner), name) for name in (*own, "_flat_weights", "_flat_weight_refs")}
    return {slot for slot in observer.seen if (id(slot.owner), slot.name) in names}


def _is_pytorchs(hook: object) -> bool:
    return any(kind.__module__.startswith("torch.nn.utils.") for kind in type(hook).__mro__)


class PythonState:
    def __init__(
        self, observer: Observer, argument: Slot, changes: Sequence[Change], originals: Originals
    ):
        self._observer, self._argument, self._originals = observer, argument, originals
        self.results: list[Any] = []
        """The traced values that the effects need."""
        self._effects: list[tuple[Slot, Effect]] = []
        self._held: dict[Slot, list[Any]] = {}
        if observer.streams and ("next" in observer.builtins or "put" in observer.attributes.lines):
            message = f"the model uses {observer.streams[0]!r}, whose state a graph cannot follow"
            raise CaptureFault(message, hint=_OTHERWISE)
        for change in changes:
            self._add(change)
        self.reads_mode = "training" in observer.attributes.reads
        self.writes_arguments = any(slot is argument for slot, _ in self._effects)

    @property
    def has_effects(self) -> bool:
        return bool(self._effects)

    def _add(self, change: Change) -> None:
        slot, start = change.slot, len(self.results)
        try:
            if slot.name in ("_parameters", "_modules"):
                raise effects.Unrepeatable("a new parameter or layer")
            build = effects.builder(change.value, self._observer.objects, self.results)
        except effects.Unrepeatable as what:
            raise self._refusal(slot, f"keeps {what} in {slot.name!r}", _OTHERWISE) from None
        self._effects.append((slot, Effect(change.kind, change.path, build)))
        self._held.setdefault(slot, []).extend(self.results[start:])

    def _refusal(self, slot: Slot, what: str, hint: str) -> CaptureFault:
        where = self._observer.seen[slot].uses.lines.get(slot.name)
        return CaptureFault(f"the model {what}", where=where or None, hint=hint)

    def refuse_views_of(self, variables: Collection[torch.UntypedStorage]) -> None:
        """An effect keeps a copy, which would miss later writes to the variable."""
        for slot, held in self._held.items():
            tensors = (x for x in held if isinstance(x, Tensor) and has_storage(x))
            if self._is_live_in(slot) and any(x.untyped_storage() in variables for x in tensors):
                hint = "take the view on each call, or once in __init__"
                raise self._refusal(slot, f"keeps a view of a weight in {slot.name!r}", hint)

    def _is_live_in(self, slot: Slot) -> bool:
        return slot.name in self._observer.seen[slot].uses.live_in

    def settle(self, used: Mapping[int, Tensor], pinned: Mapping[int, Tensor]) -> None:
        """`used` are the tensors that have become inputs, and `pinned` those that are variables."""
        observer, originals = self._observer, self._originals
        del observer.seen[self._argument]
        lifted = [Lifted(observer.places[key], Lifted.form_of(x)) for key, x in used.items()]
        own = [(slot, effect) for slot, effect in self._effects if slot is not self._argument]
        kinds = {slot: effect.kind is Kind.ASSIGN for slot, effect in own}
        self.guard = Guard(observer, kinds, lifted, pinned, originals.is_copy)
        self.carried = self._carried(own, {slot for x in lifted for slot, _ in x.places})
        """Where one call leaves something that changes the next, with its line."""
        self._targets = [self._targets_of(slot) for slot, _ in self._effects]
        self._located = observer.places
        del self._observer, self._held
        self.results = [None] * len(self.results)

    def _carried(
        self, own: Sequence[tuple[Slot, Effect]], inputs: Collection[Slot]
    ) -> tuple[str, str | None] | None:
        if not own:
            return None
        try:
            for slot, effect in own:
                effect.apply(slot, self.results)
            name = next((slot.name for slot, _ in own if slot in inputs), None)
            name = name or self.guard.broken_by(has_effects=True)
        finally:
            effects.undo(self._observer, [*effects.changes(self._observer)])
        lines = (seen.uses.lines.get(name or "") for seen in self._observer.seen.values())
        return (name, next(filter(None, lines), None)) if name else None

    def _targets_of(self, slot: Slot) -> tuple[bool, Any]:
        """Whether the slot itself is written, and a reference to any original that is too.

        What later calls read is the graph's own state, as its buffers are. What none reads, such as
        the attention weights that a layer keeps, is meant for the user.
        """
        if slot is self._argument or not self._originals.is_copy(slot.owner):
            return True, None
        is_read = slot.name in self._observer.seen[slot].uses.reads
        is_users = isinstance(slot, Entry) and not self._is_live_in(slot)
        return is_read, self._originals.original_of(slot.owner) if is_users else None

    def pin(self, constant: Tensor) -> None:
        """The trace holds this very tensor, so it lasts only while its slot does."""
        if places := self._located.get(id(constant)):
            self.guard.pin(constant, places)

    def apply(self, results: Sequence[Any], call: Any) -> None:
        for (slot, effect), (is_own, original) in zip(self._effects, self._targets, strict=True):
            if is_own:
                effect.apply(_holding(call) if slot is self._argument else slot, results)
            if original and (owner := original()) is not None:
                with suppress(LookupError, AttributeError, TypeError):  # the user has changed it
                    effect.apply(replace(slot, owner=owner, space=vars(owner)), results)  # type: ignore[call-arg]
