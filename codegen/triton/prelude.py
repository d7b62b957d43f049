"""What generated modules start with: their imports, and the functions that kernels share."""

import re
from types import MappingProxyType

IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""

_HINTED = """\
def {name}(a, b):
    # Triton's axis analysis can be wrong about {operator}, so these hints make it claim nothing.
    x = a {operator} b
    if len(x.shape) == 1:
        x = tl.max_constancy(tl.max_contiguous(tl.multiple_of(x, 1), 1), 1)
    if len(x.shape) == 2:
        x = tl.max_constancy(tl.max_contiguous(tl.multiple_of(x, [1, 1]), [1, 1]), [1, 1])
    return x
"""

FUNCTIONS = MappingProxyType(
    {
        "floor_div": """\
def floor_div(a, b):
    # Triton's // truncates. For a negative a, the floor is ~(~a // b).
    flip = tl.where(a < 0, -1, 0)
    return ((flip ^ a) // b) ^ flip
""",
        "floor_mod": """\
def floor_mod(a, b):
    return a - floor_div(a, b) * b
""",
        "trunc_div": _HINTED.format(name="trunc_div", operator="//"),
        "trunc_mod": _HINTED.format(name="trunc_mod", operator="%"),
        "round_to_tf32": """\
def round_to_tf32(x):
    # Tensor cores drop the low 13 bits, which alone would bias every product towards zero.
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)
""",
        "decode_fp8": """\
def decode_fp8(byte):
    # Its exponent and significand go where a float16 has them, which any GPU can widen.
    bits = (byte.to(tl.int16) << 7) & -0x4080
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
""",
        "decode_integer": """\
def decode_integer(code):
    # Through the low bits of 1.5 * 2 ** 23, since a GPU is slow to convert a byte to a float.
    return (code.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
""",
        "normalize": """\
def normalize(x, MOST: tl.constexpr):
    # Scales each row to a peak of MOST. Magnitudes order as their bits do, with NaN greatest.
    bits = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, len(x.shape) - 1, keep_dims=True)
    # Below 2 ** -118, MOST over the peak would overflow.
    peak = tl.maximum(bits, 9 << 23).to(tl.float32, bitcast=True)
    return x * (MOST / peak), peak * (1.0 / MOST)
""",
        "quantize_int8": """\
def quantize_int8(x):
    # Gives codes, each row's scale, and what rounding has left, in units of that scale.
    steps, scale = normalize(x, 127.0)
    shifted = steps + 12583040.0  # 1.5 * 2 ** 23 + 128, which leaves an integer in the low bits
    # The xor must stay: to store a byte straight from a float's register, ptxas 12.8 converts it.
    codes = (shifted.to(tl.int32, bitcast=True) ^ 128).to(tl.int8)
    return codes, scale, steps - (shifted - 12583040.0)
""",
        "quantize_fp8": """\
def quantize_fp8(x):
    # Gives codes, each row's scale, and what rounding has left, in units of that scale.
    steps, scale = normalize(x, 448.0)
    codes = steps.to(tl.float8e4nv)
    return codes, scale, steps - codes.to(tl.float32)
""",
        "maximum": """\
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
""",
        "minimum": """\
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)
""",
        "times": """\
def times(a, b):
    return a * b
""",
        "gelu_erf": """\
def gelu_erf(x):
    # Its error is small beside 1, but not beside x. The polynomial is a fit to log2(erfc(x)) / x.
    size = tl.abs(x)
    slope = tl.fma(size, -4.53608376e-05, 0.000445523505)
    slope = tl.fma(size, slope, -0.0014894856)
    slope = tl.fma(size, slope, -0.000774568744)
    slope = tl.fma(size, slope, 0.0282536365)
    slope = tl.fma(size, slope, -0.148481598)
    slope = tl.fma(size, slope, -0.918416396)
    slope = tl.fma(size, slope, -1.62790859)
    return tl.where(x < 0.0, -1.0, 1.0) * (1.0 - tl.exp2(size * slope))
""",
        "gelu_tanh": """\
def gelu_tanh(x):
    # Its error is small beside 1, but not beside x.
    return 2.0 / (1.0 + tl.exp2(x * -2.88539008)) - 1.0
""",
        "grouped_tile": """\
def grouped_tile(tile, rows, columns, GROUP_M: tl.constexpr):
    # Tiles go down a group of rows before they go across, so neighbours share both operands.
    first = tile // (GROUP_M * columns) * GROUP_M
    height = tl.minimum(rows - first, GROUP_M)
    within = tile % (GROUP_M * columns)
    return first + within % height, within // height
""",
    }
)

COMBINERS = MappingProxyType({"product": "times", "max": "maximum", "min": "minimum"})
GLOBALS = ("triton", "tl", "libdevice", *FUNCTIONS)


def module(*kernels: str) -> str:
    """The source of a module that defines `kernels` and the shared functions that they call."""
    definitions = list(kernels)
    for name, source in [*FUNCTIONS.items()][::-1]:
        if any(re.search(rf"(?<![\w.]){name}\b", text) for text in definitions):
            definitions.insert(0, f"@triton.jit\n{source}")
    return "\n\n".join([IMPORTS, *definitions])
