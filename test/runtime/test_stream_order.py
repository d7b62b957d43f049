"""What a Session queues when its callers use several streams, or capture CUDA graphs."""

import pytest
import torch

import transroad
from helpers.sessions import integers, reader
from helpers.torch_cuda import FakeCuda


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def session(cuda):
    with transroad.Session() as session:
        yield session


def with_a_derived_variable(session):
    graph = session.add_graph(reader(torch.bfloat16, w="FRACTAL_NZ"))
    session.variables["w"].write(integers())
    graph(x := integers().bfloat16())
    (derived,) = session._store.derived.values()
    return graph, x, derived


def test_one_stream_waits_for_nothing(session, cuda):
    with_a_derived_variable(session)
    assert cuda.take() == []


def test_a_refresh_follows_earlier_calls_and_comes_before_later_ones(session, cuda):
    graph, x, _ = with_a_derived_variable(session)
    second, third = torch.cuda.Stream(), torch.cuda.Stream()
    with cuda.using(third):
        graph(x)
    session.variables["w"].write(integers())
    assert cuda.take() == [("wait for 1", 3), ("wait for 3", 1)]
    with cuda.using(second):
        graph(x)
    assert set(cuda.take()) == {("wait for 1", 2), ("wait for 3", 2)}
    for _ in range(2):
        with cuda.using(third):
            graph(x)
    assert cuda.take() == [("wait for 2", 3)]


def test_storage_that_a_road_leaves_is_not_reused_too_early(session, cuda):
    session.add_graph(reader(w=None))
    old = session._store.variables["w"].tensor
    with cuda.using(torch.cuda.Stream()):
        session.add_graph(reader(w="FRACTAL_NZ"))
    new = session._store.variables["w"].tensor
    assert new is not old
    assert cuda.recorded >= {(x.data_ptr(), stream) for x in (old, new) for stream in (1, 2)}


def test_a_write_reaches_the_derived_variables_of_a_captured_call(session, cuda):
    graph, x, derived = with_a_derived_variable(session)
    with cuda.capturing():
        graph(x)
    session.variables["w"].write(torch.full_like(integers(), 7))
    assert set(derived.tensor.unique().tolist()) - {0} == {7}
    del derived
    session.remove_graph(graph)
    assert not session._store.derived


def test_a_captured_variable_stays_where_it_is(session, cuda):
    graph = session.add_graph(reader(w=None))
    with cuda.capturing():
        graph(integers())
    address = session._store.variables["w"].tensor.data_ptr()
    session.add_graph(reader(w="FRACTAL_NZ"))
    assert session._store.variables["w"].tensor.data_ptr() == address


def test_other_graphs_see_what_a_replay_writes(session, cuda):
    graph, x, _ = with_a_derived_variable(session)
    builder = transroad.GraphBuilder()
    w = builder.variable("w", torch.float32, x.shape)
    w.assign(-w.read())
    negate = session.add_graph(builder.finish())
    with cuda.capturing():
        negate()
    (before,) = graph(x)
    session._store.variables["w"].tensor.neg_()  # as a replay would, unknown to the Session
    assert before.any() and torch.equal(graph(x)[0], -before)


def test_what_a_replay_could_not_repeat_is_refused(session, cuda):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    step = session.add_train_step(model, lambda model, x: model(x).sum(), optimizer)
    graph, x, bias = session.add_graph(model), torch.ones(2), session.variables["bias"]
    actions = {
        "build a graph": lambda: graph(x),
        "add a graph": lambda: session.add_graph(model),
        "take a training step": lambda: step(x),
        "read a variable": bias.read,
        "write a variable": lambda: bias.write(x[:1]),
    }
    for what, action in actions.items():
        with cuda.capturing(), pytest.raises(transroad.Error, match=f"cannot {what} while"):
            action()
