"""Winograd's method for 3 x 3 convolutions: a tile of m x m results takes (m + 2)^2 products.

Tiles of the input and the filter are each transformed, multiplied at every position of the tile by
one batched matmul, and transformed back. A filter's transform becomes a derived variable.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.convolving import channels_last
from transroad.support.dtypes import DType
from transroad.support.index import axes, ceil_div, evaluate
from transroad.support.layout import TensorSpec
from transroad.transforms.analysis.effects import functions
from transroad.transforms.analysis.variables import from_variables, read_only_variables
from transroad.transforms.analysis.weights import is_decoded
from transroad.transforms.driver import apply_patterns_once

Matrix = Sequence[Sequence[int]]


@dataclass(frozen=True)
class _Method:
    input: Matrix
    filter: Matrix
    """Times `scale`."""
    scale: int
    output: Matrix


# Toom-Cook at the points 0, 1, -1 and infinity, and for the larger tile also at 2 and -2.
SMALL = _Method(
    [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
    [[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
    2,
    [[1, 1, 1, 0], [0, 1, -1, -1]],
)
LARGE = _Method(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]],
    24,
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
)

# What one element costs, in vector multiply-adds.
TRANSFORM_COST, WEIGHT_COST, FILTER_COST, PACKING_COST = 2.0, 1.5, 4.0, 1.0
GAIN = 0.85
"""A method must cost less than this share of the direct one."""


@dataclass(frozen=True)
class Winograd(ModulePass):
    """Rewrites a 3 x 3 float32 convolution by Winograd's method, where that is cheaper.

    The larger of its tiles rounds ten times as much as the direct sum, loses exact zeros, and
    spreads a NaN over the tile. So it runs only with the option `winograd`.
    """

    name = "winograd"
    lanes: int = 8
    """How many floats one of the target's vectors holds."""
    derives: bool = True
    """Whether a variable's transform will be kept from call to call."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        size_hints, read_only = ge.size_hints(op), read_only_variables(op) if self.derives else ()
        kept = {value for x in functions(op) for value in from_variables(x, read_only)}

        def rewrite(op: ge.ConvolutionOp, build: Builder) -> Value | None:
            method = self._best(op, op.filter in kept, size_hints) if _suits(op) else None
            return _rewritten(op, build, method) if method else None

        apply_patterns_once(op, [rewrite])

    def _best(
        self, op: ge.ConvolutionOp, is_kept: bool, size_hints: Mapping[str, int]
    ) -> _Method | None:
        batch, filters, height, width = (evaluate(n, size_hints) for n in spec_of(op.result).shape)
        channels = evaluate(spec_of(op.filter).shape[1], size_hints)

        def cost(method: _Method) -> float:
            size, area = len(method.output), len(method.input) ** 2
            tiles = batch * -(-height // size) * -(-width // size)
            each = max(tiles / self.lanes, WEIGHT_COST) + FILTER_COST * (not is_kept)
            return area * (
                channels * filters * each + TRANSFORM_COST * tiles * (channels + filters)
            )

        best = min([SMALL, LARGE], key=cost)
        each = batch * height * width / self.lanes + PACKING_COST * (not is_kept)
        return best if cost(best) < GAIN * 9 * channels * filters * each else None


def _suits(op: ge.ConvolutionOp) -> bool:
    w, is_dense = spec_of(op.filter), {*op.strides.data, *op.dilations.data} == {1}
    is_plain = is_dense and w.shape[2:] == (3, 3) and op.groups == 1
    return is_plain and w.dtype is DType.float32 and not op.precise and not is_decoded(op.filter)


def _rewritten(op: ge.ConvolutionOp, build: Builder, method: _Method) -> Value:
    x, w = map(build.wrap, op.operands)
    (batch, filters, height, width), channels = spec_of(op.result).shape, w.shape[1]
    size, span, (top, left) = len(method.output), len(method.input), op.padding.data
    if op.transposed:
        w, top, left = w.narrow(2, 2, 3, -1).narrow(3, 2, 3, -1), -top + 2, -left + 2
    rows, columns = ceil_div(height, size), ceil_div(width, size)
    grid, (n, row, column, i, j, c) = (batch, rows, columns, span, span), axes(6)
    at = [n, row * size + i - top, column * size + j - left, c]
    tiles = _both_ways(channels_last(x).window([*grid, channels], at), 3, method.input)
    tiles = tiles.named("tiles").reshape([batch * rows * columns, span * span, channels])
    weights = _both_ways((w * (1 / method.scale**2)).transpose([2, 3, 1, 0]), 0, method.filter)
    weights = weights.named("filter").reshape([span * span, channels, filters])
    products = (tiles.transpose([1, 0, 2]) @ weights).named("winograd").transpose([1, 0, 2])
    y = _both_ways(products.reshape([*grid, filters]), 3, method.output)
    y = y.transpose([0, 1, 3, 2, 4, 5]).reshape([batch, rows * size, columns * size, filters])
    return y.narrow(1, 0, height).narrow(2, 0, width).transpose([0, 3, 1, 2])


def _both_ways(x: Value, first: int, matrix: Matrix) -> Value:
    """`matrix @ x @ matrix.T`, on the axis `first` and the next."""
    weights = SizesAttr(tuple(weight for row in matrix for weight in row))
    for axis in (first, first + 1):
        spec = TensorSpec(x.dtype, (*x.shape[:axis], len(matrix), *x.shape[axis + 1 :]))
        x = x.builder.emit(ge.MixOp, [x], spec, axes=SizesAttr((axis,)), weights=weights)
    return x
