"""The triton engine on a CUDA device, as the driver sees it. No GPU is needed.

The driver is a stub that runs nothing, and the tensors lie in host memory.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from helpers.engines import main
from helpers.graphs import Graph
from helpers.libcuda import StubDriver
from helpers.random_graphs import library_call
from transroad.engine.triton import TritonEngine
from transroad.support.errors import Error

H100 = SimpleNamespace(
    major=9, minor=0, shared_memory_per_block_optin=227 << 10, multi_processor_count=132
)


class HostMemoryEngine(TritonEngine):
    def initialize(self, place, options):
        super().initialize(torch.device("cuda", 0), options)
        self.device.place = place


@pytest.fixture
def stream(monkeypatch):
    """The current stream."""
    stream = SimpleNamespace(cuda_stream=0x5000)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda place: H100)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda place: stream)
    monkeypatch.setattr(torch.cuda, "device", lambda place: nullcontext())
    return stream


@pytest.fixture
def stub(monkeypatch, tmp_path, stream):
    return StubDriver.install(monkeypatch, tmp_path)


@pytest.fixture
def function(stub):
    graph = Graph()
    totals = graph.tensor("n", 32).sum(1).named("totals")
    return main(graph.finish(totals.max(0).named("highest")), HostMemoryEngine())


def test_kernels_get_the_addresses_and_sizes_of_each_call(stub, function):
    for rows in (5, 5, 70):
        x = torch.ones(rows, 32)
        (y,) = function([x])
        first, second = stub.launches[-2:]
        temporary = first.arguments[1]
        assert (first.function.name, second.function.name) == ("sum_totals", "max_highest")
        assert first.arguments[:3] == [x.data_ptr(), temporary, rows]
        assert second.arguments[:3] == [temporary, y.data_ptr(), rows]
    assert (len(stub.launches), len(stub.functions)) == (6, 2)


def test_each_stream_has_working_memory_of_its_own(stub, stream, function):
    for stream.cuda_stream in (0x5000, 0x6000, 0x5000):
        function([torch.ones(5, 32)])
    first, second, third = stub.launches[::2]
    assert [launch.stream for launch in stub.launches[1::2]] == [0x5000, 0x6000, 0x5000]
    assert first.arguments[1] == third.arguments[1] != second.arguments[1]


def test_a_kernel_reads_what_a_library_call_returned(stub):
    graph = Graph()
    y = library_call(graph.tensor(64), "aten.sinh.default")
    y, z = main(graph.finish(y, -y), HostMemoryEngine())([torch.ones(64)])
    assert [launch.arguments[:2] for launch in stub.launches] == [[y.data_ptr(), z.data_ptr()]]


def test_a_refused_launch_spoils_no_later_call(stub, function):
    stub.error = 700
    with pytest.raises(Error, match="launching sum_totals failed with CUDA error 700"):
        function([torch.ones(5, 32)])
    stub.error = 0
    function([torch.ones(5, 32)])
    assert len(stub.launches) == 2
