"""A step in one graph follows the stock loop."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import transroad
from helpers import training
from helpers.engines import ENGINES
from helpers.training import (
    MODELS,
    OPTIMIZERS,
    Pair,
    assert_close,
    loss_fn,
    mlp,
    over_all,
    points,
    stock_step,
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "optimizer"),
    [("cnn", "momentum"), ("cnn", "adam"), ("transformer", "nesterov"), ("transformer", "adamw")],
)
def test_twenty_steps_on_a_schedule(session, model, optimizer):
    make, batch = MODELS[model]
    pair = Pair(session, make(), over_all(optimizer))
    top = 2 * pair.step.optimizer.defaults["lr"]
    schedules = [optim.lr_scheduler.OneCycleLR(x, top, total_steps=21) for x in pair.optimizers]
    for _ in range(20):
        pair.train(batch())
        for schedule in schedules:
            schedule.step()
    pair.check()
    report = pair.step.explain()
    assert (report.builds, report.fallbacks) == (1, [])


@pytest.mark.parametrize(
    "engine", [*ENGINES[1:], pytest.param(("reference", "cpu"), id="reference")]
)
@pytest.mark.parametrize(("model", "optimizer"), [("cnn", "momentum"), ("transformer", "adamw")])
def test_other_engines(engine, model, optimizer):
    make, batch = MODELS[model]
    with transroad.Session(engine[1], engine=engine[0], strict=True) as session:
        pair = Pair(session, make(), over_all(optimizer), max_grad_norm=1.0)
        for _ in range(2):
            pair.train(batch(2))
        pair.check()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_rule_with_clipping_and_accumulation(session, optimizer):
    pair = Pair(session, mlp(), over_all(optimizer), max_grad_norm=0.4, accumulate=3)
    for _ in range(3):
        pair.train(points(), points(), points())
    pair.check()


def test_batches_of_other_sizes_take_one_more_build(session):
    pair = Pair(session, training.cnn(), over_all("momentum"))
    for size in (6, 4, 9, 2, 6):
        pair.train(training.images(size))
    pair.check()
    assert pair.step.explain().builds == 2


def test_groups_frozen_parameters_and_changes_to_both(session):
    def make(model):
        model[0].bias.requires_grad_(False)
        groups = {"params": [*model[0].parameters()]}, {"params": [model[2].weight], "lr": 0.3}
        return optim.SGD(groups, lr=0.1)

    pair = Pair(session, mlp(), make)
    pair.train(points())
    for model, optimizer in zip((pair.model, pair.twin), pair.optimizers, strict=True):
        model[0].bias.requires_grad_(True)
        optimizer.param_groups[1]["momentum"] = 0.5
        optimizer.add_param_group({"params": [model[2].bias], "weight_decay": 0.2})
    for _ in range(2):
        pair.train(points())
    pair.check()


def test_a_parameter_that_only_some_calls_use(session):
    def loss(model, x, y, is_deep):
        return loss_fn(model if is_deep else model[0], x, y)

    pair = Pair(session, mlp(), over_all("adam"), loss, accumulate=2)
    for depths in ((True, False), (False, False), (False, True)):
        batches = [(*points(), is_deep) for is_deep in depths]
        ours = [pair.step(*batch) for batch in batches]
        assert_close(ours, pair.eager(pair.twin, pair.optimizers[1], *batches))
    pair.check()


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
def test_state_that_exists_or_is_loaded_later(session, optimizer):
    def make(model):
        torch.manual_seed(1)
        stock_step(model, made := over_all(optimizer)(model), points())
        return made

    pair = Pair(session, mlp(), make)
    saved = copy.deepcopy(pair.optimizers[1].state_dict())
    pair.train(points())
    for each in pair.optimizers:
        each.load_state_dict(copy.deepcopy(saved))
    pair.train(points())
    pair.check()


def test_state_is_stored_like_its_parameter_and_left_out_of_the_state_dict(session):
    model = mlp()
    step = session.add_train_step(model, loss_fn, optim.Adam(model.parameters()), prefix="m.")
    step(*points())
    weight, state = (session.variables[x] for x in ("m.0.weight", "optimizer.m.0.weight.exp_avg"))
    assert state.road == weight.road != ()
    assert list(session.state_dict("m.")) == list(mlp().state_dict())
    assert step.explain().conversions == 0


@pytest.mark.parametrize("evaluation_first", [False, True])
def test_evaluation_sees_each_step_and_builds_nothing(session, evaluation_first):
    pair = Pair(session, training.cnn(), over_all("momentum"))
    evaluate, x = session.add_graph(pair.model.eval()), training.images()[0]
    if evaluation_first:
        evaluate(x)
    for _ in range(5):
        pair.train(training.images())
        assert_close(evaluate(x), copy.deepcopy(pair.twin).eval()(x))
    assert [graph.explain().builds for graph in (pair.step, evaluate)] == [1, 1]
    assert all(not note for _, _, note in evaluate.explain().roads)


def test_more_results_keywords_and_a_custom_backward(session):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: -2 * dy)

    def loss(model, x, *, y):
        logits = model[2](Reverse.apply(model[:2](x)))
        return nn.functional.cross_entropy(logits, y), {"hits": (logits.argmax(1) == y).sum()}

    pair, (x, y) = Pair(session, mlp(), over_all("sgd"), loss), points()
    ours, theirs = pair.step(x, y=y), loss(pair.twin, x, y=y)
    theirs[0].backward()
    pair.optimizers[1].step()
    assert_close(ours, theirs)
    assert not ours[0].requires_grad
    pair.check()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_bad_label_writes_nothing(engine):
    with transroad.Session(engine[1], engine=engine[0]) as session:
        pair, (x, y) = Pair(session, training.cnn((4,)), over_all("adam")), training.images(2)
        with pytest.raises(IndexError):
            pair.step(x.to(engine[1]), y.to(engine[1]) + 10)
        pair.train((x, y))
        pair.check()


@pytest.mark.parametrize("engine", ENGINES)
def test_twins_in_bf16_are_written_by_the_update(engine):
    model = mlp()
    with transroad.Session(engine[1], engine=engine[0], precision="bf16") as session:
        step = session.add_train_step(model, loss_fn, optim.SGD(model.parameters(), lr=0.5))
        evaluate, (x, y) = session.add_graph(model), (t.to(engine[1]) for t in points())
        losses = [step(x, y)]
        twins = list(session._store.derived.values())
        evaluate(x)
        has_its_own = session._engine.target.has_bf16_dots  # whose rows go in pairs
        assert len(session._store.derived) == (4 if has_its_own else 2)
        for twin in twins:
            twin.compute = None  # a refresh would fail
        losses += [step(x, y) for _ in range(3)]
        w = session.state_dict()

        def linear(x, name):
            return (
                x.bfloat16().float() @ w[f"{name}.weight"].bfloat16().float().T + w[f"{name}.bias"]
            )

        assert_close(evaluate(x), linear(linear(x, 0).tanh(), 2), 1e-3)
        assert [twin.tensor.dtype for twin in twins] == [torch.bfloat16] * 2
        assert w["0.weight"].dtype is torch.float32 and losses[-1] < 0.7 * losses[0]


def test_an_lstm_on_inputs_that_have_no_gradient(session):
    lstm = nn.LSTM(3, 4)
    pair = Pair(session, lstm, over_all("sgd"), lambda model, x: model(x)[0].square().sum())
    pair.train([torch.randn(2, 2, 3)])
    pair.check()
    assert torch.backends.mkldnn.enabled


def test_a_checkpoint_keeps_its_dropout_mask(session):
    def loss(model, x):
        y = checkpoint(nn.functional.dropout, model.weight * x, use_reentrant=False)
        return y.sum(), y

    model = nn.LayerNorm(64, bias=False)
    step = session.add_train_step(model, loss, optim.SGD(model.parameters(), lr=1))
    _, mask = step(torch.ones(64))
    assert_close(session.state_dict()["weight"], 1 - mask)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_cudnn_does_not_take_the_addresses_of_traced_weights(kind, session, monkeypatch):
    def as_on_a_gpu(layer):
        if torch.backends.cudnn.enabled:
            [weight.data_ptr() for weight in layer._flat_weights]

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", as_on_a_gpu)
    model, x = kind(4, 4), torch.randn(2, 3, 4)
    expected = model(x)[0].sum().detach()
    optimizer = torch.optim.SGD(model.parameters())
    step = session.add_train_step(model, lambda model, x: model(x)[0].sum(), optimizer)
    torch.testing.assert_close(step(x), expected)
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_cell_is_traced_as_plain_arithmetic(kind, session):
    def loss(model, x):
        return model(x, model(x))[-1].square().sum()

    model, x = kind(4, 4), torch.randn(3, 4)
    expected = loss(model, x).detach()
    step = session.add_train_step(model, loss, torch.optim.SGD(model.parameters()))
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(step(x), expected)
    assert not any(event.name.endswith("_cell") for event in profile.events())
