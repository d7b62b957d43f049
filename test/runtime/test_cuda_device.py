"""The triton engine on a CUDA device, as the driver and `torch.cuda` see it. No GPU is needed."""

from types import SimpleNamespace

import pytest
import torch

from helpers.engines import main
from helpers.graphs import Graph
from helpers.libcuda import OUT_OF_MEMORY, StubDriver
from helpers.random_graphs import library_call
from helpers.torch_cuda import H100, FakeCuda, HostMemoryEngine
from transroad.codegen.triton import compiler, driver
from transroad.codegen.triton.graph import CudaGraph
from transroad.engine.options import Options
from transroad.runtime.tensors.forms import Form
from transroad.support.dtypes import DType
from transroad.support.errors import Error


@pytest.fixture
def stub():
    return StubDriver.install()


@pytest.fixture(autouse=True)
def cuda(monkeypatch, stub):
    return FakeCuda(monkeypatch, stub)


def built(module, **options):
    engine = HostMemoryEngine()
    engine.initialize(torch.device("cpu"), Options(**options))
    return engine.build_graph(module, {}, {}).functions["main"]


def chain(**options):
    graph = Graph()
    totals = graph.tensor("n", 32).sum(1).named("totals")
    return built(graph.finish(totals.max(0).named("highest")), **options)


def fork(**options):
    """Its tensors are all the caller's, so a test decides their addresses."""
    graph = Graph()
    for name in "ab":
        ref = graph.mutable_input(name, DType.float32, (64,))
        with graph.on_stream(name):
            new = (-ref.read()).named("x")
        ref.assign(new)
    return built(graph.finish(), **options)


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


FORKED = [("record", 1), ("neg_x", 1), ("wait", 2), ("neg_x", 2), ("record", 2), ("wait", 1)]


def test_streams_fork_and_join_and_then_replay_as_one_graph(stub, cuda):
    function, tensors = fork(), [torch.ones(64), torch.ones(64)]
    function(tensors)
    assert cuda.take() == FORKED
    for _ in range(3):
        function(tensors)
        assert cuda.take() == [("neg_x", 1), ("neg_x", 1)] and stub.launches[-1].is_in_a_graph
    (graph,) = stub.graphs
    assert [node.follows for node in graph.nodes] == [[], []] and stub.settings == 2
    function.release()
    assert not stub.live_graphs()


def test_a_kernel_that_follows_just_one_starts_early(stub):
    function = chain()
    for _ in range(2):
        function([torch.ones(5, 32)])
    first, second = stub.graphs[0].nodes
    assert second.follows == [first] and second.starts_early and not first.starts_early


def test_a_tensor_that_keeps_moving_is_patched_in_and_never_copied(stub, monkeypatch):
    function, weights, x = fork(), torch.ones(12, 64), torch.ones(64)
    monkeypatch.delattr(Form, "fill")
    for weight in weights:
        function([weight, x])
        assert [x.arguments[0] for x in stub.launches[-2:]] == [weight.data_ptr(), x.data_ptr()]
    assert len(stub.graphs) == 1 and stub.settings == 2 + 10


def test_shapes_that_each_come_once_take_turns_in_one_graph(stub):
    function, plain = chain(), chain(cuda_graphs=False)
    for rows in (200, 5, 70, 71, 130):
        x = torch.ones(rows, 32)
        (y,) = function([x])
        plain([x])
        first, second, *expected = stub.launches[-4:]
        assert first.is_in_a_graph == second.is_in_a_graph == (rows != 200)
        assert first.arguments[:3] == [x.data_ptr(), second.arguments[0], rows]
        assert second.arguments[1:3] == [y.data_ptr(), rows]
        assert [first.grid, second.grid] == [launch.grid for launch in expected]
    assert len(stub.graphs) == 1


def test_a_new_size_patches_only_the_nodes_that_it_changes(stub):
    graph = Graph()
    refs = [graph.mutable_input("x", DType.float32, [n]) for n in (graph.symbol("n", 9), 8)]
    for ref in refs:
        ref.assign(-ref.read())
    function, x, y = main(graph.finish(), HostMemoryEngine()), torch.ones(9), torch.ones(8)
    for length in (3, 4, 5, 6):
        function([x[:length], y])
    assert stub.settings == 2 + 2
    for length, launches in ((0, 1), (7, 2)):  # an empty node is of another kind
        before = len(stub.launches)
        function([x[:length], y])
        assert [launch.is_in_a_graph for launch in stub.launches[before:]] == [True] * launches


def test_a_node_takes_no_launch_that_needs_more_scratch_memory():
    context = driver.current_context()
    small, large = (SimpleNamespace(context=context, programs=0, scratch_bytes=n) for n in (0, 128))
    graph = CudaGraph([(small, [], ())])
    assert graph.relaunch([small]) and not graph.relaunch([large])


@pytest.mark.parametrize(("milliseconds", "count"), [(0.01, 20), (1, 1)])
def test_a_short_kernel_is_timed_as_a_graph_on_a_busy_gpu(cuda, monkeypatch, milliseconds, count):
    def event(enable_timing):
        return SimpleNamespace(
            record=lambda stream: cuda.note("time", 1),
            synchronize=lambda: None,
            elapsed_time=lambda end: milliseconds,
        )

    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.Tensor, "sum", lambda x: cuda.note("head start", 1))
    rows = chain().benchmark({"n": 5})
    assert [row.duration for row in rows] == pytest.approx([milliseconds / 1e3 / count] * 2)
    last = [what for what, _ in cuda.take()[-count - 3 :]]
    assert last == ["head start", "time", *["max_highest"] * count, "time"]


def test_a_graph_that_cannot_be_built_leaves_plain_launches(stub, cuda):
    function, tensors, stub.graph_error = fork(), [torch.ones(64), torch.ones(64)], OUT_OF_MEMORY
    function(tensors)
    with pytest.warns(RuntimeWarning, match="one by one, since cuGraphInstantiate failed"):
        function(tensors)
    function(tensors)
    assert cuda.take() == 3 * FORKED and len(stub.graphs) == 1


def test_graphs_can_be_turned_off(stub, cuda):
    function, tensors = fork(cuda_graphs=False), [torch.ones(64), torch.ones(64)]
    for _ in range(3):
        function(tensors)
    assert cuda.take() == 3 * FORKED and not stub.graphs


def test_a_call_joins_a_capture_of_the_caller(cuda):
    function, tensors = fork(), [torch.ones(64), torch.ones(64)]
    for _ in range(2):
        function(tensors)
    with cuda.capturing() as launches:
        function(tensors)
    assert [x.arguments[0] for x in launches] == [x.data_ptr() for x in tensors]


def test_a_captured_call_works_in_memory_that_no_other_call_has(stub, cuda):
    function, x = chain(), torch.ones(5, 32)
    with cuda.capturing() as launches:
        cuda.is_capturing = False
        function([x])  # a warm-up on the same stream
        cuda.is_capturing = True
        function([x])
    assert launches[0].arguments[1] != launches[2].arguments[1]


def test_a_captured_lookup_is_checked_on_the_gpu(stub, cuda, monkeypatch):
    graph = Graph()
    ids = graph.input("ids", DType.int64, (4,))
    function = main(graph.finish(graph.tensor(8).gather((4,), [ids])), HostMemoryEngine())
    inputs = [torch.zeros(4, dtype=torch.int64), torch.ones(8)]
    with cuda.capturing() as launches:
        function(inputs)
    assert len(launches) == 1
    monkeypatch.setattr(torch, "zeros", torch.ones)  # as if the kernel had set its status word
    with cuda.capturing(), pytest.raises(RuntimeError, match="an index is out of range"):
        function(inputs)


@pytest.mark.parametrize(("major", "hip"), [(7, None), (9, "7.0")])
def test_an_unsupported_gpu_is_refused(major, hip, monkeypatch):
    monkeypatch.setattr(H100, "major", major)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(Error, match=r"does not support H100, at cuda:0\n.*Ampere"):
        chain()


def test_a_failed_call_waits_for_its_streams(stub, cuda):
    function, stub.error = fork(), 700
    with pytest.raises(Error, match="CUDA error 700"):
        function([torch.ones(64), torch.ones(64)])
    assert cuda.take()[-1] == ("synchronize", 2)


def test_a_second_build_compiles_and_loads_nothing(stub, monkeypatch):
    chain()([torch.ones(5, 32)])
    monkeypatch.delattr(compiler, "compile_variant")
    chain()([torch.ones(5, 32)])
    assert (len(stub.launches), len(stub.functions)) == (4, 2)
