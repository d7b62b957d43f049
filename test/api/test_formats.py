"""`transroad.transdata`, beside recipes in NumPy and GraphEngine's own test vectors."""

import json
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
import torch

import transroad
from helpers.engines import ENGINES

VECTORS = Path(__file__).parents[3] / "shared/data/format_vectors.json"

IMAGES = ("ND", "NCHW", "NHWC", "HWCN", "CHWN", "NC1HWC0", "FRACTAL_Z")
VOLUMES = ("ND", "NCDHW", "NDHWC", "DHWCN", "NDC1HWC0", "FRACTAL_Z_3D")
MATRICES = ("ND", "FRACTAL_NZ", "FRACTAL_ZZ")
FAMILIES = (IMAGES, (17, 35, 2, 3)), (VOLUMES, (17, 35, 2, 1, 3)), (MATRICES, (2, 17, 35))


def split(x, axis, tile):
    """One axis as two: the number of a tile, and a place in it."""
    axis %= x.ndim
    x = np.pad(x, [(0, -n % tile if a == axis else 0) for a, n in enumerate(x.shape)])
    return x.reshape(*x.shape[:axis], -1, tile, *x.shape[axis + 1 :])


def recipe(x, name):
    """From the axes N, C, (D,) H, W, or from a batch of matrices."""
    c0 = 32 if x.itemsize == 1 else 16
    match name:
        case "ND":
            return x
        case "NC1HWC0":
            return np.einsum("nckhw->nchwk", split(x, 1, c0))
        case "NDC1HWC0":
            return np.einsum("nckdhw->ndchwk", split(x, 1, c0))
        case "FRACTAL_Z" | "FRACTAL_Z_3D":
            tiles = split(split(x if x.ndim == 5 else x[:, :, None], 1, c0), 0, 16)
            return np.einsum("nmckdhw->dchwnmk", tiles).reshape(-1, len(tiles), 16, c0)
        case "FRACTAL_NZ":
            return np.einsum("...iajb->...jiab", split(split(x, -2, 16), -1, c0))
        case "FRACTAL_ZZ":
            return np.einsum("...iajb->...ijab", split(split(x, -2, c0), -1, c0))
    return np.einsum(f"{'NCHW' if x.ndim == 4 else 'NCDHW'}->{name}", x)


def assert_converts(given, expected, source, destination, shape, engine=("native", "cpu")):
    name, place = engine
    shape = shape if "0" in source or "FRACTAL" in source else None
    tensor = torch.from_numpy(given).to(place)
    found = transroad.transdata(tensor, source, destination, shape, engine=name).cpu().numpy()
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def check_pair(source, destination, shape, dtype, engine):
    """On random bits, so NaNs of many payloads are among the floats."""
    bits = np.random.default_rng(0).bytes(np.prod(shape) * np.dtype(dtype).itemsize)
    x = np.frombuffer(bits, dtype).reshape(shape).copy()
    given, expected = recipe(x, source), recipe(x, destination)
    shape = shape if "0" in destination or "FRACTAL" in destination else expected.shape
    assert_converts(given, expected, source, destination, shape, engine)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("names", "shape"), FAMILIES, ids=["images", "volumes", "matrices"])
def test_every_pair_that_fits(names, shape, engine):
    dtypes = np.uint8, np.float16, np.float32, np.int64, np.float16
    is_interpreted = engine == ("triton", "cpu")  # which is slow, so each format stands once a side
    pairs = pairwise([*names, names[0]]) if is_interpreted else product(names, names)
    for number, pair in enumerate(pairs):
        check_pair(*pair, shape, dtypes[number % len(dtypes)], engine)


@pytest.mark.parametrize("name", MATRICES)
def test_matrices_of_single_bytes_have_wider_tiles(name):
    check_pair("ND", name, (17, 35), np.int8, ("native", "cpu"))


def test_matrix_formats_tile_the_last_axes_as_they_stand():
    x = np.arange(2 * 3 * 17 * 5, dtype=np.int32).reshape(2, 3, 17, 5)
    assert_converts(x, recipe(x, "FRACTAL_NZ"), "NHWC", "FRACTAL_NZ", None)
    assert_converts(recipe(x, "FRACTAL_ZZ"), x, "FRACTAL_ZZ", "HWCN", x.shape)


def test_a_vector_is_one_row():
    x = np.arange(17, dtype=np.float32)
    assert_converts(x, recipe(x[None], "FRACTAL_NZ"), "ND", "FRACTAL_NZ", None)
    assert_converts(recipe(x[None], "FRACTAL_ZZ"), x, "FRACTAL_ZZ", "ND", x.shape)


def test_what_the_source_has_as_padding_is_dropped():
    packed = torch.ones(1, 1, 1, 1, 16)
    assert transroad.transdata(packed, "NC1HWC0", "NC1HWC0", shape=(1, 3, 1, 1)).sum() == 3


def test_no_elements():
    assert transroad.transdata(torch.ones(0, 3, 2, 2), "NCHW", "NC1HWC0").shape == (0, 1, 2, 2, 16)


@pytest.mark.skipif(not VECTORS.exists(), reason="needs GraphEngine's vectors")
@pytest.mark.parametrize("engine", ENGINES)
def test_vectors_of_graph_engine(engine):
    for case in json.loads(VECTORS.read_text()):
        given, expected = (
            np.array(case[side], case["dtype"]).reshape(case[f"{side}_shape"])
            for side in ("src", "dst")
        )
        formats = case["src_format"], case["dst_format"]
        assert_converts(given, expected, *formats, expected.shape, engine)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], "ND", "ND"), "takes a dense tensor"),
        ((torch.ones(2), "ND", "FRACTAL_ZN"), "did you mean"),
        ((torch.ones(2, 2), "NCHW", "NHWC"), "rank 4, not 2"),
        ((torch.ones(1, 1, 1, 1), "NCHW", "NDC1HWC0"), "rank 5, not 4"),
        ((torch.ones(2, dtype=torch.complex64), "ND", "FRACTAL_NZ"), "not supported"),
        ((torch.ones(1, 1, 2, 2, 16), "NC1HWC0", "NCHW"), "hides the tensor's own sizes"),
        ((torch.ones(1, 1, 2, 2, 16), "NC1HWC0", "NCHW", (1, 17, 2, 2)), r"is \[1, 2, 2, 2, 16\]"),
        ((torch.ones(1, 1, 2, 2, 16), "NC1HWC0", "NCHW", (1, -3, 2, 2)), "sequence of sizes"),
        ((torch.ones(1, 3, 2, 2), "NCHW", "NHWC", (4, 3)), "omit shape"),
        ((torch.ones(2), "ND", "ND", None, ["native"]), "an engine's name"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(transroad.Error, match=message):
        transroad.transdata(*arguments)
