"""`interpolate` and `grid_sample`, where PyTorch's decompositions differ from its kernels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import transroad
from helpers.sessions import Model


def assert_as_eager(function, *inputs):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="transroad", options={"strict": True})
    model = Model(lambda _, *args: function(*args))
    for run in (compiled, transroad.Session(strict=True).add_graph(model)):
        for each in inputs:
            torch.testing.assert_close(run(*each), function(*each), equal_nan=True)


@pytest.mark.parametrize(
    ("mode", "factors", "shapes"),
    [
        ("nearest", (2.2, 1.1), [(1, 2, 4, 7), (1, 2, 9, 12), (1, 2, 4, 130)]),
        ("nearest", (1.2,), [(1, 2, 4)]),
        ("nearest-exact", (1.2, 2.1), [(1, 2, 4, 7)]),
        ("linear", (1.2,), [(1, 2, 4), (1, 2, 11), (1, 2, 3)]),
        ("bilinear", (1.1, 2.0), [(1, 2, 7, 3)]),
        ("trilinear", (1.3, 0.5, 1.5), [(1, 2, 3, 4, 4)]),
        ("bicubic", (1.1, 2.1), [(1, 2, 7, 3)]),
    ],
)
def test_a_factor_that_keeps_or_doubles_a_size(mode, factors, shapes):
    resize = partial(F.interpolate, scale_factor=factors, mode=mode)
    assert_as_eager(lambda x: resize(x), *([torch.randn(shape)] for shape in shapes))


def test_a_mask_of_infinities_is_resized():
    mask = torch.zeros(1, 1, 8, 8)
    mask[..., 3:6, 3:6] = -torch.inf
    assert_as_eager(lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), [mask])


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.slow
def test_a_missing_first_pixel_stays_inside_the_image(mode):
    torch.manual_seed(0)
    x, grid = torch.randn(2, 2, 5, 6), 4 * torch.rand(2, 7, 7, 2) - 2
    x[0, 0, 0, 0] = torch.nan
    sample = partial(F.grid_sample, mode=mode, align_corners=False)
    assert_as_eager(lambda x, grid: sample(x, grid), [x, grid])
