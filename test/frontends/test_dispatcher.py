"""Which trace serves a call."""

import torch
from xdsl.dialects.builtin import ModuleOp

from transroad.frontends import dispatcher
from transroad.frontends.dispatcher import Dispatcher
from transroad.frontends.source import Guard, Trace


class AtLeast(Guard):
    def __init__(self, length, kind=None, is_cacheable=True):
        self.length, self.kind, self.is_cacheable = length, kind, is_cacheable
        self.is_current = True

    def accepts(self, tensors):
        return len(tensors[0]) >= self.length

    def holds(self):
        return self.is_current


def trace(*args, **kwargs):
    return Trace(ModuleOp([]), None, (), guard=AtLeast(*args, **kwargs))


def test_the_first_trace_that_serves_a_call_gets_it():
    other, long, short = trace(0, "other"), trace(4), trace(2)
    traces = Dispatcher([other, long, short])
    assert [traces.find(None, [torch.ones(n)]) for n in (5, 3, 1)] == [long, short, None]
    long.guard.is_current = False
    assert traces.find(None, [torch.ones(5)]) is short


def test_a_choice_is_cached_unless_it_depends_on_more_than_the_key():
    traces, tensors = Dispatcher(), [torch.ones(2)]
    first = traces.dispatch("a", "x", tensors, lambda: trace(0, "x"))
    assert traces.dispatch("b", "x", tensors, None) is first
    traces.dispatch("c", "y", tensors, lambda: trace(0, "y", is_cacheable=False))
    traces.dispatch(None, "x", tensors, None)
    assert [*map(traces.cached, ("a", "b", "c", None))] == [first, first, None, None]


def test_an_evicted_trace_leaves_the_cache_too(monkeypatch):
    monkeypatch.setattr(dispatcher, "TRACES_KEPT", 2)
    traces = Dispatcher()
    for kind in range(3):
        traces.dispatch(kind, kind, [torch.ones(1)], lambda kind=kind: trace(0, kind))
    assert [x.guard.kind for x in traces.traces] == [1, 2]
    assert traces.cached(0) is None and traces.cached(2) is traces.traces[1]
