"""Products with int8 and int4 weights."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from xdsl.dialects.builtin import UnitAttr

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.encoding import Parts, decode_rows
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.internals import pack_int4_for_cpu, untraced
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType
from transroad.support.encoding import CodeFormat


@lowers("_int_mm")
def int_mm(call: Call, x: Value, y: Value) -> Value:
    if x.dtype not in (DType.int8, DType.uint8) or y.dtype is not DType.int8:
        raise Unsupported(f"it multiplies {x.dtype} by {y.dtype}")
    x = call.aligned(x, (call.shape[0], y.shape[0]))
    if x.dtype is DType.int8:
        return x @ y
    return (x.cast(DType.int32) - 128).cast(DType.int8) @ y + y.cast(DType.int32).sum(0) * 128


@lowers("_weight_int8pack_mm")
def int8_weight_mm(call: Call, x: Value, codes: Value, scales: Value) -> Value:
    """The pass `recover` makes a `ge.decode` of the cast."""
    product = x.matmul(codes.cast(x.dtype).T, DType.float32)
    return (product * scales.cast(DType.float32)).cast(call.dtype)


@lowers("_weight_int4pack_mm_for_cpu")
def int4_weight_mm(call: Call, x: Value, packed: Value, group: int, table: Value) -> Value:
    """A weight is `(code - 8) * scale + offset`, and `table` has both as `[groups, columns, 2]`.

    No zero point can stand for an offset where the scale is 0, so offsets get a small product of
    their own, with the sums of the groups of `x`.
    """
    columns, depth = map(call.sizes.constant, (packed.shape[0], x.shape[1]))
    rows, groups = x.shape[0], depth // group
    fits = packed.shape == (columns, depth // 2) and table.shape == (groups, columns, 2)
    if not fits or depth % group or columns % 16 or table.dtype is not x.dtype:
        raise Unsupported("its operands do not fit each other")
    if (layout := _int4_layout()) is None:
        raise Unsupported("this CPU's layout of int4 weights is unknown")
    scales, offsets = (table.narrow(2, at, 1).reshape([groups, columns]) for at in (0, 1))
    parts = Parts(_as_rows(packed, columns, depth // 2, layout), scales.T)
    weight = decode_rows(parts, 8, CodeFormat.uint4, group, depth, DType.float32)
    x = x.cast(DType.float32)
    sums = x.reshape([rows, groups, group]).sum(2).reshape([rows, groups])
    shift = sums @ offsets.cast(DType.float32)
    assert isinstance(shift.ssa.owner, ge.MatmulOp)
    shift.ssa.owner.keeps_precision = UnitAttr()  # or `precision` would take offsets for a weight
    return (x @ weight.T + shift).cast(call.dtype)


class _Int4Layout(NamedTuple):
    """Blocks of `width` columns, each as `[depth, width / 2]` bytes. The last may be narrower."""

    width: int
    is_split: bool
    """Whether a whole block's byte `i` has the columns `i` and `i + width / 2`, or neighbours."""


@cache
def _int4_layout() -> _Int4Layout | None:
    """It depends on the vectors that PyTorch uses here, so a sample is packed to find it."""
    layouts = (_Int4Layout(width, split) for width in (64, 32, 16) for split in (True, False))
    with untraced():
        generator = torch.Generator().manual_seed(0)
        codes = torch.randint(16, (176, 32), generator=generator, dtype=torch.int32, device="cpu")
        packed = pack_int4_for_cpu(codes).flatten()
        return next((x for x in layouts if torch.equal(_packed(codes, x), packed)), None)


def _packed(codes: Tensor, layout: _Int4Layout) -> Tensor:
    blocks = []
    for block in codes.split(layout.width):
        is_split = layout.is_split and len(block) == layout.width
        low, high = block.chunk(2) if is_split else (block[::2], block[1::2])
        blocks.append((low + high * 16).T.flatten())
    return torch.cat(blocks).to(torch.uint8)


def _as_rows(packed: Value, columns: int, length: int, layout: _Int4Layout) -> Value:
    """The codes as `[columns, length]`: neighbours in a row share a byte, as in `ge.decode`."""
    packed = packed.reshape([columns * length])
    whole, rest = divmod(columns, layout.width)
    parts = []
    for first, count, width, is_split in ((0, whole, *layout), (whole, 1, rest, False)):
        if count and width:
            blocks = packed.narrow(0, first * layout.width * length, count * width * length)
            pairs = blocks.reshape([count, length, 2, width // 2]).transpose([0, 2, 3, 1])
            shape = [count, *([2, width // 2] if is_split else [width // 2, 2]), length]
            axis = 1 if is_split else 2
            lone = [1 if at == axis else size for at, size in enumerate(shape)]
            even, odd = (pairs.narrow(1, at, 1).reshape(lone) for at in (0, 1))
            halves = [(even & 15) + odd * 16, even / 16 + (odd & 240)]
            parts.append(packed.builder.concat(halves, axis).reshape([count * width, length]))
    return packed.builder.concat(parts, 0)
