"""ONNX's element types and stored tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from transroad.frontends.onnx.formats import FORMATS, Format
from transroad.support.dtypes import DType
from transroad.support.errors import Error

ElementType: TypeAlias = DType | Format

_SPELLINGS = {DType.float32: "FLOAT", DType.float64: "DOUBLE"}
CODES: Mapping[DType, int] = MappingProxyType(
    {dtype: getattr(TensorProto, _SPELLINGS.get(dtype, dtype.name.upper())) for dtype in DType}
)
_TYPES: Mapping[int, ElementType] = {**{code: dtype for dtype, code in CODES.items()}, **FORMATS}


@dataclass(frozen=True)
class Packing:
    """How a tensor in a `Format` is kept: as its carrier, or else packed from a byte's low bits."""

    format: Format
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: TensorProto) -> "Packing | None":
        format = FORMATS.get(tensor.data_type)
        return Packing(format, tuple(tensor.dims)) if format else None

    @property
    def has_rows(self) -> bool:
        """Whether each row starts a byte. If not, the bytes are a vector."""
        return bool(self.shape) and self.shape[-1] * self.format.bits % 8 == 0

    def read(self, tensor: TensorProto, model: Path | None) -> NDArray[Any]:
        bits = self.format.bits
        if bits > 8:
            return read_tensor(tensor, model).view(self.format.carrier.name)
        packed = TensorProto()
        packed.CopyFrom(tensor)
        packed.data_type = TensorProto.UINT8
        if bits < 8 and min(self.shape, default=0) >= 0:
            *outer, length = self.shape if self.has_rows else [prod(self.shape)]
            packed.dims[:] = [*outer, (length * bits + 7) // 8]
        return read_tensor(packed, model)

    def unpacked(self, stored: NDArray[Any]) -> NDArray[Any]:
        """The carrier, from what `read` gives."""
        if (spare := 8 - self.format.bits) <= 0:
            return stored
        shifts = range(spare, -1, -self.format.bits)
        at_the_top = np.stack([stored << x for x in shifts], -1).view(self.format.carrier.name)
        return np.resize(at_the_top >> spare, self.shape)


def any_type(code: int) -> ElementType:
    if code not in _TYPES:
        is_named = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if is_named else f"type {code}"
        hint = f"convert them to one of {', '.join(map(str, DType))}"
        raise Error(f"{name} tensors are not supported", hint=hint)
    return _TYPES[code]


def element_type(code: int) -> DType:
    """For an operator that can make only what the IR has a dtype for."""
    if isinstance(type := any_type(code), Format):
        raise Error(f"it cannot give {type} tensors", hint="make another type, and cast that")
    return type


def code_of(type: ElementType) -> int:
    return next(code for code, x in _TYPES.items() if x == type)


def read_tensor(tensor: TensorProto, model: Path | None) -> NDArray[Any]:
    """`model` is the file that it came from, beside which external data lies."""
    any_type(tensor.data_type)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            return _external(tensor, model)
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return numpy_helper.to_array(tensor)
    except (OSError, ValueError, TypeError, OverflowError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        hint = "export the model again, and keep its data files beside it"
        raise Error(f"cannot read the tensor {tensor.name!r}: {reason}", hint=hint) from None


def _external(tensor: TensorProto, model: Path | None) -> NDArray[Any]:
    if model is None:
        message = f"the tensor {tensor.name!r} lies in a file, and this model has no folder"
        raise Error(message, hint="give the model's path, or load it with its external data")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    path = (model.parent / location).resolve()
    # In a download cache the model and its data are both links, into one other folder.
    is_beside = any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent)))
    if location.is_absolute() or ".." in location.parts or not is_beside:
        message = (
            f"the tensor {tensor.name!r} lies in {str(location)!r}, outside the model's folder"
        )
        raise Error(message, hint="move its file beside the model, and name it so there")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    count = int(np.prod(tensor.dims, dtype=object))
    offset = int(entries.get("offset", 0))
    if not path.is_file():
        raise ValueError(f"there is no file {str(location)!r}")
    if int(entries.get("length", size := count * dtype.itemsize)) != size:
        raise ValueError(f"its shape takes {size} bytes, not {entries['length']}")
    if min(offset, *tensor.dims, 0) < 0 or offset + size > path.stat().st_size:
        raise ValueError(f"{str(location)!r} is too short")
    return np.fromfile(path, dtype, count, offset=offset).reshape(tensor.dims)
