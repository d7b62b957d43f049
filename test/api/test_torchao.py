"""Models that torchao has quantized keep their codes, in a Session and under torch.compile."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import transroad
from transroad.dialects import kernel

WIDTH, DEPTH = 80, 128


@pytest.fixture(scope="module")
def quantize():
    """The import takes seconds, so it waits until a test runs."""
    ao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    quiet, groups = {"set_inductor_config": False}, ao.PerGroup(32)
    uneven = ao.MappingType.ASYMMETRIC
    configs = {
        "w8": ao.Int8WeightOnlyConfig(**quiet),
        "w8_groups": ao.Int8WeightOnlyConfig(granularity=groups, **quiet),
        "a8w8": ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=uneven, **quiet),
        "w4": ao.IntxWeightOnlyConfig(torch.int4, groups, mapping_type=uneven),
        "a8w4": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, groups),
        "fp8": ao.Float8WeightOnlyConfig(**quiet),
        "w4_packed": PrototypeInt4WeightOnlyConfig(group_size=32, **quiet),
    }

    def quantize(model, config):
        ao.quantize_(model, configs[config])
        return model.eval()

    return quantize


def layer(dtype=torch.float32):
    return nn.Sequential(nn.Linear(DEPTH, WIDTH, dtype=dtype))


def assert_close(found, expected):
    tolerance = 1e-5 if expected.dtype is torch.float32 else 1e-2
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance * expected.abs().max().item()
    )


def assert_no_float_copy(report):
    derived = [nbytes for variable in report.storage for _, nbytes in variable.derived]
    assert max([report.workspace_bytes, *derived]) < 2 * WIDTH * DEPTH
    assert not report.library_calls


def schedules(report):
    functions = (x for module in report.modules for x in kernel.kernels(module).values())
    return {schedule.NAME for function in functions for schedule in function.schedules}


@pytest.mark.parametrize(
    ("config", "dtype", "schedule"),
    [
        ("w8", torch.float32, "decoding_gemv"),
        ("w8_groups", torch.bfloat16, "decoding_gemv"),
        ("a8w8", torch.float32, "integer_gemm"),
        ("a8w4", torch.bfloat16, "decoding_gemv"),
        ("w4_packed", torch.float32, "decoding_gemv"),
    ],
)
@torch.no_grad()
def test_both_routes_multiply_by_the_codes(session, quantize, config, dtype, schedule):
    model, x = quantize(layer(dtype), config), torch.randn(1, 3, DEPTH, dtype=dtype)
    graph, backend = session.add_graph(model), transroad.Backend()
    assert_close(graph(x), model(x))
    assert_close(torch.compile(model, backend=backend, fullgraph=True)(x), model(x))
    for report in (graph.explain(), backend.report()):
        assert schedule in schedules(report)
        assert_no_float_copy(report)
    assert torch.equal(session.variables["0.weight.qdata"].read(), model[0].weight.qdata)


def test_inner_tensors_are_written_loaded_and_saved(session, quantize, tmp_path):
    model, other, x = quantize(layer(), "w4"), quantize(layer(), "w4"), torch.randn(2, DEPTH)
    graph = session.add_graph(model, example=((x,), {}))
    parts = ["0.weight.qdata", "0.weight.scale", "0.weight.zero_point"]
    assert [*session.state_dict()] == [*parts, "0.bias"]
    session.variables["0.weight.qdata"][2:5].write(model[0].weight.qdata[2:5].neg_())
    assert_close(graph(x), model(x))
    assert session.load_state_dict(other.state_dict()) == ([], [])
    assert_close(graph(x), other(x))
    assert graph.explain().builds == 1

    with pytest.raises(transroad.Error, match=r"missing keys: '0\.weight\.qdata'"):
        session.load_state_dict(layer().state_dict())
    with pytest.raises(transroad.Error, match="given twice"):
        session.load_state_dict(other.state_dict() | session.state_dict())

    session.save(path := tmp_path / "model.transroad")
    with transroad.load(path) as loaded:
        assert_close(loaded.graphs[graph.name](x)[0], other(x))


def test_float8_weights_are_converted_by_pytorch_and_cannot_be_saved(session, quantize, tmp_path):
    model, x = quantize(layer(), "fp8"), torch.randn(2, DEPTH)
    assert_close(session.add_graph(model)(x), model(x))
    with pytest.raises(transroad.Error, match=r"'0\.weight\.qdata', which is torch\.float8"):
        session.save(tmp_path / "model.transroad")


class Tied(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head, self.embedding = head, nn.Embedding(WIDTH, DEPTH)
        self.embedding.weight = weight = head.weight
        self.again = lambda x: F.linear(x, weight)

    def forward(self, ids):
        x = self.embedding(ids)
        return self.head(x) + self.again(x)


def test_a_tied_weight_is_one_variable_however_it_is_reached(session, quantize):
    model, ids = Tied(quantize(layer(), "w8")[0]), torch.tensor([3, 79])
    graph = session.add_graph(model, example=((ids,), {}))
    session.variables["embedding.weight.scale"].write(model.head.weight.scale.mul_(2))
    assert_close(graph(ids), model(ids))
    assert_no_float_copy(graph.explain())


def test_an_exported_program(session, quantize):
    model, x = quantize(layer(), "w4"), torch.randn(2, DEPTH)
    assert_close(session.add_graph(torch.export.export(model, (x,)))(x), model(x))


class Adapted(nn.Module):
    """The adapter comes first, so that its gradient goes through the quantized weight."""

    def __init__(self, base):
        super().__init__()
        self.down, self.up = nn.Linear(DEPTH, 2, bias=False), nn.Linear(2, DEPTH, bias=False)
        self.base = base.requires_grad_(False)

    def forward(self, x):
        return self.base(x + self.up(self.down(x))).square().mean()


def test_adapters_train_on_a_live_quantized_base(session, quantize):
    model, x = Adapted(quantize(layer(), "w8")), torch.randn(2, DEPTH)
    eager, weight = copy.deepcopy(model), model.base[0].weight
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, eager))
    step = session.add_train_step(model, lambda model, x: model(x), ours)
    for _ in range(2):
        step(x)
        theirs.zero_grad()
        eager(x).backward()
        theirs.step()
        # Its operators reach the inner tensors with `__torch_function__` off.
        assert torch.equal(weight.detach().qdata, eager.base[0].weight.qdata)
        for each in (model, eager):
            each.base[0].weight.scale.mul_(2)
    assert_close(model.down.weight, eager.down.weight)
    assert_no_float_copy(step.explain())
    assert model.base[0].weight is weight

    model.base[0].weight = quantize(layer(), "a8w8")[0].weight
    with pytest.raises(transroad.Error, match="is not quantized as when"):
        step(x)


def test_a_step_refuses_to_update_a_quantized_weight(session, quantize):
    model = quantize(layer(), "w8").requires_grad_()
    with pytest.raises(transroad.Error, match="cannot update a parameter that is a"):
        session.add_train_step(model, lambda m, x: m(x).sum(), torch.optim.SGD(model.parameters()))


def test_a_compiled_backward_pass_gets_codes_and_no_floats(quantize):
    model, x, saved = Adapted(quantize(layer(), "w4")), torch.randn(2, DEPTH), []
    model.base.append(nn.BatchNorm1d(WIDTH, eps=1))  # it writes to inputs of the graph
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss = torch.compile(model, backend="transroad")(x)
    assert {x.dtype for x in saved if x.numel() == WIDTH * DEPTH} == {torch.int8}
    found, expected = (torch.autograd.grad(y, model.down.weight)[0] for y in (loss, model(x)))
    assert_close(found, expected)
