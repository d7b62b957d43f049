"""Every pass on `ge` keeps the meaning of graphs with branches and loops."""

import signal
import threading

import pytest
import torch

import transroad
from helpers.engines import AfterPasses, Comparison, small_integers
from helpers.region_graphs import region_graph
from transroad.dialects import ge
from transroad.dialects.text import parse, show
from transroad.support.target import AVX2, SM90
from transroad.transforms.pipeline import graph_passes

COUNT = """
!i = tensor<i64>
ge.variable @total : !i
func.func @main(%n: !i, %divisor: !i) -> !i {
  %zero = ge.constant 0 : !i
  %one = ge.constant 1 : !i
  %left = ge.while %n : !i {
  ^bb0(%i: !i):
    %go = ge.lt %zero, %i : !i to tensor<i1>
    ge.yield %go
  } do {
  ^bb0(%i: !i):
    %ref = ge.ref @total : !ge.ref<!i>
    %old = ge.read %ref : !i
    %new = ge.add %old, %i : !i
    ge.assign %ref, %new : !i
    %step = ge.div %one, %divisor : !i
    %next = ge.sub %i, %step : !i
    ge.yield %next
  }
  func.return %left : !i
}"""


class MatmulsAlone(transroad.Engine):
    def __init__(self):
        self.set_compiler(AfterPasses([]))

    def supports(self, op):
        return isinstance(op, ge.MatmulOp | ge.TanhOp)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_keep_their_meaning(seed):
    torch.manual_seed(seed)
    module = region_graph(seed)
    assert show(parse(show(module))) == show(module)
    passes = graph_passes(AVX2 if seed % 3 else SM90, winograd=True)
    for engine in (AfterPasses(passes), MatmulsAlone()):
        comparison = Comparison(module, engine)
        for _ in range(3):
            comparison.check(small_integers, tolerance=1e-3)


@pytest.mark.parametrize("engine", ["reference", "native", "triton"])
def test_a_loop_assigns_on_each_round_and_a_failed_call_assigns_nothing(engine):
    session = transroad.Session(engine=engine)
    graph, total = session.add_graph(parse(COUNT)), session.variables["total"]
    for n, divisor, expected in ((4, 1, 10), (0, 0, 10), (2, 1, 13)):
        graph(torch.tensor(n), torch.tensor(divisor))
        assert total.read() == expected
    with pytest.raises(transroad.Error, match=r"division by zero|divided by zero"):
        graph(torch.tensor(3), torch.tensor(0))
    assert total.read() == 13


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and the loop would never end."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("engine", ["reference", "native"])
def test_ctrl_c_stops_a_loop_that_never_ends_and_nothing_is_written(engine):
    session = transroad.Session(engine=engine)
    graph = session.add_graph(parse(COUNT))
    graph(torch.tensor(2), torch.tensor(1))
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        graph(torch.tensor(2), torch.tensor(2))  # its step is 1 / 2, which is 0
    assert session.variables["total"].read() == 3
    graph(torch.tensor(1), torch.tensor(1))
    assert session.variables["total"].read() == 4


def test_a_variable_in_a_loop_keeps_its_road():
    def looping(halves):
        builder = transroad.GraphBuilder()
        x, w = builder.input("x", "float32", [4, 64]), builder.variable("w", "float32", [64, 64])

        def step(_, state):
            if halves:
                w.assign(w.read() / 2)
            return [state[0] @ w.read().T], []

        return builder.finish(*builder.scan(2, [x], step)[0])

    session, x = transroad.Session(), torch.randn(4, 64)
    reader, writer = (session.add_graph(looping(halves), share=True) for halves in (False, True))
    session.variables["w"].write(first := torch.randn(64, 64))
    for graph, divisor in ((reader, 1), (writer, 8), (reader, 16)):
        expected = x @ first.T @ first.T / divisor
        torch.testing.assert_close(graph(x)[0], expected, atol=1e-3, rtol=1e-4)
        assert graph.explain().storage[0].road
    torch.testing.assert_close(session.variables["w"].read(), first / 4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.scan(2.5, [x], lambda _, state: (state, [])), "no size"),
        (lambda b, x: b.scan(2, [x], lambda _, state: state), "its state and its rows"),
        (lambda b, x: b.while_loop(lambda y: y > 0, lambda y: [y], x), "lists of values"),
        (lambda b, x: b.cond(x > 0, [x], [x]), "is a function"),
    ],
)
def test_a_mistake_in_the_builder_is_named(mistake, message):
    builder = transroad.GraphBuilder()
    with pytest.raises(transroad.Error, match=message):
        mistake(builder, builder.input("x", "float32", []))
