"""What a Session leaves behind."""

import gc
from collections import Counter

import pytest
import torch

import transroad
from helpers.branching_graphs import branching_graph
from transroad.codegen.native.jit import LoadedCode
from transroad.runtime.execution.binding import Binding


def live():
    gc.collect()
    return Counter(map(type, gc.get_objects()))


def used_and_closed(engine="native"):
    with transroad.Session(engine=engine) as session:
        graph = session.add_graph(branching_graph(1, steps=2))
        session.load_state_dict({"v": torch.ones(8, 8), "w": torch.ones(8, 8)})
        graph(*torch.ones(4, 3, 8))
    return session, graph


@pytest.mark.parametrize("engine", ["native", "triton"])
def test_rounds_leave_nothing(engine):
    for _ in range(2):
        used_and_closed(engine)
    before = live()
    for _ in range(5):
        used_and_closed(engine)
    grown = live() - before
    assert grown[torch.Tensor] == 0 and grown.total() < 50, grown


def test_a_closed_session_holds_no_memory_or_code_and_refuses_all():
    before = live()
    session, graph = used_and_closed()
    grown = live() - before
    assert (grown[torch.Tensor], grown[LoadedCode], grown[Binding]) == (0, 0, 0)
    session.close()
    for use in (graph, graph.explain, session.state_dict, lambda: session.add_graph("x.mlir")):
        with pytest.raises(transroad.Error, match="the Session is closed"):
            use()


def test_a_session_that_is_left_to_the_collector_goes_too():
    before = live()
    session = transroad.Session()
    session.add_graph(branching_graph(1, steps=2))(*torch.ones(4, 3, 8))
    session.itself = session
    del session
    assert (live() - before)[LoadedCode] == 0


@pytest.mark.parametrize("inputs", [torch.ones(3, 3, 8), torch.ones(4, 3, 7), [None] * 4])
def test_wrong_inputs_are_errors(inputs):
    graph = transroad.Session().add_graph(branching_graph(1, steps=2))
    with pytest.raises(transroad.Error, match="input"):
        graph(*inputs)
