"""Operators that make tensors from numbers and sizes."""

from collections.abc import Sequence

import numpy as np

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened, wrap_negative
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.carried import Typed, carrier_of, type_of, typed
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.frontends.onnx.tensors import element_type
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, axes, ceil_div


@lowers("Constant")
def constant(node: Node) -> Typed:
    (name,) = (x.name for x in node.proto.attribute)
    if name == "value":
        return node.tracer.stored(node[name])
    if "float" not in name and "int" not in name:
        raise Error(f"a {name} is not supported")
    return node.tracer.constant(np.array(node[name], np.float32 if "float" in name else np.int64))


@lowers("ConstantOfShape")
def filled(node: Node, shape: Value) -> Typed:
    given = node["value"]
    fill = node.tracer.stored(given) if given else node.builder.full([], 0, DType.float32)
    sizes = extents(node, node.elements(shape))
    return typed(carrier_of(fill).reshape([]).broadcast(sizes), type_of(fill))


def extents(node: Node, sizes: Sequence[Size]) -> Sequence[Size]:
    if not all(map(node.sizes.holds, sizes)):
        raise Error(f"{[*map(node.sizes.hint, sizes)]} is not a shape")
    return sizes


def scalar_for(x: Value, setting: Value) -> Value:
    """The version converter makes a float32 of what was an attribute, whatever floats `x` has."""
    return (setting.cast(x.dtype) if x.dtype.is_float else setting).reshape([])


@lowers("Shape")
def shape_of(node: Node, x: Value) -> Value:
    parts = [node.builder.full([1], n, DType.int64) for n in x.shape[node["start"] : node["end"]]]
    return node.builder.concat(parts, 0) if parts else node.builder.full([0], 0, DType.int64)


@lowers("Size")
def size_of(node: Node, x: Value) -> Value:
    return node.builder.full([], x.spec.numel, DType.int64)


@lowers("OptionalHasElement")
def is_given(node: Node, x: Value | None = None) -> Value:
    """No graph takes or makes an optional, so this is a tensor, a sequence or left out."""
    return node.builder.full([], x is not None, DType.bool)


@lowers("Range")
def arange(node: Node, start: Value, end: Value, step: Value) -> Value:
    if start.dtype.is_float:
        count = node.sizes.maximum(_float_count(node, *map(widened, (start, end, step))), 0)
        steps = node.builder.index([count], axes(1)[0]).cast(start.dtype.arithmetic)
        return (steps * widened(step).reshape([]) + widened(start).reshape([])).cast(start.dtype)
    first, last, delta = map(node.number, (start, end, step))
    if not (delta := node.sizes.constant(delta)):
        raise Error("its step is 0")
    count = node.sizes.maximum(ceil_div((last - first) * (1 if delta > 0 else -1), abs(delta)), 0)
    return node.builder.index([count], first + axes(1)[0] * delta).cast(start.dtype)


def _float_count(node: Node, start: Value, end: Value, step: Value) -> Size:
    """To count up to a size that was cast to float leaves it a symbol."""
    is_cast = isinstance(cast := end.ssa.owner, ge.CastOp) and not cast.dtype.is_float
    counted = ((end - start) / step).map(ge.CeilOp).cast(DType.int64)
    if is_cast and [node.tracer.folder.decided(x.ssa) for x in (start, step)] == [0, 1]:
        assert isinstance(cast, ge.CastOp)
        counted = node.builder.wrap(cast.source)
    count: Size = node.number(counted)
    return count


@lowers("EyeLike")
def eye(node: Node, x: Value) -> Value:
    row, column = axes(x.rank)
    is_one = node.builder.index(x.shape, column - row).eq(node["k"])
    return is_one.cast(element_type(node["dtype"]) if node["dtype"] else x.dtype)


@lowers("Trilu")
def triangle(node: Node, x: Value, k: Value | None = None) -> Value:
    if x.rank < 2:
        raise Error(f"expected a matrix or a batch of them, not {x.spec}")
    row, column = axes(2)
    height = node.builder.index(x.shape[-2:], column - row)
    diagonal = k.reshape([]) if k is not None else 0
    return (height >= diagonal if node["upper"] else height <= diagonal).select(x, 0)


@lowers("OneHot")
def one_hot(node: Node, x: Value, depth: Value, values: Value) -> Value:
    (count,) = extents(node, [node.number(depth.cast(DType.int64))])
    axis = axis_of(node["axis"], x.rank + 1)
    before, after = x.shape[:axis], x.shape[axis:]
    places = node.builder.index([*before, count, *after], axes(x.rank + 1)[axis])
    off, on = (values.narrow(0, i, 1).reshape([]) for i in range(2))
    return wrap_negative(x, count).reshape([*before, 1, *after]).eq(places).select(on, off)
