"""Gives matmuls operands that a GPU can copy to shared memory in wide, aligned pieces.

A loop that loads two bytes at a time cannot be pipelined, and one that gathers wastes most of each
sector that it fetches. Such an operand is copied first, as a concatenation: fusion stores that
where it would fold a conversion into the loads, and `derive-variables` hoists a weight's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.support.errors import Error
from transroad.support.index import (
    Index,
    Size,
    axes,
    by_axis,
    evaluate,
    simplify,
    substitute,
    var,
    variables,
)
from transroad.transforms.analysis.effects import is_computed
from transroad.transforms.analysis.weights import is_decoded
from transroad.transforms.driver import apply_patterns_once, matmul_like, merge_equal_ops

ASYNCHRONOUS_BYTES = 4
"""The least that an asynchronous copy moves."""
CHANNEL_UNIT = 4
"""Three channels padded to eight would more than double the work."""
LARGE_PRODUCT = 1 << 22
"""Multiply-adds that are worth another kernel: an estimate."""
LONGEST_UNLOOPED = 64
"""So few terms are one block, and leave no loop to pipeline."""
MANY_USES = 256
"""With so many rows or columns on the other side, several programs load each element."""


@dataclass(frozen=True)
class AlignOperands(ModulePass):
    """Pads a window's odd channels, and copies an operand that is gathered or misaligned.

    So it treats an image of three channels, an OIHW filter that is an input, and the gradient of
    logits over an odd vocabulary. Only GPUs ask for it.
    """

    name = "align-operands"
    load_bytes: int | None = None
    """The bytes in the target's widest load. Without it, nothing changes."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.load_bytes is None:
            return
        if self.load_bytes < ASYNCHRONOUS_BYTES or self.load_bytes.bit_count() != 1:
            raise Error(f"{self.name} needs a power of two from 4 on, not {self.load_bytes}")
        aligner = _Aligner(self.load_bytes, ge.size_hints(op))
        padded = apply_patterns_once(op, [aligner.pad_channels])
        if apply_patterns_once(op, [aligner.copy_operands]) or padded:
            merge_equal_ops(op)  # a forward and a backward product share a copy


class _Read(NamedTuple):
    """Where a kernel finds an operand's element `(d0, d1, ...)`."""

    source: SSAValue
    place: Index
    window: ge.WindowOp | None
    """The one through which it sees `source`."""


def _read(value: SSAValue) -> _Read:
    """Views are folded into the loads, and so is a conversion that starts from memory."""
    shape = spec_of(value).shape
    extents, converted = by_axis(shape), None
    index = tuple(simplify(axis, extents) for axis in axes(len(shape)))
    while isinstance(op := value.owner, ge.ViewOp):
        if isinstance(op, ge.TransdataOp):
            converted = converted or _Read(value, index, None)
        value, index = op.source, tuple(simplify(i, extents) for i in op.source_index(index))
    if converted and is_computed(op):
        return converted
    if isinstance(op, ge.WindowOp):
        return _Read(op.source, _composed(op.at.data, index, extents), op)
    return _Read(value, index, None)


def _composed(at: Index, index: Index, extents: Mapping[str, Size]) -> Index:
    return tuple(simplify(substitute(x, by_axis(index)), extents) for x in at)


@dataclass(frozen=True)
class _Aligner:
    """Both operands are taken as `[..., rows, k]`, so the right one is transposed."""

    load_bytes: int
    size_hints: Mapping[str, int]

    def pad_channels(self, op: ge.MatmulOp, build: Builder) -> Value | None:
        """Zeros in both operands add nothing to a sum. Rows of them give results that go unused."""
        if not self._is_worth_it(op):
            return None
        sides = [build.wrap(op.lhs), build.wrap(op.rhs).T]
        for side, axis in ((0, -1), (0, -2), (1, -1), (1, -2)):
            if channels := self._odd_channels(sides[side], axis):
                wide = channels + -channels % CHANNEL_UNIT
                sides[side] = _with_channels(sides[side], axis, channels, wide)
                if axis == -1:
                    other = _in_runs(sides[1 - side], -1, channels)
                    sides[1 - side] = _merged(_stored(other, wide), -1)
                    return _product(op, sides)
                result = _in_runs(_product(op, sides), side - 2, wide)
                return _merged(result.narrow(side - 2, 0, channels), side - 2)
        return None

    def copy_operands(self, op: ge.MatmulOp, build: Builder) -> Value | None:
        """Each gets an axis of aligned runs innermost. That is `k` if it can be."""
        *_, rows, columns = shape = spec_of(op.result).shape
        if not self._is_worth_it(op) or self._hint(spec_of(op.lhs).shape[-1]) <= LONGEST_UNLOOPED:
            return None
        sides = [build.wrap(op.lhs), build.wrap(op.rhs).T]
        copies = [self._copy(op.lhs, False, columns, build), self._copy(op.rhs, True, rows, build)]
        if all(copy is None for copy in copies):
            return None
        sides = [x if copy is None else copy for x, copy in zip(sides, copies, strict=True)]
        result = _product(op, sides)
        if result.shape == shape:
            return result
        return result.slice([0] * result.rank, shape, [1] * result.rank)

    def _is_worth_it(self, op: ge.MatmulOp) -> bool:
        work = self._hint(spec_of(op.result).numel * spec_of(op.lhs).shape[-1])
        is_plain = spec_of(op.lhs).dtype.is_float and not any(map(is_decoded, op.operands))
        return is_plain and work >= LARGE_PRODUCT

    def _odd_channels(self, x: Value, axis: int) -> int | None:
        """How many there are, if `x` is a window whose `axis` runs over them in short loads."""
        source, place, window = _read(x.ssa)
        if not window or window.number != 0 or not place:
            return None
        channels, along = spec_of(source).shape[-1], axes(x.rank)[axis]
        if not isinstance(channels, int) or channels % 2 == 0 or x.shape[axis] % channels != 0:
            return None
        lanes = {str(along): along * channels + var("lane")}
        *outer, inner = (substitute(i, lanes, {"lane": channels}) for i in place)
        if inner != var("lane") or "lane" in variables(*outer):
            return None
        # Taps that lie side by side, as those of an image's patches do, may be aligned already.
        offset = spec_of(source).laid_out(None).offset(place)
        is_wide = any(self._has_runs(x, offset, a, CHANNEL_UNIT) for a in (-1, -2))
        return None if is_wide else channels

    def _copy(self, operand: SSAValue, is_right: bool, uses: Size, build: Builder) -> Value | None:
        *batch, _, _ = shape = spec_of(operand).shape
        x = build.wrap(operand)
        if isinstance(view := operand.owner, ge.BroadcastOp):
            if spec_of(view.source).shape[-2:] != shape[-2:]:
                return None
            x = build.wrap(view.source)  # one matrix serves a whole batch
        x = x.T if is_right else x
        if not self._needs_copy(x, uses):
            return None
        (*_, rows, depth), count = x.shape, self.load_bytes // x.dtype.itemsize
        if self._hint(depth) % count == 0:
            x = _stored(x, depth)
        # Tensor cores take only 16-bit types with `k` outermost.
        elif x.dtype.itemsize == 2 and (isinstance(rows, int) or self._hint(rows) % count == 0):
            x = _stored(x.T, rows + -self._hint(rows) % count).T
        else:
            return None
        return x.broadcast([*batch, *x.shape[-2:]])

    def _needs_copy(self, x: Value, uses: Size) -> bool:
        source, place, window = _read(x.ssa)
        offset = spec_of(source).offset(place)
        moving = {name for name, size in by_axis(x.shape).items() if size != 1}
        # A copy of a window or of a broadcast would be many times its source.
        if window or 1 in x.shape[-2:] or not moving <= variables(offset):
            return False
        origin = dict.fromkeys(by_axis(x.shape), 0) | dict(self.size_hints)
        steps = (evaluate(offset, origin | {str(axis): 1}) for axis in axes(x.rank)[-2:])
        if evaluate(offset, origin) + 1 not in steps:
            return True
        count = max(ASYNCHRONOUS_BYTES // x.dtype.itemsize, 1)
        is_aligned = any(self._has_runs(x, offset, axis, count) for axis in (-1, -2))
        return not is_aligned and self._hint(uses) >= MANY_USES

    def _has_runs(self, x: Value, offset: Size, axis: int, count: int) -> bool:
        """Whether at the typical sizes `axis` is aligned runs of `count` elements in memory."""
        along, lane = axes(x.rank)[axis], var("lane")
        lanes = {**self.size_hints, str(along): along * count + lane}
        start = substitute(offset, lanes, {str(lane): count}) - lane
        is_whole = self._hint(x.shape[axis]) % count == 0
        return is_whole and str(lane) not in variables(start) and start % count == 0

    def _hint(self, size: Size) -> int:
        return evaluate(size, self.size_hints)


def _product(op: ge.MatmulOp, sides: list[Value]) -> Value:
    product = matmul_like(op, sides[0], sides[1].T, spec_of(op.result).dtype)
    return product.named(op.result.name_hint)


def _stored(x: Value, length: Size) -> Value:
    """A row-major copy, whose rows are filled up with zeros to this `length`."""
    parts = [x]
    if missing := length - x.shape[-1]:
        parts.append(x.builder.full([*x.shape[:-1], missing], 0, x.dtype))
    return x.builder.concat(parts, -1).named("aligned")


def _in_runs(x: Value, axis: int, length: int) -> Value:
    at = x.axis(axis)
    return x.reshape([*x.shape[:at], x.shape[at] // length, length, *x.shape[at + 1 :]])


def _merged(x: Value, axis: int) -> Value:
    """With `axis` and the one before it as one."""
    at = x.axis(axis)
    return x.reshape([*x.shape[: at - 1], x.shape[at - 1] * x.shape[at], *x.shape[at + 1 :]])


def _with_channels(x: Value, axis: int, channels: int, wide: int) -> Value:
    """The window `x`, of a source that has `wide` channels. Fusion stores that source."""
    source, place, _ = _read(x.ssa)
    *outer, _ = shape = spec_of(source).shape
    at: Index = axes(len(shape))
    if isinstance(padding := source.owner, ge.WindowOp) and padding.number == 0:
        is_whole = spec_of(padding.source).shape[-1:] == (channels,)
        if is_whole and padding.at.data[-1] == at[-1]:  # one copy adds both kinds of zeros
            source, at = padding.source, padding.at.data
    padded = x.builder.wrap(source).window([*outer, wide], at).named("aligned")
    sizes, index = list(x.shape), list(axes(x.rank))
    sizes[axis], along = sizes[axis] // channels * wide, index[axis]
    index[axis] = along // wide * channels
    return padded.window(sizes, [*_composed(place[:-1], (*index,), by_axis(sizes)), along % wide])
