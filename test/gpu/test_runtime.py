"""Calls among CUDA graphs, streams and threads that are not ours."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import transroad
from benchmarks.accuracy import max_error, tolerance
from helpers.engines import needs_gpu

WORDS, WIDTH = 50, 64
BUSY_CYCLES = 200_000_000
"""About a tenth of a second."""


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


def embedder():
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), mlp())


def words(place, length=9):
    return torch.randint(WORDS, (length,), device=place)


def assert_agrees(found, expected, tolerance=1e-4):
    assert_close(found, expected, rtol=0, atol=tolerance)


def captured(function, *inputs):
    """The caller's own CUDA graph and its output, after the warm-up that PyTorch asks for."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            function(*inputs)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = function(*inputs)
    return graph, output


@needs_gpu
def test_an_embedding_inside_the_callers_graph(compiled, place):
    model, ids = embedder().to(place), words(place)
    fast = compiled(model)
    graph, output = captured(fast, ids)
    for _ in range(3):
        ids.copy_(words(place))
        graph.replay()
        assert_agrees(output, model(ids))
        other = words(place)
        assert_agrees(fast(other), model(other))


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("bf16", 0.03)])
def test_the_callers_graph_sees_new_weights(precision, tolerance):
    """With bf16, the kernels read derived variables."""
    session, ids = transroad.Session("cuda", precision=precision), words("cuda")
    graph, output = captured(session.add_graph(embedder().cuda()), ids)
    for _ in range(2):
        retrained = embedder().cuda()
        for name, weight in retrained.state_dict().items():
            session.variables[name].write(weight)
        graph.replay()
        assert_agrees(output, retrained(ids), tolerance)


@needs_gpu
def test_another_thread_synchronizes_and_draws(compiled, place):
    """Neither is allowed while a stream is being captured."""
    model, done = embedder().to(place), Event()
    fast = compiled(model)
    calls = [words(place, length) for length in range(2, 22) for _ in range(8)]
    for ids in (calls[0], calls[-1]):  # PyTorch's tracing is not under test.
        fast(ids)

    def disturb():
        while not done.is_set():
            torch.cuda.synchronize()
            torch.rand(8, device=place)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(disturb)
        try:
            for ids in calls:
                assert_agrees(fast(ids), model(ids))
        finally:
            done.set()
    other.result()


@pytest.mark.dry_run
def test_plain_launches(compiled, place):
    model = embedder().to(place)
    fast = compiled(model, cuda_graphs=False)
    for ids in [words(place) for _ in range(4)]:
        assert_agrees(fast(ids), model(ids))


@pytest.mark.dry_run
def test_six_blocks_share_a_graph_and_no_weight_is_copied(place):
    model, backend = nn.Sequential(*(mlp() for _ in range(6))), transroad.Backend(engine="triton")
    model.to(place)
    blocks = [torch.compile(block, backend=backend) for block in model]

    def check():
        x = torch.randn(5, WIDTH, device=place)
        for fast, block in zip(blocks, model, strict=True):
            assert_agrees(fast(x), block(x))

    for _ in range(3):
        check()
    model[4][0].weight.data.mul_(2)
    check()
    assert backend.report().builds == 1

    x, activities = torch.randn(5, WIDTH, device=place), [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        for fast in blocks:
            fast(x)
    copied = {tuple(e.input_shapes[0]) for e in profile.events() if e.name == "aten::copy_"}
    assert not copied & {tuple(weight.shape) for weight in model.parameters()}


@needs_gpu
def test_writes_and_calls_on_two_streams():
    """The caller orders its own write. The refresh of a derived variable is for us to order."""
    session, x = transroad.Session("cuda", precision="bf16"), torch.randn(9, WIDTH, device="cuda")
    graph = session.add_graph(mlp().cuda())
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(6):
        retrained, results = mlp().cuda(), []
        session.load_state_dict(retrained.state_dict())
        torch.cuda.synchronize()
        for stream, cycles in ((slow, BUSY_CYCLES), (quick, 0)):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(cycles)
                results.append(graph(x))
        torch.cuda.synchronize()
        assert_agrees(results, [retrained(x)] * 2, 0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [264, 1032])
def test_descriptors_get_their_memory(depth):
    """A persistent product needs it in a launch, in our graph and in the caller's."""

    def function(x, w, b):
        return F.gelu(F.linear(x, w, b)).sum(1)

    def is_right(found, x):
        expected = function(x, w, b)
        return max_error(found, expected) <= tolerance(expected)

    shapes = (2500, depth), (2040, depth), (2040,)
    x, w, b = (torch.randn(shape, dtype=torch.bfloat16).cuda() for shape in shapes)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(function, backend="transroad", options={"strict": True})
    for rows in (x, x, x[:3], x[:700], x):
        assert is_right(compiled(rows, w, b), rows)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = compiled(x, w, b)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert is_right(found, x)
