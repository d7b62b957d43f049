"""Quantized tensors: codes with their scales and zero points, and the ways to and from floats."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

from xdsl.ir import SSAValue

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.dialects.ge.encoding import Parts, decode_rows
from transroad.dialects.ge.folding import constant
from transroad.frontends.onnx.lowerings.codes import (
    BYTES,
    FLIP,
    Flipped,
    Unpacked,
    bits_of,
    flipped,
    pack_pairs,
)
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.support.dtypes import DType
from transroad.support.encoding import CodeFormat
from transroad.support.errors import Error
from transroad.support.index import axes, ceil_div, product


class Blocks(NamedTuple):
    axis: int
    size: int


@dataclass(frozen=True)
class Scaling:
    """A code stands for `(code - zero) * scale`.

    Each of the two is one number, or has the codes' rank. It then broadcasts to them, or has an
    element for each of their `blocks`.
    """

    scale: Value
    zero: Value
    blocks: Blocks | None = None

    @staticmethod
    def of(
        node: Node,
        x: Value,
        scale: Value | None,
        zero: Value | None,
        axis: int = 0,
        block: int = 0,
        dtype: DType | None = None,
    ) -> "Scaling":
        """From a node's inputs. The codes have the shape of `x`, and its dtype or else `dtype`."""
        dtype = dtype or x.dtype
        scale = node.builder.full([], 1, DType.float32) if scale is None else scale
        zero = node.builder.full([], 0, dtype) if zero is None else zero
        if dtype.is_float or dtype is DType.bool:
            raise Error(f"its codes are {dtype}, not integers")
        if not scale.dtype.is_float:
            raise Error(f"its scale is {scale.dtype}, not a float")
        if zero.dtype is not dtype:
            raise Error(f"its zero point is {zero.dtype}, but its codes are {dtype}")
        if block < 0:
            raise Error(f"block_size={block} is negative")
        blocks = Blocks(axis_of(axis, x.rank), block) if block else None
        scale, zero = (_fitted(node, setting, x, axis, blocks) for setting in (scale, zero))
        if (number := constant(_under_views(zero))) is not None:
            zero = node.builder.full([], number, dtype)
        return Scaling(scale, zero, blocks)

    @property
    def is_per_tensor(self) -> bool:
        return not (self.scale.rank or self.zero.rank or self.blocks)

    def is_same_along(self, over: Sequence[int]) -> bool:
        varying = [x for x in (self.scale, self.zero) if x.rank]
        return not self.blocks and all(x.shape[axis] == 1 for x in varying for axis in over)

    def is_same_as(self, other: "Scaling") -> bool:
        """Whatever is written to their variables."""
        pairs = (self.scale, other.scale), (self.zero, other.zero)
        return self.is_per_tensor and other.is_per_tensor and all(_is_same(*x) for x in pairs)

    def transposed(self, order: Sequence[int]) -> "Scaling":
        scale, zero = (x.transpose(order) if x.rank else x for x in (self.scale, self.zero))
        blocks = self.blocks and self.blocks._replace(axis=order.index(self.blocks.axis))
        return Scaling(scale, zero, blocks)

    def spread(self, x: Value) -> list[Value]:
        """The scale and the zero point, ready to be broadcast to `x`."""
        if not self.blocks:
            return [self.scale, self.zero]
        axis, size = self.blocks
        at = [i // size if a == axis else i for a, i in enumerate(axes(x.rank))]
        return [y.window(x.shape, at) if y.rank else y for y in (self.scale, self.zero)]


def _fitted(node: Node, setting: Value, x: Value, axis: int, blocks: Blocks | None) -> Value:
    """A vector lies along `axis`."""
    if setting.spec.numel == 1:
        return setting.reshape([])
    shape = [*x.shape]
    if blocks:
        shape[blocks.axis] = ceil_div(shape[blocks.axis], blocks.size)
        return node.fitted(setting, shape)
    if setting.rank == 1:
        setting = setting.reshape([*setting.shape, *[1] * (x.rank - 1 - axis_of(axis, x.rank))])
    setting = node.fitted(setting, shape, may_repeat=True)
    return setting.reshape([*[1] * (x.rank - setting.rank), *setting.shape])


def _under_views(x: Value) -> SSAValue:
    value = x.ssa
    while isinstance(value.owner, ge.ViewOp):
        value = value.owner.source
    return value


def _is_same(x: Value, y: Value) -> bool:
    """Of two numbers."""
    a, b = (z.ssa.owner.source if isinstance(z.ssa.owner, ge.ReshapeOp) else z.ssa for z in (x, y))
    return a is b or (x.dtype is y.dtype and constant(a) is not None and constant(a) == constant(b))


@dataclass(frozen=True)
class QuantizedTensor:
    codes: Value
    scaling: Scaling

    @staticmethod
    def of_bytes(
        node: Node, codes: Value, scale: Value | None, zero: Value | None, axis: int = 0
    ) -> "QuantizedTensor":
        if codes.dtype not in BYTES:
            raise Error(f"its codes are {codes.dtype}, not int8 or uint8")
        return QuantizedTensor(codes, Scaling.of(node, codes, scale, zero, axis))

    @property
    def is_weight(self) -> bool:
        """Whether it is a stored tensor that `ge.decode` can read."""
        codes, scale = self.codes, self.scaling.scale
        is_stored = isinstance(codes, Unpacked) or isinstance(_under_views(codes).owner, ge.ReadOp)
        is_matrix = codes.rank > 1 and all(isinstance(n, int) and n for n in codes.shape)
        is_known = codes.dtype in BYTES and scale.dtype in ge.MATRIX_DTYPES
        return is_stored and is_matrix and is_known and bool(_row_axes(self))

    def transposed(self, order: Sequence[int]) -> "QuantizedTensor":
        codes = self.codes.transpose(order)
        if isinstance(self.codes, Flipped):
            codes = flipped(self.codes.signed.transpose(order))
        elif isinstance(self.codes, Unpacked) and codes is not self.codes:
            codes = Unpacked(codes.builder, codes.ssa, self.codes.bits)
        return QuantizedTensor(codes, self.scaling.transposed(order))


class Term(NamedTuple):
    values: Value
    factor: Value
    """It has few elements, and is computed ahead of the call if it can be."""


@dataclass(frozen=True, eq=False)
class Scaled(Value):
    """A sum of float32 terms. To quantize it, only their factors are divided by the scale."""

    terms: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Dequantized(Scaled):
    source: QuantizedTensor


def scaled(*terms: Term) -> Scaled:
    total = reduce(add, (values * factor for values, factor in terms))
    return Scaled(total.builder, total.ssa, terms)


def whole_term(x: Value) -> Term:
    return Term(widened(x), x.builder.full([], 1, DType.float32))


def dequantize(x: QuantizedTensor, dtype: DType = DType.float32) -> Dequantized:
    if x.is_weight:
        value = decoded(x, _row_axes(x), dtype)
        return Dequantized(value.builder, value.ssa, (whole_term(value),), x)
    codes, (scale, zero) = x.codes, (y.cast(DType.float32) for y in x.scaling.spread(x.codes))
    if isinstance(codes, Flipped):
        codes, zero = codes.signed, zero - FLIP
    steps = codes.cast(DType.float32)
    if isinstance(x.codes, Flipped) or constant(x.scaling.zero.ssa) != 0:
        steps = steps - zero
    return Dequantized(codes.builder, (steps * scale).cast(dtype).ssa, (Term(steps, scale),), x)


def _row_axes(x: QuantizedTensor) -> list[int]:
    """An axis along which a weight's scales change as seldom as they can, the last if it may be."""
    if x.scaling.blocks:
        return [x.scaling.blocks.axis]
    return [axis for axis in range(x.codes.rank) if x.scaling.is_same_along([axis])][-1:]


def can_decode_along(x: QuantizedTensor, summed: Sequence[int]) -> bool:
    blocks = x.scaling.blocks
    return x.is_weight and (
        [*summed] == [blocks.axis] if blocks else x.scaling.is_same_along(summed)
    )


def decoded(
    x: QuantizedTensor, summed: Sequence[int], dtype: DType, rounds_activations: bool = False
) -> Value:
    """A weight as a `ge.decode`, with rows that run over the axes that a product sums."""
    rank = x.codes.rank
    order = [*(axis for axis in range(rank) if axis not in summed), *summed]
    x = x.transposed(order)
    codes, scaling = x.codes, x.scaling
    outer, length = codes.shape[: rank - len(summed)], product(codes.shape[rank - len(summed) :])
    assert isinstance(length, int)
    group = scaling.blocks.size if scaling.blocks else length
    groups = [*outer, ceil_div(length, group)]

    def by_group(setting: Value) -> Value:
        if setting.rank:
            setting = setting.reshape([*setting.shape[: len(outer)], groups[-1]])
        return setting.broadcast(groups)

    bits = max(bits_of(codes), 4)
    rows = codes.reshape([*outer, length])
    if isinstance(rows, Unpacked) and rows.packed is not None and rows.bits == bits:
        rows = rows.packed
    elif bits == 4:
        rows = pack_pairs(rows)
    number = constant(scaling.zero.ssa)
    zero = by_group(scaling.zero) if number is None else number
    format = CodeFormat(f"{'int' if codes.dtype.is_signed else 'uint'}{bits}")
    parts = Parts(rows, by_group(scaling.scale))
    value = decode_rows(parts, zero, format, group, length, dtype, rounds_activations)
    return value.reshape(codes.shape).transpose([*map(order.index, range(rank))])


def quantize(x: Value, scaling: Scaling, bits: int | None = None) -> Value:
    """To codes of the zero point's dtype, of which they may use fewer `bits`."""
    dtype = scaling.zero.dtype
    bits = bits or dtype.bits
    source = x.source if isinstance(x, Dequantized) else None
    if source and source.scaling.is_same_as(scaling) and bits_of(source.codes) == bits <= 8:
        return source.codes
    scale, zero = scaling.spread(x)
    scale, zero = scale.cast(x.dtype), zero.cast(DType.float32)
    if isinstance(x, Scaled) and not isinstance(x, Dequantized):
        steps: Value = scaled(*(Term(values, factor / scale) for values, factor in x.terms))
    else:
        steps = widened(x / scale)
    is_flipped = dtype is DType.uint8 and bits == 8
    if is_flipped:
        dtype, zero = DType.int8, zero - FLIP
    least = -(1 << bits - 1) if dtype.is_signed else 0
    steps = steps.map(ge.RoundOp) + zero.cast(steps.dtype)
    steps = steps.map(ge.MaximumOp, least).map(ge.MinimumOp, least + (1 << bits) - 1)
    # A float becomes a narrow integer by way of int64, unless told otherwise.
    codes = steps.cast(DType.int32).cast(dtype).named("quantize")
    if bits < 8:
        return Unpacked(codes.builder, codes.ssa, bits)
    return flipped(codes) if is_flipped else codes
