"""Recurrent cells as plain arithmetic, and recurrent layers as operators that become loops.

PyTorch would unroll a layer for one length, or call operators that only CUDA or oneDNN has.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear


def _lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    gates = linear(input, w_ih, b_ih) + linear(hx[0], w_hh, b_hh)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * hx[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _gru_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    new = linear(input, w_ih, b_ih).chunk(3, 1)
    old = linear(hx, w_hh, b_hh).chunk(3, 1)
    reset = (new[0] + old[0]).sigmoid()
    update = (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + update * (hx - candidate)


@torch.library.custom_op("transroad::recur", mutates_args=())
def _recur(kind: str, inputs: Tensor, first: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The state after each step, from the projected inputs. It stacks an LSTM's two tensors."""
    raise NotImplementedError("a recurrent layer must be on the Session's device")


@torch.library.custom_op("transroad::recur_backward", mutates_args=())
def _recur_backward(
    kind: str, inputs: Tensor, olds: Tensor, before: Tensor, weight: Tensor, slopes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `inputs`, of the projected hidden states, and of the first state."""
    raise NotImplementedError("a recurrent layer must be on the Session's device")


@_recur.register_fake
def _states(kind: str, inputs: Tensor, first: Tensor, *_: object) -> Tensor:
    return inputs.new_empty(inputs.shape[0], first.shape[0], inputs.shape[1], first.shape[2])


@_recur_backward.register_fake
def _gradients(kind: str, inputs: Tensor, olds: Tensor, before: Tensor, *_: object) -> Any:
    return (*(inputs.new_empty(x) for x in (inputs.shape, inputs.shape, before.shape[1:])),)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.kind = inputs[0]
    ctx.save_for_backward(*inputs[1:], output)


def _backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
    """All products but one are made for the whole sequence at once."""
    inputs, first, weight, bias, states = ctx.saved_tensors
    before = torch.cat([first[None], states]).narrow(0, 0, states.shape[0])
    olds = linear(before[:, 0], weight, bias)
    by_inputs, by_olds, by_first = _recur_backward(ctx.kind, inputs, olds, before, weight, slopes)
    by_weight = by_olds.flatten(0, 1).T @ before[:, 0].flatten(0, 1)
    return None, by_inputs, by_first, by_weight, None if bias is None else by_olds.sum((0, 1))


_recur.register_autograd(_backward, setup_context=_save)


def _layers(kind: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes what `torch.lstm` and its like do. A packed sequence is left to them."""
    if kwargs or isinstance(args[3], list | tuple):
        return stock(*args, **kwargs)
    x, first, weights, has_bias, layers, dropout, train, is_two_way, is_batch_first = args
    first, ways = first if kind == "lstm" else [first], 1 + is_two_way
    each, lasts = len(weights) // (layers * ways), []
    x = x.transpose(0, 1) if is_batch_first else x
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, True) if layer and dropout and train else x, []
        for at in range(layer * ways, (layer + 1) * ways):
            own, state = weights[at * each : (at + 1) * each], [part[at] for part in first]
            y, *last = _one_way(kind, x.flip(0) if at % ways else x, state, own, has_bias)
            outputs.append(y.flip(0) if at % ways else y)
            lasts.append(last)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


def _one_way(
    kind: str, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], has_bias: bool
) -> Sequence[Tensor]:
    if len(weights) % 2:  # an LSTM that projects its hidden state
        first = [part[None] for part in state]
        y, h, c = torch.lstm(x, first, [*weights], has_bias, 1, 0.0, True, False, False)
        return y, h[0], c[0]
    b_ih, b_hh = weights[2:] if has_bias else (None, None)
    inputs = linear(x, weights[0], b_ih)  # autocast may narrow it
    bias = None if b_hh is None else b_hh.to(inputs.dtype)
    states = _recur(kind, inputs, torch.stack(state).to(inputs), weights[1].to(inputs), bias)
    return states[:, 0], *states[-1]


_LAYERS: Mapping[str, Callable[..., Any]] = {
    "lstm": torch.lstm,
    "gru": torch.gru,
    "tanh": torch.rnn_tanh,
    "relu": torch.rnn_relu,
}
_CELLS: dict[Any, Callable[..., Any]] = {torch.lstm_cell: _lstm_cell, torch.gru_cell: _gru_cell}
RECURRENT: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    _CELLS | {stock: partial(_layers, kind, stock) for kind, stock in _LAYERS.items()}
)
