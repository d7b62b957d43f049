"""Models with MiniLM's architecture, from a config, on generated kernels alone."""

import random
import re

import pytest
import torch
from torch.testing import assert_close
from xdsl.dialects.builtin import i1

import transroad
from helpers.engines import ENGINES, needs_gpu
from transroad.codegen.triton.compiler import compile_kernel
from transroad.dialects import kernel
from transroad.engine.triton import TritonEngine
from transroad.support.target import SM90

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
MINILM_CALLS = [((1, 16), torch.float32), ((8, 128), torch.bfloat16)]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def bert(sizes, layers=1):
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=layers, **sizes)
    return transformers.BertModel(config).eval()


def tokens(shape, place="cpu"):
    """Ids, and a mask that hides the end of the first sentence."""
    mask = torch.ones(shape, dtype=torch.int64, device=place)
    mask[0, -2:] = 0
    return torch.randint(0, 50, shape, device=place), mask


def assert_agrees(fast, model, inputs, tolerance=1e-4):
    assert_close(fast(*inputs).to_tuple(), model(*inputs).to_tuple(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("engine", ENGINES)
def test_pytorch_computes_nothing(engine):
    name, place = engine
    model, inputs = bert(SMALL, layers=2).to(place), tokens((2, 7), place)
    fast = torch.compile(model, backend="transroad", options={"engine": name, "strict": True})
    assert_agrees(fast, model, inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(*inputs)
    operators = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert operators
    assert [x for x in operators if re.search("mm|matmul|linear|attention|norm|softmax", x)] == []


def test_many_shapes_take_few_builds():
    model, backend, choose = bert(SMALL), transroad.Backend(strict=True), random.Random(0)
    fast = torch.compile(model, backend=backend)
    for _ in range(25):
        assert_agrees(fast, model, tokens((choose.randint(2, 9), choose.randint(5, 150))))
    assert 1 <= backend.report().builds <= 3


def test_a_session_packs_the_weights_and_swaps_them_without_a_build(session):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model, retrained = bert(sizes), bert(sizes)
    graph, calls = session.add_graph(model), [tokens(x) for x in ((2, 7), (3, 12), (4, 33))]
    for inputs in calls:
        assert_agrees(graph, model, inputs)
        assert (graph.explain().conversions, graph.explain().fallbacks) == (0, [])
    linear = [name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)]
    assert all(session.variables[f"{name}.weight"].road for name in linear)
    assert session.variable_bytes <= 1.1 * sum(x.nbytes for x in model.parameters())
    assert list(session.state_dict()) == list(model.state_dict())
    assert_close(session.state_dict(), model.state_dict(), rtol=0, atol=0)

    session.load_state_dict(retrained.state_dict())
    for inputs in calls:
        assert_agrees(graph, retrained, inputs)
    assert graph.explain().builds == 2


@pytest.mark.parametrize(("shape", "dtype"), MINILM_CALLS, ids=str)
def test_full_width_kernels_suit_an_h100(shape, dtype, monkeypatch):
    binaries = []

    class Idle:
        def __init__(self, function):
            binaries.append((function, compile_kernel(function, SM90)))

        def bind(self, sizes, is_deterministic):
            return lambda stream, addresses: None

    monkeypatch.setattr(TritonEngine, "compile_kernel", staticmethod(Idle))
    transroad.explain(bert(MINILM).to(dtype), *tokens(shape), engine="triton", strict=True)
    assert {function.kind for function, _ in binaries} >= {"contraction", "attention"}
    for function, binary in binaries:
        kind = function.kind
        loads_only_a_mask = all(load.result.type == i1 for load in function.find(kernel.LoadOp))
        assert binary.shared_bytes <= SM90.shared_bytes, binary.name
        assert binary.spill_bytes == 0, binary.name
        if kind == "contraction" and dtype is torch.bfloat16:
            is_tall = function.domain["m"] >= 64  # all but the pooler
            assert ("wgmma.mma_async" if is_tall else "mma.sync") in binary.ptx, binary.name
        if kind in ("pointwise", "reduction") and not loads_only_a_mask:
            assert re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)", binary.ptx), binary.name


@needs_gpu
@pytest.mark.parametrize(("shape", "dtype"), MINILM_CALLS, ids=str)
def test_full_width_on_a_gpu(shape, dtype):
    model = bert(MINILM).to("cuda", dtype)
    fast = torch.compile(model, backend="transroad", options={"strict": True})
    assert_agrees(fast, model, tokens(shape, "cuda"), 1e-4 if dtype is torch.float32 else 0.1)
