"""Variables as the store holds them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.tensors.forms import dtype_of
from transroad.runtime.tensors.memory import with_memory
from transroad.runtime.tensors.selected_rows import logical_tensor
from transroad.support.encoding import Encoding
from transroad.support.errors import Error, StateError
from transroad.support.layout import TensorSpec
from transroad.support.road import Road
from transroad.support.selected_rows import SelectedRows
from transroad.support.utils.arrays import plain_array


class Role(Enum):
    STATE = auto()
    """In `state_dict()`."""
    TRANSIENT = auto()
    """A buffer that is not persistent. `reset()` gives it its first value again."""
    OPTIMIZER = auto()
    """An optimizer's state, which only a saved Session keeps."""


@dataclass(eq=False)
class StoredVariable:
    name: str
    """The first of its names, and the one by which graphs know it."""
    graph: str
    """The graph that declared it."""
    shape: tuple[int, ...]
    storage: DenseTensor
    """The primary copy, in the form that the road ends in. A write never moves it."""
    has_value: bool
    road: Road = ()
    version: int = 0
    first_value: Tensor | None = None
    """For `reset()`. None stands for zeros."""
    is_captured: bool = False
    """Whether a caller's CUDA graph holds its address, so that its road must stay."""
    is_volatile: bool = False
    """Whether such a graph writes it, which `version` does not count."""
    is_buffer: bool = False
    """Whether it is a module's buffer."""
    precision: str | None = None
    """What the option asks for it."""
    encoded: "Encoded | None" = None

    @property
    def parts(self) -> Sequence["StoredVariable"]:
        return self.encoded.parts if self.encoded else ()

    @property
    def has_master(self) -> bool:
        """Otherwise `storage` is empty, and only its parts hold it."""
        return self.encoded is None or self.encoded.has_master

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes + sum(part.nbytes for part in self.parts)

    @property
    def tensor(self) -> Tensor:
        return self.storage.tensor

    @property
    def declared(self) -> TensorSpec:
        return TensorSpec(dtype_of(self.tensor), self.shape)

    @property
    def signature(self) -> str:
        return describe(self.tensor.dtype, self.shape)

    def rows(self, rows: range) -> DenseTensor:
        """These rows of the storage, in the same memory."""
        if not rows:  # `slice` takes at least one
            meta = self.storage.meta
            return DenseTensor(self.storage.holder, replace(meta, shape=(0, *meta.shape[1:])))
        return self.storage.slice(rows.start, rows.stop)

    def release(self) -> None:
        """Frees its memory. Its dtype stays known."""
        self.storage = DenseTensor.from_torch(self.tensor.new_empty(0))
        self.first_value = None
        for part in self.parts:
            part.release()

    def attach(self, encoded: "Encoded") -> None:
        """From now on it is quantized. The parts have their values."""
        if not encoded.has_master:
            self.release()
            self.road = ()
        self.encoded = encoded

    def accept_rows(
        self, name: str, selected: SelectedRows[Any], rows: range | None = None
    ) -> SelectedRows[Tensor]:
        """As `accept`, with ascending ids and no repeats. The given ids count within `rows`."""
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        selected = SelectedRows(selected.rows, selected.value, selected.height)  # it is mutable
        values = logical_tensor(selected.value)
        if (selected.height, *values.shape[1:]) != shape:
            found = describe(values.dtype, (selected.height, *values.shape[1:]))
            wanted = describe(self.tensor.dtype, shape)
            raise StateError(
                f"variable {name!r} takes {wanted}, not rows of {found}",
                hint="give the variable's number of rows as the height, and rows of its width",
            )
        values = with_memory(values, f"the value for variable {name!r}")
        selected = SelectedRows(selected.rows, values.detach(), selected.height)
        if len(selected.rows.unique()) < len(selected.rows):  # a sum would turn -0.0 into 0.0
            if values.is_floating_point() and self.tensor.is_floating_point():
                # Only the conversion to the variable's dtype may round a sum to 16 bits.
                is_double = torch.float64 in (values.dtype, self.tensor.dtype)
                selected.value = selected.value.to(torch.float64 if is_double else torch.float32)
            selected = selected.merge()
        ids, order = selected.rows.sort()
        values = self.accept(name, selected.value[order], selected.value.shape)
        first = 0 if rows is None else rows.start
        return SelectedRows(ids + first, values, self.shape[0])

    def accept(self, name: str, value: object, shape: Sequence[int]) -> Tensor:
        """`value` as a contiguous tensor of the variable's dtype and device, or an error."""
        dtype = self.tensor.dtype
        if isinstance(value, DenseTensor):
            value = value.to_logical()
        if hasattr(value, "__array_interface__") and not isinstance(value, Tensor):
            value = torch.from_numpy(plain_array(value, f"the value for variable {name!r}"))
        if not isinstance(value, Tensor) or not is_dense(value) or value.is_meta:
            kind = "one without plain data" if isinstance(value, Tensor) else type(value).__name__
            raise Error(f"variable {name!r} takes a dense tensor, not {kind}")
        converts = value.dtype is dtype or (value.is_floating_point() and dtype.is_floating_point)
        if tuple(value.shape) != tuple(shape) or not converts:
            found, wanted = describe(value.dtype, value.shape), describe(dtype, shape)
            hint = "give it in the declared form" if converts else f"convert it with .to({dtype})"
            raise StateError(f"variable {name!r} takes {wanted}, not {found}", hint=hint)
        value = with_memory(value, f"the value for variable {name!r}")
        converted = value.detach().to(self.tensor.device, dtype)
        return converted.resolve_conj().resolve_neg().contiguous()


@dataclass(eq=False)
class Encoded:
    """A variable's quantized form. Whatever writes the variable writes this too."""

    encoding: Encoding
    parts: Sequence[StoredVariable]
    """Its codes and its scales, which have roads of their own and no name in the Session."""
    has_master: bool
    error: Tensor | float | None = None
    """Without a master: the relative error of the latest write from outside a graph."""


@dataclass(frozen=True)
class Write:
    variable: StoredVariable
    value: Tensor | SelectedRows[Tensor]
    """As `StoredVariable.accept` or `accept_rows` gives it."""
    rows: range | None = None
    road: Road = ()
    """The one that `value` is on."""


@dataclass(eq=False)
class Derived:
    """A derived variable: what `compute` makes of some variables."""

    storage: DenseTensor
    sources: Sequence[StoredVariable]
    compute: Callable[[Sequence[Tensor]], object]
    _versions: list[int] | None = field(default=None, init=False)

    @property
    def tensor(self) -> Tensor:
        return self.storage.tensor

    @property
    def is_volatile(self) -> bool:
        return any(source.is_volatile for source in self.sources)

    def refresh(self) -> bool:
        """Computes it again, in place, if a source has been written. Returns whether it did."""
        versions = [source.version for source in self.sources]
        is_stale = versions != self._versions or self.is_volatile
        if is_stale:
            self._versions = None
            self.compute([*(source.tensor for source in self.sources), self.tensor])
            self._versions = versions
        return is_stale

    def mark_stale(self) -> None:
        self._versions = None

    def mark_fresh(self) -> None:
        """A graph has written it along with its sources."""
        self._versions = [source.version for source in self.sources]


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def bits_of(accepted: Tensor) -> Tensor:
    return accepted.as_strided([accepted.numel()], [1]).view(torch.uint8)


def describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
