"""Recurrent layers as loops, forwards and backwards. `tracing/recurrent.py` has the operators."""

from transroad.dialects import ge
from transroad.dialects.ge import control_flow
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import relu, sigmoid, take, widened
from transroad.dialects.ge.control_flow import Values
from transroad.frontends.lowering import lowers
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.lowerings.contractions import multiplied

_GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


def _tanh(x: Value) -> Value:
    return x.map(ge.TanhOp)


def _gates(kind: str, x: Value) -> list[Value]:
    width = x.shape[1] // _GATES[kind]
    return [x.narrow(1, at * width, width) for at in range(_GATES[kind])]


def _parts(stack: Value) -> list[Value]:
    """The hidden state, and an LSTM's cell state."""
    count, *shape = stack.shape
    assert isinstance(count, int)
    return [widened(stack.narrow(0, at, 1).reshape(shape)) for at in range(count)]


def _stacked(parts: Values) -> Value:
    return parts[0].builder.concat([x.reshape([1, *x.shape]) for x in parts], 0)


def _activations(kind: str, new: Value, old: Value) -> list[Value]:
    """From the projections of the input and of the hidden state."""
    if kind == "gru":
        news, olds = _gates(kind, new), _gates(kind, old)
        reset, update = sigmoid(news[0] + olds[0]), sigmoid(news[1] + olds[1])
        return [reset, update, _tanh(news[2] + reset * olds[2])]
    if kind == "lstm":
        enter, forget, candidate, leave = _gates(kind, new + old)
        return [sigmoid(enter), sigmoid(forget), _tanh(candidate), sigmoid(leave)]
    return [_tanh(new + old) if kind == "tanh" else relu(new + old)]


def _advanced(kind: str, gates: Values, state: Values) -> Values:
    if kind == "gru":
        _, update, candidate = gates
        return [candidate + update * (state[0] - candidate)]
    if kind == "lstm":
        enter, forget, candidate, leave = gates
        cell = forget * state[1] + enter * candidate
        return [leave * _tanh(cell), cell]
    return gates


@lowers("transroad.recur")
def recur(
    call: Call, kind: str, inputs: Value, first: Value, weight: Value, bias: Value | None
) -> Value:
    def step(time: Value, state: Values) -> tuple[Values, Values]:
        old = multiplied(state[0].cast(weight.dtype), weight.T, state[0].dtype)
        old = old if bias is None else old + widened(bias)
        new = _advanced(kind, _activations(kind, widened(take(inputs, 0, time)), old), state)
        return new, [_stacked(new).cast(call.dtype)]

    first = call.aligned(first, call.shape[1:])
    _, (states,) = control_flow.scan(call.builder, inputs.shape[0], _parts(first), step)
    return states


@lowers("transroad.recur_backward")
def recur_backward(
    call: Call, kind: str, inputs: Value, olds: Value, before: Value, weight: Value, slopes: Value
) -> list[Value]:
    def step(time: Value, later: Values) -> tuple[Values, Values]:
        new, old, state, given = (take(x, 0, time) for x in (inputs, olds, before, slopes))
        gates = _activations(kind, widened(new), widened(old))
        slope = [a + b for a, b in zip(later, _parts(given), strict=True)]
        by_new, by_old, direct = _slopes(kind, gates, widened(old), _parts(state), slope)
        rows = [call.builder.concat(x, 1).cast(call.dtype) for x in (by_new, by_old)]
        hidden = direct[0] + multiplied(rows[1], weight, direct[0].dtype)
        return [hidden, *direct[1:]], rows[: 1 + (kind == "gru")]

    zeros = _parts(call.builder.full(before.shape[1:], 0, call.dtype))
    first, rows = control_flow.scan(call.builder, inputs.shape[0], zeros, step, reverse=True)
    return [rows[0], rows[-1], _stacked(first).cast(call.dtype)]


def _slopes(
    kind: str, gates: Values, old: Value, state: Values, slope: Values
) -> tuple[Values, Values, Values]:
    """Those of the two projections, gate by gate, and those of the state but through its own."""
    zero = old.builder.full(slope[0].shape, 0, old.dtype)
    if kind == "gru":
        reset, update, candidate = gates
        inner = slope[0] * (1 - update) * (1 - candidate * candidate)
        by_reset = inner * _gates(kind, old)[2] * reset * (1 - reset)
        shared = [by_reset, slope[0] * (state[0] - candidate) * update * (1 - update)]
        return [*shared, inner], [*shared, inner * reset], [slope[0] * update]
    if kind == "lstm":
        enter, forget, candidate, leave = gates
        shown = _tanh(forget * state[1] + enter * candidate)
        cell = slope[1] + slope[0] * leave * (1 - shown * shown)
        sums = [
            cell * candidate * enter * (1 - enter),
            cell * state[1] * forget * (1 - forget),
            cell * enter * (1 - candidate * candidate),
            slope[0] * shown * leave * (1 - leave),
        ]
        return sums, sums, [zero, cell * forget]
    (hidden,) = gates
    total = slope[0] * (1 - hidden * hidden) if kind == "tanh" else (hidden > 0).select(slope[0], 0)
    return [total], [total], [zero]
