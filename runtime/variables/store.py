"""The variable store. Whatever changes it first checks and allocates, and then cannot fail.

Conversions are compiled before its lock is taken, so that no call waits for a compiler.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from transroad.runtime.tensors.copying import copy
from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.tensors.forms import Form
from transroad.runtime.tensors.lazy import LazyTensor, row_ranges
from transroad.runtime.tensors.pages import Pages
from transroad.runtime.tensors.selected_rows import copy_rows_into
from transroad.runtime.variables import encoded
from transroad.runtime.variables.lock import FairLock
from transroad.runtime.variables.ordering import order_at
from transroad.runtime.variables.variable import Derived, Encoded, Role, StoredVariable, Write
from transroad.support.encoding import Encoding, part_names
from transroad.support.errors import Error
from transroad.support.index import evaluate
from transroad.support.layout import TensorSpec
from transroad.support.road import Road, stored_form
from transroad.support.selected_rows import SelectedRows
from transroad.support.utils.interrupts import uninterrupted

T = TypeVar("T")

Move = Callable[[], object]
"""A copy that is ready to run. It allocates nothing, and can be repeated."""


Forms = list[tuple[Road, Encoded | None]]
"""How some variables are stored. A build may change that until the lock is taken."""


class Conversion(NamedTuple):
    """From one road of a variable to another."""

    declared: TensorSpec
    old: Road
    new: Road
    takes_rows: bool = False
    """Then the side that has no road holds only some rows."""


class Converter(Protocol):
    moves_in_place: bool
    """Whether a move of some rows touches only those."""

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


class Store:
    def __init__(self, place: torch.device, converter: Converter, codec: encoded.Codec):
        self.place, self._converter, self._codec = place, converter, codec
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
            primary = sum(variable.nbytes for variable in set(self.variables.values()))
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

    def declared_storage(self, dtype: torch.dtype, shape: Sequence[int]) -> DenseTensor:
        """For any dtype. Its pages go back to the system when the variable takes a road."""
        with torch.inference_mode(False):
            form = Form.dense(dtype, tuple(shape), self.place)
            memory = self._pages.zeros(form.span_bytes) if self.place.type == "cpu" else None
            tensor = form.empty() if memory is None else memory.view(dtype).view(*shape)
            storage = DenseTensor.from_torch(tensor)
        self.order.share(storage.tensor)
        return storage

    def new_parts(
        self, variable: StoredVariable, encoding: Encoding, roads: Sequence[Road] = ((), ())
    ) -> list[StoredVariable]:
        """Memory for its codes and scales."""
        parts = []
        names, specs = part_names(variable.name), encoding.parts(variable.shape)
        for name, spec, road in zip(names, specs, roads, strict=True):
            shape = tuple(evaluate(size, {}) for size in spec.shape)
            storage = self.allocate(stored_form(spec, road))
            parts.append(StoredVariable(name, variable.graph, shape, storage, True, road))
        return parts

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
            forms = self.prepare_reads(variables, rows)
            with self.lock.shared:
                self.check_open()
                if forms == _forms(variables):
                    self.order.before_read()
                    return [self._read(variable, rows) for variable in variables]

    def read_lazily(
        self, variables: Sequence[StoredVariable], use: Callable[[list[LazyTensor]], T]
    ) -> T:
        """As `read`, for variables that have masters. No write comes before `use` returns."""
        self.collect(is_for_a_read=True)
        self.check_not_capturing("read a variable")
        while True:
            forms = _forms(variables)
            for variable in variables:
                self.prepare_reads([variable], _pieces_of(variable)[0])
            with self.lock.shared:
                self.check_open()
                if forms == _forms(variables):
                    self.order.before_read()
                    return use([*map(self._lazy, variables)])

    def _lazy(self, variable: StoredVariable) -> LazyTensor:
        def pieces() -> Iterator[Tensor]:
            for rows in _pieces_of(variable):
                yield self._read(variable, rows).cpu().contiguous()

        return LazyTensor(variable.tensor.dtype, variable.shape, pieces)

    def prepare_reads(
        self, variables: Sequence[StoredVariable], rows: range | None = None
    ) -> Forms:
        """Compiles what reading them will need. Gives the forms for which that holds."""
        forms = _forms(variables)
        for variable in variables:
            if road := variable.road:
                self._converter.compile(_to_read(variable, road, rows))
            if (form := variable.encoded) and not form.has_master:
                self._codec.decoder(variable.declared, form.encoding)
                self.prepare_reads(form.parts, rows if form.encoding.keeps_rows else None)
        return forms

    def _read(self, variable: StoredVariable, rows: range | None) -> Tensor:
        if not variable.has_master:
            return encoded.decoded(self._codec, self._read, variable, rows)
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
            forms = self.prepare_writes(writes)
            with self.lock.exclusive:
                if forms == _forms(write.variable for write in writes):
                    self.collect()
                    return self.commit(writes, must_be_finite=True)

    def prepare_writes(self, writes: Sequence[Write]) -> Forms:
        """Compiles what `commit` will need. Gives the forms for which that holds."""
        forms = _forms(write.variable for write in writes)
        for write in writes:
            variable, is_selected = write.variable, isinstance(write.value, SelectedRows)
            if (road := variable.road) != write.road:
                self._converter.compile(_to_write(write, road))
            if is_selected:  # the other rows are read first
                self.prepare_reads([variable, *variable.parts])
            if form := variable.encoded:
                self._prepare_encoding(write, form)
        return forms

    def _prepare_encoding(self, write: Write, form: Encoded) -> None:
        variable, rows = write.variable, write.rows
        encoded.encoder(self._codec, variable, form)
        if write.road:
            self._converter.compile(_to_read(variable, write.road, None))
        if rows is not None and not form.encoding.keeps_rows:
            self.prepare_reads([variable])
            rows = None
        for part in form.parts:
            if road := part.road:
                self._converter.compile(Conversion(part.declared, (), road, rows is not None))

    def prepare_copies(self, roads: Mapping[StoredVariable, Road]) -> None:
        """Compiles whole reads and writes, which external copies make while the lock is held."""
        for variable, road in roads.items():
            if road:
                self._converter.compile(Conversion(variable.declared, road, ()))
                self._converter.compile(Conversion(variable.declared, (), road))
            if form := variable.encoded:
                self._prepare_encoded_copy(variable, form)

    def _prepare_encoded_copy(self, variable: StoredVariable, form: Encoded) -> None:
        encoded.encoder(self._codec, variable, form)
        if not form.has_master:
            self._codec.decoder(variable.declared, form.encoding)
        self.prepare_copies({part: part.road for part in form.parts})

    def prepare_encodings(self, forms: Mapping[StoredVariable, Encoded]) -> None:
        """Compiles what `fill` will need."""
        self.prepare_reads([*forms])
        for variable, form in forms.items():
            self._prepare_encoding(Write(variable, variable.tensor), form)
            if self.copies is not None:
                self._prepare_encoded_copy(variable, form)

    def fill(self, forms: Mapping[StoredVariable, Encoded]) -> None:
        """Encodes variables into parts that they do not have yet. The caller holds the lock."""
        self.order.before_write()
        for variable, form in forms.items():
            value = self._read(variable, None) if variable.road else variable.tensor
            write = Write(variable, value)
            writes, form.error = encoded.part_writes(self._codec, self._read, write, form, True)
            for part in writes:
                self._move(part)()

    def holds(self, variable: StoredVariable, value: Tensor) -> bool:
        """Whether `value` would leave a variable with no master as it is. It needs the lock."""
        self.order.before_read()
        return encoded.encodes_as_stored(self._codec, self._read, variable, value)

    def encoding_error(self, variable: StoredVariable) -> float | None:
        """The norm of what quantizing has changed, over that of the variable."""
        if (form := variable.encoded) is None:
            return None
        error = form.error
        if form.has_master:
            encode = self._codec.encoder(variable.declared, form.encoding, measures=True)
            error = encode(*self.read([variable])).error
        return None if error is None else float(error)

    def prepare_reroute(self, roads: Mapping[StoredVariable, Road]) -> None:
        for variable, road in roads.items():
            self._converter.compile(self._to_reroute(variable, road))
        if self.copies is not None:
            self.prepare_copies(roads)

    def commit(self, writes: Sequence[Write], must_be_finite: bool = False) -> None:
        """As `write`, for a caller that has prepared them, holds the lock and has collected.

        Unless it `must_be_finite`, a quantized variable takes NaN too, for each whole group.
        """
        self.check_open()
        self.order.before_write()
        moves = [self._move(write) for write in writes if write.variable.has_master]
        for write in writes:
            if form := write.variable.encoded:
                moves += self._encoding_moves(write, form, must_be_finite)
        uninterrupted(self._commit, moves, [write.variable for write in writes])

    def _encoding_moves(self, write: Write, form: Encoded, must_be_finite: bool) -> list[Move]:
        if write.road:
            assert isinstance(write.value, Tensor)
            plain = write.value.new_empty(write.variable.shape)
            conversion = _to_read(write.variable, write.road, None)
            self._converter.move(conversion, write.value, plain, None)()
            write = Write(write.variable, plain)
        writes, error = encoded.part_writes(self._codec, self._read, write, form, must_be_finite)
        return [*map(self._move, writes), partial(setattr, form, "error", error)]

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
            variable.has_value = True
            for each in (variable, *variable.parts):
                each.version += 1
        self.epoch += 1

    def _to_reroute(self, variable: StoredVariable, road: Road) -> Conversion:
        is_large = self.place.type == "cpu" and _pieces_of(variable)[0] is not None
        by_rows = is_large and not variable.road and self._converter.moves_in_place
        return Conversion(variable.declared, variable.road, road, by_rows)

    def rerouting(self, variable: StoredVariable, road: Road, storage: DenseTensor) -> Move:
        """A move to new storage, for a caller that has prepared it and holds the lock.

        The old pages go as the new ones come, so it runs only once.
        """
        conversion, old = self._to_reroute(variable, road), variable.tensor
        moves = []
        for rows in _pieces_of(variable) if conversion.takes_rows else [None]:
            source = old if rows is None else old[rows.start : rows.stop]
            done = old if rows is None else old[: rows.stop]
            moves.append((self._converter.move(conversion, source, storage.tensor, rows), done))

        def reroute() -> None:
            self.order.before_write()
            for move, done in moves:
                move()
                self._pages.discard(done)
            variable.road, variable.storage = road, storage

        return reroute

    def storage_for(self, variable: StoredVariable, road: Road) -> DenseTensor:
        if road == variable.road:
            return variable.storage
        return self.allocate(stored_form(variable.declared, road))


def _pieces_of(variable: StoredVariable) -> Sequence[range | None]:
    return row_ranges(variable.tensor.dtype, variable.shape)


def _forms(variables: Iterable[StoredVariable]) -> Forms:
    return [(x.road, x.encoded) for variable in variables for x in (variable, *variable.parts)]


def _to_read(variable: StoredVariable, road: Road, rows: range | None) -> Conversion:
    return Conversion(variable.declared, road, (), rows is not None)


def _to_write(write: Write, road: Road) -> Conversion:
    return Conversion(write.variable.declared, write.road, road, write.rows is not None)
