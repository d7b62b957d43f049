"""How a graph is split, what it becomes, and what the user is told."""

import inspect
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from xdsl.dialects import func

from helpers.evaluating import Evaluating
from transroad.dialects import ge
from transroad.dialects.attributes import RefType, spec_of
from transroad.dialects.syntax import show_location
from transroad.dialects.text import parse, show
from transroad.frontends.torch.importing.importer import import_graph
from transroad.frontends.torch.lowerings import LOWERINGS
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.provenance import location_of
from transroad.support.dtypes import DType
from transroad.support.errors import Error, IndexOutOfRange
from transroad.support.layout import Strides, Tiling


def imported(function, *calls, strict=False, **options):
    """The one graph that serves all of `calls`, each of which agrees with eager."""
    backend = Evaluating(strict)
    compiled = backend.compile(function, fullgraph=True, **options)
    for inputs in calls:
        with torch.no_grad():
            assert_close(compiled(*inputs), function(*inputs))
    [graph] = backend.graphs
    return graph


def ops(graph, kind):
    return [op for op in graph.module.walk() if isinstance(op, kind)]


def function_names(graph):
    return [op.sym_name.data for op in ops(graph, func.FuncOp)]


def test_every_lowering_takes_the_arguments_of_its_operator():
    for name, lowering in LOWERINGS.items():
        schema = reduce(getattr, name.split("."), torch.ops)._schema
        assert inspect.signature(lowering).bind(Call, *schema.arguments), name


def test_a_linear_layer_reads_its_weight_through_a_transpose():
    graph = imported(nn.Sequential(nn.Linear(4, 3)), [randn(2, 4)], strict=True)
    [matmul] = ops(graph, ge.MatmulOp)
    assert function_names(graph) == ["main"]
    assert isinstance(matmul.rhs.owner, ge.TransposeOp)
    assert "weight" in matmul.rhs.owner.source.name_hint


def test_tf32_follows_pytorch():
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        allowed = imported(lambda x: x @ x, [torch.eye(3)])
    finally:
        torch.set_float32_matmul_precision(previous)
    assert ops(allowed, ge.MatmulOp)[0].tf32
    assert not ops(imported(lambda x: x @ x, [torch.eye(3)]), ge.MatmulOp)[0].tf32


def test_inputs_and_outputs_have_pytorchs_strides():
    graph = imported(lambda x, y: (x + 1, y + 1), [randn(3, 4).T, randn(4, 6)[:, ::2]])
    [main] = ops(graph, func.FuncOp)
    transposed = Tiling.of_order([1, 0])
    assert [spec_of(x).layout for x in main.function_type.inputs] == [transposed, Strides((6, 2))]
    assert [spec_of(x).layout for x in main.function_type.outputs] == [transposed, None]


def test_a_mutated_input_is_a_ref():
    backend, x = Evaluating(strict=True), torch.ones(3)
    assert backend.compile(lambda x: x.add_(1))(x) is x
    [assign] = ops(backend.graphs[0], ge.AssignOp)
    assert isinstance(assign.ref.type, RefType)
    assert x.tolist() == [2, 2, 2]


def test_mutated_inputs_may_overlap():
    def function(x, y):
        x.mul_(2)
        return y + x

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    result = Evaluating().compile(function)(ours[1:5], ours[2:])
    assert_close((result, ours), (function(theirs[1:5], theirs[2:]), theirs))


def test_a_graph_of_views_has_no_function():
    assert function_names(imported(lambda x: x.T[1:], [randn(3, 4)], strict=True)) == []


def test_as_strided_sees_the_storage_around_a_slice():
    def function(x):
        y = x * 2
        return y[2:5].as_strided((3, 2), (2, 1), 1) + y.as_strided((3, 2), (1, 1))

    graph = imported(function, [randn(9)])
    assert [fallback.operator for fallback in graph.fallbacks] == ["aten.as_strided.default"]
    assert len(ops(graph, ge.GatherOp)) == 1


def test_an_operator_without_a_lowering_stays_in_the_function():
    graph = imported(lambda x: (x + 1).kthvalue(x.shape[0] - 1)[1] * 2, [randn(5)], dynamic=True)
    [library] = ops(graph, ge.LibraryOp)
    assert function_names(graph) == ["main"]
    assert (library.operator.data, len(library.outputs)) == ("aten.kthvalue.default", 1)
    assert show(parse(show(graph.module))) == show(graph.module)


def test_random_operators_that_fall_back_draw_what_eager_draws():
    def function(x):
        return x + torch.poisson(x.abs() * 9) * torch.randperm(3)

    x = randn(3, 4).T
    results = []
    for candidate in (function, Evaluating().compile(function)):
        torch.manual_seed(1)
        results.append(candidate(x))
    assert_close(*results)


def test_a_lowering_that_disagrees_with_pytorch_falls_back(monkeypatch):
    wrong = {**LOWERINGS, "aten.exp.default": lambda call, x: x.cast(DType.float64)}
    monkeypatch.setattr("transroad.frontends.torch.importing.subgraph.LOWERINGS", wrong)
    graph = imported(lambda x: x.exp(), [randn(3)])
    assert "gives float64[3], where PyTorch gives float32[3]" in graph.fallbacks[0].reason
    assert not ops(graph, ge.CastOp)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_a_number_that_depends_on_data_splits_the_graph():
    def function(x):
        picked = x[x > 0]
        return picked * 2 / picked.shape[0], x[1:] + x.long().sum().item()

    graph = imported(function, [torch.tensor([1.0, -1, 2])], [-torch.ones(3)], [torch.ones(3)])
    assert function_names(graph) == ["part0", "part1"]
    assert not graph.fallbacks


def test_one_graph_serves_many_sizes():
    def function(x):
        rows = x.shape[0]
        y = F.pad(x[rows // 2 :], (0, 0, 1, rows)).flatten()
        return y[-3:] + y.mean(), torch.cat([x, x]).shape[0]

    graph = imported(function, *([randn(n, 5)] for n in (9, 6, 12)), strict=True, dynamic=True)
    assert {5, 9} <= set(ge.size_hints(graph.module).values())


def test_a_size_outside_the_index_language_is_a_symbol_of_its_own():
    def function(x):
        return x.new_ones(int(x.shape[0] ** 0.5 * 2.5), torch.sym_max(x.shape[0], 20)) + x.sum()

    graph = imported(function, *([randn(n)] for n in (9, 30)), strict=True, dynamic=True)
    assert len(ops(graph, ge.SymbolOp)) == 3


def test_an_integer_that_may_be_negative_is_a_tensor():
    x = torch.arange(4)
    graph = imported(lambda x, n: x * (n - 1), [x, 5], [x, -7], strict=True, dynamic=True)
    [main] = ops(graph, func.FuncOp)
    assert sorted(spec_of(type).rank for type in main.function_type.inputs) == [0, 1]


def test_an_integer_that_is_known_to_be_negative_can_index():
    x = randn(9)
    graph = imported(lambda x, n: x[n:] + x[n], [x, -3], [x, -5], strict=True, dynamic=True)
    assert len(ops(graph, ge.SliceOp)) == 2


def test_keys_and_values_may_have_a_length_symbol_each():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, torch.cat([k, q], 2), torch.cat([v, q], 2))

    calls = [[randn(1, 2, n, 8) for n in (1, past, past)] for past in (3, 6)]
    for cache in calls[0][1:]:
        torch._dynamo.maybe_mark_dynamic(cache, 2)
    assert len(ops(imported(function, *calls, strict=True), ge.AttentionOp)) == 1


def test_integer_linspace_rounds_as_eager_does():
    graph = imported(lambda x: x + torch.linspace(4.3, -3, 50, dtype=x.dtype), [torch.arange(50)])
    assert [fallback.operator for fallback in graph.fallbacks] == ["aten.linspace.default"]


def test_a_mean_loss_in_float16_does_not_overflow():
    x, labels = (9 * randn(20_000, 4)).half(), torch.randint(4, (20_000,))
    expected = F.cross_entropy(x.float(), labels).half()
    assert_close(Evaluating().compile(lambda *a: F.cross_entropy(*a))(x, labels), expected)


def test_a_gradient_that_is_known_to_be_zero_has_memory():
    backend, x = Evaluating(), randn(5, requires_grad=True)
    backend.compile(lambda x: x.sgn() * 2)(x).sum().backward()
    assert x.grad.tolist() == [0] * 5
    assert not backend.fallbacks


def test_a_custom_operator_may_mutate_a_view():
    @torch.library.custom_op("transroad_test::increment", mutates_args=["x"])
    def increment(x: torch.Tensor) -> None:
        x.add_(1)

    def function(x):
        y = x * 2
        before = y + 1
        increment(y[1:])
        return y + before

    assert function_names(imported(function, [randn(4)])) == ["part0", "part1"]


def test_strict_names_the_operator_and_the_line():
    def function(x):
        return x.lgamma().logcumsumexp(0)

    with pytest.raises(Exception, match="cannot compile") as caught:
        Evaluating(strict=True).compile(function)(randn(2, 4))
    error = caught.value.inner_exception
    assert isinstance(error, Error)
    assert error.where.startswith(f"{__file__}:{function.__code__.co_firstlineno + 1}")
    assert "lgamma" in error.message
    assert "aten.logcumsumexp.default" in error.hint


def test_a_location_inside_a_library_starts_with_the_users_last_call():
    files = ["main.py", "model.py", "/site-packages/outer.py", "/site-packages/inner.py"]
    node = torch.fx.Graph().placeholder("x")
    node.stack_trace = "".join(f'  File "{file}", line 7, in f\n    f(x)\n' for file in files)
    assert show_location(location_of(node)) == "model.py:7 (in /site-packages/inner.py:7)"


def test_a_bad_index_is_reported_at_the_users_line():
    compiled = Evaluating().compile(lambda x, i: x[i])
    with pytest.raises(IndexOutOfRange, match=r"test_importer\.py:\d+: index 3 is out of range"):
        compiled(randn(3), torch.tensor([-3, 3]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_agree(dynamic):
    def loss(x, weight):
        heads = F.layer_norm(F.linear(x, weight), [8]).unflatten(-1, (2, 4)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).square().sum()

    inputs = randn(3, 5, 6, requires_grad=True), randn(8, 6, requires_grad=True)
    backend = Evaluating(strict=True)
    ours = torch.autograd.grad(backend.compile(loss, dynamic=dynamic)(*inputs), inputs)
    assert_close(ours, torch.autograd.grad(loss(*inputs), inputs), rtol=1e-4, atol=1e-4)
    assert [bool(graph.fallbacks) for graph in backend.graphs] == [False, False]


def test_an_assertion_is_checked_and_does_not_split_the_graph():
    def function(x):
        torch._assert_async((x > 0).all(), "must be positive")
        return x.log()

    assert function_names(imported(function, [torch.ones(3)], strict=True)) == ["main"]
    with pytest.raises(RuntimeError, match="must be positive"):
        Evaluating().compile(function)(-torch.ones(3))


def test_a_scalar_on_the_host_is_brought_to_the_device():
    inputs = torch.ones(3, device="meta"), torch.tensor(2.0)
    graph = import_graph(make_fx(lambda x, y: x * y, tracing_mode="fake")(*inputs), strict=True)
    run = graph.link({"main": lambda tensors, sizes: [[x.device.type for x in tensors]]})
    assert run(*inputs) == ["meta", "meta"]
