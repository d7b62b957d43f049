"""Convolution and pooling, against PyTorch's own, through both routes."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import transroad
from helpers.engines import ENGINES

LAYERS = {
    "first layer": (lambda: nn.Conv2d(3, 9, 5, stride=2, padding=2), (2, 3, 11, 9)),
    "padded taps": (lambda: nn.Conv2d(16, 20, 3, padding=1), (2, 16, 5, 7)),
    "deep": (lambda: nn.Conv2d(136, 5, 3, stride=2, padding=1), (1, 136, 5, 5)),
    "pointwise": (lambda: nn.Conv2d(10, 18, 1, bias=False), (2, 10, 3, 5)),
    "dilated": (lambda: nn.Conv1d(4, 6, 3, dilation=3, padding=2), (2, 4, 13)),
    "grouped": (lambda: nn.Conv3d(6, 12, 2, groups=2, padding=(1, 0, 1)), (1, 6, 3, 4, 3)),
    "depthwise": (lambda: nn.Conv2d(18, 36, 3, padding=1, groups=18), (1, 18, 6, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 10, 3, 2, 1, 1, groups=2), (1, 4, 3, 4)),
    "phases": (lambda: nn.ConvTranspose2d(4, 6, (5, 4), (3, 2), (4, 1), (2, 0)), (2, 4, 4, 5)),
    "long rows": (lambda: nn.Conv2d(3, 3, 3, padding=1, groups=3), (2, 3, 5, 37)),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1, 1, True, True), (2, 3, 8, 7)),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1, True, False), (2, 3, 8, 7)),
}


@pytest.mark.parametrize("engine", [*ENGINES, pytest.param(("reference", "cpu"), id="reference")])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name, engine):
    torch.manual_seed(0)
    (make, shape), (engine, place) = LAYERS[name], engine
    layer, x = make().requires_grad_(False), torch.randn(shape)
    expected = layer(x)
    graph = transroad.Session(place, engine=engine, strict=True).add_graph(layer)
    assert_close(graph(x.to(place)), expected, atol=1e-4, rtol=1e-4, check_device=False)


@pytest.mark.parametrize(
    "name", ["first layer", "padded taps", "depthwise", "transposed", "phases"]
)
def test_symbolic_sizes_and_weights_where_they_lie(name):
    torch.compiler.reset()
    (make, shape), backend = LAYERS[name], transroad.Backend(strict=True)
    layer = make().requires_grad_(False)
    fast = torch.compile(layer, backend=backend, dynamic=True)
    for batch, height, width in ((2, 11, 7), (5, 8, 13)):
        x = torch.randn(batch, shape[1], height, width)
        assert_close(fast(x), layer(x), atol=1e-4, rtol=1e-4)
    assert backend.report().builds == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.norm = nn.BatchNorm2d(16)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def forward(self, x):
        return (self.norm(self.second(self.first(x).relu())) + x).relu()


def test_norm_residual_and_activation_are_epilogues_and_the_layout_is_kept():
    model = nn.Sequential(Block(), Block(), nn.AdaptiveAvgPool2d(1)).eval().requires_grad_(False)
    x, session = torch.randn(2, 16, 6, 6), transroad.Session(strict=True)
    graph = session.add_graph(model)
    assert_close(graph(x), model(x))
    kinds = [launch.kind for launch in graph.explain().launches]
    assert kinds == ["conversion", *["contraction"] * 4, "reduction"]
    assert session.variables["1.second.weight"].road
