"""Recurrent layers, as loops over their steps."""

from collections.abc import Callable
from functools import partial

from transroad.dialects import ge
from transroad.dialects.ge import compositions, control_flow
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.dialects.ge.control_flow import Values
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.contractions import multiplied
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.lowerings.sequences import slices, stacked
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Shape, Size

Activation = Callable[[Value], Value]
Projection = Callable[[Value, tuple[Size, Size]], Value]
"""Multiplies by a weight, for the results from a start and of a length."""
_ACTIVATIONS: dict[str, Activation] = {
    "Sigmoid": compositions.sigmoid,
    "Tanh": lambda x: x.map(ge.TanhOp),
    "Relu": compositions.relu,
}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class RecurrentCell:
    """One direction of a layer. A step goes from the projected input and the state to the next."""

    def __init__(
        self,
        node: Node,
        kind: str,
        way: int,
        width: Size,
        r: Projection,
        bias: Value | None,
        peepholes: Value | None,
    ):
        count = len(defaults := _DEFAULTS[kind])
        names = (node["activations"] or defaults * 2)[way * count : (way + 1) * count]
        if unknown := set(names) - _ACTIVATIONS.keys():
            raise Error(f"the activation {min(unknown)} is not supported")
        self._node = node
        self._names = names
        self._width = width
        self._r = r
        self._bias = bias
        self._peepholes = peepholes

    def _activated(self, position: int, x: Value) -> Value:
        if limit := self._node["clip"]:
            x = x.map(ge.MaximumOp, -limit).map(ge.MinimumOp, limit)
        return _ACTIVATIONS[self._names[position]](x)

    def _gates(self, x: Value) -> list[Value]:
        count = self._node.sizes.constant(x.shape[-1] // self._width)
        return [x.narrow(-1, i * self._width, self._width) for i in range(count)]

    def _recurrence(self, h: Value, first: int, count: int) -> Value:
        span = first * self._width, count * self._width
        total = self._r(h, span)
        return total + self._bias.narrow(0, *span) if self._bias is not None else total

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self._activated(0, x + self._recurrence(h, 0, 1))]

    def gru(self, x: Value, h: Value) -> list[Value]:
        *gates, candidate = self._gates(x)
        pairs = zip(gates, self._gates(self._recurrence(h, 0, 2)), strict=True)
        update, reset = (self._activated(0, a + b) for a, b in pairs)
        if self._node["linear_before_reset"]:
            candidate = candidate + reset * self._recurrence(h, 2, 1)
        else:
            candidate = candidate + self._recurrence(reset * h, 2, 1)
        return [(1 - update) * self._activated(1, candidate) + update * h]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        *gates, candidate = self._gates(x + self._recurrence(h, 0, 4))

        def gate(position: int, c: Value) -> Value:
            total = gates[position]
            if self._peepholes is not None:
                total = total + self._gates(self._peepholes)[position] * c
            return self._activated(0, total)

        taken = gate(0, c)
        kept = 1 - taken if self._node["input_forget"] else gate(2, c)
        c = kept * c + taken * self._activated(1, candidate)
        return [gate(1, c) * _ACTIVATIONS[self._names[2]](c), c]


_STEPS: dict[str, Callable[..., list[Value]]] = {
    "RNN": RecurrentCell.rnn,
    "GRU": RecurrentCell.gru,
    "LSTM": RecurrentCell.lstm,
}


@lowers(*_STEPS)
def layer(node: Node, x: Value, w: Value, r: Value, *optional: Value | None) -> list[Value]:
    def projection(weights: Value, way: int) -> Projection:
        weight = widened(slices(node, weights, 0)[way])
        return lambda y, span: multiplied(node, y, weight.narrow(0, *span).T)

    def projections(way: int) -> tuple[Projection, Projection]:
        return projection(w, way), projection(r, way)

    w = node.fitted(w, [*r.shape[:2], w.shape[-1]])
    return recur(node, node.proto.op_type, x, r.shape[1:], projections, *optional)


def recur(
    node: Node,
    kind: str,
    x: Value,
    sizes: Shape,
    projections: Callable[[int], tuple[Projection, Projection]],
    *optional: Value | None,
) -> list[Value]:
    """`sizes` are the widths of all gates and of one. Each direction projects inputs and states."""
    bias, lengths, h, c, peepholes = (*optional, *[None] * 5)[:5]
    rows, width = sizes
    is_batch_first = node["layout"]
    dtype = x.dtype
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    x = widened(x.transpose([1, 0, 2]) if is_batch_first else x)
    ways = []
    shape = x.shape[1], width
    for way in range(2 if direction == "bidirectional" else 1):

        def own(tensor: Value, axis: int = 0, way: int = way) -> Value:
            return widened(slices(node, tensor, axis)[way])

        w, r = projections(way)
        projected = w(x, (0, rows))
        if bias is not None:
            projected = projected + own(bias).narrow(0, 0, rows)
        cell = RecurrentCell(
            node,
            kind,
            way,
            width,
            r,
            None if bias is None else own(bias).narrow(0, rows, rows),
            None if peepholes is None else own(peepholes),
        )
        state = [
            node.fitted(own(first, is_batch_first or 0), shape)
            if first is not None
            else node.builder.full(shape, 0, x.dtype)
            for first in ([h, c] if kind == "LSTM" else [h])
        ]
        is_reversed = bool(way) or direction == "reverse"
        ways.append(
            _along_time(node, partial(_STEPS[kind], cell), projected, state, lengths, is_reversed)
        )
    history, *finals = zip(*ways, strict=True)
    y = stacked(node, history, 1)
    results = [y.transpose([2, 0, 1, 3]) if is_batch_first else y]
    results += [stacked(node, final, is_batch_first or 0) for final in finals]
    return [result.cast(dtype) for result in results]


def _along_time(
    node: Node,
    advance: Callable[..., list[Value]],
    projected: Value,
    first: Values,
    lengths: Value | None,
    is_reversed: bool,
) -> list[Value]:
    """The hidden state of each step, and then the last state."""
    steps, batch, _ = projected.shape
    if lengths is not None:
        lengths = node.fitted(lengths, [batch]).cast(DType.int64).reshape([batch, 1])

    def step(time: Value, state: Values) -> tuple[Values, Values]:
        new = advance(compositions.take(projected, 0, time), *state)
        if lengths is None:
            return new, new[:1]
        is_live = lengths > time
        kept = [is_live.select(*pair) for pair in zip(new, state, strict=True)]
        return kept, [is_live.select(new[0], 0)]

    last, history = control_flow.scan(node.builder, steps, first, step, is_reversed)
    return [*history, *last]
