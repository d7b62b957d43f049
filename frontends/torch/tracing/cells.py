"""Recurrent cells as plain arithmetic. On a GPU, PyTorch's own are operators that only CUDA has."""

from collections.abc import Callable, Mapping, Sequence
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


CELLS: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {torch.lstm_cell: _lstm_cell, torch.gru_cell: _gru_cell}
)
