"""Sequences of tensors. They exist only while a model is traced."""

from collections.abc import Sequence

from transroad.dialects.ge.builder import Value
from transroad.frontends.lowering import Lowering, lowers
from transroad.frontends.onnx.lowerings.movement import joined, pieces
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, ceil_div

MOST_ROUNDS = 1024


def rounds(node: Node, count: Size) -> range:
    if (count := node.sizes.constant(count)) > MOST_ROUNDS:
        raise Error(f"it has {count} rounds, and at most {MOST_ROUNDS} are unrolled")
    return range(count)


def slices(node: Node, x: Value, axis: int) -> list[Value]:
    axis = axis_of(axis, x.rank)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return [x.narrow(axis, i, 1).reshape(shape) for i in rounds(node, x.shape[axis])]


def stacked(node: Node, parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise Error("it has no rounds, so the shape of its results is not known")
    axis = axis_of(axis, parts[0].rank + 1)
    return joined(node, [x.reshape([*x.shape[:axis], 1, *x.shape[axis:]]) for x in parts], axis)


SEQUENCES = [
    Lowering(["SequenceEmpty", "SequenceConstruct"], lambda node, *parts: parts),
    Lowering(["SequenceAt"], lambda node, parts, at: parts[node.sizes.constant(node.number(at))]),
    Lowering(
        ["SequenceLength"], lambda node, parts: node.builder.full([], len(parts), DType.int64)
    ),
]


@lowers("SequenceInsert")
def insert(node: Node, parts: tuple[Value, ...], x: Value, at: Value | None = None) -> object:
    position = node.sizes.constant(node.number(at)) if at is not None else len(parts)
    return (*parts[:position], x, *parts[position:])


@lowers("ConcatFromSequence")
def concat(node: Node, parts: tuple[Value, ...]) -> Value:
    return (stacked if node["new_axis"] else joined)(node, parts, node["axis"])


@lowers("SplitToSequence")
def split(node: Node, x: Value, given: Value | None = None) -> tuple[Value, ...]:
    if given is None and not node["keepdims"]:
        return tuple(slices(node, x, node["axis"]))
    lengths = node.elements(given) if given is not None else [1]
    total = x.shape[node["axis"]]
    if given is None or not given.rank:
        whole = rounds(node, ceil_div(total, lengths[0]))
        lengths = [node.sizes.minimum(lengths[0], total - i * lengths[0]) for i in whole]
    return tuple(pieces(node, x, lengths))
