"""Keeps 16-bit arithmetic in float32 from one node to the next, as ONNX Runtime does on a CPU.

A norm or a softmax that is written as its parts would otherwise overflow in a square or a sum.
"""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.support.dtypes import DType

_STARTS = frozenset(
    {"Mul", "Pow", "Exp", "ReduceSum", "ReduceSumSquare", "ReduceMean", "ReduceL1", "ReduceL2"}
)
"""The operators whose results may not fit in 16 bits, or lose what the next one needs."""
_CONTINUES = frozenset(
    {"Add", "Sub", "Div", "Sum", "Mean", "Neg", "Abs", "Sqrt", "Reciprocal", "Log", "Max", "Min"}
    | {"Clip", "Where", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand"}
)


class Unrounded:
    def __init__(self) -> None:
        self._wide: dict[SSAValue, Value] = {}
        """For a 16-bit result, what it was rounded from."""

    def lower(self, operator: str, lowering: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """`lowering(*inputs)`, in the dtype that ONNX gives it."""
        narrow = [*filter(_is_narrow, inputs)]
        continues = operator in _CONTINUES and any(x.ssa in self._wide for x in narrow)
        starts = operator in _STARTS and _is_narrow(inputs[0])
        if not starts and not continues:
            return lowering(*inputs)
        wide = lowering(*(self._widened(x) if _is_narrow(x) else x for x in inputs))
        rounded = wide.cast(narrow[0].dtype)
        self._wide[rounded.ssa] = wide
        return rounded

    def _widened(self, x: Value) -> Value:
        return self._wide[x.ssa] if x.ssa in self._wide else widened(x)


def _is_narrow(x: object) -> bool:
    return isinstance(x, Value) and x.dtype in (DType.float16, DType.bfloat16)
