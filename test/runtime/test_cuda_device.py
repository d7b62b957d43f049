"""The triton engine on a CUDA device, as the driver and `torch.cuda` see it. No GPU is needed."""

import pytest
import torch

from helpers.engines import main
from helpers.graphs import Graph
from helpers.libcuda import StubDriver
from helpers.random_graphs import library_call
from helpers.torch_cuda import FakeCuda, HostMemoryEngine
from transroad.codegen.triton import compiler
from transroad.support.dtypes import DType
from transroad.support.errors import Error


@pytest.fixture
def stub(monkeypatch, tmp_path):
    return StubDriver.install(monkeypatch, tmp_path)


@pytest.fixture(autouse=True)
def cuda(monkeypatch, stub):
    return FakeCuda(monkeypatch, stub)


def chain():
    graph = Graph()
    totals = graph.tensor("n", 32).sum(1).named("totals")
    return main(graph.finish(totals.max(0).named("highest")), HostMemoryEngine())


def fork():
    """Its tensors are all the caller's, so a test decides their addresses."""
    graph = Graph()
    for name in "ab":
        ref = graph.mutable_input(name, DType.float32, (64,))
        with graph.on_stream(name):
            new = (-ref.read()).named("x")
        ref.assign(new)
    return main(graph.finish(), HostMemoryEngine())


def test_kernels_get_the_addresses_and_sizes_of_each_call(stub):
    function, inputs = chain(), [torch.ones(rows, 32) for rows in (5, 5, 70)]
    for x in inputs:
        rows = len(x)
        (y,) = function([x])
        first, second = stub.launches[-2:]
        temporary = first.arguments[1]
        assert (first.function.name, second.function.name) == ("sum_totals", "max_highest")
        assert first.arguments[:3] == [x.data_ptr(), temporary, rows]
        assert second.arguments[:3] == [temporary, y.data_ptr(), rows]
    assert (len(stub.launches), len(stub.functions)) == (6, 2)


def test_each_stream_has_working_memory_of_its_own(stub, cuda):
    function, inputs = chain(), torch.ones(3, 5, 32)
    for cuda.current.cuda_stream, x in zip((0x5000, 0x6000, 0x5000), inputs, strict=True):
        function([x])
    first, second, third = stub.launches[::2]
    assert [launch.stream for launch in stub.launches[1::2]] == [0x5000, 0x6000, 0x5000]
    assert first.arguments[1] == third.arguments[1] != second.arguments[1]


def test_a_kernel_reads_what_a_library_call_returned(stub):
    graph = Graph()
    y = library_call(graph.tensor(64), "aten.sinh.default")
    y, z = main(graph.finish(y, -y), HostMemoryEngine())([torch.ones(64)])
    assert [launch.arguments[:2] for launch in stub.launches] == [[y.data_ptr(), z.data_ptr()]]


def test_a_refused_launch_spoils_no_later_call(stub):
    function, stub.error = chain(), 700
    with pytest.raises(Error, match="launching sum_totals failed with CUDA error 700"):
        function([torch.ones(5, 32)])
    stub.error = 0
    function([torch.ones(5, 32)])
    assert len(stub.launches) == 2


def test_streams_fork_and_join_and_then_replay_as_one_graph(cuda):
    function, tensors = fork(), [torch.ones(64), torch.ones(64)]
    function(tensors)
    first = cuda.take()
    assert first == [
        ("record", 1),
        ("neg_x", 1),
        ("wait", 2),
        ("neg_x", 2),
        ("record", 2),
        ("wait", 1),
    ]
    for _ in range(3):
        with torch.inference_mode():
            function(tensors)
        assert cuda.take() == [("graph", 1)]
    (graph,) = cuda.graphs
    assert [what for what, _ in graph.log] == [what for what, _ in first]
    assert len({stream for _, stream in graph.log} - {1, 2}) == 2


def test_each_segment_is_one_launch_even_if_tensors_keep_moving(cuda, monkeypatch):
    def never_freed(*form, stock=torch.empty_strided, **options):
        kept.append(stock(*form, **options))
        return kept[-1]

    monkeypatch.setattr(torch, "empty_strided", never_freed)
    graph = Graph()
    y = library_call(-graph.tensor(64), "aten.alias.default")
    function, kept = main(graph.finish(-y), HostMemoryEngine()), []
    for x in torch.ones(12, 64):
        cuda.take()
        function([x])
    assert cuda.take() == [("graph", 1), ("graph", 1)]


def test_a_call_joins_a_capture_of_the_caller(cuda):
    function, tensors = fork(), [torch.ones(64), torch.ones(64)]
    for _ in range(2):
        function(tensors)
    outer = torch.cuda.CUDAGraph()
    outer.capture_begin()
    function(tensors)
    outer.capture_end()
    assert [what for what, _ in outer.log].count("neg_x") == 2


def test_a_failed_call_waits_for_its_streams(stub, cuda):
    function, stub.error = fork(), 700
    with pytest.raises(Error, match="CUDA error 700"):
        function([torch.ones(64), torch.ones(64)])
    assert cuda.take()[-2:] == [("synchronize", 1), ("synchronize", 2)]


def test_a_second_build_compiles_and_loads_nothing(stub, monkeypatch):
    chain()([torch.ones(5, 32)])
    monkeypatch.delattr(compiler, "compile_plan")
    chain()([torch.ones(5, 32)])
    assert (len(stub.launches), len(stub.functions)) == (4, 2)
