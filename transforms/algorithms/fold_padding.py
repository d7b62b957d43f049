"""Lets convolutions and pools read their input where it is, with no padded copy."""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.folding import constant
from transroad.dialects.kernel.bounds import Interval, interval_of
from transroad.support.index import Size, by_axis, terms, var, variables
from transroad.transforms.driver import apply_patterns


class Padding(NamedTuple):
    source: SSAValue
    axis: int
    before: Size


def _padding(value: SSAValue, fill: float) -> Padding | None:
    """If `value` is one tensor between borders of `fill`, and nothing else needs it."""
    if not isinstance(op := value.owner, ge.ConcatOp) or not value.has_one_use():
        return None
    is_border = [(x := constant(part)) is not None and repr(x) == repr(fill) for part in op.parts]
    if is_border.count(False) != 1:
        return None
    *borders, source = op.parts[: is_border.index(False) + 1]
    return Padding(source, op.axis, sum(spec_of(x).shape[op.axis] for x in borders))


def fold_into_convolution(op: ge.ConvolutionOp, build: Builder) -> Value | None:
    """The far end's padding follows from the result's shape."""
    padding = _padding(op.source, 0.0 if spec_of(op.source).dtype.is_float else 0)
    if not padding or padding.axis < 2 or op.transposed or not isinstance(padding.before, int):
        return None
    sizes = list(op.padding.data)
    sizes[padding.axis - 2] += padding.before
    operands = build.wrap(padding.source), build.wrap(op.filter)
    properties = op.properties | {"padding": SizesAttr(tuple(sizes))}
    return build.emit(ge.ConvolutionOp, operands, spec_of(op.result), **properties)


def fold_into_window(op: ge.WindowOp, build: Builder) -> Value | None:
    if not (padding := _padding(op.source, op.number)):
        return None
    at = list(op.at.data)
    at[padding.axis] -= padding.before
    return build.wrap(padding.source).window(spec_of(op.result).shape, at, op.number)


def drop_taps_past_the_end(op: ge.SumOp | ge.MaxOp, build: Builder) -> Value | None:
    """A global pool may be written with a window far larger than any input."""
    identity = 0 if isinstance(op, ge.SumOp) else spec_of(op.result).dtype.limits[0]
    if not isinstance(window := op.source.owner, ge.WindowOp) or window.number != identity:
        return None
    shape = list(spec_of(op.source).shape)
    box = {x: Interval(0, n - 1) for x, n in by_axis(shape).items() if isinstance(n, int)}
    for place, size in zip(window.at.data, spec_of(window.source).shape, strict=True):
        if not isinstance(size, int) or not variables(place) <= box.keys():
            continue
        for axis in op.reduced:
            if (step := terms(place).get((name := f"d{axis}",), 0)) > 0:
                first = interval_of(place - step * var(name), box).low
                shape[axis] = min(box[name].high + 1, max(-(-(size - first) // step), 1))
    if tuple(shape) == spec_of(op.source).shape:
        return None
    patches = build.wrap(window.source).window(shape, window.at.data, window.number)
    return patches.reduce(type(op), op.reduced)


@dataclass(frozen=True)
class FoldPadding(ModulePass):
    """Makes a constant padding part of the convolution or the window that reads it.

    It also drops the taps of a pool that only ever meet padding.
    """

    name = "fold-padding"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_patterns(op, [fold_into_convolution, fold_into_window, drop_taps_past_the_end])
