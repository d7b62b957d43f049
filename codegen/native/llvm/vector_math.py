"""Elementary functions on vectors, within a few ulp. In float64, all but `log` are the C library's.

Each is monotonic from one float32 to the next, and so keeps its range. A ratio of two rounded
terms that both grow is not, which is why `tanh` and `erf` come in two pieces.

The coefficients are minimax fits of the result's relative error, by Lawson's iteration.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from transroad.codegen.native.llvm.values import F32, I32, I64, Operand, Register, call

_LN2_HIGH = 0.693359375
"""ln 2 in so few bits that its multiples are exact."""
_LN2_LOW = -2.1219444005469057e-4


class _FloatForm(NamedTuple):
    integer: ir.Type
    fraction_bits: int
    least_normal: float
    root_of_half: int
    """Its bits."""
    log_terms: int


_SINGLE = _FloatForm(I32, 23, 2.0**-126, 0x3F3504F3, 4)
_DOUBLE = _FloatForm(I64, 52, 2.0**-1022, 0x3FE6A09E667F3BCD, 10)

_EXP = (0.499999982, 0.166665437, 0.0416671996, 0.00836651395, 0.00138825226)
"""(e^r - 1 - r) / r^2, for |r| <= ln(2) / 2."""

_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151765, 0.00132647424)
"""2^r, for |r| <= 1 / 2."""

_TANH_NEAR = (-0.333332819, 0.13331442, -0.0537396956, 0.0206390202, -0.00570490856)
"""(tanh(x) / x - 1) / x^2, in x^2, for |x| <= 5 / 8."""

_ERF_SPLIT = 0.875
_ERF_NEAR = (0.128379157, -0.376125504, 0.112824551, -0.0267914552, 0.00503216877, -0.000620318452)
"""erf(x) / x - 1, in x^2, up to the split."""
_ERF_CENTRE = 1.25
"""Around most others, rounding would make `erf` fall somewhere."""
_ERF_FAR = (
    0.72590822,
    -0.278360844,
    -0.0256440565,
    0.020515345,
    0.000977914315,
    -0.00128019799,
    9.73054121e-05,
    1.33816438e-05,
)
"""(1 - erf(x))^(1/8), in how far x is past the centre. From 4 on, erf rounds to 1."""


def from_library(name: str) -> Callable[..., Register]:
    """A function of the C library, called lane by lane."""

    def function(first: Register, *others: Register) -> Register:
        result, *_ = values = first.matched(*others)
        symbol = f"{name}f" if first.element == F32 else name
        if not result.lanes:
            return call(first.builder, symbol, first.element, *values)
        for lane in range(result.lanes):
            result = result.with_lane(lane, function(*(value.lane(lane) for value in values)))
        return result

    return function


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _split_exp(x: Register) -> tuple[Register, Register]:
    """The integer `n` and small `p` for which `e^x = 2^n * (1 + p)`."""
    shifter = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the low bits
    shifted = x.fma(1 / math.log(2), shifter)
    n = shifted - shifter
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return shifted.cast("bitcast", I32) - 0x4B400000, polynomial(r, _EXP).fma(r * r, r)


def _power_of_two(n: Register) -> Register:
    return ((n + 127) << 23).cast("bitcast", F32)


def exp(x: Register) -> Register:
    vanishes = x < -104.0  # kept out of the arithmetic, since an underflow is slow
    n, p = _split_exp(vanishes.select(0.0, x).at_most(89.0))
    half = n >> 1  # in two steps, to reach both infinity and the subnormals
    scale = _power_of_two(half)
    return vanishes.select(0.0, p.fma(scale, scale) * _power_of_two(n - half))


def exp2(x: Register) -> Register:
    vanishes = x < -151.0
    whole = (x := vanishes.select(0.0, x).at_most(129.0)).intrinsic("rint")
    n, r = whole.truncated(I32, is_in_range=True), (x - whole) * math.log(2)
    scale = _power_of_two(half := n >> 1)
    p = polynomial(r, _EXP).fma(r * r, r)
    return vanishes.select(0.0, p.fma(scale, scale) * _power_of_two(n - half))


def decay(x: Register) -> Register:
    """`exp` for `x <= 0`, with 0 in place of a subnormal result."""
    shifter = 1.5 * 2**23 + 127  # the low bits then hold the exponent's field
    shifted = x.fma(1 / math.log(2), shifter)
    fraction = x.fma(1 / math.log(2), shifter - shifted)
    scale = (shifted.cast("bitcast", I32) << 23).cast("bitcast", F32)
    return (x < math.log(2**-126)).select(0.0, polynomial(fraction, _EXP2) * scale)


def expm1(x: Register) -> Register:
    n, p = _split_exp(x.at_least(-20.0).at_most(20.0))
    scale = _power_of_two(n)
    return (x > 20.0).select(exp(x), p.fma(scale, scale - 1.0).intrinsic("copysign", x))


def tanh(x: Register) -> Register:
    size = abs(x).at_most(10.0)
    square = size * size
    near = (polynomial(square, _TANH_NEAR) * square).fma(size, size)
    n, p = _split_exp(size + size)
    scale = _power_of_two(n)
    far = 1.0 - 2.0 / p.fma(scale, scale + 1.0)
    return (size < 0.625).select(near, far).intrinsic("copysign", x)


def erf(x: Register) -> Register:
    size = abs(x).at_most(4.0)
    near = polynomial(size * size, _ERF_NEAR).fma(size, size)
    power = polynomial(size - _ERF_CENTRE, _ERF_FAR)
    for _ in range(2):
        power = power * power
    return (size < _ERF_SPLIT).select(near, power.fma(-power, 1.0)).intrinsic("copysign", x)


def log(x: Register) -> Register:
    return _log_plus(x, 0.0)


def log1p(x: Register) -> Register:
    """What `1 + x` rounds away is added back, times the slope."""
    u = x + 1.0
    lost = x.at_most(1.0) - (u - x.at_least(1.0))
    return _log_plus(u, lost / u).intrinsic("copysign", x)


def _log_plus(x: Register, small: Operand) -> Register:
    """`log(x) + small`. With `x = 2^n * (1 + f)`, by the series of `2 * atanh(f / (2 + f))`."""
    form = _SINGLE if x.element == F32 else _DOUBLE
    is_subnormal, raised = x < form.least_normal, form.fraction_bits + 1
    bits = is_subnormal.select(x * 2.0**raised, x).cast("bitcast", form.integer)
    exponent = (bits - form.root_of_half) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).cast("bitcast", x.element) - 1.0
    n = is_subnormal.select(exponent - raised, exponent)
    n = (n if x.element == F32 else n.cast("trunc", I32)).cast("sitofp", x.element)
    s, half_square = f / (f + 2.0), f * f * 0.5
    factors = [2 / (2 * term + 3) for term in range(form.log_terms)]
    series = polynomial(s * s, factors).fma(s * s, half_square)
    # The exact `f` comes last, so that only the smaller terms are rounded on the way.
    result = n.fma(_LN2_HIGH, f - (half_square - s.fma(series, n.fma(_LN2_LOW, small))))
    edge = x.compare("==", 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, edge)


def elementary(own: Callable[[Register], Register]) -> Callable[[Register], Register]:
    """One of the functions above for float32, and its namesake in the C library for float64."""
    return lambda x: own(x) if x.element == F32 else from_library(own.__name__)(x)
