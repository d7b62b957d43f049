"""Operators that make a tensor from numbers, or copy one."""

from transroad.dialects.ge.builder import Operand, Value
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.index import Expr, var


@lowers("empty.memory_format", "empty_strided", "empty_permuted", "new_empty_strided")
def empty(call: Call, *_: object) -> Value:
    return call.tensor(0, call.dtype)


@lowers("_efficientzerotensor")
def zeros(call: Call, *_: object) -> Value:
    """PyTorch's zero tensor, which has no memory. The gradient of `sgn` is one."""
    return call.tensor(0, call.dtype)


@lowers("scalar_tensor", "clone", "lift_fresh_copy", "_to_copy", "prims.convert_element_type")
def convert(call: Call, source: Operand, *_: object) -> Value:
    return call.tensor(source, call.dtype)


@lowers("full", "full_like", "fill.Scalar", "fill.Tensor", "copy")
def fill(call: Call, _template: object, source: Operand, *_: object) -> Value:
    return call.tensor(source, call.dtype).broadcast(call.shape)


@lowers("arange.start_step")
def arange(call: Call, start: Operand, _end: Operand, step: Operand, *_: object) -> Value:
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return call.builder.index(call.shape, start + step * var("d0")).cast(call.dtype)
    is_fractional = any(
        x.dtype.is_float if isinstance(x, Value) else isinstance(x, float) for x in (start, step)
    )
    if is_fractional and not call.dtype.is_float:
        raise Unsupported("it counts integers in fractional steps")
    dtype = DType.float64 if is_fractional else DType.int64
    count = call.builder.index(call.shape, var("d0")).cast(dtype)
    return (call.tensor(start, dtype) + call.tensor(step, dtype) * count).cast(call.dtype)


@lowers("prims.iota")
def iota(call: Call, _length: object, start: int | Expr, step: int | Expr, *_: object) -> Value:
    return call.builder.index(call.shape, start + step * var("d0")).cast(call.dtype)
