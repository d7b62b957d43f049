"""A dense tensor: an allocation that others may share, and what its bytes mean."""

from __future__ import annotations

from dataclasses import dataclass, replace
from operator import index

import torch
from torch import Tensor, UntypedStorage

from transroad.runtime.tensors.forms import Form, row_major_strides, untiled
from transroad.support import formats
from transroad.support.dtypes import as_dtype
from transroad.support.errors import Error, IndexOutOfRange, unknown
from transroad.support.index import evaluate
from transroad.support.layout import Piece, TensorSpec, Tiling
from transroad.support.utils.lazy import cached_property


@dataclass(frozen=True)
class TensorMeta:
    """How a `DenseTensor` reads its memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """In elements. None is row-major."""
    offset: int = 0
    """In bytes."""
    format: str | Tiling = "ND"
    """What the axes of `shape` are. The tiles of a packed variable need not have a name."""
    logical_shape: tuple[int, ...] | None = None
    """The sizes that the padding of a tiled format hides, in the order N, C, (D,) H, W."""

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or not isinstance(self.strides, tuple | None):
            raise Error(f"shape and strides must be tuples, in {self}")
        if not isinstance(self.logical_shape, tuple | None):
            raise Error(f"the logical shape must be a tuple, in {self}")
        if not isinstance(self.dtype, torch.dtype):
            raise Error(f"{self.dtype!r} is not a torch dtype")
        numbers = (*self.shape, *(self.strides or ()), *(self.logical_shape or ()), self.offset)
        if not all(isinstance(n, int) and n >= 0 for n in numbers):
            raise Error(f"sizes, strides and offset must be integers from 0 up, in {self}")
        if len(self.steps) != len(self.shape) or self.offset % self.dtype.itemsize:
            raise Error(f"expected a stride for each axis, and an aligned offset, in {self}")
        is_named = isinstance(self.format, str) and self.format in formats.FORMATS
        if not is_named and not isinstance(self.format, Tiling):
            raise unknown("format", self.format, formats.FORMATS)
        if self.logical_shape is not None:
            self._check_logical_shape(self.logical_shape)

    def _check_logical_shape(self, logical: tuple[int, ...]) -> None:
        if isinstance(self.format, Tiling):
            stored = tuple(evaluate(n, {}) for n in formats.merged_shape(self.spec))
        else:
            stored = formats.stored_shape(self.format, as_dtype(self.dtype), logical)
        if stored != self.shape:
            raise Error(
                f"{self.format} of shape {list(logical)} is {list(stored)}, not {list(self.shape)}",
                hint="give the logical shape in the order N, C, (D,) H, W",
            )

    @cached_property
    def steps(self) -> tuple[int, ...]:
        """The strides, also where they are row-major."""
        return row_major_strides(self.shape) if self.strides is None else self.strides

    @cached_property
    def end(self) -> int:
        """How many bytes a holder needs."""
        if 0 in self.shape:
            return 0
        last = sum((n - 1) * step for n, step in zip(self.shape, self.steps, strict=True))
        return self.offset + (last + 1) * self.dtype.itemsize

    @property
    def is_tiled(self) -> bool:
        return isinstance(self.format, Tiling) or formats.is_tiled(self.format)

    @property
    def spec(self) -> TensorSpec:
        """A tiled tensor as the compiler describes it."""
        if self.logical_shape is None:
            raise Error(
                f"the padding of {self.format} hides the tensor's own sizes",
                hint="give them, as in DenseTensor.from_torch(x, format, (1, 17, 4, 4))",
            )
        if isinstance(self.format, Tiling):
            return TensorSpec(as_dtype(self.dtype), self.logical_shape, self.format)
        return formats.named_spec(self.format, as_dtype(self.dtype), self.logical_shape)


class DenseTensor:
    """Memory, and a `TensorMeta` that says how to read it."""

    def __init__(self, holder: UntypedStorage | None, meta: TensorMeta):
        """Without a holder, it is not allocated yet."""
        self.reset(holder, meta)

    def reset(self, holder: UntypedStorage | None, meta: TensorMeta) -> None:
        if not isinstance(meta, TensorMeta) or not isinstance(holder, UntypedStorage | None):
            raise Error("a DenseTensor takes an UntypedStorage or None, and a TensorMeta")
        view = None
        if holder is not None:
            _check_room(holder, meta)
            # Made at once, since a live module sees by its views that its memory is shared.
            with torch.inference_mode(False):  # it may be written outside that mode later
                view = _view_of(holder, meta)
        self._holder = holder
        self._meta = meta
        self._view = view

    @staticmethod
    def from_torch(
        tensor: Tensor, format: str = "ND", logical_shape: tuple[int, ...] | None = None
    ) -> DenseTensor:
        """Shares the memory of `tensor`, whose axes are those of `format`."""
        check_plain(tensor)
        strides = None if tensor.is_contiguous() else tensor.stride()
        offset = int(tensor.storage_offset()) * tensor.itemsize
        if isinstance(logical_shape, list | torch.Size):
            logical_shape = tuple(logical_shape)
        meta = TensorMeta(tensor.dtype, tuple(tensor.shape), strides, offset, format, logical_shape)
        return DenseTensor(tensor.untyped_storage(), meta)

    @staticmethod
    def of_spec(holder: UntypedStorage, spec: TensorSpec) -> DenseTensor:
        """`holder` as the storage of a tensor of static shape, from its first byte on."""
        form = Form.of_spec(spec, {}, holder.device)
        meta = TensorMeta(form.dtype, form.shape, form.strides)
        if spec.is_tiled:
            logical_shape = tuple(evaluate(n, {}) for n in spec.shape)
            meta = replace(meta, format=spec.tiling, logical_shape=logical_shape)
        return DenseTensor(holder, meta)

    def to_torch(self) -> Tensor:
        """A new view of this tensor's memory, with the axes of its format."""
        return _view_of(self._allocated(), self._meta)

    @property
    def tensor(self) -> Tensor:
        """As `to_torch`, but one view that is kept, so nobody may change its shape."""
        return self.to_torch() if self._view is None else self._view

    def to_logical(self) -> Tensor:
        """The tensor that it stands for, whose axes are N, C, (D,) H, W if the format names them.

        It is a view, unless the format is tiled.
        """
        view, meta = self.to_torch(), self._meta
        if isinstance(meta.format, str) and not meta.is_tiled:
            return view.permute(formats.logical_order(meta.format, view.ndim))
        spec = meta.spec
        shape = [evaluate(n, {}) for n in spec.shape]
        logical = untiled(view, spec.tiling, shape)
        return logical.reshape(meta.logical_shape or ()).contiguous()

    @property
    def holder(self) -> UntypedStorage | None:
        """Its memory, or None if it is not allocated yet."""
        return self._holder

    @property
    def meta(self) -> TensorMeta:
        """To replace it moves no data. It must fit the holder."""
        return self._meta

    @meta.setter
    def meta(self, meta: TensorMeta) -> None:
        self.reset(self._holder, meta)

    def slice(self, begin: int, end: int) -> DenseTensor:
        """The rows from `begin` up to `end`, in the same memory."""
        holder, meta = self._allocated(), self._meta
        if not meta.shape or _has_tiled_rows(meta.format):
            kind = f"a {meta.format} tensor" if meta.shape else "a scalar"
            raise Error(f"{kind} has no rows", hint="only the first logical axis can be sliced")
        try:
            begin, end = index(begin), index(end)
        except TypeError:
            raise Error(f"rows are counted in integers, not {begin!r} and {end!r}") from None
        if begin < 0 or end > meta.shape[0]:
            raise IndexOutOfRange(f"rows {begin} to {end} lie outside a tensor of {meta.shape[0]}")
        if begin >= end:
            raise Error(f"a slice needs begin < end, not {begin} and {end}")
        logical = meta.logical_shape if meta.is_tiled else None
        sliced = replace(
            meta,
            shape=(end - begin, *meta.shape[1:]),
            offset=meta.offset + begin * meta.steps[0] * meta.dtype.itemsize,
            logical_shape=(end - begin, *logical[1:]) if logical else None,
        )
        return DenseTensor(holder, sliced)

    def _allocated(self) -> UntypedStorage:
        if self._holder is None:
            raise Error("the tensor has no memory yet", hint="copy something into it")
        _check_room(self._holder, self._meta)  # PyTorch may have resized the holder
        return self._holder

    def __repr__(self) -> str:
        return f"DenseTensor({self._meta})"


def check_plain(tensor: object) -> None:
    is_dense = (
        isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
    )
    if not is_dense:
        raise Error("expected a dense torch tensor whose memory holds its values")


def _view_of(holder: UntypedStorage, meta: TensorMeta) -> Tensor:
    view = torch.empty(0, dtype=meta.dtype, device=holder.device)
    return view.set_(holder, meta.offset // meta.dtype.itemsize, meta.shape, meta.steps)


def _has_tiled_rows(format: str | Tiling) -> bool:
    if isinstance(format, Tiling):
        return format.pieces[0] != Piece(0)
    return format.startswith("FRACTAL")


def _check_room(holder: UntypedStorage, meta: TensorMeta) -> None:
    if meta.end > holder.nbytes():
        message = f"{meta} needs {meta.end} bytes, but the holder has {holder.nbytes()}"
        raise Error(message, hint="copy it into a new tensor")
