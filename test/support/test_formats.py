"""Each named format against the recipe that defines it."""

import numpy as np
import pytest

from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.formats import FORMATS, named_tiling
from transroad.support.layout import TensorSpec

# The logical shape, the shape padded and split into tiles, and the order of those pieces.
RECIPES = {
    "ND": ((2, 3), (2, 3), (0, 1)),
    "NCHW": ((2, 3, 4, 5), (2, 3, 4, 5), (0, 1, 2, 3)),
    "NHWC": ((2, 3, 4, 5), (2, 3, 4, 5), (0, 2, 3, 1)),
    "HWCN": ((2, 3, 4, 5), (2, 3, 4, 5), (2, 3, 1, 0)),
    "CHWN": ((2, 3, 4, 5), (2, 3, 4, 5), (1, 2, 3, 0)),
    "NCDHW": ((2, 3, 2, 4, 5), (2, 3, 2, 4, 5), (0, 1, 2, 3, 4)),
    "NDHWC": ((2, 3, 2, 4, 5), (2, 3, 2, 4, 5), (0, 2, 3, 4, 1)),
    "DHWCN": ((2, 3, 2, 4, 5), (2, 3, 2, 4, 5), (2, 3, 4, 1, 0)),
    "NC1HWC0": ((2, 17, 2, 3), (2, 2, 16, 2, 3), (0, 1, 3, 4, 2)),
    "NDC1HWC0": ((2, 17, 2, 2, 3), (2, 2, 16, 2, 2, 3), (0, 3, 1, 4, 5, 2)),
    "FRACTAL_Z": ((18, 17, 2, 3), (2, 16, 2, 16, 2, 3), (2, 4, 5, 0, 1, 3)),
    "FRACTAL_Z_3D": ((18, 17, 2, 1, 2), (2, 16, 2, 16, 2, 1, 2), (4, 2, 5, 6, 0, 1, 3)),
    "FRACTAL_NZ": ((2, 17, 35), (2, 2, 16, 3, 16), (0, 3, 1, 2, 4)),
    "FRACTAL_ZZ": ((2, 17, 35), (2, 2, 16, 3, 16), (0, 1, 3, 2, 4)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_elements_lie_where_the_recipe_puts_them(name):
    shape, split, order = RECIPES[name]
    spec = TensorSpec(DType.float32, shape, named_tiling(name, len(shape), DType.float32))
    stored = np.arange(np.prod(split)).reshape([split[axis] for axis in order])
    padded = [n + -n % 16 if n > 16 else n for n in shape]
    offsets = stored.transpose(np.argsort(order)).reshape(padded)
    assert spec.physical_shape == stored.shape
    assert all(spec.offset(at) == offsets[at] for at in np.ndindex(shape))


@pytest.mark.parametrize(
    ("name", "tile"), [("FRACTAL_Z", (16, 32)), ("FRACTAL_NZ", (16, 32)), ("FRACTAL_ZZ", (32, 32))]
)
def test_one_byte_elements_come_32_to_a_channel_tile(name, tile):
    spec = TensorSpec(DType.int8, (3, 3, 3, 3), named_tiling(name, 4, DType.int8))
    assert spec.physical_shape[-2:] == tile


@pytest.mark.parametrize(
    ("name", "rank", "message"),
    [
        ("NHWC", 5, "needs a tensor of rank 4, not 5"),
        ("FRACTAL_NZ", 1, "rank 2 or more, not 1"),
        ("FRACTAL_N", 2, "did you mean"),
    ],
)
def test_a_name_that_does_not_fit_is_an_error(name, rank, message):
    with pytest.raises(Error, match=message):
        named_tiling(name, rank, DType.float32)
