"""The variable store. Whatever changes it first checks and allocates, and then cannot fail.

Conversions are compiled before its lock is taken, so that no call waits for a compiler.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from transroad.runtime.tensors.copying import copy
from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.tensors.forms import Form
from transroad.runtime.tensors.pages import Pages
from transroad.runtime.tensors.selected_rows import copy_rows_into
from transroad.runtime.variables.lock import FairLock
from transroad.runtime.variables.ordering import order_at
from transroad.runtime.variables.variable import Derived, Role, StoredVariable
from transroad.support.errors import Error
from transroad.support.index import evaluate
from transroad.support.layout import TensorSpec
from transroad.support.road import Road, stored_form
from transroad.support.selected_rows import SelectedRows
from transroad.support.utils.interrupts import uninterrupted

Move = Callable[[], object]
"""A copy that is ready to run. It allocates nothing, and can be repeated."""


class Conversion(NamedTuple):
    """From one road of a variable to another."""

    declared: TensorSpec
    old: Road
    new: Road
    takes_rows: bool = False
    """Then the side that has no road holds only some rows."""


class Converter(Protocol):
    def compile(self, conversion: Conversion) -> None:
        """Unless it has done so before."""

    def move(
        self, conversion: Conversion, source: Tensor, destination: Tensor, rows: range | None
    ) -> Move:
        """It is quick for one that is compiled."""


class ExternalCopies(Protocol):
    """Tensors outside the store that stand for some of its variables."""

    def take(self, is_for_a_read: bool) -> None:
        """Writes to the store what has been written to them."""

    def update(self) -> None:
        """The store has been written."""


@dataclass(frozen=True)
class Write:
    variable: StoredVariable
    value: Tensor | SelectedRows[Tensor]
    """As `StoredVariable.accept` or `accept_rows` gives it."""
    rows: range | None = None
    road: Road = ()
    """The one that `value` is on."""


class Store:
    def __init__(self, place: torch.device, converter: Converter):
        self.place, self._converter = place, converter
        self.lock, self.order = FairLock(), order_at(place)
        self.variables: dict[str, StoredVariable] = {}
        """A tied variable is here under each of its names."""
        self.roles: dict[str, Role] = {}
        self.derived: WeakValueDictionary[Hashable, Derived] = WeakValueDictionary()
        self.captured: dict[object, Sequence[Derived]] = {}
        """For each build in a caller's CUDA graph, those that it reads. Writes refresh them."""
        self.copies: ExternalCopies | None = None
        self.epoch = 0
        """Rises with every write, so one comparison tells that no derived variable is stale."""
        self._is_open, self._pages = True, Pages()

    def check_open(self) -> None:
        if not self._is_open:
            raise Error("the Session is closed", hint="make a new one")

    def check_not_capturing(self, what: str) -> None:
        if self.order.is_capturing():
            hint = "do it before the capture, where a warm-up call builds the graph"
            raise Error(f"cannot {what} while a CUDA graph is being captured", hint=hint)

    def close(self) -> None:
        """The caller holds the lock."""
        for variable in self.variables.values():
            variable.release()
        self._is_open = False
        self.variables.clear()
        self.roles.clear()
        self.captured.clear()

    @property
    def nbytes(self) -> int:
        with self.lock.shared:
            primary = sum(variable.tensor.nbytes for variable in set(self.variables.values()))
            return primary + sum(derived.tensor.nbytes for derived in self.derived.values())

    def allocate(self, spec: TensorSpec) -> DenseTensor:
        with torch.inference_mode(False):
            form = Form.of_spec(spec, {}, self.place)
            is_host = self.place.type == "cpu"
            memory = self._pages.zeros(evaluate(spec.nbytes, {})) if is_host else None
            if memory is None:
                memory = form.empty()
            storage = DenseTensor.of_spec(memory.untyped_storage(), spec)
        self.order.share(storage.tensor)
        return storage

    def read(self, variables: Iterable[StoredVariable], rows: range | None = None) -> list[Tensor]:
        """Copies in the declared form, all from one instant."""
        self.collect(is_for_a_read=True)
        return self.read_as_stored(variables, rows)

    def read_as_stored(
        self, variables: Iterable[StoredVariable], rows: range | None = None
    ) -> list[Tensor]:
        """As `read`, but without what users have written to their copies."""
        self.check_not_capturing("read a variable")
        variables = list(variables)
        while True:
            roads = self.prepare_reads(variables, rows)
            with self.lock.shared:
                self.check_open()
                if roads == [x.road for x in variables]:
                    self.order.before_read()
                    return [self._read(variable, rows) for variable in variables]

    def prepare_reads(
        self, variables: Sequence[StoredVariable], rows: range | None = None
    ) -> list[Road]:
        """Compiles what reading them will need. Gives the roads for which that holds."""
        roads = [variable.road for variable in variables]
        for variable, road in zip(variables, roads, strict=True):
            if road:
                self._converter.compile(_to_read(variable, road, rows))
        return roads

    def _read(self, variable: StoredVariable, rows: range | None) -> Tensor:
        if rows is None and not variable.road:
            return variable.tensor.clone()
        shape = variable.shape if rows is None else (len(rows), *variable.shape[1:])
        result = variable.tensor.new_empty(shape)
        if rows is not None and not variable.road:
            copy(variable.rows(rows).tensor, result, blocking=False)
        else:
            conversion = _to_read(variable, variable.road, rows)
            self._converter.move(conversion, variable.tensor, result, rows)()
        return result

    def write(self, writes: Sequence[Write]) -> None:
        """All of them, or none."""
        self.check_not_capturing("write a variable")
        while True:
            roads = self.prepare_writes(writes)
            with self.lock.exclusive:
                if roads == [write.variable.road for write in writes]:
                    self.collect()
                    return self.commit(writes)

    def prepare_writes(self, writes: Sequence[Write]) -> list[Road]:
        """Compiles what `commit` will need. Gives the roads for which that holds."""
        roads = [write.variable.road for write in writes]
        for write, road in zip(writes, roads, strict=True):
            if road != write.road:
                self._converter.compile(_to_write(write, road))
            if road and isinstance(write.value, SelectedRows):  # the other rows are read first
                self._converter.compile(_to_read(write.variable, road, None))
        return roads

    def prepare_copies(self, roads: Mapping[StoredVariable, Road]) -> None:
        """Compiles whole reads and writes, which external copies make while the lock is held."""
        for variable, road in roads.items():
            if road:
                self._converter.compile(Conversion(variable.declared, road, ()))
                self._converter.compile(Conversion(variable.declared, (), road))

    def prepare_reroute(self, roads: Mapping[StoredVariable, Road]) -> None:
        for variable, road in roads.items():
            self._converter.compile(Conversion(variable.declared, variable.road, road))
        if self.copies is not None:
            self.prepare_copies(roads)

    def commit(self, writes: Sequence[Write]) -> None:
        """As `write`, for a caller that has prepared them, holds the lock and has collected."""
        self.check_open()
        self.order.before_write()
        moves = [self._move(write) for write in writes]
        uninterrupted(self._commit, moves, [write.variable for write in writes])

    def _commit(self, moves: Sequence[Move], variables: Sequence[StoredVariable]) -> None:
        self.mark_written(variables)
        done = 0
        try:
            for move in moves:
                move()
                done += 1
        except KeyboardInterrupt:  # one that is no signal, as a debugger's, has to wait too
            for move in moves[done:]:
                move()
            raise
        finally:
            self.after_write()

    def collect(self, is_for_a_read: bool = False) -> None:
        """Takes what has been written to copies that users hold. It comes before each access."""
        if self.copies is not None:
            self.copies.take(is_for_a_read)

    def after_write(self) -> None:
        self.refresh_captured()
        if self.copies is not None:
            self.copies.update()

    def refresh_captured(self) -> None:
        for derived in {x for group in self.captured.values() for x in group}:
            if derived.refresh() and self.order.is_capturing():
                derived.mark_stale()  # the refresh is in the caller's graph, and has not run

    def _move(self, write: Write) -> Move:
        variable = write.variable
        if isinstance(write.value, SelectedRows):
            return self._move_selected(variable, write.value)
        if variable.road == write.road:
            if write.rows is None:
                return partial(variable.tensor.copy_, write.value)
            return partial(copy, write.value, variable.rows(write.rows).tensor, blocking=False)
        conversion = _to_write(write, variable.road)
        return self._converter.move(conversion, write.value, variable.tensor, write.rows)

    def _move_selected(self, variable: StoredVariable, selected: SelectedRows[Tensor]) -> Move:
        if not variable.road:
            return partial(copy_rows_into, variable.tensor, selected)
        whole = self._read(variable, None)
        copy_rows_into(whole, selected)
        return self._move(Write(variable, whole))

    def mark_written(self, variables: Iterable[StoredVariable]) -> None:
        for variable in variables:
            variable.version += 1
            variable.has_value = True
        self.epoch += 1

    def convert(self, changes: Mapping[StoredVariable, tuple[Road, DenseTensor]]) -> None:
        """Fills new storage on new roads. The caller has prepared that, and holds the lock."""
        self.order.before_write()
        for variable, (road, storage) in changes.items():
            conversion = Conversion(variable.declared, variable.road, road)
            self._converter.move(conversion, variable.tensor, storage.tensor, None)()

    def storage_for(self, variable: StoredVariable, road: Road) -> DenseTensor:
        if road == variable.road:
            return variable.storage
        return self.allocate(stored_form(variable.declared, road))


def _to_read(variable: StoredVariable, road: Road, rows: range | None) -> Conversion:
    return Conversion(variable.declared, road, (), rows is not None)


def _to_write(write: Write, road: Road) -> Conversion:
    return Conversion(write.variable.declared, write.road, road, write.rows is not None)
