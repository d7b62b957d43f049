"""Sends one rank's variables to the others, from its storage and in its layouts."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from transroad.runtime.collectives import Communicator
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import StoredVariable, Write
from transroad.support.errors import Error, StateError
from transroad.support.road import Road, stored_form


@dataclass(frozen=True)
class _SentVariable:
    """What a rank says of one name."""

    signature: str
    tied_to: str
    road: Road

    def describe(self, name: str) -> str:
        return self.signature + (f" tied to {self.tied_to!r}" if self.tied_to != name else "")


def broadcast(
    store: Store, variables: Mapping[str, StoredVariable] | Error, src: int, group: Communicator
) -> None:
    """A rank that has met an error takes part with that, so that the others do not wait for it."""
    if src not in group.ranks:
        variables = Error(f"the source {src!r} is not one of the group's ranks {group.ranks}")
    first = {x: name for name, x in sorted(_named(variables).items(), reverse=True)}
    store.collect(is_for_a_read=True)
    quantized = [x for x in first if not x.has_master and group.rank == src]
    decoded = dict(zip(quantized, store.read(quantized), strict=True))
    with store.lock.shared:
        store.order.before_read()
        own = {
            name: _SentVariable(x.signature, first[x], x.road)
            for name, x in _named(variables).items()
        }
        told = group.gather((src, variables.message if isinstance(variables, Error) else own))
        if isinstance(variables, Error):
            raise variables
        sent = _compare(told)
        writes = []
        for variable, name in sorted(first.items(), key=lambda item: item[1]):
            if group.rank == src:
                group.broadcast(decoded.get(variable, variable.tensor), src)
                continue
            # Received beside the variable, so that a rank that dies midway leaves it whole.
            received = _room_for(store, variable, sent[name].road)
            writes.append(Write(variable, received, road=sent[name].road))
            group.broadcast(received, src)
    if writes:
        store.write(writes)


def _named(variables: Mapping[str, StoredVariable] | Error) -> Mapping[str, StoredVariable]:
    return {} if isinstance(variables, Error) else variables


def _room_for(store: Store, variable: StoredVariable, road: Road) -> Tensor:
    if not road:  # its dtype may be one that the IR lacks
        return variable.tensor.new_empty(variable.shape)
    return store.allocate(stored_form(variable.declared, road)).tensor


def _compare(
    told: Mapping[int, tuple[int, Mapping[str, _SentVariable] | str]],
) -> Mapping[str, _SentVariable]:
    """The source's entries. Every rank finds the same fault."""
    entries: dict[int, Mapping[str, _SentVariable]] = {}
    for rank, (_, said) in told.items():
        if isinstance(said, str):
            raise StateError(f"rank {rank} cannot take part: {said}")
        entries[rank] = said
    if len(sources := {src for src, _ in told.values()}) > 1:
        raise StateError(f"the ranks name different sources: {sorted(sources)}")
    (src,) = sources
    for rank, own in entries.items():
        for name in sorted(own.keys() | entries[src].keys()):
            a, b = (x[name].describe(name) if name in x else "missing" for x in (entries[src], own))
            if a != b:
                message = f"the variable {name!r} is {a} on rank {src}, but {b} on rank {rank}"
                raise StateError(message, hint="give every rank the same model")
    return entries[src]
