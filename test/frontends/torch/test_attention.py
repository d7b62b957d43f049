"""Attention with gradients: how it is traced, what it saves, and what a step of it keeps."""

import pytest
import torch
from torch import nn, randn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import transroad
from benchmarks.long_training import VOCABULARY, loss_fn, small_llama
from transroad.frontends.torch.capture.aot import traced_function
from transroad.frontends.torch.capture.attention import differentiable_attention

attend = F.scaled_dot_product_attention
FUSED = "_scaled_dot_product_flash_attention_for_cpu"


def heads(count=4, length=5, width=8, dtype=torch.float32):
    return randn(2, length, count, width, dtype=dtype).transpose(1, 2)


def with_gradients(function):
    def step(*inputs):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in inputs[:3]]
            y = function(*leaves, *inputs[3:])
            return [y.detach(), *torch.autograd.grad(y.square().sum(), leaves)]

    return step


def traced(function, inputs, device="cpu"):
    """As a step on CUDA is. Only a back end that the CPU lacks is on, so PyTorch could not."""
    with FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv()):
        fakes = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in inputs
        ]
    with differentiable_attention(device), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        return traced_function(function, fakes)


def second_derivative(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.autograd.grad(attend(q, k, v).sum(), q, create_graph=True)[0]


def hides_a_query():
    return torch.ones(5, 5, dtype=torch.bool).tril(-1)


CASES = {
    "grouped": (lambda *x: attend(*x, is_causal=True, enable_gqa=True), [{}, *[{"count": 2}] * 2]),
    "masked": (lambda *x: attend(*x, hides_a_query(), scale=0.3), [{}] * 3),
    "narrow values": (attend, [{}, {}, {"width": 3}]),
    "wide values": (attend, [{}, {}, {"width": 11}]),
}
PLAIN = {
    "trained bias": (lambda q, k, v: attend(q, k, v, q[..., :5]), [{}] * 3),
    "broadcast keys": (attend, [{}, *[{"count": 1}] * 2]),
    "no heads": (lambda *x: attend(*(each[0] for each in x)), [{}] * 3),
    "second derivative": (second_derivative, [{}] * 3),
}


@pytest.mark.parametrize("name", CASES | PLAIN)
def test_the_trace_for_cuda_means_what_eager_does(name):
    function, forms = (CASES | PLAIN)[name]
    step, inputs = with_gradients(function), [heads(**form) for form in forms]
    gm = traced(step, inputs)
    assert (f"{FUSED}_backward" in gm.code) == (name in CASES)
    assert_close([*gm(*inputs)], step(*inputs), rtol=1e-4, atol=1e-4)


def test_dropout_is_plain_math():
    gm = traced(with_gradients(lambda *x: attend(*x, dropout_p=0.5)), [heads()] * 3)
    assert FUSED not in gm.code and "bmm" in gm.code


def test_cuda_tensors_keep_their_dtype_and_only_while_it_is_asked_for():
    inputs = [heads(dtype=torch.bfloat16)] * 3
    gm = traced(lambda *x: [attend(*x)], inputs, "cuda")
    assert FUSED in gm.code and "float32" not in gm.code
    assert not torch.ops.aten.scaled_dot_product_attention.default.py_kernels


def test_a_call_inside_multihead_attention_is_seen():
    layer, x = nn.MultiheadAttention(16, 2), randn(5, 2, 16)

    def function(x, *weights):
        named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
        return torch.func.functional_call(layer, named, (x, x, x), {"need_weights": False})[:1]

    assert FUSED in traced(function, [x, *layer.parameters()]).code


def padded_and_causal(q, k, v, is_token):
    positions = torch.arange(q.shape[2])
    return attend(q, k, v, (positions <= positions[:, None]) & is_token, enable_gqa=True)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_compiled_function_keeps_nothing_for_each_pair(dynamic):
    length, saved = 600, []
    inputs = [*(heads(count, length, 4) for count in (2, 1, 1)), torch.arange(length) % 7 > 0]
    backend = transroad.Backend(strict=True)
    compiled = torch.compile(padded_and_causal, backend=backend, dynamic=dynamic, fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = with_gradients(compiled)(*inputs)
    assert_close(found, with_gradients(padded_and_causal)(*inputs), rtol=1e-4, atol=1e-4)
    assert max(x.numel() for x in saved) < length * length
    assert backend.report().workspace_bytes < length * length


def test_a_mask_is_not_computed_again_from_what_the_function_overwrites():
    def function(q, k, v, lengths):
        y = attend(q, k, v, torch.arange(5) < lengths[:, None])
        lengths.add_(1)
        return y

    inputs, backend = [heads(), heads(), heads()], transroad.Backend(engine="reference")
    found, expected = (
        with_gradients(each)(*inputs, torch.tensor([1, 2, 2, 3, 4]))
        for each in (torch.compile(function, backend=backend, fullgraph=True), function)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_gradients_of_shared_heads_in_other_dtypes(dtype):
    function, forms = CASES["grouped"]
    inputs = [heads(**form, dtype=dtype) for form in forms]
    backend = transroad.Backend(engine="reference", strict=True)
    found = with_gradients(torch.compile(function, backend=backend, fullgraph=True))(*inputs)
    expected = with_gradients(function)(*(x.double() for x in inputs))
    tolerance = 0.1 if dtype is torch.bfloat16 else 1e-12
    assert_close(found, [x.to(dtype) for x in expected], rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("is_padded", [False, True])
def test_the_arena_of_a_llamas_step_grows_with_its_tokens(is_padded):
    def arena(length):
        model, ids = small_llama(length), torch.randint(VOCABULARY, (1, length))
        batch = ids, torch.ones_like(ids) if is_padded else None
        expected = loss_fn(model, *batch).detach()
        with transroad.Session() as session:
            step = session.add_train_step(model, loss_fn, torch.optim.SGD(model.parameters()))
            assert_close(step(*batch), expected)
            return step.explain().workspace_bytes

    assert arena(4096) <= 4.2 * arena(1024)
