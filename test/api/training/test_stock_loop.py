"""`loss.backward(); optimizer.step()` on a model under torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import transroad
from helpers.engines import ENGINES
from helpers.training import MODELS, assert_close, mlp, over_all, points, stock_step
from transroad.codegen.triton.compiler import compile_kernel
from transroad.dialects import kernel
from transroad.support.target import SM90


def compiled(model, **options):
    backend = transroad.Backend(strict=True, **options)
    return torch.compile(model, backend=backend, fullgraph=True), backend


@pytest.mark.parametrize(("name", "optimizer"), [("cnn", "momentum"), ("transformer", "adamw")])
def test_twenty_steps_on_a_schedule(name, optimizer):
    make, batch = MODELS[name]
    models = [model := make(), copy.deepcopy(model)]
    optimizers = [*map(over_all(optimizer), models)]
    schedules = [optim.lr_scheduler.CosineAnnealingLR(x, 20) for x in optimizers]
    fast, backend = compiled(model)
    for _ in range(20):
        batches = batch(), batch()
        pairs = zip((fast, models[1]), optimizers, strict=True)
        assert_close(*(stock_step(*pair, *batches, max_grad_norm=1.0) for pair in pairs))
        for schedule in schedules:
            schedule.step()
    assert_close(*(x.state_dict() for x in models))
    assert (backend.report().builds, backend.report().fallbacks) == (2, [])


def test_hooks_see_and_change_gradients():
    models, seen = [model := mlp(), copy.deepcopy(model)], []
    for each in models:
        each[0].weight.register_hook(lambda gradient: gradient * 3)
        each[2].bias.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    batch = points()
    for run, each in zip((compiled(model)[0], models[1]), models, strict=True):
        stock_step(run, optim.SGD(each.parameters(), lr=0.1), batch)
    assert_close(*seen)
    assert_close(*(x.state_dict() for x in models))


def heads(count, length=5):
    return [2, count, length, 8]


GRADIENTS = {
    "strided": (lambda x, w, b: F.conv2d(x, w, b, 2, 1), [2, 5, 9, 8], [7, 5, 3, 3], [7]),
    "dilated": (lambda x, w: F.conv1d(x, w, None, 1, 3, 2), [2, 18, 11], [5, 18, 3]),
    "grouped": (lambda x, w: F.conv2d(x, w, padding=1, groups=2), [2, 6, 5, 5], [10, 3, 3, 2]),
    "depthwise": (lambda x, w: F.conv2d(x, w, padding=1, groups=4), [2, 4, 5, 5], [8, 1, 3, 3]),
    "transposed": (
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2),
        [2, 6, 3, 4],
        [6, 5, 3, 3],
    ),
    "volume": (lambda x, w: F.conv3d(x, w, stride=(1, 2, 1)), [2, 3, 4, 5, 4], [4, 3, 2, 2, 2]),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), [2, 3, 8, 7]),
    "tied_maxima": (lambda x: F.max_pool2d(x.relu() + x * 0, 2), [2, 3, 7, 6]),
    "average_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), [2, 3, 8, 7]),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, 3) * F.adaptive_max_pool2d(x, 3), [2, 2, 7, 5]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [3, 4, 5], [4], [4]),
    "rms_norm": (lambda x, w: F.silu(F.rms_norm(x, [9], w)), [3, 9], [9]),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 2), [4, 3, 5], [1, 1, 5]),
    "shared_keys": (
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
        heads(4),
        heads(2),
        heads(2),
    ),
    "masked": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, k[0, 0, :, :1].T > 0),
        heads(2),
        heads(2, 7),
        heads(2, 7),
    ),
    "losses": (
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()) + F.huber_loss(x, y),
        [4, 5],
        [4, 5],
    ),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", GRADIENTS)
def test_backward_kernels(name, engine):
    function, *shapes = GRADIENTS[name]
    inputs = [torch.randn(shape, device=engine[1], requires_grad=True) for shape in shapes]
    fast, backend = compiled(function, engine=engine[0])
    slope = torch.randn_like(expected := function(*inputs))
    ours, theirs = (torch.autograd.grad(y, inputs, slope) for y in (fast(*inputs), expected))
    assert_close(ours, theirs, 1e-4)
    assert backend.report().fallbacks == []


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_the_kernels_of_a_step_compile_for_a_gpu(name):
    make, batch = MODELS[name]
    model = make()
    with transroad.Session(engine="triton", strict=True) as session:
        step = session.add_train_step(
            model, lambda model, x, y: F.cross_entropy(model(x), y), over_all("adamw")(model)
        )
        step(*batch(2))
        (module,) = step.explain().modules
    binaries = [compile_kernel(each, SM90) for each in kernel.kernels(module).values()]
    assert binaries
    assert all(binary.shared_bytes <= SM90.shared_bytes for binary in binaries)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.Dropout1d(0.25)], ids=["each", "rows"])
def test_dropout_follows_the_seed_and_is_new_on_each_call(layer, engine):
    fast, backend = compiled(lambda x: (layer(x), layer(x)), engine=engine[0])
    x = torch.ones(40, 50, 3, device=engine[1], requires_grad=True)

    def draw():
        torch.manual_seed(5)
        return [*fast(x), *fast(x)]

    masks = draw()
    assert_close(masks, draw())
    assert_close(torch.autograd.grad(masks[0].sum(), x)[0], masks[0])
    assert_close(masks[0].unique(), torch.tensor([0, 4 / 3]))
    is_dropped = (torch.stack(masks) == 0).flatten(1).float()
    assert (is_dropped.mean(1) - 0.25).abs().max() < 0.04
    assert is_dropped.corrcoef().triu(1).abs().max() < 0.08
    assert backend.report().fallbacks == []


def test_a_sparse_embedding_gets_a_sparse_gradient():
    tables = [table := nn.Embedding(9, 4, sparse=True), copy.deepcopy(table)]
    for run in (torch.compile(table, backend="transroad"), tables[1]):
        run(torch.tensor([1, 7, 1])).square().sum().backward()
    assert table.weight.grad.is_sparse
    assert_close(*(x.weight.grad.to_dense() for x in tables))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_activations_are_saved_with_channels_last(dynamic):
    def loss(x, w):
        seen = F.conv2d(x, w).relu()
        return F.conv2d(seen, w).tanh().flatten(2).cumprod(2).sum(), seen

    def run(function):
        x, w, saved = *(t.clone().requires_grad_() for t in inputs), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            total, seen = function(x, w)
        total.backward()
        return [seen, x.grad, w.grad], {t.stride(1) for t in saved if t.shape == (2, 4, 3, 5)}

    inputs = torch.randn(2, 4, 7, 9), torch.randn(4, 4, 3, 3) / 6
    (found, steps), (expected, _) = (
        run(torch.compile(loss, backend="transroad", dynamic=dynamic)),
        run(loss),
    )
    assert steps == {1} and found[0].is_contiguous()
    assert_close(found, expected)
