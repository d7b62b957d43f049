"""A Session's variables, always seen in their declared form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import index
from typing import Any, TypeVar

import torch
from torch import Tensor

from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import StoredVariable, Write, describe
from transroad.support.encoding import Encoding
from transroad.support.errors import Error, IndexOutOfRange, unknown
from transroad.support.road import Road
from transroad.support.selected_rows import SelectedRows

T = TypeVar("T")


class NamedView(Mapping[str, T]):
    """A read-only view of a dict, whose missing key is an error that lists the others."""

    def __init__(self, what: str, items: Mapping[str, Any], wrap: Any = lambda name, item: item):
        self._what = what
        self._items = items
        self._wrap = wrap

    def __getitem__(self, name: str) -> T:
        if name not in self._items:
            raise unknown(self._what, name, self._items)
        item: T = self._wrap(name, self._items[name])
        return item

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._items))

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<{self._what}s {list(self._items)}>"


@dataclass(frozen=True, repr=False)
class Variable:
    """A variable, or with `variable[2:5]` some rows of it."""

    name: str
    """Its key in `session.variables`."""
    _store: Store
    _stored: StoredVariable
    _rows: range | None = None

    @property
    def shape(self) -> torch.Size:
        """As declared, or of just these rows."""
        shape = self._stored.shape
        return torch.Size(shape if self._rows is None else (len(self._rows), *shape[1:]))

    @property
    def dtype(self) -> torch.dtype:
        """As declared."""
        return self._stored.tensor.dtype

    @property
    def road(self) -> Road:
        """The steps from the declared form to the stored one."""
        return self._stored.road

    @property
    def encoding(self) -> Encoding | None:
        """How it is quantized. The first build that uses it as a weight decides that."""
        return self._stored.encoded.encoding if self._stored.encoded else None

    @property
    def version(self) -> int:
        """Rises on every write, a graph's included."""
        self._store.collect(is_for_a_read=True)
        return self._stored.version

    def read(self) -> Tensor:
        """An independent copy, in the declared form. Without a master, it is dequantized."""
        return self._store.read([self._stored], self._rows)[0]

    def write(self, value: Tensor | DenseTensor | SelectedRows[Any]) -> None:
        """The next call of every graph sees `value`. No graph is built again.

        A `SelectedRows` replaces the rows that it has, and the others keep their values.
        """
        self._store.check_open()
        stored = self._stored
        if isinstance(value, SelectedRows):
            write = Write(stored, stored.accept_rows(self.name, value, self._rows))
        else:
            write = Write(stored, stored.accept(self.name, value, self.shape), self._rows)
        self._store.write([write])

    def __getitem__(self, rows: slice) -> "Variable":
        hint = "take a run of rows, as in variable[2:5]"
        if not isinstance(rows, slice) or rows.step not in (None, 1) or not self.shape:
            raise Error(f"cannot take [{rows!r}] of {self!r}", hint=hint)
        whole = range(self.shape[0]) if self._rows is None else self._rows
        try:
            ends = [index(end) for end in (rows.start, rows.stop) if end is not None]
        except TypeError:
            raise Error(f"cannot take [{rows!r}] of {self!r}", hint=hint) from None
        if any(abs(end) > len(whole) for end in ends):
            message = f"{self!r} has no rows {rows.start}:{rows.stop}"
            raise IndexOutOfRange(message, hint=f"it has {len(whole)}")
        return Variable(self.name, self._store, self._stored, whole[rows])

    def __repr__(self) -> str:
        return f"variable {self.name!r} ({describe(self.dtype, self.shape)})"
