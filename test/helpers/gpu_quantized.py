"""Products with codes and with int8 for the Triton engine, and the kernels that they become."""

import torch

from helpers.graphs import Graph
from helpers.quantized import decoded_weight, exactly_quantized
from transroad.dialects import ge, kernel
from transroad.dialects.attributes import SizesAttr
from transroad.support.dtypes import DType
from transroad.support.layout import TensorSpec
from transroad.support.target import SM90
from transroad.transforms.driver import retype
from transroad.transforms.pipeline import graph_passes, lowering_passes
from transroad.transforms.running import run_passes

INT8, INT4, FP8 = ("int8", 64, 0), ("uint4", 32, 8), ("fp8", 1 << 13, 0)
"""The format, group and zero point that each `precision` gives."""


def linear(rows, columns, depth, form, dtype=DType.float32, rounds=True, gelu=False, **options):
    """With `gelu`, a residual is added too."""
    graph, (format, group, zero_point) = Graph(), form
    group = min(group, depth + -depth % 32)
    weight = decoded_weight(graph, columns, depth, format, group, zero_point, rounds, **options)
    weight = weight.builder.wrap(retype(weight.ssa, TensorSpec(dtype, weight.shape)))
    y = graph.tensor(rows, depth, dtype=dtype) @ weight.T
    y += graph.tensor(columns, dtype=dtype)
    if gelu:
        y = y * (y.map(ge.ErfOp) + 1) + graph.tensor(rows, columns, dtype=dtype)
    return graph.finish(y)


def integer_linear(rows, columns, depth):
    graph = Graph()
    x = graph.tensor(rows, depth, dtype=DType.int8)
    return graph.finish(x @ graph.variable("weight", DType.int8, (depth, columns)).read())


def integer_convolution(images, channels, outputs, side, groups=1):
    """3 x 3, and padded."""
    graph = Graph()
    x = graph.tensor(images, channels, side, side, dtype=DType.int8)
    weight = graph.variable("weight", DType.int8, (outputs, channels // groups, 3, 3)).read()
    result, ones = TensorSpec(DType.int32, (images, outputs, side, side)), SizesAttr((1, 1))
    steps = {"strides": ones, "padding": ones, "dilations": ones}
    return graph.finish(x.builder.emit(ge.ConvolutionOp, [x, weight], result, **steps))


def random_codes(spec, shape):
    """A fill, with normal floats."""
    return torch.randn(shape) if spec.dtype.is_float else exactly_quantized(spec, shape)


def tolerance(form, dtype=DType.float32, rounds=True):
    """Two planes of int8 keep about 16 bits of an activation, and two of fp8 about 8."""
    if dtype is not DType.float32:
        return 1e-2
    return 1e-5 if not rounds else 3e-3 if form[0] == "fp8" else 5e-5


def contractions(module):
    return [x for x in kernel.kernels(module).values() if x.kind == "contraction"]


def lowered(module, target=SM90):
    """The module's one contraction. Nothing is allocated."""
    run_passes(module, [*graph_passes(target), *lowering_passes(target)])
    (function,) = contractions(module)
    return function
