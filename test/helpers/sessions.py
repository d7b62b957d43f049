"""Small sources for a Session."""

import torch
from torch import nn

import transroad


class Model(nn.Module):
    """`function(self, ...)` as a module that has the linear layer `fc`, and these buffers."""

    def __init__(self, function, persistent=True, **buffers):
        super().__init__()
        self.function, self.fc = function, nn.Linear(8, 8)
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=persistent)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


SIDE = 20
"""Of the matrices in `reader`. No tile divides it."""


def reader(dtype=torch.float32, **layouts):
    """Multiplies its input by each of the named variables, which it asks for in a layout."""
    builder = transroad.GraphBuilder()
    y = builder.input("x", dtype, (SIDE, SIDE))
    for name, layout in layouts.items():
        weight = builder.variable(name, torch.float32, (SIDE, SIDE)).read().cast(dtype)
        y = y @ weight.transdata(layout) if layout else y + weight
    return builder.finish(y=y)


def integers(*shape):
    """Floats whose sums and products are exact."""
    return torch.randint(-3, 4, shape or (SIDE, SIDE)).float()


def roads(session):
    return {name: str(list(variable.road)) for name, variable in session.variables.items()}
