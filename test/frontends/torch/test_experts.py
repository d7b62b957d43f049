"""Mixtures of experts multiply by their weights in place, and leave nothing to PyTorch."""

import copy

import pytest
import torch

import transroad
from helpers.engines import ENGINES, Comparison
from helpers.graphs import Graph
from helpers.language_models import assert_generates_alike, language_model, prompts
from transroad.dialects import kernel
from transroad.dialects.ge import experts
from transroad.support.dtypes import DType

slow = pytest.mark.slow


def mixture(kind, form="grouped_mm", **changes):
    model = language_model(kind, **changes)
    model.set_experts_implementation(form)
    return model


@pytest.mark.parametrize("where", ENGINES)
@pytest.mark.parametrize("rows", [2, "n"])
def test_each_row_meets_its_own_matrix(rows, where):
    graph = Graph()
    x, picks = graph.tensor(rows, 20), graph.tensor(rows, dtype=DType.int64)
    weights = graph.variable("w", DType.float32, (3, 70, 20)).read()
    comparison = Comparison(graph.finish(experts.by_expert(x, weights.T, picks, False)), *where)
    for count in (0, 1, 37):  # some picks lie outside
        comparison.check(
            lambda _, shape: 2 * torch.randn(shape), **{"n": count} if rows == "n" else {}
        )
    if where[0] == "native":
        functions = kernel.kernels(comparison.loaded.modules[0]).values()
        (product,) = (x for x in functions if x.kind is kernel.KernelKind.contraction)
        assert not product.schedules[-1].pack_rhs


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("mixtral", "grouped_mm"),
        pytest.param("mixtral", "batched_mm", marks=slow),
        pytest.param("qwen2_moe", "grouped_mm", marks=slow),
        pytest.param("qwen3_moe", "batched_mm", marks=slow),
    ],
)
def test_generating(kind, form):
    model = mixture(kind, form)
    lm = transroad.Session(strict=True).add_generator(model)
    assert_generates_alike(lm, model, prompts(9, 4))


@pytest.mark.parametrize(
    ("kind", "form", "engine"),
    [
        ("qwen2_moe", "grouped_mm", "reference"),
        pytest.param("mixtral", "grouped_mm", "native", marks=slow),
        pytest.param("mixtral", "batched_mm", "native", marks=slow),
    ],
)
def test_training(kind, form, engine):
    def loss(model, ids):
        return model(ids, labels=ids, use_cache=False).loss

    theirs = copy.deepcopy(ours := mixture(kind, form, num_hidden_layers=1).train())
    first, second = (torch.optim.SGD(x.parameters(), lr=0.1) for x in (ours, theirs))
    step = transroad.Session(engine=engine, strict=True).add_train_step(ours, loss, first)
    for ids in torch.randint(3, 100, (2, 2, 11)):
        step(ids), second.zero_grad(), loss(theirs, ids).backward(), second.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "precision", ["int8", *(pytest.param(x, marks=slow) for x in ("int4", "bf16"))]
)
@torch.no_grad()
def test_quantized_experts_are_read_in_place(precision):
    block = mixture("mixtral", hidden_size=192, intermediate_size=128).model.layers[0].mlp
    found, x = {}, torch.randn(1, 40, 192)
    for engine in ("reference", "native"):
        session = transroad.Session(engine=engine, precision={"experts.*": precision}, strict=True)
        found[engine] = (graph := session.add_graph(block))(x)
    assert torch.cosine_similarity(*(y.flatten() for y in found.values()), 0) > 0.9995
    assert not torch.equal(found["native"], block(x))
    functions = kernel.kernels(graph.explain().modules[0]).values()
    products = [x for x in functions if len(x.axes_named("d")) and x.find(kernel.ContractOp)]
    assert [x.schedules[-1].pack_rhs for x in products] == [False, False]


def test_grouped_mm_and_its_gradients_under_compile():
    torch.compiler.reset()
    x, w = (torch.randn(*n).bfloat16().requires_grad_() for n in ((24, 16), (3, 16, 8)))
    ends, slope = torch.tensor([5, 5, 24], dtype=torch.int32), torch.randn(24, 8).bfloat16()

    def product(x, w):
        return torch.nn.functional.grouped_mm(x, w, offs=ends)

    fast = torch.compile(product, backend="transroad", fullgraph=True, options={"strict": True})
    found, expected = (
        (y := f(x, w), *torch.autograd.grad(y, [x, w], slope)) for f in (fast, product)
    )
    torch.testing.assert_close(found, expected)
