"""Running sums, products and extremes."""

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.support.dtypes import DType
from transroad.support.index import axes


@lowers("cumsum")
def cumsum(call: Call, x: Value, axis: int, *_: object) -> list[Value]:
    """On a CPU, PyTorch sums float32 in float64."""
    call.leave_if_large(x)
    is_widened = call.dtype is DType.float32 and call.specs.device.type == "cpu"
    x = x.cast(call.dtype).cast(DType.float64 if is_widened else call.dtype.arithmetic)
    return call.fitted(compositions.scan(x, ge.SumOp, axis))


@lowers("cumprod")
def cumprod(call: Call, x: Value, axis: int, *_: object) -> list[Value]:
    """In float64, since the product of a block may overflow where no running product does."""
    call.leave_if_large(x)
    x = x.cast(call.dtype).cast(DType.float64 if call.dtype.is_float else DType.int64)
    return call.fitted(compositions.scan(x, ge.ProductOp, axis))


def _running_extreme(name: str, kind: type[ge.ReduceOp]) -> Lowering:
    def lower(call: Call, x: Value, axis: int) -> list[Value]:
        """PyTorch reports the last of equal extremes."""
        call.leave_if_large(x)
        x = x.reshape(x.shape or [1])
        best = compositions.scan(x, kind, axis)
        position = axes(x.rank)[axis]
        records = (x.eq(best) | x.ne(x)).select(x.builder.index(x.shape, position), 0)
        return call.fitted(best, compositions.scan(records, ge.MaxOp, axis))

    return Lowering([name], lower)


EXTREMES = [_running_extreme("cummax", ge.MaxOp), _running_extreme("cummin", ge.MinOp)]
