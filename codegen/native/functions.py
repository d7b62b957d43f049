"""Elementary functions on vectors, within a few ulp. Rare ones and float64 go to the C library.

The coefficients are minimax fits of the relative error, by Lawson's iteration.
"""

import math
from collections.abc import Callable, Sequence

from transroad.codegen.native.values import F32, I32, Value, call

_LN2_HIGH = 0.693359375
"""ln 2 in so few bits that its multiples are exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH

_EXP = (0.499999982, 0.166665437, 0.0416671996, 0.00836651395, 0.00138825226)
"""(e^r - 1 - r) / r^2, for |r| <= ln(2) / 2."""

_ERF_ONE = 3.92
"""From here on, erf rounds to 1."""
_ERF_TOP = (1.12837915, 0.190406889, 0.052748785, 0.00376563667, 0.000284883444, 2.05008765e-06)
_ERF_BOTTOM = (1.0, 0.502076453, 0.114109292, 0.0149692559, 0.0011625408, 3.80917564e-05)
"""erf(x) / x, as a ratio of polynomials in x^2."""


def from_library(name: str) -> Callable[..., Value]:
    """A function of the C library, called lane by lane."""

    def function(first: Value, *others: Value) -> Value:
        result, *_ = values = first.matched(*others)
        symbol = f"{name}f" if first.element == F32 else name
        if not result.lanes:
            return call(first.builder, symbol, first.element, *values)
        for lane in range(result.lanes):
            result = result.with_lane(lane, function(*(value.lane(lane) for value in values)))
        return result

    return function


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _split_exp(x: Value) -> tuple[Value, Value]:
    """The integer `n` and small `p` for which `e^x = 2^n * (1 + p)`."""
    shifter = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the low bits
    shifted = x.fma(1 / math.log(2), shifter)
    n = shifted - shifter
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return shifted.cast("bitcast", I32) - 0x4B400000, _polynomial(r, _EXP).fma(r * r, r)


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).cast("bitcast", F32)


def exp(x: Value) -> Value:
    vanishes = x < -104.0  # kept out of the arithmetic, since an underflow is slow
    n, p = _split_exp(vanishes.select(0.0, x).at_most(89.0))
    half = n >> 1  # in two steps, to reach both infinity and the subnormals
    scale = _power_of_two(half)
    return vanishes.select(0.0, p.fma(scale, scale) * _power_of_two(n - half))


def decay(x: Value) -> Value:
    """`exp` for `x <= 0`, where what is too small to count in a sum with 1 may be 0."""
    n, p = _split_exp(x.at_least(-64.0))
    scale = _power_of_two(n)
    return (x < -64.0).select(0.0, p.fma(scale, scale))


def _small_expm1(x: Value) -> Value:
    n, p = _split_exp(x)
    scale = _power_of_two(n)
    return p.fma(scale, scale - 1.0)


def expm1(x: Value) -> Value:
    small = _small_expm1(x.at_least(-20.0).at_most(20.0)).intrinsic("copysign", x)
    return (x > 20.0).select(exp(x), small)


def tanh(x: Value) -> Value:
    grown = _small_expm1(abs(x).at_most(10.0) * 2.0)
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    square = x * x
    ratio = x * _polynomial(square, _ERF_TOP) / _polynomial(square, _ERF_BOTTOM)
    return (square > _ERF_ONE**2).select(x.number(1.0).intrinsic("copysign", x), ratio)


def log(x: Value) -> Value:
    """With `x = 2^n * m` and `m` near 1, by the series of `2 * atanh((m - 1) / (m + 1))`."""
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**24, x).cast("bitcast", I32)
    exponent = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    m = (bits - (exponent << 23)).cast("bitcast", F32)
    n = is_subnormal.select(exponent - 24, exponent).cast("sitofp", F32)
    s = (m - 1.0) / (m + 1.0)
    series = s * _polynomial(s * s, [2 / odd for odd in (1, 3, 5, 7, 9)])
    result = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, series))
    edge = x.compare("==", 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, edge)


def log1p(x: Value) -> Value:
    """The ratio makes up for what `1 + x` rounds away."""
    u = x + 1.0
    return (u.compare("==", 1.0) | x.compare("==", math.inf)).select(x, log(u) * (x / (u - 1.0)))


def elementary(own: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """One of the functions above for float32, and its namesake in the C library for float64."""
    return lambda x: own(x) if x.element == F32 else from_library(own.__name__)(x)
