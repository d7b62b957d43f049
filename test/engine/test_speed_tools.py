"""The tuner, the roofline and the compiler's own parallelism. Nothing here depends on a timing."""

import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import transroad
from helpers.engines import Comparison, threads
from helpers.graphs import Graph
from transroad.codegen.native import workers
from transroad.codegen.native.algorithms.packed_gemm import BLOCKINGS
from transroad.dialects import flat, kernel
from transroad.dialects.text import parse, show
from transroad.engine import tuning
from transroad.engine.compiling import CompilingEngine
from transroad.engine.options import Options
from transroad.engine.registry import open_engine
from transroad.runtime.roofline import Limits
from transroad.support.utils import jobs


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRANSROAD_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("best", range(len(BLOCKINGS)))
def test_the_tuner_keeps_the_fastest_choice(monkeypatch, best):
    stock, measured = CompilingEngine.benchmark, []

    def benchmark(self, module):
        (function,) = kernel.kernels(module).values()
        measured.append(function.choice)
        return [replace(row, duration=1 + (function.choice != best)) for row in stock(self, module)]

    monkeypatch.setattr(CompilingEngine, "benchmark", benchmark)
    model, x = nn.Linear(1100, 50), torch.randn(7, 1100)
    for _ in range(2):
        graph = transroad.Session(tune=True).add_graph(model)
        torch.testing.assert_close(graph(x), model(x))
        (function,) = kernel.kernels(parse(show(graph.explain().modules[0]))).values()
        assert function.choice == best
    assert measured == [*range(len(BLOCKINGS))]


@pytest.mark.parametrize(("call_seconds", "count"), [(-1e3, 2), (1e3, 0)])
def test_the_library_gets_the_matmuls_that_it_makes_faster(monkeypatch, call_seconds, count):
    monkeypatch.setattr(tuning, "CALL_SECONDS", call_seconds)
    graph = Graph()
    module = graph.finish(graph.tensor(5, 6) @ graph.tensor(7, 6).T @ graph.tensor(7, 3) + 1)
    engine = open_engine(torch.device("cpu"), Options("triton"))
    engine.optimize_graph = lambda module: tuning.choose_library(engine, module)
    comparison = Comparison(module, engine)
    assert [op.name for op in comparison.loaded.modules[0].walk()].count("task.library") == count
    comparison.check()


def test_the_roofline_counts_operations_and_bytes():
    graph = transroad.Session().add_graph(nn.Sequential(nn.Embedding(99, 16), nn.Linear(16, 32)))
    with transroad.profile() as profile:
        graph(torch.arange(10))
    *_, gather, matmul = profile.rows
    assert (gather.flops, gather.bytes) == (0, 10 * 8 + 2 * 10 * 16 * 4)
    assert (matmul.flops, matmul.bytes) == (2 * 10 * 16 * 32, 4 * (160 + 512 + 32 + 320))
    profile.rows = [replace(matmul, duration=matmul.flops / 1e9)]
    assert profile.roofline(Limits(4e9, 1e12)).split()[-3:] == ["1.0", "0.4", "25%"]
    assert min(vars(profile.measure()).values()) > 0


@pytest.mark.parametrize("interpreter", [sys.executable, "/nowhere"])
def test_other_processes_compile_if_they_can(monkeypatch, interpreter):
    monkeypatch.setattr(workers, "WORTH_A_PROCESS", 0)
    monkeypatch.setattr(jobs, "cores", lambda: 3)
    monkeypatch.setattr(sys, "executable", interpreter)
    stock, here = workers.jit.object_code, []
    monkeypatch.setattr(workers.jit, "object_code", lambda *x: here.append(x) or stock(*x))
    graph = Graph()
    Comparison(graph.finish(-graph.tensor(5), graph.tensor(3, 4).sum(1))).check()
    assert len(here) == (0 if interpreter != "/nowhere" else 2)


def test_independent_kernels_share_a_barrier():
    graph = Graph()
    x = graph.tensor(64, 200)
    q, k, v = (x @ graph.tensor(200, 200) for _ in range(3))
    comparison = Comparison(graph.finish(q @ k.T @ v))
    program = (
        open_engine(torch.device("cpu"), Options())
        ._executables(comparison.loaded.modules[0], {}, {})["main"]
        .program
    )
    assert [task.is_sibling for task in program.tasks] == [False, True, True, False, False]
    for count in (1, 2, 7):
        with threads(count):
            comparison.check()


@pytest.mark.parametrize("dialect", ["ge", "kernel", "task"])
def test_cached_ir_comes_back_whole(request, dialect):
    text = (request.config.rootpath / f"test/dialects/{dialect}.mlir").read_text()
    module, copy = parse(text), parse("builtin.module {}")
    flat.restore(copy, flat.to_bytes(module))
    copy.location = module.location
    assert show(copy, locations=True) == show(module, locations=True)
    assert flat.digest(copy) == flat.digest(module) != flat.digest(parse(text, "another file"))


def test_tuning_under_torch_compile(monkeypatch):
    monkeypatch.setenv("TRANSROAD_CACHE_MB", "0")
    model, x = torch.nn.Linear(64, 64), torch.randn(40, 64)
    tuned = torch.compile(model, backend="transroad", options={"tune": True})
    torch.testing.assert_close(tuned(x), model(x))
