"""Calls and writes from many threads."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from threading import Event, Semaphore

import torch
from torch import nn

import transroad
from helpers.engines import main
from helpers.graphs import Graph
from transroad.dialects import ge
from transroad.runtime.variables.lock import FairLock
from transroad.support.dtypes import DType


def test_every_result_is_wholly_of_old_or_of_new_weights():
    models = [nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)) for _ in range(2)]
    session, x = transroad.Session(), torch.randn(8, 64)
    graph, states = (
        session.add_graph(models[0], example=((x,), {})),
        [m.state_dict() for m in models],
    )
    expected, done, calls = [model(x).detach() for model in models], Event(), Semaphore(0)

    def call():
        seen = set()
        while not done.is_set():
            y = graph(x)
            seen.add(tuple(torch.allclose(y, each, atol=1e-4) for each in expected))
            calls.release()
        return seen

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(call) for _ in range(8)]
        try:
            for state in islice(cycle(states), 200):
                session.load_state_dict(state)
                assert calls.acquire(timeout=60)
        finally:
            done.set()
    assert set().union(*(caller.result() for caller in callers)) == {(True, False), (False, True)}


def test_the_lock_serves_in_order_of_arrival():
    lock, served = FairLock(), []
    sides = ["exclusive", "shared", "shared", "exclusive", "shared"]

    def enter(side):
        with getattr(lock, side):
            served.append(side)

    with ThreadPoolExecutor(len(sides)) as pool, lock.shared:
        for position, side in enumerate(sides):
            pool.submit(enter, side)
            while len(lock.turns) <= position + 1:
                time.sleep(0)
    assert served == sides


def test_kernels_run_without_the_gil():
    graph = Graph()
    ref = graph.mutable_input("ref", DType.float32, (1 << 18,))
    ref.assign(ref.read().map(ge.TanhOp))
    function, x, go = main(graph.finish()), torch.ones(1 << 18), Event()
    function([x])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread runs only if this one lets it
    try:
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(go.wait)
            go.set()
            assert any(not function([x]) and other.done() for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
