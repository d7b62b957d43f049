"""Layouts against NumPy's pad, reshape and transpose, on seeded random tilings."""

import random

import numpy as np
import pytest

from transroad.support.dtypes import DType
from transroad.support.index import var
from transroad.support.layout import Piece, Strides, TensorSpec, Tiling


def random_spec(rng):
    shape = tuple(rng.randint(1, 7) for _ in range(rng.randint(1, 3)))
    pieces = []
    for axis in range(len(shape)):
        tile = rng.choice([1, 1, 2, 4])
        pieces += [Piece(axis, tile), Piece(axis, tile, True)] if tile > 1 else [Piece(axis)]
    rng.shuffle(pieces)
    return TensorSpec(DType.int32, shape, Tiling(tuple(pieces)))


def packed(array, tiling):
    in_order = sorted(tiling.pieces, key=lambda piece: (piece.axis, piece.is_inner))
    tiles = [piece.tile for piece in in_order if not piece.is_inner]
    padded = np.pad(array, [(0, -n % tile) for n, tile in zip(array.shape, tiles, strict=True)])
    split = [p.tile if p.is_inner else padded.shape[p.axis] // p.tile for p in in_order]
    return padded.reshape(split).transpose([*map(in_order.index, tiling.pieces)])


@pytest.mark.parametrize("seed", range(3))
def test_offsets_find_the_elements_of_a_packed_array(seed):
    rng = random.Random(seed)
    for spec in (random_spec(rng) for _ in range(30)):
        array = np.arange(1, spec.numel + 1).reshape(spec.shape)
        storage = packed(array, spec.tiling)
        assert spec.tiling.fits(spec.rank)
        assert (spec.physical_shape, spec.nbytes) == (storage.shape, 4 * storage.size)
        assert spec.is_padded == (storage.size > array.size)
        offsets = [spec.offset(at) for at in np.ndindex(spec.shape)]
        assert np.array_equal(storage.ravel()[offsets], array.ravel()), spec


def test_renumbering_describes_the_same_bytes_of_a_transposed_tensor():
    rng = random.Random(0)
    for spec in (random_spec(rng) for _ in range(30)):
        tiling = spec.tiling.renumbered(range(spec.rank)[::-1])
        transposed = TensorSpec(spec.dtype, spec.shape[::-1], tiling)
        assert all(transposed.offset(at[::-1]) == spec.offset(at) for at in np.ndindex(spec.shape))


def test_strides_follow_the_order_of_the_axes():
    n = var("n")
    assert TensorSpec(DType.int8, (2, n, 5), Tiling.of_order([2, 0, 1])).strides == (n, 1, 2 * n)


def test_the_span_of_a_strided_tensor_includes_its_gaps():
    spans = [TensorSpec(DType.int8, (n, 4), Strides((10, 2))).span for n in (3, 0)]
    assert spans == [27, 0]


@pytest.mark.parametrize(
    ("layout", "is_plain"),
    [
        (Strides((4, 99, 1)), True),
        (Tiling.of_order([1, 0, 2]), True),
        (Strides((5, 4, 1)), False),
        (Tiling.of_order([2, 1, 0]), False),
    ],
)
def test_row_major_has_one_spelling(layout, is_plain):
    spec = TensorSpec(DType.int8, (3, 1, 4)).laid_out(layout)
    assert spec.layout == (None if is_plain else layout)


@pytest.mark.parametrize(
    "pieces",
    [
        (Piece(0),),
        (Piece(0), Piece(0)),
        (Piece(0), Piece(1, 4)),
        (Piece(0), Piece(1), Piece(1, 4, True)),
    ],
)
def test_a_tiling_places_each_axis_once(pieces):
    assert not Tiling(pieces).fits(2)
