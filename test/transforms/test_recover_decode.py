"""Each way to write a dequantization becomes a `ge.decode` that gives the very same floats."""

import pytest
import torch

from helpers.engines import AfterPasses, Comparison
from helpers.graphs import Graph
from helpers.quantized import exactly_quantized
from transroad.dialects import ge
from transroad.dialects.ge.compositions import take
from transroad.support.dtypes import DType
from transroad.transforms.simplification.canonicalize import Canonicalize
from transroad.transforms.simplification.recover import Recover

F32, BF16 = DType.float32, DType.bfloat16


def grouped(q, s, z):
    steps = q.reshape([6, 3, 4]).cast(F32) - z(6, 3, 1).cast(F32)
    return (steps * s(6, 3, 1)).reshape([6, 12])


def rounded_at_each_step(q, s, z):
    steps = (q.reshape([6, 3, 4]).cast(F32) - z(6, 3, 1).cast(F32)).cast(BF16)
    return (steps.cast(F32) * s(6, 3, 1).cast(BF16).cast(F32)).cast(BF16).reshape([6, 12])


FORMS = {
    "grouped": grouped,
    "rounded_at_the_end": lambda *parts: grouped(*parts).cast(DType.float16),
    "rounded_at_each_step": rounded_at_each_step,
    "in_bfloat16": lambda q, s, z: (q.cast(BF16) - z(6, 1).cast(BF16)) * s(6, 1).cast(BF16),
    "one_scale": lambda q, s, z: s() * q.cast(F32),
    "one_zero_point": lambda q, s, z: (q.cast(F32) - 3.5) * s(6, 1),
    "along_columns": lambda q, s, z: (q.cast(F32) - z(12).cast(F32)) * s(12),
    "transposed": lambda q, s, z: q.T.cast(F32) * s(6),
    "tiles": lambda q, s, z: (q.cast(F32).reshape([2, 3, 3, 4]) * s(2, 1, 3, 1)).reshape([6, 12]),
    "repeated": lambda q, s, z: q.cast(F32) * s(6, 3, 1).broadcast([6, 3, 4]).reshape([6, 12]),
    "in_int32": lambda q, s, z: (q.cast(DType.int32) - z(6, 1).cast(DType.int32)).cast(F32) * s(),
    "wrapping": lambda q, s, z: (q - z(6, 1)).cast(F32) * s(6, 1),
}


def fill(spec, shape):
    return torch.randn(shape) if spec.dtype.is_float else exactly_quantized(spec, shape)


@pytest.mark.parametrize("dtype", [DType.int8, DType.uint8])
@pytest.mark.parametrize("form", FORMS)
def test_rows_that_are_looked_up_keep_their_bits(form, dtype):
    torch.manual_seed(0)
    graph = Graph()
    codes = graph.tensor(6, 12, dtype=dtype)
    weight = FORMS[form](codes, graph.tensor, lambda *shape: graph.tensor(*shape, dtype=dtype))
    picks = graph.tensor(20, dtype=DType.uint8).map(ge.RemOp, 6)
    module = graph.finish(take(weight, 0, picks))
    comparison = Comparison(module, AfterPasses([Canonicalize(), Recover()]))
    names = [op.name for op in comparison.loaded.modules[0].walk()]
    assert names.count("ge.decode") == 1 and "ge.mul" not in names
    comparison.check(fill, tolerance=0)


def test_a_rounded_weight_stays_rounded_where_it_is_widened_again():
    torch.manual_seed(0)
    graph = Graph()
    codes = graph.variable("codes", DType.int8, (6, 12)).read()
    module = graph.finish((codes.cast(F32) * graph.tensor(6, 1)).cast(BF16).cast(F32))
    Comparison(module, AfterPasses([Canonicalize(), Recover()])).check(fill, tolerance=0)
