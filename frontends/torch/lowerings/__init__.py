"""The table of lowerings: how each ATen operator is written in ge.

A lowering takes a `Call` and then every argument of the operator's schema, in order. Tensors come
as `Value`s and symbolic sizes as `Expr`s; any other symbolic number comes as a 0-d `Value`. It
returns a value for each result, or raises `Unsupported`.

In an operator's name, the namespace `aten` and the overload `default` go without saying.
"""

from types import MappingProxyType

from transroad.frontends.lowering import lowerings_of
from transroad.frontends.torch.lowerings import (
    contractions,
    convolution,
    creation,
    experts,
    indexing,
    movement,
    pointwise,
    pooling,
    quantized,
    recurrent,
    reductions,
    sampling,
    scans,
    scattering,
    selection,
    sorting,
)


def _full_name(name: str) -> str:
    name = name if name.startswith(("prims.", "transformers.", "transroad.")) else f"aten.{name}"
    return name if name.count(".") == 2 else f"{name}.default"


_DECLARED = lowerings_of(
    contractions,
    convolution,
    creation,
    experts,
    pooling,
    indexing,
    movement,
    pointwise,
    quantized,
    recurrent,
    reductions,
    sampling,
    scans,
    scattering,
    selection,
    sorting,
)
LOWERINGS = MappingProxyType({_full_name(name): x for name, x in _DECLARED.items()})
