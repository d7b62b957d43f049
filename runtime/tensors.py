"""PyTorch's tensors as the storage of ours."""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import evaluate
from transroad.support.layout import TensorSpec

TORCH_DTYPES: Mapping[DType, torch.dtype] = MappingProxyType(
    {dtype: getattr(torch, dtype.name) for dtype in DType}
)
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def dtype_of(tensor: Tensor) -> DType:
    if tensor.dtype not in _DTYPES:
        known = ", ".join(map(str, DType))
        raise Error(f"{tensor.dtype} is not supported", hint=f"convert it to one of {known}")
    return _DTYPES[tensor.dtype]


def empty(spec: TensorSpec, sizes: Mapping[str, int], place: torch.device | str) -> Tensor:
    """Storage for `spec`, whose symbols have the values `sizes`.

    Without tiles, it has the logical shape and the layout's strides. With tiles, it is contiguous
    in the physical shape, and its padding holds zeros.
    """
    dtype = TORCH_DTYPES[spec.dtype]
    if spec.is_tiled:
        allocate = torch.zeros if spec.is_padded else torch.empty
        return allocate(
            [evaluate(n, sizes) for n in spec.physical_shape], dtype=dtype, device=place
        )
    shape, strides = ([evaluate(n, sizes) for n in row] for row in (spec.shape, spec.strides))
    return torch.empty_strided(shape, strides, dtype=dtype, device=place)
