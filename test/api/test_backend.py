"""`torch.compile(backend="transroad")` and `explain`, as a user meets them."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import transroad


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))


def with_a_fallback(x):
    return torch.special.bessel_j0(x + 1) * 2


FALLBACK = "aten.special_bessel_j0.default"
FALLBACK_LINE = f"test_backend.py:{inspect.getsourcelines(with_a_fallback)[1] + 1}"


def test_the_backend_is_found_without_an_import():
    script = (
        "import torch; print(torch.compile(lambda x: x + 1, backend='transroad')(torch.ones(1)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "tensor([2.])\n"


@pytest.mark.parametrize("engine", [None, "native", "triton", "reference"])
def test_each_engine_by_name(engine):
    model, x = mlp(), torch.randn(3, 8)
    with torch.no_grad():
        fast = torch.compile(model, backend="transroad", options={"engine": engine})
        assert_close(fast(x), model(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strcit": True}, "unknown option 'strcit'\n.*did you mean 'strict'.*known: engine"),
        ({"engine": "natve"}, "unknown engine 'natve'\n.*did you mean 'native'"),
        ({"engine": 3}, "engine must be an engine's name, .*not 3"),
        ({"strict": "yes"}, "strict must be True or False, not 'yes'"),
    ],
    ids=["option", "engine", "engine's type", "strict's type"],
)
def test_bad_options(options, message):
    with pytest.raises(transroad.Error, match=message):
        transroad.explain(mlp(), torch.ones(8), **options)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(mlp(), backend="transroad", options=options)(torch.ones(8))


def test_a_fallback_runs_and_is_reported():
    x = torch.randn(5)
    assert_close(torch.compile(with_a_fallback, backend="transroad")(x), with_a_fallback(x))
    report = transroad.explain(with_a_fallback, x)
    assert (report.fallbacks, report.kernels) == ([FALLBACK], 2)
    assert FALLBACK_LINE in str(report)


def test_strict_names_the_operator_and_the_users_line():
    with pytest.raises(transroad.Error) as error:
        transroad.explain(with_a_fallback, torch.randn(5), strict=True)
    assert FALLBACK in str(error.value)
    assert FALLBACK_LINE in str(error.value)


@torch.no_grad()
def test_explain_tells_the_same_however_often_it_is_asked():
    model, x = mlp(), torch.randn(3, 8)
    for _ in range(torch._dynamo.config.recompile_limit + 2):
        report = transroad.explain(model, x)
        assert (report.kernels, report.conversions, report.builds) == (2, 0, 1)
        assert (report.fallbacks, report.workspace_bytes) == ([], 3 * 16 * 4)
    assert "contraction" in str(report)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot keep the counts apart")
def test_explain_leaves_room_for_later_compiles():
    def double(x):
        return 2 * x

    for _ in range(torch._dynamo.config.recompile_limit):
        transroad.explain(double, torch.ones(2))
    backend = transroad.Backend()
    torch.compile(double, backend=backend)(torch.ones(2))
    assert backend.report().builds == 1


def test_explain_takes_keywords_and_counts_conversions():
    report = transroad.explain(lambda *, x: x.T.contiguous(), kwargs={"x": torch.ones(3, 4)})
    assert (report.kernels, report.conversions) == (1, 1)


@torch.no_grad()
def test_any_change_to_a_weight_is_seen_on_the_next_call():
    model, x, backend = mlp(), torch.randn(3, 8), transroad.Backend(strict=True)
    fast, layer = torch.compile(model, backend=backend), model[0]
    for change in (
        lambda: None,
        lambda: model.load_state_dict(mlp().state_dict()),
        lambda: layer.weight.data.mul_(2),
        lambda: layer.weight.detach().numpy().fill(0.25),
        lambda: setattr(layer.weight, "data", torch.randn(16, 8)),
        lambda: setattr(layer, "weight", nn.Parameter(torch.randn(16, 8))),
    ):
        change()
        assert_close(fast(x), model(x))
    assert backend.report().builds == 1


def test_training_follows_eager():
    ours, theirs, x = mlp(), mlp(), torch.randn(5, 8)
    theirs.load_state_dict(ours.state_dict())
    for model in (torch.compile(ours, backend="transroad", options={"strict": True}), theirs):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (model(x).square().mean() + model(2 * x).mean()).backward()
            optimizer.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_mutated_input_is_seen_by_autograd():
    x = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * x).sum()
    torch.compile(lambda x: x.add_(1), backend="transroad")(x)
    assert x.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@torch.no_grad()
def test_a_bad_index_is_an_index_error_at_the_users_line():
    def look_up(table, ids):
        return nn.functional.embedding(ids, table)

    fast, table = torch.compile(look_up, backend="transroad"), torch.randn(5, 4)
    line = inspect.getsourcelines(look_up)[1] + 1
    with pytest.raises(IndexError, match=f"test_backend.py:{line}"):
        fast(table, torch.tensor([1, 5]))
    assert_close(fast(table, torch.tensor([1, 4])), table[[1, 4]])
