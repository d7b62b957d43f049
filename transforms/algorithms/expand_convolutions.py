"""Writes convolutions as matmuls of a window, which fusion folds into their loads.

Channels come last, so that each tap is a run of memory. The passes that follow know nothing of
convolutions: they pack the filter as any weight, and give the matmul its epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.convolving import channels_last
from transroad.dialects.ge.movement import integers
from transroad.support.dtypes import DType
from transroad.support.index import Index, Shape, Size, axes, is_at_least, product
from transroad.support.layout import TensorSpec, Tiling
from transroad.transforms.driver import apply_patterns, matmul_like
from transroad.transforms.scheduling.gemm import LONGEST_FILTER_BLOCK

FEW_CHANNELS = 16
"""With fewer, the padding is written out, so that a whole row of taps is one run."""

FEW_FILTERS = 4
"""With at most so many in each of several groups, a matmul would leave its vectors empty."""

HEAD_FILTERS, HEAD_CHANNELS = 2, 32
"""A head, such as a depth map's, has at most so many filters and at least so many channels."""

LONG_ROW = 32


def split_phases(op: ge.ConvolutionOp, build: Builder) -> Value | None:
    """The polyphase form of a transposed convolution, whose stride would have it multiply zeros.

    Outputs that lie a stride apart use the same taps, so each phase is a filter of stride 1.
    """
    x, w, result = build.wrap(op.source), build.wrap(op.filter), spec_of(op.result)
    strides, padding = integers(op.strides), integers(op.padding)
    axis = next((axis for axis, stride in enumerate(strides) if stride > 1), None)
    if not op.transposed or axis is None or op.groups != 1 or op.dilations.data[axis] != 1:
        return None
    stride, at = strides[axis], axis + 2
    if not isinstance(taps := w.shape[at], int) or taps < stride:
        return None
    before, skipped = divmod(padding[axis], stride)
    rounds = (result.shape[at] + skipped + stride - 1) // stride
    steps = {"strides": _with(strides, axis, 1), "padding": _with(padding, axis, before)}
    properties = op.properties | {name: SizesAttr(sizes) for name, sizes in steps.items()}
    batch, filters, *sizes = _with(result.shape, at, rounds)
    phase, *index = axes(w.rank + 1)
    parts = []
    for first, end in pairwise(sorted({0, taps % stride, stride})):  # the early have a tap more
        shape = _with(w.shape, at, len(range(first, taps, stride)))
        places = _with(index, at, index[at] * stride + first + phase)
        count = (end - first) * filters
        part = w.window([end - first, *shape], places).reshape([count, *shape[1:]])
        spec = TensorSpec(result.dtype, (batch, count, *sizes))
        parts.append(build.emit(ge.ConvolutionOp, [x, part], spec, **properties))
    y = build.concat(parts, 1).reshape([batch, stride, filters, *sizes])
    y = y.transpose([0, *range(2, at + 2), 1, *range(at + 2, y.rank)])
    y = y.reshape(_with(result.shape, at, rounds * stride))
    return y.narrow(at, skipped, result.shape[at]).named(op.result.name_hint)


def _with(sizes: Sequence[Size], axis: int, size: Size) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _expanded(op: ge.ConvolutionOp, build: Builder, in_place: bool, narrow_group: int) -> Value:
    x, w, result = build.wrap(op.source), build.wrap(op.filter), spec_of(op.result)
    (batch, _, *sizes), (filters, channels, *taps), groups = result.shape, w.shape, op.groups
    last = (0, *range(2, x.rank), 1)
    rows, share = product([batch, *sizes]), filters // groups
    is_thin = groups > 1 and isinstance(share, int) and share <= FEW_FILTERS
    is_thin |= groups > 1 and share == channels == narrow_group
    stays = is_thin and channels == 1 and _has_long_rows(op)
    windows = _windows(op, x.transpose(last) if stays else channels_last(x), sizes, taps)
    block = _channel_block(op) if in_place else None
    is_matrix = x.dtype in ge.MATRIX_DTYPES or (x.dtype, result.dtype) == (DType.int8, DType.int32)
    is_head = narrow_group > 0 and _is_head(op)
    if is_thin or is_head or not is_matrix:
        order = last if is_head else (*last[1:], 0)
        weights = w.transdata(Tiling.of_order(order)).transpose(last)
        y = _by_sums(windows, weights, groups, result.dtype.arithmetic).cast(result.dtype)
    elif groups == 1:
        weights = _as_rows(op, w.transpose(last), [filters], block).T
        y = matmul_like(op, _as_rows(op, windows, [rows], block), weights, result.dtype)
    else:
        patches = windows.reshape([rows, product(taps), groups, channels]).transpose([2, 0, 1, 3])
        patches = _as_rows(op, patches, [groups, rows], block)
        weights = _as_rows(op, w.transpose(last), [groups, share], block).T
        y = matmul_like(op, patches, weights, result.dtype).transpose([1, 0, 2])
    y = y.named(op.result.name_hint).reshape([batch, *sizes, filters])
    return y.transpose([0, x.rank - 1, *range(1, x.rank - 1)])


def _is_head(op: ge.ConvolutionOp) -> bool:
    """Its vectors had better run along the sum than across the filters."""
    filters, channels, *taps = spec_of(op.filter).shape
    is_plain = op.groups == 1 and not op.transposed and spec_of(op.source).dtype is DType.float32
    is_narrowing = is_at_least(HEAD_FILTERS, filters) and is_at_least(channels, HEAD_CHANNELS)
    return is_plain and is_narrowing and product(taps) != 1


def _has_long_rows(op: ge.ConvolutionOp) -> bool:
    """Whether vectors can run along the rows of an input, which then need not be transposed."""
    x = spec_of(op.source)
    is_input = isinstance(op.source, BlockArgument) and x.layout is None
    is_long = isinstance(x.shape[-1], int) and x.shape[-1] >= LONG_ROW
    return is_input and is_long and op.strides.data[-1] == 1


def _channel_block(op: ge.ConvolutionOp) -> int | None:
    """How many channels of a long OIHW filter that is an input are summed together."""
    _, channels, *taps = spec_of(op.filter).shape
    count = product(taps)
    is_oihw = isinstance(op.filter, BlockArgument) and spec_of(op.filter).layout is None
    if is_oihw and isinstance(channels, int) and isinstance(count, int) and count > 1:
        blocks = [n for n in range(8, LONGEST_FILTER_BLOCK // count + 1, 8) if channels % n == 0]
        if blocks and channels * count > LONGEST_FILTER_BLOCK:
            return blocks[-1]
    return None


def _as_rows(op: ge.ConvolutionOp, x: Value, outer: list[Size], block: int | None) -> Value:
    """`[outer..., taps..., C]`, with its taps and channels as one axis, in the order of the sum."""
    _, channels, *taps = spec_of(op.filter).shape
    count = product(taps)
    if block:
        x, rank = x.reshape([*outer, count, channels // block, block]), len(outer)
        x = x.transpose([*range(rank), rank + 1, rank, rank + 2])
    return x.reshape([*outer, count * channels])


def _windows(op: ge.ConvolutionOp, x: Value, sizes: list[Size], taps: list[Size]) -> Value:
    """`[N, outputs..., taps..., C]`, from `[N, inputs..., C]`."""
    (batch, *_, channels), count = x.shape, len(sizes)
    shape, padding = (batch, *sizes, *taps, channels), op.padding.data
    index = axes(len(shape))
    outputs, offsets = index[1 : count + 1], index[count + 1 : -1]
    steps = list(zip(op.strides.data, op.dilations.data, strict=True))
    if op.transposed:
        ends = [size + max(p, 0) for size, p in zip(sizes, integers(op.padding), strict=True)]
        places = zip(outputs, offsets, steps, padding, ends, strict=True)
        at = [_undone(o + p - t * d, s, end) for o, t, (s, d), p, end in places]
        return x.window(shape, (index[0], *at, index[-1]))
    reach = [(n - 1) * s + (t - 1) * d + 1 for n, t, (s, d) in zip(sizes, taps, steps, strict=True)]
    is_padded = any(padding) or not all(map(is_at_least, x.shape[1:-1], reach))
    if isinstance(channels, int) and channels < FEW_CHANNELS and is_padded:
        x, padding = _padded(x, (batch, *reach, channels), (0, *padding, 0)), (0,) * count
    parts = zip(outputs, offsets, steps, padding, strict=True)
    at = [o * s + t * d - p for o, t, (s, d), p in parts]
    return x.window(shape, (index[0], *at, index[-1]))


def _undone(position: Size, stride: Size, most: Size) -> Size:
    """The index that `stride` takes to `position`, or a negative one if there is none."""
    return position // stride - (position % stride) * most


def _padded(x: Value, shape: Shape, before: Index) -> Value:
    """Fusion stores a window that another one reads."""
    return x.window(shape, [i - p for i, p in zip(axes(x.rank), before, strict=True)])


def _by_sums(windows: Value, weights: Value, groups: int, wide: DType) -> Value:
    """As a reduction over taps, whose vectors run along the channels. Depthwise ones are such."""
    filters, *taps, channels = weights.shape
    outer = windows.shape[: -len(taps) - 1]
    windows = windows.reshape([*outer, *taps, groups, 1, channels])
    order = [*range(2, len(taps) + 2), 0, 1, len(taps) + 2]
    weights = weights.reshape([groups, filters // groups, *taps, channels]).transpose(order)
    terms = windows.cast(wide) * weights.cast(wide)
    return terms.sum([*range(len(outer), len(outer) + len(taps)), -1])


@dataclass(frozen=True)
class ExpandConvolutions(ModulePass):
    """Writes a convolution as a matmul of a window with channels last, or if depthwise as a sum."""

    name = "expand-convolutions"
    in_place: bool = True
    """Whether kernels read an OIHW filter that is an input where it lies, as a CPU's do."""
    narrow_group: int = 8
    """Groups of so many channels and filters become sums too, which a CPU's vectors can span.

    Unless it is 0, so does a convolution of many channels that has only one or two filters.
    """

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        def expand_convolution(op: ge.ConvolutionOp, build: Builder) -> Value:
            return _expanded(op, build, self.in_place, self.narrow_group)

        apply_patterns(op, [split_phases])
        apply_patterns(op, [expand_convolution])
