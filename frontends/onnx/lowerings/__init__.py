"""How ONNX's operators become `ge` ops. One that is not here runs as the body of its function."""

from types import MappingProxyType

from transroad.frontends.onnx.lowerings import (
    contractions,
    control,
    creation,
    indexing,
    movement,
    norms,
    pointwise,
    quantization,
    recurrent,
    reductions,
    resampling,
    softmax,
    windows,
)
from transroad.frontends.onnx.lowerings.node import lowerings_of

LOWERINGS = MappingProxyType(
    lowerings_of(
        contractions,
        control,
        creation,
        indexing,
        movement,
        norms,
        pointwise,
        quantization,
        recurrent,
        reductions,
        resampling,
        softmax,
        windows,
    )
)
