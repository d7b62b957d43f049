"""Operators that move elements in a way that is known at compile time."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from torch import SymInt

from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Operand, Value
from transroad.dialects.ge.compositions import reshaped
from transroad.frontends.lowering import lowers
from transroad.frontends.torch import nodes
from transroad.frontends.torch.internals import hint_of
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.support.index import Size, axes, var
from transroad.support.layout import Strides


@lowers("view", "alias", "unsqueeze", "view_copy")
def reshape(call: Call, x: Value, *_: object) -> Value:
    return reshaped(x, call.shape)


@lowers("squeeze.dim", "squeeze.dims")
def squeeze(call: Call, x: Value, over: int | Sequence[int]) -> Value:
    """PyTorch's trace keeps an axis whose size data decides, which is wrong if that is 1."""
    traced = example(nodes.first_operand(call.node)).shape
    for axis in ([over] if isinstance(over, int) else over) if x.rank else ():
        if isinstance(size := traced[axis], SymInt) and hint_of(size) is None:
            call.sizes.check(x.shape[axis] * (x.shape[axis] - 2))
    return reshaped(x, call.shape)


@lowers("expand")
def expand(call: Call, x: Value, *_: object) -> Value:
    return call.aligned(x, call.shape).broadcast(call.shape)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Value, _shape: object, kept: Sequence[int]) -> Value:
    sizes = dict(zip(kept, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(call.shape))]).broadcast(call.shape)


@lowers("permute", "permute_copy")
def permute(call: Call, x: Value, order: Sequence[int]) -> Value:
    return x.transpose(order)


def _slice_start(call: Call, start: Size | None, extent: Size, length: Size) -> Size:
    first = call.sizes.maximum(call.sizes.from_start(start or 0, extent), 0)
    return first if call.sizes.is_nonnegative(length - 1) else call.sizes.minimum(first, extent)


@lowers("slice.Tensor", "slice_copy.Tensor")
def slice_(call: Call, x: Value, axis: int, start: Size | None, _end: object, step: Size) -> Value:
    if call.shape == x.shape and step == 1:
        return x
    length = call.shape[axis]
    return x.narrow(
        axis, _slice_start(call, start, x.shape[axis], length), length, call.sizes.constant(step)
    )


@lowers("select.int", "select_copy.int")
def select(call: Call, x: Value, axis: int, position: Size) -> Value:
    return x.narrow(axis, call.sizes.from_start(position, x.shape[axis]), 1).reshape(call.shape)


@lowers("split_with_sizes")
def split(call: Call, x: Value, lengths: Sequence[Size], axis: int) -> list[Value]:
    starts = accumulate(lengths, initial=0)
    return [x.narrow(axis, start, n) for n, start in zip(lengths, starts, strict=False)]


@lowers("flip")
def flip(call: Call, x: Value, flipped: Sequence[int]) -> Value:
    if not x.rank:
        return x
    for axis in flipped:
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("repeat")
def repeat(call: Call, x: Value, counts: Sequence[Size]) -> Value:
    shape = (*[1] * (len(counts) - x.rank), *x.shape)
    spaced = x.reshape([n for size in shape for n in (1, size)])
    repeated = spaced.broadcast([n for pair in zip(counts, shape, strict=True) for n in pair])
    return repeated.reshape(call.shape)


@lowers("diagonal")
def diagonal(call: Call, x: Value, offset: Size, rows: int, columns: int) -> Value:
    *others, along = axes(len(call.shape))
    length = call.shape[-1]
    offset = call.sizes.constant(offset)
    square = x.narrow(rows, max(-offset, 0), length).narrow(columns, max(offset, 0), length)
    paired = (x.axis(rows), x.axis(columns))
    rest = iter(others)
    return square.gather(call.shape, [along if a in paired else next(rest) for a in range(x.rank)])


@lowers("unfold")
def unfold(call: Call, x: Value, axis: int, width: Size, step: Size) -> Value:
    if not x.rank:
        return x.broadcast(call.shape)
    *at, inside = axes(len(call.shape))
    at[axis] = at[axis] * step + inside
    reach = (call.shape[x.axis(axis)] - 1) * step + width
    return x.narrow(axis, 0, reach).gather(call.shape, at)


@lowers("as_strided", "as_strided_copy")
def as_strided(
    call: Call, x: Value, _shape: object, strides: Sequence[Size], offset: Size | None
) -> Value:
    source = nodes.first_operand(call.node)
    if offset is not None and not nodes.is_work(nodes.producer(nodes.owner(source))):
        raise Unsupported("where an input starts in its storage is not known")
    stored = call.specs.exact(example(source))
    if isinstance(stored.layout, Strides):
        raise Unsupported("it reads between the elements of its operand")
    start = 0 if offset is None else offset - call.sizes.of_extent(example(source).storage_offset())
    memory = x.transpose([piece.axis for piece in stored.tiling.pieces]).reshape([stored.numel])
    steps = (i * stride for i, stride in zip(axes(len(strides)), strides, strict=True))
    return memory.gather(call.shape, [start + sum(steps)])


@lowers("cat")
def cat(call: Call, parts: Sequence[Value], axis: int) -> Value:
    # An empty vector may stand among tensors of any rank.
    parts = [x.cast(call.dtype) for x in parts if x.shape != (0,) and x.shape[axis] != 0]
    return _joined(call, parts, axis) if parts else call.tensor(0, call.dtype)


def _joined(call: Call, parts: Sequence[Value], axis: int) -> Value:
    """The parts may fit each other only by a guard, as those of a U-Net's skip connection do."""
    axis = parts[0].axis(axis)
    before = call.shape[:axis]
    after = call.shape[axis + 1 :]
    parts = [call.aligned(x, (*before, x.shape[axis], *after)) for x in parts]
    return call.aligned(call.builder.concat(parts, axis) if parts[1:] else parts[0], call.shape)


@lowers("constant_pad_nd")
def pad(call: Call, x: Value, widths: Sequence[Size], value: Operand) -> Value:
    filler = value.cast(x.dtype) if isinstance(value, Value) else value
    for number, sides in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = x.rank - 1 - number
        before, after = (call.sizes.maximum(width, 0) for width in sides)
        if (before, after) != (0, 0):
            x = compositions.pad(x, axis, before, after, filler)
        if (before, after) != sides:  # A negative width crops.
            x = x.narrow(axis, before - sides[0], call.shape[axis])
    return x


@lowers("slice_scatter")
def slice_scatter(
    call: Call, x: Value, part: Value, axis: int, start: Size | None, _end: object, step: Size
) -> Value:
    extent = x.shape[axis]
    length = part.shape[axis]
    part = part.cast(x.dtype)
    if length == 0:
        return x
    first = _slice_start(call, start, extent, length)
    if step == 1:
        after = x.narrow(axis, first + length, extent - first - length)
        pieces = [p for p in (x.narrow(axis, 0, first), part, after) if p.shape[axis] != 0]
        return _joined(call, pieces, axis)
    if not call.sizes.is_nonnegative(length - 1):
        raise Unsupported("the slice may be empty")
    call.leave_if_large(x)
    distance = call.builder.index([extent], var("d0") - first)
    position = distance / call.sizes.constant(step)
    is_hit = (distance >= 0) & (position < length) & (position * step).eq(distance)
    picked = compositions.take(part, axis, is_hit.select(position, 0))
    return is_hit.reshape([extent, *[1] * (x.rank - 1 - x.axis(axis))]).select(picked, x)


@lowers("diagonal_scatter")
def diagonal_scatter(
    call: Call, x: Value, part: Value, offset: Size, rows: int, columns: int
) -> Value:
    if 0 in part.shape:
        return x
    *others, along = axes(part.rank)
    offset = call.sizes.constant(offset)
    rest = iter(others)
    paired = {x.axis(rows): along + max(-offset, 0), x.axis(columns): along + max(offset, 0)}
    at = [paired[axis] if axis in paired else next(rest) for axis in range(x.rank)]
    return x.scatter(part.cast(x.dtype), at)
