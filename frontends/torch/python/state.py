"""One trace's guard on Python's state, and its effects on that state."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from transroad.frontends.torch.internals import (
    PARAMETERS,
    SUBMODULES,
    has_storage,
    recomputed_attributes,
)
from transroad.frontends.torch.python import effects
from transroad.frontends.torch.python.effects import Change, Effect, Kind
from transroad.frontends.torch.python.guard import Lifted, StateGuard
from transroad.frontends.torch.python.names import Uses
from transroad.frontends.torch.python.observer import SEED_OUTSIDE, Observer
from transroad.frontends.torch.python.originals import Originals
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
    names = {(id(x), name) for x in module.modules() for name in recomputed_attributes(x)}
    return {slot for slot in observer.seen if (id(slot.owner), slot.name) in names}


class PythonState:
    def __init__(
        self, observer: Observer, argument: Slot, changes: Sequence[Change], originals: Originals
    ):
        self._observer = observer
        self._argument = argument
        self._originals = originals
        self.results: list[Any] = []
        """The traced values that the effects need."""
        self._effects: list[tuple[Slot, Effect]] = []
        self._changes = changes
        self._held: dict[Slot, list[Any]] = {}
        self._refuse_streams()
        for change in changes:
            self._add(change)
        self.reads_mode = "training" in observer.attributes.reads
        self.writes_arguments = any(slot is argument for slot, _ in self._effects)

    @property
    def has_effects(self) -> bool:
        return bool(self._effects)

    def _refuse_streams(self) -> None:
        """Attributes are matched by name alone, so one counts only beside a `next` or a `put`."""
        observer = self._observer
        is_used = "next" in observer.builtins or "put" in observer.attributes.lines
        for slot in observer.streams:
            if is_used or observer.seen[slot].uses is not observer.attributes:
                raise self._refusal(
                    slot, f"uses {slot.name!r}, whose state a graph cannot follow", _OTHERWISE
                )
        if {"default_generator", "manual_seed"} <= observer.attributes.lines.keys():
            where = observer.attributes.lines["manual_seed"]
            message = "the model seeds PyTorch"
            raise CaptureFault(message, where=where, hint=SEED_OUTSIDE)

    def _add(self, change: Change) -> None:
        slot, start = change.slot, len(self.results)
        try:
            if slot.name in (PARAMETERS, SUBMODULES):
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

    def settle(
        self, used: Mapping[int, Tensor], pinned: Mapping[int, Tensor], module: nn.Module
    ) -> None:
        """`used` are the tensors that have become inputs, and `pinned` those that are variables."""
        observer, originals = self._observer, self._originals
        del observer.seen[self._argument]
        lifted = [Lifted(observer.places[key], Lifted.form_of(x)) for key, x in used.items()]
        own = [(slot, effect) for slot, effect in self._effects if slot is not self._argument]
        kinds = {slot: effect.kind is Kind.ASSIGN for slot, effect in own}
        self.guard = StateGuard(
            observer, kinds, lifted, pinned, originals.is_copy, {*map(id, module.modules())}
        )
        self.carried = self._carried(own, {slot for x in lifted for slot, _ in x.places})
        """The name and line of any state that one call writes and the next one reads."""
        self._targets = [*map(self._targets_of, self._changes, self._effects)]
        self._located = observer.places
        self.changed = {slot for slot, _ in own}
        del self._observer, self._held, self._changes
        self.results = [None] * len(self.results)

    def _carried(
        self, own: Sequence[tuple[Slot, Effect]], inputs: Collection[Slot]
    ) -> tuple[str, str | None] | None:
        if not own:
            return None
        with self.applied(self.results):
            name = next((slot.name for slot, _ in own if slot in inputs), None)
            name = name or self.guard.broken_by(has_effects=True)
        lines = (seen.uses.lines.get(name or "") for seen in self._observer.seen.values())
        return (name, next(filter(None, lines), None)) if name else None

    @contextmanager
    def applied(self, results: Sequence[Any]) -> Iterator[None]:
        """The state is as a call would leave it, and afterwards as it was."""
        with ExitStack() as stack:
            for slot, effect in self._effects:
                if slot is not self._argument:
                    stack.callback(effect.undoing(slot))
                    effect.apply(slot, results)
            yield

    def _targets_of(self, change: Change, own: tuple[Slot, Effect]) -> tuple[bool, Any]:
        """Whether to write the slot itself, and a function to write the user's original of it.

        What later calls depend on is the graph's own state, as its buffers are. All else, such as
        the attention weights that a layer keeps, is meant for the user.
        """
        slot, effect = own
        observer, originals = self._observer, self._originals
        if isinstance(slot, Entry) and originals.is_copy(slot.owner):
            to_user = partial(
                _apply_to_attribute, originals.original_of(slot.owner), slot.name, effect
            )
        elif (container := originals.container_of(change.container)) is not None:
            to_user = partial(effect.apply_to, container)
        else:
            return True, None
        slots = {slot, *(other for other, _ in observer.places.get(id(change.container), ()))}
        is_read = any(x.name in observer.seen[x].uses.reads for x in slots)
        is_state = self.carried and any(map(self._is_live_in, slots))
        return is_read, None if is_state else to_user

    def pin(self, constant: Tensor) -> None:
        """The trace holds this very tensor, so it lasts only while its slot does."""
        if places := self._located.get(id(constant)):
            self.guard.pin(constant, places)

    def apply(self, results: Sequence[Any], call: Any) -> None:
        for (slot, effect), (is_own, to_user) in zip(self._effects, self._targets, strict=True):
            if is_own:
                effect.apply(_holding(call) if slot is self._argument else slot, results)
            if to_user:
                with suppress(LookupError, AttributeError, TypeError):  # the user has changed it
                    to_user(results)


def _apply_to_attribute(
    original: Callable[[], Any], name: str, effect: Effect, results: Sequence[Any]
) -> None:
    if (owner := original()) is not None:
        effect.apply(Entry(owner, name, vars(owner)), results)
