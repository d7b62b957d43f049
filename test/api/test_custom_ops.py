"""A user's operators and Triton kernels inside a graph."""

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.testing import assert_close
from triton.runtime.interpreter import InterpretedFunction

import transroad
from helpers.engines import needs_gpu

KEPT = []


@torch.library.custom_op("transroad_user::keep", mutates_args=())
def keep(x: Tensor, w: Tensor) -> Tensor:
    KEPT.append((x, w))
    return x * w


@torch.library.custom_op("transroad_user::double_", mutates_args=["x"])
def double_(x: Tensor) -> None:
    x.mul_(2)


class HostKernel(triton.JITFunction):
    """To PyTorch it is a kernel like any other, but CPU tensors go to the interpreter."""

    def run(self, *args, **kwargs):
        if any(torch.is_tensor(x) and x.is_cuda for x in (*args, *kwargs.values())):
            return super().run(*args, **kwargs)
        return InterpretedFunction(self.fn).run(*args, **kwargs)


@HostKernel
def double_kernel(x, y, n):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)


def launch(kernel, x):
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 16),)](x, y, x.numel())
    return y


@torch.library.custom_op("transroad_user::opaque", mutates_args=())
def opaque(x: Tensor) -> Tensor:
    return launch(double_kernel, x)


@torch.library.triton_op("transroad_user::traced", mutates_args=())
def traced(x: Tensor) -> Tensor:
    return launch(torch.library.wrap_triton(double_kernel), x)


keep.register_fake(lambda x, w: torch.empty_like(x))
opaque.register_fake(lambda x: torch.empty_like(x))


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        self.register_buffer("w", torch.randn(20))

    def forward(self, x):
        return self.middle(x + 1, self.w).sin()


@pytest.fixture(params=["compile", "session"])
def compiled(request):
    """Gives a callable, and a function for its report."""

    def compiled(model, place="cpu"):
        if request.param == "session":
            graph = transroad.Session(place).add_graph(model)
            return graph, graph.explain
        backend = transroad.Backend()
        return torch.compile(model, backend=backend, fullgraph=True), backend.report

    return compiled


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    "middle",
    [lambda x, _: opaque(x), lambda x, _: traced(x), lambda x, _: (double_(x), x)[1]],
    ids=["opaque kernel", "traced kernel", "mutating"],
)
def test_it_runs_between_generated_kernels(compiled, middle, place):
    function, report = compiled(Around(middle).to(place), place)
    for x in torch.randn(2, 20, device=place):
        assert_close(function(x), (2 * (x + 1)).sin())
    assert report().kernels >= 2 and len(report().fallbacks) == 1


def test_it_may_keep_its_operand(compiled):
    model, inputs = Around(lambda x, w: keep(x, w)), torch.randn(3, 20)
    function, _ = compiled(model)
    KEPT.clear()
    assert_close([function(x) for x in inputs], list(((inputs + 1) * model.w).sin()))
    assert_close([x for x, _ in KEPT], list(inputs + 1))


def test_it_never_keeps_a_variable():
    session, model = transroad.Session(), Around(keep)
    session.add_graph(model)(torch.ones(20))
    session.variables["w"].write(torch.zeros(20))
    assert_close(KEPT[-1][1], model.w)


def test_it_may_mutate_an_input_or_a_buffer(compiled):
    class Doubling(Around):
        def forward(self, x):
            double_(x)
            double_(self.w)
            return x + self.w

    model, x = Doubling(None), torch.ones(20)
    (function, _), w = compiled(model), model.w.clone()
    for factor in (2, 4):
        assert_close(function(x), factor * (1 + w))
    assert (x == 4).all()


def test_strict_refuses_it():
    with pytest.raises(transroad.Error, match=r"cannot compile transroad_user\.keep"):
        transroad.Session(strict=True).add_graph(Around(keep))(torch.ones(20))
