"""Random numbers. They follow `torch.manual_seed`, but are not eager PyTorch's."""

from transroad.dialects.ge.builder import Operand, Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.randomness import between
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType


@lowers("native_dropout")
def dropout(call: Call, x: Value, chance: float, train: bool | None) -> list[Value]:
    if train is False:
        return [x, call.tensor(True, DType.bool)]
    is_kept = (call.draws.uniform(call.shape) >= chance).named("is_kept")
    scale = 0 if chance == 1 else 1 / (1 - chance)
    return call.fitted(
        widened(x) * is_kept.select(call.tensor(scale, x.dtype.arithmetic), 0), is_kept
    )


def _check(generator: object) -> None:
    if generator is not None:
        raise Unsupported("it has a generator of its own")


def _check_float(call: Call, generator: object, *parameters: object) -> None:
    _check(generator)
    if call.dtype is DType.float64 or not all(isinstance(x, int | float) for x in parameters):
        raise Unsupported("kernels draw 24 bits, by parameters that are constants")


@lowers("bernoulli.p")
def bernoulli(call: Call, _like: Value, chance: Operand, generator: object) -> Value:
    """Channel dropout and stochastic depth draw their masks with this."""
    _check(generator)
    return (call.draws.uniform(call.shape) < call.tensor(chance, DType.float32)).cast(call.dtype)


def _uniform(call: Call, low: float = 0, high: float = 1, generator: object = None) -> Value:
    _check_float(call, generator, low, high)
    if low > high:
        raise Unsupported("PyTorch has the error for its range")
    return between(call.draws.uniform(call.shape), low, high, call.dtype)


def _normal(call: Call, mean: float = 0, deviation: float = 1, generator: object = None) -> Value:
    _check_float(call, generator, mean, deviation)
    if deviation < 0:
        raise Unsupported("PyTorch has the error for its deviation")
    return (call.draws.normal(call.shape) * deviation + mean).cast(call.dtype)


DISTRIBUTIONS = [
    Lowering(["rand", "rand_like"], lambda call, *_: _uniform(call)),
    Lowering(["randn", "randn_like"], lambda call, *_: _normal(call)),
    Lowering(["uniform"], lambda call, _, *parameters: _uniform(call, *parameters)),
    Lowering(["normal_functional"], lambda call, _, *parameters: _normal(call, *parameters)),
]
