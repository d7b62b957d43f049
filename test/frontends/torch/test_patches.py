"""Each test shows the fault of PyTorch that a patch works around. If it fails, drop the patch."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._functorch._aot_autograd import graph_compile
from torch.export import Dim
from torch.nn import functional as F

from transroad.frontends.torch import internals
from transroad.frontends.torch.capture import aot

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="only the newest release counts")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def through_aten(function, **options):
    """With no patch, and no part of transroad between PyTorch's trace and its own kernels."""

    def backend(gm, inputs):
        return internals.to_aten(gm, inputs, lambda graph, *_: graph, aot.decompositions())

    torch.compiler.reset()
    return torch.compile(function, backend=backend, **options)


def functional(module, x, dynamic_axes=None):
    gm = torch.export.export(module, (x,), dynamic_shapes=(dynamic_axes,)).graph_module
    return aot.functional(gm, [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder")])


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing_is_decomposed_unlike_its_kernel(mode):
    def resize(x):
        return F.interpolate(x, scale_factor=1.2, mode=mode)

    x = torch.arange(16.0).view(1, 1, 4, 4)
    assert not torch.allclose(through_aten(resize)(x), resize(x))


def test_tensorifying_scalars_fails_outside_dynamo(monkeypatch):
    upsample = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
    model = nn.Sequential(nn.MaxPool2d(2), upsample)
    x = torch.ones(1, 2, 12, 6)
    functional(model, x, {2: Dim.AUTO})
    monkeypatch.setattr(internals, "_tensorify_if_possible", graph_compile.tensorify_python_scalars)
    with pytest.raises(KeyError):
        functional(model, x, {2: Dim.AUTO})


def test_an_effect_adds_a_token_to_the_inputs(monkeypatch):
    def count_inputs():
        model = Function(lambda x: (torch.ops.aten._print("traced"), x + 1)[1])
        return len(functional(model, torch.ones(2)).graph.find_nodes(op="placeholder"))

    assert count_inputs() == 1
    monkeypatch.setattr(internals, "without_effect_tokens", nullcontext)
    assert count_inputs() == 2


def test_fake_tensors_log_the_errors_that_they_raise(logged):
    records = logged(internals.FakeTensorMode.__module__)
    with internals.FakeTensorMode(), pytest.raises(RuntimeError):
        F.max_pool2d(torch.ones(1, 1, 1, 4), 2)
    assert any(record.exc_info for record in records)


@torch._dynamo.config.patch(accumulated_recompile_limit=1)
def test_each_new_backend_counts_as_a_recompilation():
    def function(x):
        return x + 1

    graphs = []
    torch.compiler.reset()
    for _ in range(2):
        backend = lambda gm, inputs: graphs.append(gm) or gm  # noqa: E731
        torch.compile(function, backend=backend, isolate_recompiles=True)(torch.ones(2))
    assert len(graphs) == 1


def test_a_write_through_unfold_zeroes_what_no_window_covers():
    def function(x):
        y = x + 1
        y.unfold(0, 2, 2).neg_()
        return y

    assert not through_aten(function)(torch.ones(5)).equal(function(torch.ones(5)))


def test_comparing_overlaps_raises_a_plain_runtime_error():
    def function(x, y):
        return x.add_(1).view(4) * y

    x = torch.ones(4)
    with pytest.raises(internals.BackendCompilerFailed) as failure:
        through_aten(function, dynamic=True)(x, x[-1])
    assert type(failure.value.inner_exception) is RuntimeError
    assert internals.is_from_comparing_overlaps(failure.value.inner_exception)


def test_a_size_of_one_violates_a_declared_dim():
    with pytest.raises(torch._dynamo.exc.UserError) as failure:
        torch.export.export(nn.ReLU(), (torch.ones(1),), dynamic_shapes=({0: Dim("n")},))
    assert internals.is_constraint_violation(str(failure.value))


def test_a_program_refuses_its_inputs_with_a_plain_assertion():
    module = torch.export.export(nn.ReLU(), (torch.ones(2),)).module()
    with pytest.raises(AssertionError) as failure:
        module(torch.ones(3))
    assert internals.is_guard_failure(str(failure.value))


def test_export_fails_on_a_wrapper_that_the_model_makes():
    from torch.testing._internal.two_tensor import TwoTensor

    class Pair(TwoTensor):
        def __init__(self, a, b, *_):  # `TwoTensor`'s own is marked for `torch.export`
            self.a, self.b = a, b

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.neg(Pair(x, x + 1)).b

    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="Unable to cast NotImplemented"):
        torch.export.export(Model(), (x,))
    with internals.tracing_into_wrappers():
        assert torch.export.export(Model(), (x,)).module()(x * 2).tolist() == [-3, -3]
