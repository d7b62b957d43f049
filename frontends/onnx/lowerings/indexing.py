"""Operators that read or write at places that tensors give."""

from collections.abc import Sequence

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import scattered, wrap_negative
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.creation import extents
from transroad.frontends.onnx.lowerings.node import Node, along_axis, axis_of
from transroad.support.index import Size, axes

_REDUCTIONS: dict[str | None, bool | str] = {None: False, "none": False, "add": True}
_REDUCTIONS |= {"mul": "product", "max": "max", "min": "min"}


@lowers("Gather")
def gather(node: Node, x: Value, index: Value) -> Value:
    axis = axis_of(node["axis"], x.rank)
    size, source = x.shape[axis], index.ssa.owner
    if isinstance(source, ge.ConstantOp) and index.spec.numel == 1:
        at = int(source.number) + (size if source.number < 0 else 0)
        if node.sizes.holds(at) and node.sizes.holds(size - 1 - at):
            shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
            return x.narrow(axis, at, 1).reshape(shape)
    return compositions.take(x, axis, wrap_negative(index, size))


def _places(node: Node, x: Value, index: Value) -> list[Size | Value]:
    axis = axis_of(node["axis"], x.rank)
    return compositions.along(x, axis, wrap_negative(index, x.shape[axis]))


@lowers("GatherElements")
def gather_elements(node: Node, x: Value, index: Value) -> Value:
    return x.gather(index.shape, _places(node, x, index))


def _tuples(
    node: Node, x: Value, index: Value, batch: int
) -> tuple[list[Size], list[Size | Value]]:
    """The shape of the slices that the last axis of `index` names, and their places in `x`."""
    outer = index.shape[:-1]
    depth = node.sizes.constant(index.shape[-1])
    inner = x.shape[batch + depth :]
    at = axes(len(outer) + len(inner))
    columns = (index.narrow(-1, i, 1).reshape([*outer, *[1] * len(inner)]) for i in range(depth))
    picked = [wrap_negative(column, x.shape[batch + i]) for i, column in enumerate(columns)]
    return [*outer, *inner], [*at[:batch], *picked, *at[len(outer) :]]


@lowers("GatherND")
def gather_tuples(node: Node, x: Value, index: Value) -> Value:
    return x.gather(*_tuples(node, x, index, node["batch_dims"] or 0))


def _combined(node: Node, x: Value, updates: Value, at: Sequence[Size | Value]) -> Value:
    accumulate = _REDUCTIONS[node.choice("reduction", *_REDUCTIONS)]
    return x if 0 in updates.shape else scattered(x, updates, at, accumulate)


@lowers("ScatterElements")
def scatter_elements(node: Node, x: Value, index: Value, updates: Value) -> Value:
    return _combined(node, x, node.fitted(updates, index.shape), _places(node, x, index))


@lowers("ScatterND")
def scatter_tuples(node: Node, x: Value, index: Value, updates: Value) -> Value:
    shape, at = _tuples(node, x, index, 0)
    return _combined(node, x, node.fitted(updates, shape), at)


@lowers("TensorScatter")
def write_cache(node: Node, cache: Value, update: Value, starts: Value | None = None) -> Value:
    axis = axis_of(node["axis"], cache.rank)
    at = node.builder.index(update.shape, axes(update.rank)[axis])
    at = at + along_axis(node, starts, at, 0) if starts is not None else at
    if node.choice("mode", "linear", "circular") == "circular":
        at = at.map(ge.RemOp, cache.shape[axis])
    return cache.scatter(update, compositions.along(cache, axis, at))


@lowers("ReverseSequence")
def reverse(node: Node, x: Value, lengths: Value) -> Value:
    time = node.builder.index(x.shape, axes(x.rank)[node["time_axis"]])
    length = along_axis(node, lengths, time, node["batch_axis"])
    at = (time < length).select(length - 1 - time, time)
    return x.gather(x.shape, compositions.along(x, node["time_axis"], at))


@lowers("TopK")
def top(node: Node, x: Value, count: Value) -> list[Value]:
    axis = node["axis"]
    (wanted,) = extents(node, [node.number(count)])
    order = compositions.argsort(x, axis, node["largest"] != 0, wanted)
    return [x.gather(order.shape, compositions.along(x, axis, order)), order]
