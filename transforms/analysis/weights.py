"""Sees through views to the weight that a matmul, a convolution or a lookup reads."""

from typing import NamedTuple

from xdsl.ir import SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.index import Index, axes, by_axis, simplify

Views = list[ge.ViewOp | ge.CastOp]


class Viewed(NamedTuple):
    source: SSAValue
    views: Views
    """The views and casts of floats that lead from `source` to the value, in order."""
    place: Index
    """Where the value's element `(d0, d1, ...)` is in `source`."""


def under_views(value: SSAValue) -> Viewed:
    shape = spec_of(value).shape
    extents, views = by_axis(shape), Views()
    index = tuple(simplify(axis, extents) for axis in axes(len(shape)))
    while isinstance(op := value.owner, ge.ViewOp | ge.CastOp):
        if isinstance(op, ge.ViewOp):
            index = tuple(simplify(coordinate, extents) for coordinate in op.source_index(index))
        elif not (op.dtype.is_float and spec_of(value).dtype.is_float):
            break
        views.insert(0, op)
        value = op.source
    return Viewed(value, views, index)


def source_of(value: SSAValue) -> SSAValue:
    """What lies under its views and casts."""
    while isinstance(value.owner, ge.ViewOp | ge.CastOp):
        value = value.owner.source
    return value


def is_decoded(value: SSAValue) -> bool:
    return isinstance(source_of(value).owner, ge.DecodeOp)
