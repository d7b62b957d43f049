"""Fake tensors as tensor specs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from transroad.frontends.torch.nodes import Unsupported
from transroad.frontends.torch.sizes import SympyShapeEnv
from transroad.support.dtypes import DType
from transroad.support.layout import Strides, TensorSpec, Tiling


def element_type(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in DType.__members__:
        raise Unsupported(f"{name} tensors are not supported")
    return DType[name]


@dataclass(frozen=True)
class Specs:
    """Describes the tensors of a graph that runs on `device`, and refuses any other."""

    sizes: SympyShapeEnv
    device: torch.device
    may_fall_back: bool = False
    """Whether an operator may be left to PyTorch just because that is faster."""

    def logical(self, tensor: object) -> TensorSpec:
        """The dtype and shape."""
        if not isinstance(tensor, Tensor):
            raise Unsupported(f"it works on a {type(tensor).__name__}, which is not a tensor")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            raise Unsupported("only plain strided tensors are supported")
        if tensor.device != self.device:
            raise Unsupported(f"a tensor is on {tensor.device}, and the graph on {self.device}")
        shape = tuple(map(self.sizes.of_extent, tensor.shape))
        return TensorSpec(element_type(tensor.dtype), shape)

    def is_host_scalar(self, value: object) -> bool:
        """Whether it is a 0-d CPU tensor, which PyTorch lets stand among those of any device."""
        is_scalar = isinstance(value, Tensor) and value.ndim == 0 and value.device.type == "cpu"
        return is_scalar and self.device.type != "cpu"

    def compact(self, tensor: Tensor) -> TensorSpec:
        """With its axes in the same order in memory, but with no gaps and no overlap."""
        spec = self.logical(tensor)
        strides = [self.sizes.hint(self.sizes.of_stride(n)) for n in tensor.stride()]
        order = sorted(range(spec.rank), key=lambda axis: (strides[axis] != 0, -strides[axis]))
        return spec.laid_out(Tiling.of_order(order))

    def exact(self, tensor: Tensor) -> TensorSpec:
        """With its very strides."""
        compact = self.compact(tensor)
        strides = tuple(map(self.sizes.of_stride, tensor.stride()))
        same = zip(compact.strides, strides, compact.shape, strict=True)
        is_compact = all(a == b or n == 1 for a, b, n in same)
        return compact if is_compact else compact.laid_out(Strides(strides))

    def is_compact(self, tensor: Tensor) -> bool:
        """Whether its elements fill its memory from the start."""
        offset = self.sizes.of_extent(tensor.storage_offset())
        return offset == 0 and not isinstance(self.exact(tensor).layout, Strides)
