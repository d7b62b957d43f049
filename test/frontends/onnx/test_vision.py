"""Operators on images with symbolic sizes, against ONNX Runtime."""

import numpy as np
import pytest

import transroad
from helpers.onnx_models import assert_agree, parse_model, runtime


def noise(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def check(text, inputs, **weights):
    model = parse_model(text, 19, **weights)
    assert_agree(transroad.Session().add_graph(model), runtime(model), 1e-4, **inputs)


def test_overlapping_patches_are_summed():
    text = """g (float[n, 12, patches] x) => (y) {
        y = Col2Im<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]>(x, image, block) }"""
    check(text, {"x": noise(2, 12, 20)}, image=[7, 6], block=[3, 2])


def test_unpooling_puts_maxima_back():
    text = """g (float[n, 2, h, w] x) => (y) {
        best, at = MaxPool<kernel_shape=[2, 3], strides=[2, 3]>(x)
        y = MaxUnpool<kernel_shape=[2, 3], strides=[2, 3]>(best, at) }"""
    check(text, {"x": noise(2, 2, 4, 6)})


@pytest.mark.parametrize(("mode", "origin"), [("avg", "half_pixel"), ("max", "output_half_pixel")])
def test_boxes_may_leave_the_image(mode, origin):
    text = f"""g (float[2, 3, h, w] x, float[n, 4] boxes, int64[n] images) => (y) {{
        y = RoiAlign<mode="{mode}", coordinate_transformation_mode="{origin}", output_height=2,
            output_width=3, sampling_ratio=2, spatial_scale=0.5>(x, boxes, images) }}"""
    boxes = np.float32([[1, 2, 9, 7], [-9, -3, 30, 25], [4, 4, 4.5, 4.5]])
    check(text, {"x": noise(2, 3, 6, 7), "boxes": boxes, "images": np.array([1, 0, 1])})


def test_a_deformable_convolution_has_groups_of_both_kinds():
    text = """g (float[n, 6, 5, 6] x, float[n, 36, 3, 4] at, float[n, 18, 3, 4] mask) => (y) {
        y = DeformConv<group=2, offset_group=3, strides=[2, 1], dilations=[1, 2],
            pads=[1, 0, 1, 0]>(x, w, at, b, mask) }"""
    inputs = {"x": noise(2, 6, 5, 6), "at": noise(2, 36, 3, 4), "mask": noise(2, 18, 3, 4)}
    check(text, inputs, w=noise(4, 3, 3, 2), b=noise(4))
