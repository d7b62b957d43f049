"""Products that go to the vendor's library, with the threshold lowered to the smallest."""

from functools import partial

import pytest
import torch
from torch import nn

import transroad
from helpers.engines import Comparison, small_integers
from helpers.graphs import Graph
from transroad.dialects import task
from transroad.engine import triton
from transroad.support.dtypes import DType


@pytest.fixture(autouse=True)
def every_size(monkeypatch):
    monkeypatch.setattr(triton, "CallVendor", partial(triton.CallVendor, 1, 1))


def calls(modules):
    ops = (op for module in modules for op in module.walk())
    return [op.operator.data.split(".")[1] for op in ops if isinstance(op, task.LibraryCallOp)]


def with_bias(x, w, bias):
    return (x.matmul(w, DType.float32) + bias.cast(DType.float32)).cast(x.dtype)


@pytest.mark.parametrize(
    ("operator", "build"),
    [
        ("matmul", lambda new: (new(2, 4, 16).reshape(8, 16) @ new(16, 24)).reshape(2, 4, 24)),
        ("linear", lambda new: with_bias(-new(8, 16), new(24, 16).T, new(24))),
        ("addmm", lambda new: with_bias(new(8, 16), new(16, 8), new(8))),
        ("tensordot", lambda new: new(2, 4, 16).reshape(8, 16).T @ new(2, 4, 8).reshape(8, 8)),
        (None, lambda new: with_bias(new(8, 16), new(16, 8), new(8).reshape(8, 1))),
    ],
)
def test_it_gives_what_the_reference_does(operator, build):
    graph = Graph()
    module = graph.finish(build(partial(graph.tensor, dtype=DType.bfloat16)))
    comparison = Comparison(module, "triton")
    assert calls(comparison.loaded.modules) == [*filter(None, [operator])]
    comparison.check(small_integers)


def test_none_follows_a_write():
    graph = Graph()
    x = graph.tensor(8, 8, dtype=DType.bfloat16)
    graph.mutable_input("out", x.dtype, x.shape).assign(-x)
    assert not calls(Comparison(graph.finish(x @ x), "triton").loaded.modules)


@pytest.mark.parametrize("is_allowed", [True, False])
def test_it_is_no_fallback_and_is_not_saved(is_allowed, tmp_path):
    model, x = nn.Linear(16, 8).half(), torch.randn(2, 4, 16).half()
    session = transroad.Session(engine="triton", strict=True, vendor_matmuls=is_allowed)
    graph = session.add_graph(model, "graph")
    with torch.autocast("cpu", torch.bfloat16):
        y = graph(x)
    torch.testing.assert_close(y, model(x))
    report = graph.explain()
    assert calls(report.modules) == ["linear"] * is_allowed and not report.fallbacks
    assert report.kernels == (not is_allowed)
    session.save(tmp_path / "file")
    loaded = transroad.load(tmp_path / "file", strict=True).graphs["graph"]
    torch.testing.assert_close(loaded(x)[0], y)
    assert not calls(loaded.explain().modules)
