"""Float32 functions that are worked out in float64, by Taylor series, and rounded once.

So each is nearly always the nearest float32. It also gives the lanes that it cannot take, such as
those with a huge angle. They are rare, and send their whole vector to the C library.
"""

import math
from collections.abc import Callable

from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import F32, F64, I32, I64, Register
from transroad.codegen.native.llvm.vector_math import from_library, log, polynomial

Answer = tuple[Register, Register]
"""The result, and where it holds."""

_PI_HIGH = math.ldexp(round(math.ldexp(math.pi, 30)), -30)
"""In so few bits that its multiples are exact."""
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_SINE = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
_ARC_TANGENT = [(-1) ** n / (2 * n + 1) for n in range(11)]
_EXP = [1 / math.factorial(n) for n in range(11)]


def in_float64(name: str, own: Callable[..., Answer]) -> Callable[..., Register]:
    """`name` is the C library's, which also takes all operands of float64."""

    def function(code: Code, first: Register, *others: Register) -> Register:
        if first.element != F32:
            return from_library(name)(first, *others)
        answer, holds = own(*(x.cast("fpext", F64) for x in first.matched(*others)))
        result = code.local(answer := answer.cast("fptrunc", F32))
        with code.when((~holds).any()):
            result.set(holds.select(answer, from_library(name)(first, *others)))
        return result.get()

    return function


def sin(x: Register) -> Answer:
    result, holds = _sine(x, 0.0)
    return x.compare("==", 0.0).select(x, result), holds


def cos(x: Register) -> Answer:
    return _sine(x, 0.5)


def _sine(x: Register, shift: float) -> Answer:
    """Of `x + shift * pi`."""
    turns = x.fma(1 / math.pi, shift).intrinsic("rint")
    rest = (turns - shift).fma(-_PI_LOW, (turns - shift).fma(-_PI_HIGH, x))
    is_odd = (turns * 0.5).compare("!=", (turns * 0.5).intrinsic("rint"))
    result = polynomial(rest * rest, _SINE) * rest
    return is_odd.select(-result, result), abs(x) < 2.0**20


def atan2(y: Register, x: Register) -> Answer:
    short, long = abs(x).at_most(abs(y)), abs(y).at_least(abs(x))
    is_steep = short > long * math.tan(math.pi / 8)
    ratio = is_steep.select(short - long, short) / is_steep.select(short + long, long)
    angle = polynomial(ratio * ratio, _ARC_TANGENT) * ratio
    angle = is_steep.select(angle + math.pi / 4, angle)
    angle = (abs(y) > abs(x)).select(math.pi / 2 - angle, angle)
    angle = (x < 0.0).select(math.pi - angle, angle)
    return angle.intrinsic("copysign", y), (long > 0.0) & (short + long < math.inf)


def power(base: Register, exponent: Register) -> Answer:
    is_zero = base.cast("bitcast", I64).compare("==", 0) & (exponent > 0.0)
    logarithm = (log(base) * exponent).at_least(-120.0).at_most(120.0)
    twos = (logarithm * (1 / math.log(2))).intrinsic("rint")
    scale = (twos.truncated(I32, is_in_range=True).cast("sext", I64) + 1023) << 52
    result = polynomial(twos.fma(-math.log(2), logarithm), _EXP) * scale.cast("bitcast", F64)
    return result, ((base > 0.0) | is_zero) & (base + abs(exponent) < math.inf)


def fmod(x: Register, y: Register) -> Answer:
    """It is exact, while the quotient has few enough bits."""
    quotient = (x / y).intrinsic("trunc")
    holds = (abs(quotient) < 2.0**26) & (abs(y) < math.inf)
    return (x - quotient * y).intrinsic("copysign", x), holds
