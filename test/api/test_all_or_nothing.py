"""A call that fails or is interrupted has happened wholly or not at all."""

import signal

import pytest
import torch

import transroad
from helpers.sessions import Model
from transroad.dialects import task
from transroad.support.utils.interrupts import Deferral, uninterrupted


@torch.library.custom_op("all_or_nothing::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    if x.min() < 0:
        raise ValueError("negative")
    return x.clone()


positive.register_fake(torch.empty_like)

FAULTS = {
    "lookup": lambda self, bad: self.cache[bad],
    "second write": lambda self, bad: self.cache.index_fill_(0, bad, 1.0),
    "division": lambda self, bad: self.at // (bad + 9),
    "lookup by what was written": lambda self, bad: self.cache[bad * self.cache.amax().long()],
    "operator": lambda self, bad: positive(bad * self.cache.sum()),
    "assertion": lambda self, bad: torch._assert_async((bad >= 0).all(), "negative"),
}


def decoder(fault):
    def function(self, x, total, bad):
        self.cache.index_copy_(0, self.at, x)
        self.at += 1
        total += 1
        return self.cache.sum(), fault(self, bad)

    return Model(function, cache=torch.zeros(4, 8), at=torch.zeros(1, dtype=torch.int64))


@pytest.mark.parametrize("engine", ["native", "triton", "reference"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_failed_call_writes_nothing(name, engine):
    session, model = transroad.Session(engine=engine), decoder(FAULTS[name])
    graph, x, total = session.add_graph(model), torch.ones(1, 8), torch.zeros(())
    for _ in range(2):
        with pytest.raises((transroad.Error, RuntimeError, ValueError)):
            graph(x, total, torch.tensor([-9]))
        torch.testing.assert_close(session.state_dict(), model.state_dict())
        good = torch.tensor([3])
        torch.testing.assert_close(graph(x, total, good), model(x, torch.zeros(()), good))
    assert total == 2


def test_a_cache_is_still_written_in_place(session):
    graph = session.add_graph(decoder(FAULTS["lookup"]))
    graph(torch.ones(1, 8), torch.zeros(()), torch.tensor([3]))
    launches = [x for x in graph.explain().modules[0].walk() if isinstance(x, task.LaunchOp)]
    (scatter,) = (x for x in launches if x.partial)
    assert scatter.writes[0].owner.variable_name == "cache"


@pytest.fixture
def alarm():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGALRM)
    assert signal.signal(signal.SIGALRM, before) is signal.default_int_handler


def test_a_signal_waits_for_the_end(alarm):
    done = []
    with pytest.raises(KeyboardInterrupt):
        uninterrupted(lambda: (alarm(), alarm(), uninterrupted(alarm), done.append(1)))
    assert done


def test_a_second_signal_ends_what_may_never_end(alarm):
    done = []
    with pytest.raises(KeyboardInterrupt):
        Deferral(yields_to_a_second=True).run(lambda: [done.append(alarm()) for _ in range(3)])
    assert len(done) == 1


def test_an_interrupted_trace_leaves_pytorch_as_it_was(session, alarm):
    def function(self, x):
        if len(x) == 1:
            alarm()
        return x + 1

    graph = session.add_graph(Model(function))
    with pytest.raises(KeyboardInterrupt):
        graph(torch.ones(1))
    assert torch.is_grad_enabled() and not torch.compiler.is_compiling()
    assert graph(torch.ones(2)).tolist() == [2, 2]
