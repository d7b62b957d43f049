"""Winograd's method, and the kernels for its transforms, against the reference engine."""

import pytest
import torch

from helpers.engines import ENGINES, AfterPasses, Comparison, small_integers
from transroad import GraphBuilder
from transroad.dialects import ge, kernel
from transroad.dialects.attributes import SizesAttr
from transroad.dialects.ge import compositions
from transroad.dialects.ge.convolving import convolve
from transroad.support.layout import TensorSpec
from transroad.transforms.algorithms.winograd import Winograd


def convolution(height=14, padding=1, is_variable=True, transposed=False):
    build = GraphBuilder()
    height = build.symbol("n", typical=14, least=1) if height is None else height
    x = build.input("x", torch.float32, (4, 72, height, 15))
    shape, grown = (88, 72, 3, 3), (2 - 2 * padding) * (1 if transposed else -1)
    w = (
        build.variable("w", torch.float32, shape).read()
        if is_variable
        else build.input("w", torch.float32, shape)
    )
    y = convolve(x, w, (4, 88, height + grown, 15 + grown), [[1], [padding], [1]], transposed)
    return build, y


@pytest.mark.parametrize("is_variable", [False, True])
@pytest.mark.parametrize(("padding", "transposed"), [(0, False), (2, False), (0, True), (1, True)])
def test_the_rewrite(is_variable, padding, transposed):
    build, y = convolution(14, padding, is_variable, transposed)
    comparison = Comparison(build.finish(y), AfterPasses([Winograd()]))
    assert "ge.mix" in {op.name for op in comparison.loaded.modules[0].walk()}
    comparison.check(tolerance=2e-5)


@pytest.mark.parametrize(("height", "is_variable"), [(14, True), (None, True), (15, False)])
def test_its_kernels_take_an_epilogue_and_any_size(height, is_variable):
    build, y = convolution(height, is_variable=is_variable)
    y = compositions.relu(y + build.input("residual", torch.float32, y.shape))
    comparison = Comparison(build.finish(y), winograd=True)
    assert len(kernel.kernels(comparison.loaded.modules[0])) == (4 if is_variable else 5)
    for size in (1, 6, 8) if height is None else (height,):
        comparison.check(tolerance=2e-5, n=size)


def test_without_the_option_sums_of_integers_are_exact():
    build, y = convolution()
    Comparison(build.finish(y)).check(small_integers, tolerance=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_mix_under_any_other_op(engine):
    build = GraphBuilder()
    x, weights = build.input("x", torch.float32, (5, 2, 4)), SizesAttr((1, -2, 0, 0, -1, 3))

    def mixed(x):
        spec = TensorSpec(x.dtype, (5, 3, 4))
        return build.emit(ge.MixOp, [x], spec, axes=SizesAttr((1,)), weights=weights)

    views = mixed(x).reshape([15, 4]).narrow(0, 0, 13), mixed(-x).reshape([4, 15]).narrow(1, 1, 7)
    comparison = Comparison(build.finish(*views, mixed(x * x).sum(1), mixed(abs(x)) @ x.T), *engine)
    comparison.check()
