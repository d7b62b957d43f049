"""Encodes tensors, and decodes them, with the builder."""

from typing import NamedTuple

from xdsl.dialects.builtin import StringAttr, UnitAttr

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.syntax import number
from transroad.support.dtypes import DType
from transroad.support.encoding import CodeFormat, Encoding
from transroad.support.index import Size, axes
from transroad.support.layout import TensorSpec

FP8_MOST = 448
FP8_UNITS = 512
"""How many of its smallest subnormal make 1."""


class Parts(NamedTuple):
    codes: Value
    scales: Value


def decode_rows(
    parts: Parts,
    zero_points: Value | float,
    format: CodeFormat,
    group: int,
    length: Size,
    dtype: DType,
    rounds_activations: bool = False,
) -> Value:
    """A `ge.decode` with rows of this `length`."""
    codes, scales = parts
    if not isinstance(zero_points, Value):
        zero_points = codes.builder.full(scales.shape, zero_points, DType.float32)
    return codes.builder.emit(
        ge.DecodeOp,
        [codes, scales, zero_points],
        TensorSpec(dtype, (*codes.shape[:-1], length)),
        format=StringAttr(format),
        group=number(group),
        rounds_activations=UnitAttr() if rounds_activations else None,
    )


def decode(
    parts: Parts, encoding: Encoding, declared: TensorSpec, rounds_activations: bool = False
) -> Value:
    """The tensor that `parts` stand for."""
    _, length = encoding.row_shape(declared.shape)
    form = encoding.format, encoding.group, length, declared.dtype
    rows = decode_rows(parts, encoding.zero_point, *form, rounds_activations)
    inverse = [encoding.order.index(axis) for axis in range(declared.rank)]
    return rows.reshape(encoding.ordered(declared.shape)).transpose(inverse)


def encode(x: Value, encoding: Encoding) -> Parts:
    """A group with NaN or infinity gets such a scale. What `decode` gives encodes as before."""
    return _Quantized(x, encoding).parts()


def encode_and_measure(x: Value, encoding: Encoding) -> tuple[Parts, Value]:
    """Also gives the norm of what rounding has changed, over that of `x`."""
    quantized = _Quantized(x, encoding)
    return quantized.parts(), quantized.error()


class _Quantized:
    def __init__(self, x: Value, encoding: Encoding):
        self.format, self.specs = encoding.format, encoding.parts(x.shape)
        outer, length = encoding.row_shape(x.shape)
        rows = x.transpose(encoding.order).reshape([*outer, length])
        shape = (*self.specs.scales.shape, encoding.group)
        if length % encoding.group == 0:
            groups = rows.reshape(shape)
        else:
            *row, group, place = axes(len(shape))
            groups = rows.window(shape, [*row, group * encoding.group + place])
        self.groups = groups.cast(DType.float32)
        self.scales = self._exact_scales().cast(DType.bfloat16).named("scales")
        self.wide_scales = self.scales.cast(DType.float32)
        self.steps = self.groups / self.wide_scales.eq(0).select(1, self.wide_scales)
        self.codes, self.rounded = self._round()

    def _exact_scales(self) -> Value:
        if self.format is CodeFormat.uint4:
            # The scale has a sign, so that the largest element gets -8, which has no opposite.
            high, low = self.groups.max(-1), self.groups.min(-1)
            return (high > -low).select(high, low) / -8
        return abs(self.groups).max(-1) / (FP8_MOST if self.format is CodeFormat.fp8 else 127)

    def _round(self) -> tuple[Value, Value]:
        """The codes, and the steps that they stand for."""
        if self.format is CodeFormat.fp8:
            return _round_to_fp8(self.steps)
        least, most, zero_point = (-8, 7, 8) if self.format is CodeFormat.uint4 else (-127, 127, 0)
        rounded = self.steps.map(ge.RoundOp).map(ge.MaximumOp, least).map(ge.MinimumOp, most)
        return rounded + zero_point, rounded

    def parts(self) -> Parts:
        codes = self.codes.cast(DType.int32).cast(self.format.dtype)
        if self.format.per_byte == 2:
            pairs = codes.reshape([*self.specs.codes.shape, 2])
            codes = pairs.narrow(-1, 0, 1) + pairs.narrow(-1, 1, 1) * 16
        codes = codes.reshape(self.specs.codes.shape).named("codes")
        return Parts(codes, self.scales.reshape(self.specs.scales.shape))

    def error(self) -> Value:
        # In steps, and then in float64, so that no square leaves the range of float32.
        scales = self.wide_scales.cast(DType.float64)

        def squared_norm(steps: Value) -> Value:
            return ((steps * steps).sum(-1).cast(DType.float64) * scales * scales).sum()

        lost, whole = squared_norm(self.steps - self.rounded), squared_norm(self.steps)
        return whole.eq(0).select(0, lost / whole).map(ge.SqrtOp).reshape([])


def _round_to_fp8(steps: Value) -> tuple[Value, Value]:
    """A binary search for the exponent leaves a significand below 16."""
    significand = abs(steps).map(ge.MinimumOp, FP8_MOST) * FP8_UNITS
    exponent = steps.builder.full(steps.shape, 0, steps.dtype)
    unit = steps.builder.full(steps.shape, 1 / FP8_UNITS, steps.dtype)
    for shift in (8, 4, 2, 1):
        is_large = significand >= 8 << shift
        significand = is_large.select(significand * 2.0**-shift, significand)
        exponent = is_large.select(exponent + shift, exponent)
        unit = is_large.select(unit * 2.0**shift, unit)
    significand, is_negative = significand.map(ge.RoundOp), steps < 0
    code, magnitude = exponent * 8 + significand, significand * unit
    return is_negative.select(code + 128, code), is_negative.select(-magnitude, magnitude)
