"""A dense tensor: an allocation that others may share, and what its bytes mean."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from operator import index

import torch
from torch import Tensor, UntypedStorage

from transroad.support.errors import Error, IndexOutOfRange, unknown
from transroad.support.formats import FORMATS


@dataclass(frozen=True)
class TensorMeta:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None
    """In elements. None is row-major."""
    offset: int = 0
    """In bytes."""
    format: str = "ND"
    """What the axes of `shape` are."""

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or not isinstance(self.strides, tuple | None):
            raise Error(f"shape and strides must be tuples, in {self}")
        numbers = (*self.shape, *(self.strides or ()), self.offset)
        if not isinstance(self.dtype, torch.dtype):
            raise Error(f"{self.dtype!r} is not a torch dtype")
        if not all(isinstance(n, int) and n >= 0 for n in numbers):
            raise Error(f"sizes, strides and offset must be integers from 0 up, in {self}")
        if len(self.steps) != len(self.shape) or self.offset % self.dtype.itemsize:
            raise Error(f"expected a stride for each axis, and an aligned offset, in {self}")
        if not isinstance(self.format, str) or self.format not in FORMATS:
            raise unknown("format", self.format, FORMATS)

    @property
    def steps(self) -> tuple[int, ...]:
        if self.strides is not None:
            return self.strides
        return tuple(prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def end(self) -> int:
        """How many bytes a holder needs."""
        last = sum((n - 1) * step for n, step in zip(self.shape, self.steps, strict=True))
        return 0 if 0 in self.shape else self.offset + (last + 1) * self.dtype.itemsize


class DenseTensor:
    def __init__(self, holder: UntypedStorage | None, meta: TensorMeta):
        """Without a holder, it is not allocated yet."""
        self.reset(holder, meta)

    def reset(self, holder: UntypedStorage | None, meta: TensorMeta) -> None:
        if not isinstance(meta, TensorMeta) or not isinstance(holder, UntypedStorage | None):
            raise Error("a DenseTensor takes an UntypedStorage or None, and a TensorMeta")
        if holder is not None and meta.end > holder.nbytes():
            message = f"{meta} needs {meta.end} bytes, but the holder has {holder.nbytes()}"
            raise Error(message, hint="copy it into a new tensor")
        self._holder, self._meta = holder, meta

    @staticmethod
    def from_torch(tensor: Tensor, format: str = "ND") -> DenseTensor:
        """Shares the memory of `tensor`."""
        is_plain = (
            isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested
        )
        if not is_plain or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized:
            raise Error("expected a dense torch tensor whose memory holds its values")
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset()) * tensor.itemsize
        strides = None if tensor.is_contiguous() else tensor.stride()
        meta = TensorMeta(tensor.dtype, shape, strides, offset, format)
        return DenseTensor(tensor.untyped_storage(), meta)

    def to_torch(self) -> Tensor:
        """Shares this tensor's memory."""
        holder, meta = self._allocated(), self._meta
        view = torch.empty(0, dtype=meta.dtype, device=holder.device)
        return view.set_(holder, meta.offset // meta.dtype.itemsize, meta.shape, meta.steps)

    @property
    def holder(self) -> UntypedStorage | None:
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
        if not meta.shape or meta.format.startswith("FRACTAL"):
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
        offset = meta.offset + begin * meta.steps[0] * meta.dtype.itemsize
        return DenseTensor(
            holder, replace(meta, shape=(end - begin, *meta.shape[1:]), offset=offset)
        )

    def _allocated(self) -> UntypedStorage:
        if self._holder is None:
            raise Error("the tensor has no memory yet", hint="copy something into it")
        self.reset(self._holder, self._meta)  # PyTorch may have resized the holder
        return self._holder

    def __repr__(self) -> str:
        return f"DenseTensor({self._meta})"
