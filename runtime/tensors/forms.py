"""PyTorch's tensors as the storage of ours."""

from collections.abc import Mapping, Sequence
from math import prod
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.formats import merged_shape
from transroad.support.index import evaluate
from transroad.support.layout import Piece, TensorSpec, Tiling

TORCH_DTYPES: Mapping[DType, torch.dtype] = MappingProxyType(
    {dtype: getattr(torch, dtype.name) for dtype in DType}
)
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


class OutOfMemory(Error, torch.OutOfMemoryError):
    """A tensor could not be allocated."""


def dtype_of(tensor: Tensor) -> DType:
    if tensor.dtype not in _DTYPES:
        known = ", ".join(map(str, DType))
        raise Error(f"{tensor.dtype} is not supported", hint=f"convert it to one of {known}")
    return _DTYPES[tensor.dtype]


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """As in PyTorch, an empty axis counts as one element."""
    return tuple(prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def empty(spec: TensorSpec, sizes: Mapping[str, int], place: torch.device | str) -> Tensor:
    """Storage for `spec`, whose symbols have the values `sizes`.

    Without tiles, it has the logical shape and the layout's strides. With tiles, it is contiguous
    in the shape of its format, and its padding holds zeros.
    """
    return Form.of_spec(spec, sizes, torch.device(place)).empty()


def tiled(tensor: Tensor, tiling: Tiling) -> Tensor:
    """A logical tensor in its outer shape, with zeros as padding."""
    pieces = _in_logical_order(tiling)
    tiles = [piece.tile for piece in pieces if not piece.is_inner]
    padded = tensor.new_zeros([n + -n % tile for n, tile in zip(tensor.shape, tiles, strict=True)])
    padded[tuple(map(slice, tensor.shape))] = tensor
    spec = TensorSpec(dtype_of(tensor), tuple(tensor.shape), tiling)
    split = padded.view([evaluate(piece.extent(spec.shape), {}) for piece in pieces])
    stored = split.permute([pieces.index(piece) for piece in tiling.pieces]).contiguous()
    return stored.view([evaluate(n, {}) for n in merged_shape(spec)])


def untiled(tensor: Tensor, tiling: Tiling, shape: Sequence[int]) -> Tensor:
    """The inverse of `tiled`."""
    pieces = _in_logical_order(tiling)
    tiles = [piece.tile for piece in pieces if not piece.is_inner]
    physical = tensor.reshape([evaluate(piece.extent(tuple(shape)), {}) for piece in tiling.pieces])
    split = physical.permute([tiling.pieces.index(piece) for piece in pieces])
    padded = split.reshape([n + -n % tile for n, tile in zip(shape, tiles, strict=True)])
    return padded[tuple(map(slice, shape))]


def _in_logical_order(tiling: Tiling) -> list[Piece]:
    return sorted(tiling.pieces, key=lambda piece: (piece.axis, piece.is_inner))


class Form(NamedTuple):
    """A `TensorSpec` in numbers, as PyTorch sees its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    place: torch.device
    strides: tuple[int, ...]
    is_padded: bool

    @staticmethod
    def of_spec(spec: TensorSpec, sizes: Mapping[str, int], place: torch.device) -> "Form":
        stored = TensorSpec(spec.dtype, merged_shape(spec)) if spec.is_tiled else spec
        shape = tuple(evaluate(n, sizes) for n in stored.shape)
        strides = tuple(evaluate(n, sizes) for n in stored.strides)
        return Form(TORCH_DTYPES[spec.dtype], shape, place, strides, spec.is_padded)

    @staticmethod
    def dense(dtype: torch.dtype, shape: Sequence[int], place: torch.device) -> "Form":
        return Form(dtype, tuple(shape), place, row_major_strides(shape), False)

    @property
    def outline(self) -> tuple[object, ...]:
        """The dtype, shape, device and strides that a tensor of this form reports."""
        return self.dtype, self.shape, self.place, self.strides

    @property
    def span_bytes(self) -> int:
        """From its first element to the end of its last."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    def empty(self) -> Tensor:
        try:
            tensor = torch.empty_strided(
                self.shape, self.strides, dtype=self.dtype, device=self.place
            )
        except (RuntimeError, TypeError) as error:
            if self.place.type != "cpu" and not isinstance(error, torch.OutOfMemoryError):
                raise
            message = f"there is no memory for {self.dtype}{list(self.shape)} on {self.place}"
            raise OutOfMemory(message, hint="check the shapes, or use a smaller batch") from error
        return tensor.zero_() if self.is_padded else tensor

    def copy_of(self, tensor: Tensor) -> Tensor:
        copy = self.empty()
        self.fill(copy, tensor)
        return copy

    def fill(self, destination: Tensor, source: Tensor) -> None:
        """Elements that this form repeats, by a stride of 0, are taken from their first place."""
        first = tuple(slice(None if stride else 1) for stride in self.strides)
        destination.detach()[first].copy_(source.detach()[first])

    def of(self, tensor: Tensor) -> Tensor:
        """`tensor` if its memory has this form, and a copy otherwise."""
        steps = zip(self.shape, self.strides, tensor.stride(), strict=True)
        fits = all(size == 1 or ours == theirs for size, ours, theirs in steps) or 0 in self.shape
        return tensor if fits and not tensor.is_neg() else self.copy_of(tensor)


def place_of(device: str | torch.device) -> torch.device:
    """A device that exists, spelt as its tensors report it."""
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (AssertionError, RuntimeError, TypeError) as error:
        reason = str(error).strip().splitlines()[0]
        raise Error(f"cannot use the device {device!r}: {reason}", hint='try "cpu"') from None
