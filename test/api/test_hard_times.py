"""Ctrl-C, a full disk, no memory, a fork, and very large tensors."""

import errno
import multiprocessing
import os
import random
import sys
from contextlib import contextmanager, suppress

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import transroad
from helpers.engines import threads
from transroad import GraphBuilder
from transroad.engine import loader


def layer():
    build = GraphBuilder()
    w = build.variable("w", torch.float32, (48, 32)).read()
    return build.finish(build.input("x", torch.float32, (8, 32)) @ (w * w).T, w.sum())


def total():
    build = GraphBuilder()
    return build.finish(build.variable("w", torch.float32, (48, 32)).read().sum(0))


@contextmanager
def failing(error, at):
    """Raises `error` on entering our function with this number, and gives the count of them."""
    ours, count = os.path.dirname(os.path.dirname(loader.__file__)), [0]
    folders = tuple(f"{ours}/{name}/" for name in ("engine", "runtime", "api"))

    def trace(frame, event, argument):
        file, is_allocation = frame.f_code.co_filename, frame.f_code.co_name == "empty"
        # No lock written in Python can survive an interrupt within its own few instructions.
        is_open = file.startswith(folders) and not file.endswith("lock.py")
        if is_open and (is_allocation or error is KeyboardInterrupt):
            count[0] += 1
            if count[0] == at:
                raise error

    sys.settrace(trace)
    try:
        with suppress(error):
            yield count
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_build_may_be_cut_off_anywhere(error):
    w, x = torch.randn(48, 32), torch.randn(8, 32)

    def attempt(at):
        with transroad.Session() as session:
            first = session.add_graph(total())
            session.variables["w"].write(w)
            with failing(error, at) as count:
                session.add_graph(layer())
            assert session.variables["w"].read().equal(w)
            assert_close(first()[0], w.sum(0, keepdim=True))
            assert_close(session.add_graph(layer())(x)[0], x @ (w * w).T)
            session.variables["w"].write(2 * w)
            for graph in list(session.graphs.values())[1:]:
                assert_close(graph(x)[0], 4 * x @ (w * w).T)
        return count[0]

    attempt(None)
    calls = attempt(None)
    for at in random.Random(str(error)).sample(range(1, calls + 1), min(calls, 20)):
        attempt(at)


def test_a_full_disk_only_costs_time(session, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    model, x = nn.Linear(13, 59), torch.randn(3, 13)
    assert_close(session.add_graph(model)(x), model(x))


def test_what_no_memory_can_hold_is_refused(session):
    build = GraphBuilder()
    x = build.input("x", torch.float32, (build.symbol("n", 8),))
    graph = session.add_graph(
        build.finish(x.reshape([*x.shape, 1, 1]) + x.reshape([*x.shape, 1]) + x)
    )
    with pytest.raises(transroad.Error, match="there is no memory for") as refusal:
        graph(torch.ones(1 << 15))
    assert isinstance(refusal.value, torch.OutOfMemoryError)
    assert graph(torch.ones(2))[0].eq(3).all()
    build = GraphBuilder()
    with pytest.raises(transroad.Error, match="there is no memory for"):
        session.add_graph(build.finish(build.variable("w", torch.float32, (1 << 46,)).read().sum()))
    assert not session.variables


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_runs(session):
    model, x = nn.Linear(256, 256), torch.randn(100, 256)
    graph = session.add_graph(model)

    def work():
        results = graph(x), graph(x[:50])
        torch.set_num_threads(1)  # PyTorch's own operators would wait for the lost threads
        assert_close(results, (expected, expected[:50]))

    with threads(2):
        expected = graph(x)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join(60)
    worker.kill()
    assert worker.exitcode == 0


def test_more_than_two_to_the_31_elements(session):
    rows, columns = 1 << 16, (1 << 15) + 3
    x = torch.from_numpy(numpy.zeros((rows, columns), "int8"))  # pages that are only read are free
    x[-1, -2] = 7
    build = GraphBuilder()
    table, ids = build.input("x", torch.int8, x.shape), build.input("ids", torch.int64, (1,))
    picked = table.reshape([rows * columns]).gather([1], [ids])
    graph = session.add_graph(build.finish(picked, table.narrow(1, columns - 2, 1), table.max(1)))
    one, column, highest = graph(x, torch.tensor([x.numel() - 2]))
    assert one.item() == 7 and column.equal(x[:, -2:-1]) and highest.equal(column)
