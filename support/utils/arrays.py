"""NumPy arrays as callers pass them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from transroad.support.errors import InputError


def plain_array(value: object, what: str) -> NDArray[Any]:
    """`value` as an array that PyTorch can share: itself if possible, and otherwise a copy."""
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise InputError(f"{what} holds {array.dtype}", hint="convert it to numbers with astype")
    is_plain = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    if is_plain and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides):
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")
