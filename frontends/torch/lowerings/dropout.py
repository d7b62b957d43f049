"""Random masks. They follow `torch.manual_seed`, but are not the ones that eager PyTorch draws."""

from transroad.dialects.ge.builder import Operand, Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType


@lowers("native_dropout")
def dropout(call: Call, x: Value, chance: float, train: bool | None) -> list[Value]:
    if train is False:
        return [x, call.tensor(True, DType.bool)]
    is_kept = (call.uniform() >= chance).named("is_kept")
    scale = 0 if chance == 1 else 1 / (1 - chance)
    return call.fitted(
        widened(x) * is_kept.select(call.tensor(scale, x.dtype.arithmetic), 0), is_kept
    )


@lowers("bernoulli.p")
def bernoulli(call: Call, _like: Value, chance: Operand, generator: object) -> Value:
    """Channel dropout and stochastic depth draw their masks with this."""
    if generator is not None:
        raise Unsupported("it has a generator of its own")
    return (call.uniform() < call.tensor(chance, DType.float32)).cast(call.dtype)
