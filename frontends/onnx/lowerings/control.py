"""Branches, loops and sequences. Tracing decides each branch, and unrolls each loop."""

import math
from collections.abc import Sequence
from typing import Any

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


@lowers("If")
def branch(node: Node, condition: Value) -> list[Any]:
    return node.run(node["then_branch" if node.number(condition) else "else_branch"], [])


@lowers("Loop")
def loop(node: Node, most: Value | None, condition: Value | None = None, *state: Any) -> list[Any]:
    limit = node.sizes.constant(node.number(most)) if most is not None else math.inf
    goes_on = node.builder.full([], True, DType.bool) if condition is None else condition
    count = len(state)
    history: list[list[Value]] = []
    while len(history) < limit and (condition is None or node.number(goes_on)):
        step = node.builder.full([], len(rounds(node, len(history))), DType.int64)
        goes_on, *results = node.run(node["body"], [step, goes_on, *state])
        state = tuple(results[:count])
        history.append(results[count:])
    columns = range(len(node["body"].output) - 1 - count)
    return [*state, *(stacked(node, [row[i] for row in history], 0) for i in columns)]


@lowers("Scan")
def scan(node: Node, *inputs: Value) -> list[Value]:
    def setting(name: str, position: int) -> int:
        return int(node[f"scan_{name}"][position]) if node[f"scan_{name}"] else 0

    count = len(inputs) - node["num_scan_inputs"]
    state = [*inputs[:count]]
    history = []
    scanned = (
        slices(node, x, setting("input_axes", i))[:: -1 if setting("input_directions", i) else 1]
        for i, x in enumerate(inputs[count:])
    )
    for row in zip(*scanned, strict=True):
        results = node.run(node["body"], [*state, *row])
        state = results[:count]
        history.append(results[count:])
    for i in range(len(node["body"].output) - count):
        column = [row[i] for row in history][:: -1 if setting("output_directions", i) else 1]
        state.append(stacked(node, column, setting("output_axes", i)))
    return state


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
