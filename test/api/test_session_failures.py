"""A build, conversion or load that fails, at whichever step, leaves every variable as it was."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from torch.testing import assert_close

import transroad
from helpers.sessions import SIDE, Model, integers, reader, roads
from transroad.engine.native import NativeEngine
from transroad.runtime.execution.signature import Signature
from transroad.runtime.variables.variable import StoredVariable

CHECKS = (StoredVariable, "accept"), (Signature, "check")
ALLOCATIONS = (torch, "empty"), (torch, "empty_strided"), (torch, "zeros")
COMPILES = [(NativeEngine, x) for x in ("optimize_graph", "build_graph", "compile_kernels")]


class Injected(Exception):
    pass


def fails_at(step, action):
    """Whether `action` has so many steps that can fail. If so, that one does."""
    steps = count()

    def failing(function):
        def call(*args, **kwargs):
            if next(steps) == step:
                raise Injected
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (*CHECKS, *ALLOCATIONS, *COMPILES):
            patch.setattr(owner, name, failing(getattr(owner, name)))
        try:
            action()
        except Injected:
            return True
    return False


def facts(session):
    versions = {name: x.version for name, x in session.variables.items()}
    return list(session.graphs), versions, roads(session)


def add_graph(session):
    session.add_graph(reader(torch.bfloat16, b="FRACTAL_ZZ", c="FRACTAL_NZ", new=None))


def add_module(session):
    session.add_graph(Model(None, a=integers(), empty=integers()), share=True)


def load(session):
    session.load_state_dict({name: integers() for name in ("c", "b", "a", "empty")})


def write_rows(session):
    session.variables["a"][3:18].write(integers(15, SIDE))


@pytest.mark.parametrize("action", [add_graph, add_module, load, write_rows])
def test_all_or_nothing(session, action):
    state = {name: integers() for name in "abc"}
    graph = session.add_graph(reader(a="FRACTAL_NZ", b=None, c=None, empty="FRACTAL_ZZ"))
    session.load_state_dict(state, strict=False)
    before = facts(session)
    for step in count():
        session._converter.clear()  # so that every attempt has the same steps
        if not fails_at(step, lambda: action(session)):
            break
        assert facts(session) == before
        assert_close({name: session.variables[name].read() for name in state}, state)
        assert not graph(state["a"])[0].any()
    assert step > 3 and facts(session) != before


def test_calls_and_reads_see_one_instant(session):
    builder = transroad.GraphBuilder()
    a, b = (builder.variable(name, torch.float32, (SIDE, SIDE)).read() for name in "ab")
    graph = session.add_graph(builder.finish(abs(a) - builder.input("x", "float32", ()) * b))

    def change():
        for step in range(60):
            session.load_state_dict(dict.fromkeys("ab", torch.full((SIDE, SIDE), float(step))))
            if step == 30:
                session.add_graph(reader(a="FRACTAL_NZ", b="FRACTAL_ZZ"))

    def watch():
        while not changing.done():
            assert not graph(torch.ones(()))[0].any()
            assert torch.equal(*session.state_dict().values())

    with ThreadPoolExecutor(3) as pool:
        changing = pool.submit(change)
        for task in (pool.submit(watch), pool.submit(watch), changing):
            task.result()
    assert graph.explain().builds == 2
