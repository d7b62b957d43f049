"""Fourier transforms and mel filters.

The last axis holds a number's real and imaginary parts, or only the real one.
"""

import math

import numpy as np

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.contractions import multiplied
from transroad.frontends.onnx.lowerings.creation import extents
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.frontends.onnx.tensors import element_type
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, axes

LONGEST_PRODUCT = 512
"""A longer transform is made of shorter ones, since a product with the basis is quadratic."""
LONGEST_WIDE = 32
"""So short a frame is cheap in float64. Vocoders divide by bins that float32 may round to 0."""
FORWARD, INVERSE = -1, 1
"""The sign of the exponent."""


@lowers("DFT")
def dft(node: Node, x: Value, length: Value | None = None, over: Value | None = None) -> Value:
    given = node["axis"] if over is None else node.sizes.constant(node.number(over))
    axis = axis_of(-2 if given is None else given, x.rank)
    if axis == x.rank - 1:
        raise Error("the last axis holds the parts of a complex number, not a signal")
    order = [*(a for a in range(x.rank - 1) if a != axis), axis, x.rank - 1]
    rows = _signal(node, x).transpose(order)
    is_half = node["inverse"] and node["onesided"]
    n = 2 * (x.shape[axis] - 1) if is_half else x.shape[axis]
    n = n if length is None else node.number(length)
    y = _inverse(node, rows, n) if node["inverse"] else _forward(node, rows, n)
    return y.transpose([*map(order.index, range(x.rank))]).cast(x.dtype)


@lowers("STFT")
def stft(
    node: Node, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    # PyTorch's exporters leave out the last axis of a real signal, and ONNX Runtime lets them.
    signal = _signal(node, x.reshape([*x.shape, 1]) if x.rank == 2 else x)
    batch, samples, parts = signal.shape
    n = samples if window is None else window.shape[0]
    n = n if length is None else node.number(length)
    if (hop := node.sizes.constant(node.number(step))) < 1:
        raise Error("its frame step must be positive")
    if not node.sizes.holds(samples - n):
        raise Error(f"its signal is shorter than a frame of {node.sizes.hint(n)} samples")
    row, frame, sample, part = axes(4)
    shape = extents(node, [batch, (samples - n) // hop + 1, n, parts])
    frames = signal.window(shape, [row, frame * hop + sample, part])
    if window is not None:
        frames = frames * node.fitted(window, [n]).cast(frames.dtype).reshape([n, 1])
    if isinstance(n, int) and 0 < n <= LONGEST_WIDE:
        if n & (n - 1) and frames.dtype is DType.float32 and parts == 1:
            return _by_chirps(node, frames, n).cast(x.dtype)
        frames = frames.cast(DType.float64)
    return _forward(node, frames, n).cast(x.dtype)


def _by_chirps(node: Node, frames: Value, n: int) -> Value:
    """Bluestein's transform of short real frames as one product, with its chirp in float32.

    Vocoders take the phases of bins that are zero in exact arithmetic. In ONNX Runtime, with which
    such files are made and heard, it is mostly the rounding of that chirp which decides them.
    """
    bins, steps = n // 2 + 1 if node["onesided"] else n, np.arange(n, dtype=np.float32)
    chirp = np.exp(-1j * (np.float32(math.pi) * steps * steps / np.float32(n)).astype(float))
    sample, bin = np.ogrid[:n, :bins]
    basis = chirp[sample] * chirp[bin] * chirp[abs(bin - sample)].conj()
    rows = frames.cast(DType.float64).reshape(frames.shape[:-1])
    product = multiplied(node, rows, node.tracer.constant(basis.view(float)))
    return product.reshape([*rows.shape[:-1], bins, 2])


def _signal(node: Node, x: Value) -> Value:
    parts = node.sizes.constant(x.shape[-1])
    if parts not in (1, 2) or not x.dtype.is_float:
        raise Error(f"expected floats with 1 or 2 parts along the last axis, not {x.spec}")
    return widened(node.fitted(x, [*x.shape[:-1], parts]))


def _forward(node: Node, x: Value, n: Size) -> Value:
    if node["onesided"] and x.shape[-1] != 1:
        raise Error("a complex signal has no one-sided spectrum")
    return _transform(node, x, n, n // 2 + 1 if node["onesided"] else n, FORWARD)


def _inverse(node: Node, x: Value, n: Size) -> Value:
    if not node["onesided"]:
        return _transform(node, x, n, n, INVERSE) / n
    x = x.narrow(-2, 0, node.sizes.minimum(x.shape[-2], n // 2 + 1))
    # A bin stands for its conjugate too, unless it is its own.
    twice = node.builder.index([x.shape[-2], 1], 2 * axes(1)[0])
    x = (twice.eq(0) | twice.eq(n)).select(x, x * 2)
    return _transform(node, x, n, n, INVERSE, parts=1) / n


def _transform(node: Node, x: Value, n: Size, bins: Size, sign: int, parts: int = 2) -> Value:
    """The first bins of an unscaled DFT along the last axis but one, cut or padded to `n`."""
    if not node.sizes.holds(n - 1):
        raise Error("the length of its transform must be positive")
    x = x.narrow(-2, 0, node.sizes.minimum(x.shape[-2], n))
    if node.sizes.holds(LONGEST_PRODUCT - n):
        return _by_product(node, x, n, bins, sign, parts)
    if isinstance(n, int) and (factor := _middle_factor(n)) > 1:
        y = _cooley_tukey(node, x, factor, n // factor, sign)
    else:
        y = _bluestein(node, x, n, sign)
    return y.narrow(-2, 0, bins).narrow(-1, 0, parts)


def _middle_factor(n: int) -> int:
    return next(x for x in range(math.isqrt(n), 0, -1) if n % x == 0)


def _by_product(node: Node, x: Value, n: Size, bins: Size, sign: int, parts: int) -> Value:
    *outer, length, given = x.shape
    basis = _roots(node, length, bins, n, sign, x.dtype).reshape([length, 1, bins, 2])
    if given == 2:
        basis = node.builder.concat([basis, _times_i(basis)], 1)
    basis = basis.narrow(-1, 0, parts).reshape([length * given, bins * parts])
    product = multiplied(node, x.reshape([*outer, length * given]), basis)
    return product.reshape([*outer, bins, parts])


def _cooley_tukey(node: Node, x: Value, height: int, width: int, sign: int) -> Value:
    """Lays the signal out as a matrix, and transforms its columns and then its rows."""
    *outer, _, parts = x.shape
    swap = [*range(len(outer)), -2, -3, -1]
    n = height * width
    columns = _padded(x, n).reshape([*outer, height, width, parts]).transpose(swap)
    columns = _transform(node, columns, height, height, sign)
    rows = _times(columns, _roots(node, width, height, n, sign, x.dtype)).transpose(swap)
    return _transform(node, rows, width, width, sign).transpose(swap).reshape([*outer, n, 2])


def _bluestein(node: Node, x: Value, n: Size, sign: int) -> Value:
    """For any length: `2jk = j² + k² - (k - j)²` makes it a convolution, of a power of two."""
    size = 1 << (2 * node.sizes.hint(n) - 1).bit_length()
    node.sizes.require(size - 2 * n, 4 * n - size)
    place = node.builder.index([size, 1], axes(1)[0])
    distance = place.map(ge.MinimumOp, size - place)
    chirp, conjugate = (_phasors(distance * distance, 2 * n, s, x.dtype) for s in (sign, -sign))
    signal = _transform(node, _times(_padded(x, size), chirp), size, size, FORWARD)
    response = _transform(node, conjugate, size, size, FORWARD)
    y = _transform(node, _times(signal, response), size, size, INVERSE) / size
    return _times(y, chirp)


def _padded(x: Value, length: Size) -> Value:
    shape = (*x.shape[:-2], length, x.shape[-1])
    return x if shape == x.shape else x.window(shape, axes(x.rank))


def _times(x: Value, y: Value) -> Value:
    real = x.narrow(-1, 0, 1) * y
    return real if x.shape[-1] == 1 else real + x.narrow(-1, 1, 1) * _times_i(y)


def _times_i(x: Value) -> Value:
    return x.builder.concat([-x.narrow(-1, 1, 1), x.narrow(-1, 0, 1)], -1)


def _roots(node: Node, rows: Size, columns: Size, n: Size, sign: int, dtype: DType) -> Value:
    """`exp(sign * 2πi * row * column / n)`, which is a constant if its sizes are."""
    if not (isinstance(rows, int) and isinstance(columns, int) and isinstance(n, int)):
        row, column = axes(2)
        return _phasors(node.builder.index([rows, columns, 1], row * column), n, sign, dtype)
    quarters = (4 * np.outer(range(rows), range(columns))[..., None] + [n, 0]) % (4 * n)
    sines = np.where(quarters % (2 * n), np.sin(quarters * (math.pi / 2 / n)), 0)
    return node.tracer.constant((sines * [1, sign]).astype(dtype.name))


def _phasors(steps: Value, n: Size, sign: int, dtype: DType) -> Value:
    """`exp(sign * 2πi * steps / n)`, along the last axis of `steps`, whose size is 1.

    Angles are reduced in integers and zeros are exact, so a real bin has no imaginary part.
    """
    is_real = steps.builder.index([2], axes(1)[0]).eq(0)
    quarters = is_real.select(4 * steps + n, 4 * steps).map(ge.RemOp, 4 * n)
    sines = (quarters.cast(DType.float64) * (math.pi / 2) / n).map(ge.SinOp)
    sines = quarters.map(ge.RemOp, 2 * n).eq(0).select(0, sines)
    return is_real.select(sines, sines * sign).cast(dtype)


@lowers("MelWeightMatrix")
def mel_filters(node: Node, *settings: Value) -> Value:
    """Triangles whose corners are whole bins, as in ONNX's reference and ONNX Runtime."""
    count, n, rate = (node.sizes.constant(node.number(x)) for x in settings[:3])
    low, high = (math.log1p(node.number(x) / 700) for x in settings[3:])
    hertz = 700 * np.expm1(low + np.arange(count + 2) * ((high - low) / (count + 2)))
    if min(count, n, rate) < 1 or not 0 <= low <= high or (n + 1) * hertz[-1] // rate > n // 2:
        raise Error("its bands do not lie between 0 and half the sample rate")
    corners = (n + 1) * hertz // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(n // 2 + 1)[:, None]
    rise, fall = np.maximum(peak - left, 1), np.maximum(right - peak, 1)
    weights = np.maximum(1 - np.maximum((peak - bins) / rise, (bins - peak) / fall), 0)
    return node.tracer.constant(weights).cast(element_type(node["output_datatype"]))
