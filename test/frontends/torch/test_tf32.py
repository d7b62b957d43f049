"""On a GPU, convolutions follow cuDNN's switch. Here the CPU is taken for one."""

import pytest
import torch
from torch import nn

import transroad
from transroad.dialects import ge
from transroad.engine.reference import ReferenceEngine
from transroad.frontends.torch import tf32


@pytest.mark.parametrize("route", ["session", "compile"])
@pytest.mark.parametrize("is_gpu", [True, False])
def test_convolutions_follow_cudnns_switch_and_matmuls_do_not(route, is_gpu, monkeypatch):
    monkeypatch.setattr(tf32, "_is_gpu", lambda place: is_gpu)
    ran = []

    class Watching(ReferenceEngine):
        def build_graph(self, module, variables, host):
            ops = [op for op in module.walk() if isinstance(op, ge.ConvolutionOp | ge.MatmulOp)]
            build = super().build_graph(module, variables, host)
            main, flags = build.functions["main"], [op.tf32 is not None for op in ops]
            build.functions["main"] = lambda *call: ran.append(flags) or main(*call)
            return build

    model, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Linear(4, 2)), torch.randn(1, 2, 5)
    if route == "session":
        graph = transroad.Session(engine=Watching).add_graph(model)
    else:
        graph = torch.no_grad()(torch.compile(model, backend=transroad.Backend(engine=Watching)))
    graph(x)
    for is_on in (False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_on)
        graph(x)
    assert ran == [[is_gpu, False], [False, False], [is_gpu, False]]
