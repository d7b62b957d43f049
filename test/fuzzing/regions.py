"""Nested branches and loops that assign variables, and sizes from data, beside the reference."""

import torch

from helpers.engines import Comparison, small_integers
from helpers.region_graphs import region_graph
from transroad.dialects import ge

SCALE = 8
"""Small weights keep a loop from amplifying rounding errors."""


def fill(spec, shape):
    return small_integers(spec, shape) / (SCALE if spec.dtype.is_float else 1)


def check(seed):
    torch.manual_seed(seed)
    module, engine = region_graph(seed), "triton" if seed % 25 == 1 else "native"
    comparison = Comparison(module, engine)
    for _ in range(3):
        comparison.check(fill, tolerance=1e-4)
    kinds = {op.name for op in module.walk() if isinstance(op, ge.ControlOp | ge.BindOp)}
    return [engine, *kinds]
