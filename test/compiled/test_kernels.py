"""Every kind of kernel, as compiled, agrees with the reference engine."""

from dataclasses import replace

import pytest
import torch
from compiled.cases import CASES
from compiled.engine import checked_engine

import transroad
from helpers.engines import Comparison, small_integers
from helpers.random_graphs import RandomGraph
from transroad.codegen.triton.variants import GENERAL
from transroad.transforms.scheduling.gpu import SelectGpuSchedules
from transroad.transforms.scheduling.gpu_matmuls import matmul_schedules

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@every_case
def test_static_sizes(case):
    case.check(engine := checked_engine())
    text = "".join(executable.text for executable in engine.executables.values())
    assert [op for op in case.ops if f'"{op}"' not in text] == []


@every_case
def test_symbolic_sizes(case):
    case.check(engine := checked_engine(), dynamic=True)
    assert any(plan.func.size_hints for plan, _ in engine.executables)


@every_case
def test_the_general_variant(case):
    case.check(engine := checked_engine(), place=misaligned)
    assert any(variant == GENERAL for _, variant in engine.executables)


@every_case
def test_large_tiles(case):
    """Small sizes fill a GPU of one processor, so they get the tiles of large ones."""
    case.check(checked_engine(processors=1))


@pytest.mark.parametrize("programs", [1, 3])
@pytest.mark.parametrize("name", ["aligned_linear", "aligned_matmul_in_place"])
def test_tensor_descriptors(name, programs, monkeypatch):
    def select(scheduler, func):
        schedules = matmul_schedules(func, scheduler.processors, scheduler.capability)
        *_, last = (x for x in schedules if x.descriptors)
        return (replace(last, programs=programs),)

    monkeypatch.setenv("TRANSROAD_CACHE_MB", "0")  # a cached build has the usual schedule
    monkeypatch.setattr(SelectGpuSchedules, "select", select)
    CASES[name].check(engine := checked_engine(processors=1))
    assert all("async_tma_copy_global_to_local" in x.text for x in engine.executables.values())
    assert engine.executables


@pytest.mark.parametrize("name", ["accumulating_scatter", "accumulating_scatter_of_long_rows"])
def test_a_deterministic_scatter(name, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    CASES[name].check(engine := checked_engine())
    assert any(axis.is_serial for plan, _ in engine.executables for axis in plan.grid.axes)


@pytest.mark.parametrize("name", ["embedding", "accumulating_scatter"])
@pytest.mark.parametrize("index", [11, -(1 << 20)])
def test_a_bad_index_is_reported_and_not_followed(name, index):
    case = CASES[name]
    table, ids, *rest = case.make_inputs()
    ids.view(-1)[-1] = index
    compiled = torch.compile(case.function, backend=transroad.Backend(engine=checked_engine()))
    with pytest.raises(transroad.Error, match="index"):
        compiled(table, ids, *rest)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph(seed):
    graph = RandomGraph(seed)
    comparison = Comparison(graph.module, checked_engine()())
    for sizes in graph.sizes():
        comparison.check(small_integers, graph.tolerance, **sizes)
