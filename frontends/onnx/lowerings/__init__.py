"""How ONNX's operators become `ge` ops. One that is not here runs as the body of its function.

An operator of another domain has that before its name, as in `com.microsoft.QGemm`.
A lowering takes a `Node` and then its inputs, None where one is left out. It returns a result or a
list of them. An ONNX sequence is a tuple of values.
"""

from types import MappingProxyType

from transroad.frontends.lowering import lowerings_of
from transroad.frontends.onnx.lowerings import (
    blockwise,
    contractions,
    control,
    creation,
    fused,
    fused_attention,
    fused_norms,
    grouped_attention,
    indexing,
    movement,
    norms,
    pointwise,
    qoperators,
    quantization,
    recurrent,
    reductions,
    resampling,
    rotary,
    sampling,
    selection,
    sequences,
    signal,
    softmax,
    vision,
    windows,
)

LOWERINGS = MappingProxyType(
    lowerings_of(
        blockwise,
        contractions,
        control,
        creation,
        fused,
        fused_attention,
        fused_norms,
        grouped_attention,
        indexing,
        movement,
        norms,
        pointwise,
        qoperators,
        quantization,
        recurrent,
        reductions,
        resampling,
        rotary,
        sampling,
        selection,
        sequences,
        signal,
        softmax,
        vision,
        windows,
    )
)
