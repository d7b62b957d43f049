"""What the driver is asked to do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers.kernel_text import add_bias, linear, parse_kernel
from helpers.libcuda import StubDriver
from transroad.codegen.triton.cuda import CudaKernel
from transroad.codegen.triton.graph import CudaGraph
from transroad.support.errors import Error
from transroad.support.target import SM90

STREAM = 0x7F00_1234_5678
ADDRESSES = [0x7F10_0000_0000 + 0x1000 * n for n in range(4)]
SCRATCH = [0, 0]


@pytest.fixture
def stub():
    return StubDriver.install()


@pytest.fixture
def kernel():
    return CudaKernel(add_bias("s0*s1", 384, "bf16", (8, 128)), SM90)


def test_a_launch_passes_addresses_then_sizes(stub, kernel):
    kernel.bind([3, 7])(STREAM, ADDRESSES[:3])
    (launch,) = stub.launches
    assert (launch.function.name, launch.stream) == ("add_bias", STREAM)
    assert (launch.grid, launch.block) == ((8, 1, 1), (128, 1, 1))
    assert launch.arguments == [*ADDRESSES[:3], 3, 7, *SCRATCH]
    assert launch.function.parameter_sizes == [8, 8, 8, 4, 4, 8, 8]


def test_new_sizes_load_nothing_and_leave_earlier_launches_alone(stub, kernel):
    first, second = kernel.bind([8, 128]), kernel.bind({"s1": 77, "s0": 5})
    assert (len(stub.functions), stub.launches) == (1, [])
    second(0, ADDRESSES[:3])
    first(0, ADDRESSES[1:])
    assert [launch.arguments[2:5] for launch in stub.launches] == [
        [ADDRESSES[2], 5, 77],
        [ADDRESSES[3], 8, 128],
    ]


def test_a_misaligned_buffer_gets_the_general_variant(stub, kernel):
    launch = kernel.bind([8, 128])
    for shift in (0, 2, 0, 8):
        launch(STREAM, [ADDRESSES[0], ADDRESSES[1] + shift, ADDRESSES[2]])
    fast, general = stub.functions
    assert [launch.function for launch in stub.launches] == [fast, general, fast, general]
    assert general.parameter_sizes == [8] * 7


def test_huge_sizes_get_64_bits(stub, kernel):
    kernel.bind([1 << 32, 1])(STREAM, ADDRESSES[:3])
    (launch,) = stub.launches
    assert (launch.grid[0], launch.arguments[3:5]) == (3 << 29, [1 << 32, 1])
    with pytest.raises(Error, match="more than a grid holds"):
        kernel.bind([1 << 40, 1])


def test_an_empty_domain_launches_nothing(stub, kernel):
    kernel.bind([0, 128])(STREAM, [0, 0, 0])
    assert stub.functions == stub.launches == []


def test_the_status_word_follows_the_buffers_and_needs_no_alignment(stub):
    func = parse_kernel(
        "() -> (%out: i1[s0]) pointwise [d0 < s0] sizes [s0 = 4]",
        '%valid = kernel.check "index" at [d0, 3] : i1\nkernel.store %out, %valid at [d0]',
    )
    CudaKernel(func, SM90).bind([5])(STREAM, [ADDRESSES[0], ADDRESSES[1] + 4])
    assert stub.launches[0].arguments == [ADDRESSES[0], ADDRESSES[1] + 4, 5, *SCRATCH]
    assert len(stub.functions) == 1


def test_large_shared_memory_is_asked_for(stub):
    CudaKernel(linear(1024, 384, 384, "bf16"), SM90).bind([])(STREAM, ADDRESSES)
    assert stub.launches[0].shared_bytes > 48 << 10


def test_threads_without_a_context_share_a_launch(stub, kernel):
    launch = kernel.bind([8, 128])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: launch(n, [16 * n] * 3), range(1, 200)))
    found = sorted((launch.stream, launch.arguments[:3]) for launch in stub.launches)
    assert found == [(n, [16 * n] * 3) for n in range(1, 200)]


def test_errors(stub, kernel):
    with pytest.raises(Error, match=r"'add_bias' cannot take the sizes \[8\]"):
        kernel.bind([8])
    launch = kernel.bind([8, 128])
    with pytest.raises(Error, match="takes 3 addresses, not 4"):
        launch(STREAM, ADDRESSES)
    stub.error = 700
    with pytest.raises(Error, match="launching add_bias failed with CUDA error 700: refused"):
        launch(STREAM, ADDRESSES[:3])


def test_a_graph_orders_its_nodes_through_an_empty_one_and_is_patched(stub, kernel):
    full, empty, addresses = kernel.bind([8, 128]), kernel.bind([0, 128]), ADDRESSES[:3]
    graph = CudaGraph([(full, addresses, ()), (empty, [0, 0, 0], {0}), (full, addresses, {1})])
    first, second, third = stub.graphs[0].nodes
    assert [x.follows for x in (first, second, third)] == [[], [first], [second]]
    graph.patch([(1, [0, 0, 0]), (2, misaligned := [x + 2 for x in addresses])])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(graph, STREAM, ()).result()
    fast, general = stub.functions
    assert [(x.function, x.arguments, x.grid, x.block, x.stream) for x in stub.launches] == [
        (fast, [*addresses, 8, 128, *SCRATCH], (384, 1, 1), (128, 1, 1), STREAM),
        (general, [*misaligned, 8, 128, *SCRATCH], (384, 1, 1), (128, 1, 1), STREAM),
    ]
    del graph, pool
    assert not stub.live_graphs()
