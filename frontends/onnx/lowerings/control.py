"""Branches and loops.

A branch that sizes or inputs decide is taken while tracing. A loop is unrolled only if its rounds
differ in their shapes, or work on sequences.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from xdsl.ir import Block
from xdsl.rewriter import Rewriter

from transroad.dialects import ge
from transroad.dialects.ge import compositions, control_flow
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.control_flow import Values, end_with, inside
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.node import Node, axis_of
from transroad.frontends.onnx.lowerings.sequences import rounds, slices, stacked
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Size, variables

_BRANCHES = "then_branch", "else_branch"


@lowers("If")
def branch(node: Node, condition: Value) -> list[Any]:
    if (known := node.tracer.folder.decided(condition.ssa)) is not None:
        return node.run(node[_BRANCHES[not known]], [])
    build, draws = node.builder, node.tracer.draws
    outer, first_draw = {*node.sizes.symbols}, draws.count

    def traced() -> tuple[list[Block], list[Values]]:
        blocks, results, draws.count = [Block(), Block()], [], first_draw
        for block, name in zip(blocks, _BRANCHES, strict=True):
            with inside(build, block), node.tracer.folder.scope():
                results.append(_tensors(node.run(node[name], [])))
        return blocks, [*results]

    def chosen(blocks: list[Block], results: list[Values], end: Callable[[Values], Values]) -> Any:
        for block, values in zip(blocks, results, strict=True):
            with inside(build, block):
                like = end_with(build, end(values))
        return control_flow.add_region_op(build, ge.IfOp, [condition.reshape([])], like, blocks)

    blocks, results = traced()
    if not (places := _varying_axes(results[0], results[1], outer)):
        return [*chosen(blocks, results, lambda values: values)]
    # A first pass finds the sizes, which a symbol must have before its region starts.
    hints = [max(node.sizes.hint(x[at].shape[axis]) for x in results) for at, axis in places]
    found = chosen(
        blocks,
        results,
        lambda values: [build.full([], values[at].shape[axis], DType.int64) for at, axis in places],
    )
    sizes = [*map(node.sizes.bind, found, hints)]

    def resized(values: Values) -> Values:
        values = [*values]
        for (at, axis), size in zip(places, sizes, strict=True):
            values[at] = values[at].narrow(axis, 0, size)
        return values

    return [*chosen(*traced(), resized)]


def _varying_axes(ones: Values, others: Values, outer: set[str]) -> list[tuple[int, int]]:
    """Each result's position and axis, where the two branches may have different sizes."""
    places = []
    for at, (one, other) in enumerate(zip(ones, others, strict=True)):
        if (one.dtype, one.rank) != (other.dtype, other.rank):
            raise Error(f"data decides between {one.spec} and {other.spec}, which are not alike")
        for axis, (a, b) in enumerate(zip(one.shape, other.shape, strict=True)):
            if a != b or not variables(a) <= outer:
                places.append((at, axis))
    return places


def _tensors(values: Sequence[Any]) -> list[Value]:
    if any(type(x) is not Value for x in values):
        raise Error("only plain tensors can pass through a branch or a loop that data decides")
    return [*values]


class _LoopBody:
    """A loop's body, to be traced once for all rounds."""

    def __init__(self, node: Node, may_bind: bool):
        self._node, self._may_bind = node, may_bind

    def __call__(self, number: Value, inputs: Values, state: Values) -> tuple[Values, Values]:
        """The new state, and the other results."""
        node, outer = self._node, {*self._node.sizes.symbols}
        with node.tracer.folder.scope(), node.tracer.draws.in_round(number):
            results = _tensors(node.run(node["body"], inputs))
        if not self._may_bind and node.sizes.symbols.keys() - outer:
            raise Error("its sizes depend on the round")
        if not variables(*(n for x in results for n in x.shape)) <= outer:
            raise Error("the shapes of its results depend on the round")
        new = [*map(self._like, results, state)]
        return new, results[len(state) :]

    def _like(self, new: Value, old: Value) -> Value:
        if new.spec.numel == old.spec.numel == 1 and old.dtype is DType.bool:
            return new.reshape(old.shape)  # exporters give the condition either rank
        if new.shape != old.shape and self._node.sizes.depends_on_data(*new.shape, *old.shape):
            raise Error(f"a round turns {old.spec} into {new.spec}")
        return self._node.fitted(new, old.shape)


def _as_a_loop(
    node: Node, compiled: Callable[[_LoopBody], Any], unrolled: Callable[[], Any]
) -> Any:
    """Sizes that the round decides are better known while tracing, if that is possible."""
    with suppress(Error), node.tracer.attempt():
        return compiled(_LoopBody(node, may_bind=False))
    with suppress(Error), node.tracer.attempt():
        return unrolled()
    return compiled(_LoopBody(node, may_bind=True))


@lowers("Loop")
def loop(node: Node, most: Value | None, condition: Value | None = None, *state: Any) -> list[Any]:
    return [
        *_as_a_loop(
            node,
            lambda body: _compiled_loop(node, body, most, condition, _tensors(state)),
            lambda: _unrolled_loop(node, most, condition, state),
        )
    ]


def _compiled_loop(
    node: Node, body: _LoopBody, most: Value | None, condition: Value | None, state: Values
) -> Values:
    build, first_draw = node.builder, node.tracer.draws.count
    state = [build.full([], True, DType.bool) if condition is None else condition, *state]
    keeps_going = condition is None

    def test(number: Value, goes_on: Value, *_: Value) -> Value:
        is_early = build.full([], True, DType.bool) if most is None else number < most.reshape([])
        return is_early if condition is None else is_early & goes_on.reshape([])

    def advance(number: Value, *carried: Value) -> Values:
        nonlocal keeps_going
        new, _ = body(number, [number, *carried], carried)
        keeps_going |= new[0].ssa is carried[0].ssa or bool(node.tracer.folder.decided(new[0].ssa))
        return [number + 1, *new]

    zero = build.full([], 0, DType.int64)
    count, _, *last = control_flow.while_loop(build, test, advance, [zero, *state])
    if len(node["body"].output) == len(state):
        return last

    # To stack the rows takes their number. If data decides it, that loop has only counted them.
    starts = condition is None or node.tracer.folder.decided(condition.ssa)
    limit = None if most is None else node.tracer.folder.decided(most.ssa)
    length: Size
    if limit is not None and starts and keeps_going:
        length = node.sizes.maximum(limit, 0)
        assert isinstance(count.ssa.owner, ge.WhileOp)
        Rewriter.erase_op(count.ssa.owner)
    else:
        length = node.sizes.bind(count)
    node.tracer.draws.count = first_draw
    (_, *last), rows = control_flow.scan(
        build, length, state, lambda number, carried: body(number, [number, *carried], carried)
    )
    return [*last, *rows]


def _unrolled_loop(
    node: Node, most: Value | None, condition: Value | None, state: Sequence[Any]
) -> list[Any]:
    limit = node.sizes.constant(node.number(most)) if most is not None else math.inf
    goes_on = node.builder.full([], True, DType.bool) if condition is None else condition
    count = len(state)
    history: list[list[Value]] = []
    while len(history) < limit and (condition is None or node.number(goes_on)):
        step = node.builder.full([], len(rounds(node, len(history))), DType.int64)
        goes_on, *results = node.run(node["body"], [step, goes_on, *state])
        state = results[:count]
        history.append(results[count:])
    columns = range(len(node["body"].output) - 1 - count)
    return [*state, *(stacked(node, [row[i] for row in history], 0) for i in columns)]


@lowers("Scan")
def scan(node: Node, *inputs: Value) -> list[Value]:
    def setting(name: str, position: int) -> int:
        return int(node[f"scan_{name}"][position]) if node[f"scan_{name}"] else 0

    def in_order(x: Value, side: str, position: int) -> Value:
        is_reversed = setting(f"{side}_directions", position)
        return x.narrow(0, x.shape[0] - 1, x.shape[0], -1) if is_reversed else x

    count = len(inputs) - node["num_scan_inputs"]
    scanned = [_moved(x, setting("input_axes", i), 0) for i, x in enumerate(inputs[count:])]
    length = scanned[0].shape[0]
    scanned = [node.fitted(x, (length, *x.shape[1:])) for x in scanned]
    scanned = [in_order(x, "input", i) for i, x in enumerate(scanned)]

    def compiled(body: _LoopBody) -> tuple[Values, Values]:
        def step(at: Value, state: Values) -> tuple[Values, Values]:
            return body(at, [*state, *(compositions.take(x, 0, at) for x in scanned)], state)

        return control_flow.scan(node.builder, length, _tensors(inputs[:count]), step)

    def unrolled() -> tuple[Values, Values]:
        state, history = [*inputs[:count]], []
        for row in zip(*(slices(node, x, 0) for x in scanned), strict=True):
            results = node.run(node["body"], [*state, *row])
            state = results[:count]
            history.append(results[count:])
        columns = range(len(node["body"].output) - count)
        return state, [stacked(node, [row[i] for row in history], 0) for i in columns]

    state, stacks = _as_a_loop(node, compiled, unrolled)
    stacks = [in_order(x, "output", i) for i, x in enumerate(stacks)]
    return [*state, *(_moved(x, 0, setting("output_axes", i)) for i, x in enumerate(stacks))]


def _moved(x: Value, axis: int, to: int) -> Value:
    order = [*range(x.rank)]
    order.insert(axis_of(to, x.rank), order.pop(axis_of(axis, x.rank)))
    return x.transpose(order)
