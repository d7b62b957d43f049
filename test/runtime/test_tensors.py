import pytest
import torch

from transroad.runtime.tensors.forms import TORCH_DTYPES, dtype_of, empty
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.formats import named_tiling
from transroad.support.index import var
from transroad.support.layout import Strides, TensorSpec, Tiling


@pytest.mark.parametrize("dtype", DType)
def test_dtypes_correspond(dtype):
    tensor = torch.empty(1, dtype=TORCH_DTYPES[dtype])
    assert (dtype_of(tensor), tensor.itemsize) == (dtype, dtype.itemsize)


def test_an_unsupported_dtype_is_an_error():
    with pytest.raises(Error, match="complex64 is not supported"):
        dtype_of(torch.empty(1, dtype=torch.complex64))


@pytest.mark.parametrize(
    ("layout", "strides"),
    [(None, (3, 1)), (Tiling.of_order([1, 0]), (1, 5)), (Strides((2, 2 * var("n"))), (2, 10))],
)
def test_storage_without_tiles_has_the_logical_shape(layout, strides):
    tensor = empty(TensorSpec(DType.int8, (var("n"), 3), layout), {"n": 5}, "cpu")
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((5, 3), strides, torch.int8)


def test_storage_with_tiles_has_the_physical_shape_and_zeros_for_padding():
    tiling = named_tiling("FRACTAL_NZ", 2, DType.float32)
    tensor = empty(TensorSpec(DType.float32, (17, 40), tiling), {}, "cpu")
    assert torch.equal(tensor, torch.zeros(3, 2, 16, 16))
