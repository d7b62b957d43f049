"""The table of lowerings: how each ATen operator is written in ge.

A lowering takes a `Call` and then every argument of the operator's schema, in order. Tensors come
as `Value`s and symbolic sizes as `Expr`s; any other symbolic number comes as a 0-d `Value`. It
returns a value for each result, or raises `Unsupported`.
"""

from types import MappingProxyType

from transroad.frontends.torch.lowerings import (
    contractions,
    convolution,
    creation,
    dropout,
    indexing,
    movement,
    pointwise,
    pooling,
    reductions,
    scans,
    scattering,
    sorting,
)
from transroad.frontends.torch.lowerings.call import lowerings_of

LOWERINGS = MappingProxyType(
    lowerings_of(
        contractions,
        convolution,
        creation,
        dropout,
        pooling,
        indexing,
        movement,
        pointwise,
        reductions,
        scans,
        scattering,
        sorting,
    )
)
