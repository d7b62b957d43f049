"""Graphs with `ge.decode` and integer products, and inputs that they multiply exactly."""

import torch

from helpers.graphs import Graph
from transroad.dialects.ge.encoding import Parts, decode_rows
from transroad.support.dtypes import DType
from transroad.support.encoding import CodeFormat


def decoded_weight(graph, columns, depth, format, group, zero_point, rounds, is_variable=True):
    """`[columns, depth]`. With a `zero_point` of None, each group has one."""
    format, groups = CodeFormat(format), -(-depth // group)

    def part(name, dtype, *shape):
        if is_variable:
            return graph.variable(name, dtype, shape).read()
        return graph.tensor(*shape, dtype=dtype)

    codes = part("codes", format.dtype, columns, groups * group // format.per_byte)
    scales = part("scales", DType.bfloat16, columns, groups)
    if zero_point is None:
        zero_point = part("zero_points", DType.uint8, columns, groups)
    parts = Parts(codes, scales)
    return decode_rows(parts, zero_point, format, group, depth, DType.float32, rounds)


def decoded_product(rows, columns, depth, *form, **options):
    graph = Graph()
    x, bias = graph.tensor(rows, depth), graph.tensor(columns)
    return graph.finish(x @ decoded_weight(graph, columns, depth, *form, **options).T + bias)


def exactly_quantized(spec, shape):
    """A fill. Every 16 floats of a row hold 127 and no more, so rounding changes none."""
    if spec.dtype is DType.bfloat16:
        return torch.randn(shape)
    if spec.dtype.is_float:
        x = torch.randint(-127, 128, shape).float()
        x[..., ::16] = 127
        return x
    least, most = spec.dtype.limits
    x = torch.randint(least, most + 1, shape)
    return x.masked_fill(x & 127 == 127, 0) if spec.dtype is DType.uint8 else x  # fp8's NaN


def extremes(spec, shape):
    """A fill with the bytes whose products saturate 16 bits."""
    least, most = spec.dtype.limits
    return torch.where(torch.rand(shape) < 0.7, least, most)
