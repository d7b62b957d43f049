import mmap

import pytest

from transroad.runtime.tensors.pages import SLAB_BYTES, SMALLEST_BYTES, Pages

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="Linux alone has them")


def test_tensors_outlive_their_neighbours_and_their_slab():
    pages, sizes = Pages(), [SMALLEST_BYTES + 1, SMALLEST_BYTES + 3, SLAB_BYTES + 5, SMALLEST_BYTES]
    tensors = [pages.zeros(size) for size in sizes]
    assert [len(tensor) for tensor in tensors] == sizes
    assert not any(tensor.any() for tensor in tensors)
    views = [tensor.fill_(7)[1:] for tensor in tensors[1:]]
    del pages, tensors
    assert all((view == 7).all() for view in views)


def test_small_tensors_take_ordinary_memory():
    assert Pages().zeros(SMALLEST_BYTES - 1) is None
