import torch

from helpers.engines import Comparison, small_integers
from transroad import GraphBuilder
from transroad.support.layout import Tiling


def test_an_update_of_a_transposed_tensor():
    build = GraphBuilder()
    weight = build.mutable_input("w", torch.float32, (5, 7), Tiling.of_order([1, 0]))
    gradient = -build.input("x", torch.float32, (3, 5, 7)).sum(0).reshape(5, 7)
    peak = abs(gradient).max()
    weight.assign(weight.read() - gradient * peak)
    comparison = Comparison(build.finish(), "triton")
    comparison.check(small_integers, tolerance=0)
